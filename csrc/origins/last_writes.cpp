#include "origins/origins.h"

namespace vprof {

void LastWrites::note(const Locked&, const void* key, Moment write, bool is_for_audit) {
  constexpr size_t kMostWrites = 1 << 14;
  if (writes_.size() >= kMostWrites) [[unlikely]] {
    writes_.clear();
  }
  if (writes_.is_due()) [[unlikely]] {
    writes_.sweep([&](const Entry& each) { return each.last_step < step_; });
  }
  writes_[key] = {std::move(write), is_for_audit ? step_ : UINT64_MAX};
}

Moment LastWrites::last_bump(const c10::TensorImpl& tensor) {
  const Locked lock;
  const auto known = writes_.find(compat::counter_of(tensor));
  return known != writes_.end() && known->second.version == compat::version_of(tensor) ? Moment(known->second)
                                                                                       : Moment{};
}

std::optional<Moment> LastWrites::write_to_weight(const c10::StorageImpl* storage) {
  const Locked lock;
  const auto known = writes_.find(storage);
  return known != writes_.end() && known->second.time >= casts_began_ ? std::optional<Moment>(known->second)
                                                                      : std::nullopt;
}

void LastWrites::forget(const void* key) {
  const Locked lock;
  writes_.erase(key);
}

}  // namespace vprof
