#pragma once

#include "compat/checks.h"
#include "compat/torch.h"

namespace vprof {

// Keeps a StorageImpl's address from being reused for another storage. The tensor's memory is still freed.
//
// Before torch 2.10 the last such reference also frees the storage's Python object, which takes the GIL. So
// none may be dropped under a lock.
class WeakStorage {
 public:
  WeakStorage() = default;
  explicit WeakStorage(const c10::TensorImpl& tensor)
      : pointer_(compat::storage_of(tensor).getWeakStorageImpl()) {}
  WeakStorage(const WeakStorage&) = default;
  WeakStorage(WeakStorage&&) = default;
  WeakStorage& operator=(WeakStorage other) {
    pointer_.swap(other.pointer_);
    return *this;
  }
  ~WeakStorage() {
    if (address() != nullptr) {
      check_no_lock("a reference to a storage died under a lock");
    }
  }

  // Only to be compared.
  const c10::StorageImpl* address() const { return pointer_._unsafe_get_target(); }
  bool expired() const { return pointer_.expired(); }
  // The result may turn out to be the last reference, whose deleter may be Python's.
  c10::Storage lock() const {
    check_no_lock("a storage was revived under a lock");
    return pointer_.lock();
  }

 private:
  c10::weak_intrusive_ptr<c10::StorageImpl> pointer_{c10::intrusive_ptr<c10::StorageImpl>()};
};

}  // namespace vprof
