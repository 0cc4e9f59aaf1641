// The live saves of each storage, so that a write can find the saves that it hits.
//
// A storage usually has a few saves, and a write tests them all. But a rollout buffer or a cache may have
// thousands, one for each row, and then testing them all at each write would take quadratic time. So when a
// write finds many, they move from the list into sets that are sorted by position, where a write looks only
// at its neighbours. Two things keep that search narrow. Saves are grouped by their length, to a power of
// two, because the search must start as far to the left as the longest save of a set reaches. And saves with
// gaps, such as the columns of a matrix, whose spans all nearly coincide, are placed modulo their longest
// stride, where they lie apart.
#pragma once

#include <functional>
#include <map>
#include <set>

#include "saves/save.h"

namespace vprof {

// Under the lock. A visitor may erase the save that it is given. A save's layout must not change while it is
// here.
class StorageIndex {
 public:
  using Visit = std::function<void(Save&)>;
  // The sorted saves of one storage that have one period, and arcs longer than half of `longest`.
  struct Group {
    int64_t period;
    int64_t longest;

    auto operator<=>(const Group&) const = default;
  };
  using SortedSaves = std::set<std::pair<int64_t, Save*>>;  // by the start of the arc

  // Returns whether no other live save holds this storage.
  bool insert(Save& save, const c10::StorageImpl* storage) {
    const bool is_first = !contains(storage);
    lists_.insert(save, storage);
    return is_first;
  }
  void erase(Save& save) {
    if (save.sorted) [[unlikely]] {
      erase_sorted(save);
    }
    lists_.erase(save);
  }
  bool contains(const c10::StorageImpl* storage) { return lists_.contains(storage) || is_sorted(storage); }
  void prefetch(const c10::StorageImpl* storage) const { lists_.prefetch(storage); }

  void for_each(const c10::StorageImpl* storage, const Visit& visit);
  // Visits at least those that share a byte with `layout`.
  void for_each_near(const c10::StorageImpl* storage, const TensorLayout& layout, const Visit& visit);
  void clear();

 private:
  bool is_sorted(const c10::StorageImpl* storage) const {
    return !sorted_.empty() && has_sorted_saves(storage);
  }
  VPROF_RARE bool has_sorted_saves(const c10::StorageImpl* storage) const {
    return sorted_.contains(storage);
  }
  std::vector<Save*> sorted_near(const c10::StorageImpl* storage, const TensorLayout* layout) const;
  void sort_in(Save& save);
  VPROF_RARE void erase_sorted(Save& save);

  SaveIndex<c10::StorageImpl> lists_;
  std::unordered_map<const c10::StorageImpl*, std::map<Group, SortedSaves>> sorted_;
};

}  // namespace vprof
