// The live saves: a pooled record for each SavedVariable made while recording, and two indexes of them.
#pragma once

#include "saves/storage_index.h"

namespace vprof {

// Under the lock. Both are needed: `p.data` shares p's storage but not its version counter, and after
// `p.data = new`, p has its old counter and another storage.
inline constinit StorageIndex saves_by_storage;
inline constinit SaveIndex<void> saves_by_counter;

// These need the lock.
Save& allocate_save();
Save& newest_save();
void unlink(Save& save);  // from both indexes
// Unlinks the save and drops its history. It may let go of the lock for a moment.
void retire_save(Save& save);
void set_history(Save& save, std::shared_ptr<OverwriteHistory> history);
SaveExtras& extras_of(Save& save);
void pin_storage(Save& save, const c10::TensorImpl& tensor);

// Takes the lock.
std::shared_ptr<OverwriteHistory> history_of(const Save& save);

// A save that belongs to no SavedVariable, for values that backward will use all the same: the tensors inside
// a wrapper, those kept on a Function's `ctx`, and a shared gradient. Writes are followed as for any save,
// but no version is checked and no event is logged. The tensor may be null. It takes the lock, and so does
// its death.
std::shared_ptr<Save> make_standalone_save(const c10::TensorImpl* tensor, Site* site);

// Returns a save to the pool. Takes the lock.
void discard(Save& save);

template <size_t Lines>
void prefetch_save(const Save* save) {
#pragma GCC unroll 8
  for (size_t line = 0; line < Lines; ++line) {
    __builtin_prefetch(reinterpret_cast<const void*>(reinterpret_cast<uintptr_t>(save) + 64 * line), 1);
  }
}

// Whether PyTorch's version check will refuse this save.
inline bool is_stale(const SavedVariable& saved) {
  const at::Tensor& data = compat::saved_data(saved);
  return data.defined() && !saved.has_hooks() &&
         compat::version_of(*data.unsafeGetTensorImpl()) != compat::saved_version(saved);
}

}  // namespace vprof
