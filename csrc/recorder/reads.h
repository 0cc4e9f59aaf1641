// The moment at which backward reads a save, where conflicts and silent changes are decided.
#pragma once

#include "recorder/saves.h"

namespace vprof {

inline bool is_stale(const SavedVariable& saved) {
  const at::Tensor& data = compat::saved_data(saved);
  return data.defined() && !saved.has_hooks() &&
         compat::version_of(*data.unsafeGetTensorImpl()) != compat::saved_version(saved);
}

// What nearly every read is: of an intact save that nothing has touched. False if it is not, and then the two
// functions below must go around SavedVariable::unpack.
bool note_plain_read(ThreadState& thread, const SavedVariable& saved, Save* save);

// Before SavedVariable::unpack, which is about to raise if anything is found here. `save` may be null.
void before_read(ThreadState& thread, const SavedVariable& saved, Save* save);

// After it, with what backward will use.
void after_read(ThreadState& thread, const SavedVariable& saved, Save& save, const at::Tensor& result);

// `node` is null where the save is none of its own.
VPROF_RARE void keep_conflict(ThreadState& thread, Node* node, const SavedVariable& saved, bool raised);

}  // namespace vprof
