#include "recorder/names.h"

#include <algorithm>

namespace vprof {
namespace {

// An RNN's flattened weights share one storage, so it may hold several names, sorted by position.
struct NamesInStorage {
  WeakStorage pin = no_storage();
  std::vector<NamedPtr> names;
  bool resized = false;

  Named* holding(Span bytes) const {
    auto after =
        std::ranges::upper_bound(names, bytes.begin, {}, [](auto& name) { return name->bytes.begin; });
    return after != names.begin() && bytes.end <= after[-1]->bytes.end ? after[-1].get() : nullptr;
  }
};

struct NameOfCounter {
  std::optional<compat::WeakCounter> pin;
  NamedPtr name;
};

auto& storage_names = *new ska::flat_hash_map<const c10::StorageImpl*, NamesInStorage>;
auto& counter_names = *new ska::flat_hash_map<const void*, NameOfCounter>;

template <typename GetBytes>
Named* find_name_lazily(const c10::StorageImpl* storage, const void* counter, GetBytes bytes) {
  if (auto found = storage_names.find(storage); found != storage_names.end()) {
    return found->second.holding(bytes());
  }
  auto found = counter_names.find(counter);
  return found != counter_names.end() ? found->second.name.get() : nullptr;
}

}  // namespace

void name_tensor(const c10::TensorImpl& tensor, TensorName name, bool replace) {
  auto named = c10::make_intrusive<Named>();
  static_cast<TensorName&>(*named) = std::move(name);
  // A tensor that has lost its name keeps it: what was saved under that name may still be read.
  replace = replace && !named->name.empty();
  const c10::StorageImpl* storage = plain_storage(tensor);
  if (storage != nullptr) {
    named->layout.assign(tensor);
    named->bytes = named->layout.bytes();
  }
  std::lock_guard guard(g.lock);
  if (const void* counter = compat::counter_of(tensor);
      counter && (replace || !counter_names.count(counter))) {
    counter_names[counter] = {compat::weak_counter(tensor), named};
  }
  if (storage != nullptr && named->bytes.begin < named->bytes.end) {
    auto& entry = storage_names[storage];
    entry.pin = weak_storage(tensor);
    auto at =
        std::ranges::lower_bound(entry.names, named->bytes.begin, {}, [](auto& n) { return n->bytes.begin; });
    if (at == entry.names.end() || (*at)->bytes.begin != named->bytes.begin) {
      entry.names.insert(at, named);
    } else if (replace) {
      *at = named;
    }
  }
}

void forget_dead_names() {
  auto sweep = [](auto& map, auto is_dead) {
    for (auto entry = map.begin(); entry != map.end();) {
      entry = is_dead(entry->second) ? map.erase(entry) : std::next(entry);
    }
  };
  std::lock_guard guard(g.lock);
  sweep(storage_names, [](const NamesInStorage& entry) { return entry.pin.expired(); });
  sweep(counter_names, [](const NameOfCounter& entry) { return entry.pin->expired(); });
}

Named* find_name(const c10::StorageImpl* storage, const TensorLayout& layout, const void* counter) {
  return find_name_lazily(storage, counter, [&] { return layout.bytes(); });
}

Named* find_name(const c10::StorageImpl* storage, const c10::TensorImpl& tensor) {
  return find_name_lazily(storage, compat::counter_of(tensor), [&] {
    const auto item = static_cast<int64_t>(tensor.dtype().itemsize());
    const int64_t begin = tensor.storage_offset() * item;
    return tensor.is_contiguous() ? Span{begin, begin + tensor.numel() * item} : TensorLayout(tensor).bytes();
  });
}

Named* find_steady_parameter(const c10::StorageImpl* storage, const TensorLayout& layout) {
  auto found = storage_names.find(storage);
  if (found == storage_names.end() || found->second.resized) {
    return nullptr;
  }
  Named* name = found->second.holding(layout.bytes());
  return name && name->parameter ? name : nullptr;
}

void note_resized(const c10::StorageImpl* storage) {
  if (auto found = storage_names.find(storage); found != storage_names.end()) {
    found->second.resized = true;
  }
}

}  // namespace vprof
