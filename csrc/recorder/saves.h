// The live saves: one record for each SavedVariable made while recording.
#pragma once

#include "recorder/storage_index.h"

namespace vprof {

// Under the lock. `.data` shares a storage but no counter, and `p.data = new` the reverse.
inline constinit StorageIndex saves_by_storage;
inline constinit SaveIndex<void> saves_by_counter;

// These need the lock.
Save& allocate_save();
void unlink(Save& save);
const std::shared_ptr<Damage>& damage_of(Save& save);
SaveExtras& extras_of(Save& save);
void pin_storage(Save& save, const c10::TensorImpl& tensor);

// Returns a save to the pool. Takes the lock.
void discard(Save& save);

// Null for a save that was made while not recording.
Save* save_of(const SavedVariable& saved);

// Call before the SavedVariable is constructed.
inline void prefetch_for_save(const c10::TensorImpl& tensor) {
  saves_by_storage.prefetch(compat::storage_of(tensor).unsafeGetStorageImpl());
  saves_by_counter.prefetch(compat::counter_of(tensor));
  prefetch_name(tensor);
}

void on_save(SavedVariable& saved, const c10::TensorImpl& tensor);
// Hooks are about to be registered on an existing save, which may then let go of its tensor.
void on_late_hooks(SavedVariable& saved);
void on_release(SavedVariable& saved);

}  // namespace vprof
