// Puts a save's old values into the tensor's own memory for a while, and the new ones back afterwards.
//
// Python code can reach a tensor in many ways, and can tell it from a copy by its class, its address or its
// identity. So only this repairs whatever a Function's backward or a checkpoint's recomputation does.
#pragma once

#include "values/repair.h"

namespace vprof {

class Swap : public std::enable_shared_from_this<Swap> {
 public:
  // `target` is a view of our own, which has the shape of `old` and repeats no element that `old` does not.
  Swap(at::Tensor old, at::Tensor target)
      : old_(std::move(old)), target_(std::move(target)), layout_(*target_.unsafeGetTensorImpl()) {}

  // Throws where memory runs out. Swaps of one storage must end in the reverse of this order.
  void begin();
  // An element that a raw kernel has written meanwhile keeps what it wrote, unless the memory is scratch.
  void end();

  // From now on this thread may use the memory as scratch: its writes go unrecorded and are undone.
  void allow_scratch(const at::Tensor& tensor);
  // Before the end. Tells the repair if a write has ended it early, or has changed the old values unseen.
  void check(Repair& repair) const;

  const at::Tensor& target() const { return target_; }
  bool overlaps(const c10::TensorImpl& tensor) const;
  bool covers(const c10::TensorImpl& tensor) const;

 private:
  friend class Repairs;

  const at::Tensor old_, target_;
  const TensorLayout layout_;
  std::atomic<uint32_t> scratch_thread_{0};
  std::atomic<bool> interrupted_{false};

  Mutex mutex_;
  at::Tensor newer_;  // while the old values are in place
  uint64_t older_saves_ = 0;
  std::optional<std::pair<c10::VariableVersion, uint32_t>> version_;  // from before any use as scratch
};

}  // namespace vprof
