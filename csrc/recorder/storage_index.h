// The live saves of each storage.
//
// A storage's saves are a plain list until a write finds many there, as in a buffer whose rows are saved one
// by one. They then move to its crowd, which is sorted by position, so that a write meets only its
// neighbours.
#pragma once

#include <functional>

#include "recorder/save.h"

namespace vprof {

// Needs g.lock. A visitor may erase the save that it is given. A save's layout must not change while it is
// here.
class StorageIndex {
 public:
  using Visit = std::function<void(Save&)>;

  // Returns whether no other live save holds this storage.
  bool insert(Save& save, const c10::StorageImpl* storage) {
    return lists_.insert(save, storage) && !has_crowd(storage);
  }
  void erase(Save& save) {
    if (save.crowded) [[unlikely]] {
      leave_crowd(save);
    }
    lists_.erase(save);
  }
  bool contains(const c10::StorageImpl* storage) { return lists_.contains(storage) || has_crowd(storage); }
  void prefetch(const c10::StorageImpl* storage) const { lists_.prefetch(storage); }

  void for_each(const c10::StorageImpl* storage, const Visit& visit);
  // Visits at least those that share a byte with `layout`.
  void for_each_near(const c10::StorageImpl* storage, const TensorLayout& layout, const Visit& visit);
  void clear();

 private:
  bool has_crowd(const c10::StorageImpl* storage) const { return crowded_ != 0 && find_crowd(storage); }
  VPROF_RARE static bool find_crowd(const c10::StorageImpl* storage);
  void join_crowd(Save& save);
  VPROF_RARE void leave_crowd(Save& save);

  SaveIndex<c10::StorageImpl> lists_;
  size_t crowded_ = 0;
};

}  // namespace vprof
