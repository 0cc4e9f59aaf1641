// Audits see by value what no hook sees.
//
// numpy, a Triton kernel and FSDP's refill change a save without an operator on its storage, and a checkpoint
// can recompute something else without any write at all. Such bugs come back at every step, so it is enough
// to look on some steps: the first few, then ever more rarely, and again whenever a new line saves something.
// On those steps each save keeps a Sample, which is compared when backward reads it. The gaps between audits
// are Fibonacci numbers, up to a prime. Powers of two would meet the same phase of a GAN or of gradient
// accumulation every time.
//
// A step here lasts from the end of one top-level backward pass to the end of the next.
#pragma once

#include "saves/sample.h"
#include "saves/save.h"

namespace vprof {

// All of these take the lock.
void restart_audits();
void set_longest_audit_gap(uint64_t steps);
void end_audit_step();

// The site saves something for the first time. If no site like it ever has, this step and the next are
// audited.
VPROF_RARE void note_path(Site& site);

// Whether this step is audited. It is not unless g.auditing is set.
bool is_audited();

// A sample of a plain tensor on an audited step. Null where there is to be none, which is then noted as a
// blind spot.
std::shared_ptr<Sample> audit_sample(const c10::TensorImpl& tensor, const Site* site);

// Gives the save its sample, if the step is audited or the save is watched for its writer. May take the GIL.
VPROF_RARE void audit_save(Save& save, const c10::TensorImpl& tensor);

// The last write to a parameter outside backward, which is kept on audited steps only. These need the lock.
void note_update(Site* site, Op* op, uint64_t time);
std::optional<Moment> update_since(uint64_t time);

}  // namespace vprof
