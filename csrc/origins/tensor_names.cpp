
#include "origins/origins.h"

namespace vprof {
namespace {

constexpr uintptr_t kAskTheMaps = 1;

}  // namespace

uintptr_t& TensorNames::hint_for(const void* address) {
  return hints_[reinterpret_cast<uintptr_t>(address) * 0x9E3779B97F4A7C15ull >> (64 - kHintBits)];
}

NamedTensor* TensorNames::ask_the_maps(const Locked& lock, const c10::StorageImpl* storage,
                                       const c10::TensorImpl& tensor) {
  return find(lock, storage, storage ? TensorLayout(tensor) : TensorLayout(), compat::counter_of(tensor));
}

void TensorNames::add(const c10::TensorImpl& tensor, TensorName name, bool replace) {
  auto named = c10::make_intrusive<NamedTensor>();
  static_cast<TensorName&>(*named) = std::move(name);
  // A tensor that has lost its name keeps it: what was saved under that name may still be read.
  replace = replace && !named->name.empty();
  const c10::StorageImpl* storage = plain_storage(tensor);
  if (storage != nullptr) {
    named->layout.assign(tensor);
    named->bytes = named->layout.bytes();
    const bool fills = named->bytes.begin == 0 && named->bytes.end >= static_cast<int64_t>(storage->nbytes());
    named->fills = fills ? storage : nullptr;
  }
  const Locked lock;
  if (const void* counter = compat::counter_of(tensor); counter && (replace || !by_counter_.count(counter))) {
    by_counter_[counter] = {compat::weak_counter(tensor), named};
  }
  if (storage != nullptr && named->bytes.begin < named->bytes.end) {
    auto& entry = by_storage_[storage];
    if (entry.pin.address() == nullptr) {
      entry.pin = WeakStorage(tensor);
    }
    entry.resized |= static_cast<int64_t>(storage->nbytes()) < named->bytes.end;
    auto at =
        std::ranges::lower_bound(entry.names, named->bytes.begin, {}, [](auto& n) { return n->bytes.begin; });
    if (at == entry.names.end() || (*at)->bytes.begin != named->bytes.begin) {
      entry.names.insert(at, named);
    } else if (replace) {
      hint_for(storage) = kAskTheMaps;
      named->lost_watch = (*at)->lost_watch;
      *at = named;
    }
  }
}

void TensorNames::publish() {
  std::vector<NamesInStorage> dropped;
  const Locked lock;
  dropped = by_storage_.sweep([](const auto& entry) { return entry.pin.expired(); }, /*is_forced=*/true);
  by_counter_.sweep([](const auto& entry) { return entry.pin->expired(); }, /*is_forced=*/true);
  hints_ = {};
  for (const auto& [storage, entry] : by_storage_) {
    const NamedTensor* first = entry.names.front().get();
    const bool alone = !hint_for(storage) && entry.names.size() == 1 && first->fills == storage;
    hint_for(storage) = alone ? reinterpret_cast<uintptr_t>(first) : kAskTheMaps;
  }
}

NamedTensor* TensorNames::find(const Locked& lock, const c10::StorageImpl* storage,
                               const TensorLayout& layout, const void* counter) {
  lock.check_held();
  if (auto found = by_storage_.find(storage); found != by_storage_.end()) {
    return found->second.holding(layout.bytes());
  }
  auto found = by_counter_.find(counter);
  return found != by_counter_.end() ? found->second.name.get() : nullptr;
}

NamedTensor* TensorNames::find(const Locked& lock, const c10::StorageImpl* storage,
                               const c10::TensorImpl& tensor) {
  if (!fast_paths()) {
    return ask_the_maps(lock, storage, tensor);
  }
  // A name pins its storage and its counter, so most tensors need no look at any table.
  const uintptr_t hint = compat::has_weak_references(storage) ? hint_for(storage) : 0;
  if (auto* name = reinterpret_cast<NamedTensor*>(hint); hint > kAskTheMaps && name->fills == storage) {
    return name;
  }
  const bool ask = hint == kAskTheMaps || compat::has_weak_references(compat::counter_of(tensor));
  return ask ? ask_the_maps(lock, storage, tensor) : nullptr;
}

void TensorNames::prefetch(const c10::TensorImpl& tensor) {
  if (const auto* storage = compat::storage_of(tensor).unsafeGetStorageImpl();
      compat::has_weak_references(storage)) {
    __builtin_prefetch(&hint_for(storage));
  }
}

NamedTensor* TensorNames::find_steady(const Locked&, const c10::StorageImpl* storage,
                                      const TensorLayout& layout) {
  auto found = by_storage_.find(storage);
  if (found == by_storage_.end() || found->second.resized) {
    return nullptr;
  }
  NamedTensor* name = found->second.holding(layout.bytes());
  // Counters, such as batch norm's, are written at every step and never saved.
  return name && (name->parameter || c10::isFloatingType(name->layout.dtype.toScalarType())) ? name : nullptr;
}

void TensorNames::note_resized(const Locked&, const c10::StorageImpl* storage) {
  if (auto found = by_storage_.find(storage); found != by_storage_.end()) {
    found->second.resized = true;
  }
}

}  // namespace vprof
