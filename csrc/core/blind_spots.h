// What the recorder knows that it could not check. A trace has one record for each reason, with the first
// place where it arose and a count. docs/limits.md says what each means.
#pragma once

#include "core/pass.h"

namespace vprof {

enum class BlindSpot {
  CopyBudget,
  NotAudited,
  AuditBudget,
  GraphCapture,
  OpaqueTensor,
  DataReplaced,
  RefilledStorage,
  TransferInFlight,
  Recomputation,
  NestedBackward,
  ContextTensor,
  SavedBeforeRecording,
  CompiledGraph,
  FreedStorage,
  CaughtError,
  ForeignMemory,
  CrowdedGradient,
};

// These take the lock. The site may be null. The first is for the traces that are being recorded now.
VPROF_RARE void note_blind_spot(BlindSpot reason, const Site* site);
VPROF_RARE void note_blind_spot(BlindSpot reason, const Site* site, const TraceSteps& traces);
// These are for a caller that holds the lock.
VPROF_RARE void add_blind_spot(Trace& trace, BlindSpot reason, const Site* site);
VPROF_RARE void withdraw_blind_spot(Trace& trace, BlindSpot reason);

}  // namespace vprof
