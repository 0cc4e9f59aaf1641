// A few thousand of a tensor's values, as they were at one moment. Its cost does not depend on the tensor's
// size. Values rather than a hash give the size of a change, and so tell a fault from rounding.
#pragma once

#include "saves/overwrites.h"

namespace vprof {

// Thread-safe.
class Sample final : public Evictable {
 public:
  // Null where the policy refuses it or the values cannot be read now. A refusal is noted as a blind spot.
  static std::shared_ptr<Sample> take(const c10::TensorImpl& tensor, const Site* site,
                                      int64_t most = INT64_MAX);
  static int64_t bytes_held();  // by all samples

  Sample(const TensorLayout& whole, TensorLayout part, const c10::Storage& storage);
  Sample(const Sample&) = delete;
  ~Sample();

  // With the same elements of a tensor that has this layout. The state is Untouched where that is impossible.
  Comparison compare(const TensorLayout& layout, const c10::Storage& storage);
  // Whether the bits have changed where they were taken from. This waits for a device.
  bool differs(const c10::Storage& storage);

  void try_evict() override;

  // A collective or a download may still have been filling the tensor, so the sample may hold what was there
  // before.
  const bool in_flight;

 private:
  bool can_read(const TensorLayout& part, const c10::Storage& storage) const;
  bool same_bytes(const TensorLayout& part, const c10::Storage& storage) const;

  Mutex mutex_;
  const TensorLayout whole_;
  const TensorLayout part_;
  const c10::Device device_;
  int64_t bytes_;  // 0 once it has been evicted
  // The fast path for the CPU keeps plain bytes, which spares it a tensor and the dispatcher.
  std::vector<std::byte> host_;
  at::Tensor values_;
  compat::DeviceEvent taken_;
};

}  // namespace vprof
