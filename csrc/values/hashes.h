// Hashes of whole tensors, which are the same on every device and for every layout in memory.
#pragma once

#include <list>

#include "values/own_kernels.h"

namespace vprof {

class Hashes {
 public:
  // Waits for no device. The tensors have plain storages, or are undefined.
  explicit Hashes(const std::vector<at::Tensor>& tensors);

  c10::Device device() const { return device_; }
  bool ready() const;
  // One for each tensor. It is 0 only where the tensor is undefined or could not be read.
  std::vector<uint32_t> wait() const;

 private:
  std::vector<std::optional<uint32_t>> sums_;  // without what a device adds
  std::list<Download> downloads_;              // for each device, a sum for every tensor
  c10::Device device_ = c10::kCPU;
};

}  // namespace vprof
