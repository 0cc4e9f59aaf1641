// A checkpoint that recomputed something else. saves/recomputation.h says how the two runs are matched.
#pragma once

#include "saves/recomputation.h"

namespace vprof {

// Backward is about to use `result` in place of this save. All of these may take the GIL.
VPROF_RARE void check_recomputed(ThreadState& thread, const std::shared_ptr<CheckpointedSave>& save,
                                 const at::Tensor& result);

// Fetching a save has raised, after the recomputation had made this many.
VPROF_RARE void explain_failed_recomputation(ThreadState& thread, Checkpoint& checkpoint,
                                             size_t recomputed_saves);

}  // namespace vprof
