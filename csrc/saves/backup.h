// A whole copy of a save from just before its first write, which backward can read in its place.
//
// A Snapshot will not do for that. It is there to tell what changed, so it may hold a part of the save, and
// it is refused whenever time is short. A backup is refused only for want of memory.
#pragma once

#include "core/own_kernels.h"
#include "core/tensor_layout.h"
#include "saves/copy_policy.h"

namespace vprof {

// Thread-safe. Saves of the same elements that one write touches first share one.
class Backup final : public Evictable, public std::enable_shared_from_this<Backup> {
 public:
  static int64_t bytes_held();  // by all backups

  // `layout` is that of the save, and means nothing for a sparse one.
  Backup(const TensorLayout& layout, c10::Device device);
  Backup(const Backup&) = delete;
  ~Backup();

  // Every writer calls one of these before it writes. The first makes the copy, and the others wait for it.
  void fill(const c10::Storage& storage);
  void fill_sparse(const at::Tensor& tensor);

  // Whether a plain tensor has the values that were saved. This waits for a device.
  bool equals(const at::Tensor& now);
  // The saved values with their strides, which compiled graphs assert. A node may use what it reads as
  // scratch memory, so only the last reader gets the backup's own. Undefined where there is no copy.
  at::Tensor restore(bool is_last_reader);

  c10::Device device() const { return device_; }
  int64_t bytes() const { return bytes_; }
  void try_evict() override;

 private:
  void keep(int64_t bytes, const std::function<at::Tensor()>& copy);

  Mutex mutex_;
  const TensorLayout saved_;
  const c10::Device device_;
  bool tried_ = false;
  at::Tensor values_;
  std::atomic<int64_t> bytes_{0};
  compat::DeviceEvent copied_;
};

}  // namespace vprof
