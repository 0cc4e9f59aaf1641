#include "origins/tensor_names.h"

#include <algorithm>

namespace vprof {
namespace {

// An RNN's flattened weights share one storage, so it may hold several names, sorted by position.
struct NamesInStorage {
  WeakStorage pin;
  std::vector<NamedTensorPtr> names;
  bool resized = false;

  NamedTensor* holding(Span bytes) const {
    auto after =
        std::ranges::upper_bound(names, bytes.begin, {}, [](auto& name) { return name->bytes.begin; });
    return after != names.begin() && bytes.end <= after[-1]->bytes.end ? after[-1].get() : nullptr;
  }
};

struct NameOfCounter {
  std::optional<compat::WeakCounter> pin;
  NamedTensorPtr name;
};

auto& storage_names = *new ska::flat_hash_map<const void*, NamesInStorage>;
auto& counter_names = *new ska::flat_hash_map<const void*, NameOfCounter>;

// The hot path's summary of storage_names: a word for each hash of an address. It is empty, or the name that
// fills the one storage with this hash, or kAskTheMaps.
constexpr int kHintBits = 12;
constexpr uintptr_t kAskTheMaps = 1;
std::array<uintptr_t, 1 << kHintBits> hints;

uintptr_t& hint_for(const void* address) {
  return hints[reinterpret_cast<uintptr_t>(address) * 0x9E3779B97F4A7C15ull >> (64 - kHintBits)];
}

[[gnu::noinline]] NamedTensor* ask_the_maps(const c10::StorageImpl* storage, const c10::TensorImpl& tensor) {
  return find_name(storage, storage ? TensorLayout(tensor) : TensorLayout(), compat::counter_of(tensor));
}

}  // namespace

void name_tensor(const c10::TensorImpl& tensor, TensorName name, bool replace) {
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
  std::lock_guard lock(g.lock);
  if (const void* counter = compat::counter_of(tensor);
      counter && (replace || !counter_names.count(counter))) {
    counter_names[counter] = {compat::weak_counter(tensor), named};
  }
  if (storage != nullptr && named->bytes.begin < named->bytes.end) {
    auto& entry = storage_names[storage];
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
      named->lost_guard = (*at)->lost_guard;
      *at = named;
    }
  }
}

void publish_names() {
  auto sweep = [](auto& map, auto is_dead) {
    for (auto entry = map.begin(); entry != map.end();) {
      entry = is_dead(entry->second) ? map.erase(entry) : std::next(entry);
    }
  };
  std::vector<WeakStorage> dropped;
  std::lock_guard lock(g.lock);
  sweep(storage_names, [&](NamesInStorage& entry) {
    return entry.pin.expired() && (dropped.push_back(std::move(entry.pin)), true);
  });
  sweep(counter_names, [](const NameOfCounter& entry) { return entry.pin->expired(); });
  hints = {};
  for (const auto& [storage, entry] : storage_names) {
    const NamedTensor* first = entry.names.front().get();
    const bool alone = !hint_for(storage) && entry.names.size() == 1 && first->fills == storage;
    hint_for(storage) = alone ? reinterpret_cast<uintptr_t>(first) : kAskTheMaps;
  }
}

NamedTensor* find_name(const c10::StorageImpl* storage, const TensorLayout& layout, const void* counter) {
  g.lock.check_held();
  if (auto found = storage_names.find(storage); found != storage_names.end()) {
    return found->second.holding(layout.bytes());
  }
  auto found = counter_names.find(counter);
  return found != counter_names.end() ? found->second.name.get() : nullptr;
}

NamedTensor* find_name(const c10::StorageImpl* storage, const c10::TensorImpl& tensor) {
  g.lock.check_held();
  if (!fast_paths()) {
    return ask_the_maps(storage, tensor);
  }
  // A name pins its storage and its counter, so most tensors need no look at any table.
  const uintptr_t hint = compat::has_weak_references(storage) ? hint_for(storage) : 0;
  if (auto* name = reinterpret_cast<NamedTensor*>(hint); hint > kAskTheMaps && name->fills == storage) {
    return name;
  }
  const bool ask = hint == kAskTheMaps || compat::has_weak_references(compat::counter_of(tensor));
  return ask ? ask_the_maps(storage, tensor) : nullptr;
}

void prefetch_name(const c10::TensorImpl& tensor) {
  if (const auto* storage = compat::storage_of(tensor).unsafeGetStorageImpl();
      compat::has_weak_references(storage)) {
    __builtin_prefetch(&hint_for(storage));
  }
}

NamedTensor* find_steady_name(const c10::StorageImpl* storage, const TensorLayout& layout) {
  g.lock.check_held();
  auto found = storage_names.find(storage);
  if (found == storage_names.end() || found->second.resized) {
    return nullptr;
  }
  NamedTensor* name = found->second.holding(layout.bytes());
  // Counters, such as batch norm's, are written at every step and never saved.
  return name && (name->parameter || c10::isFloatingType(name->layout.dtype.toScalarType())) ? name : nullptr;
}

void note_resized(const c10::StorageImpl* storage) {
  g.lock.check_held();
  if (auto found = storage_names.find(storage); found != storage_names.end()) {
    found->second.resized = true;
  }
}

}  // namespace vprof
