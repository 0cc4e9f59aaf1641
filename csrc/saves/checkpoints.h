// What activation checkpoints hide from PyTorch's version check.
#pragma once

#include "saves/pool.h"

namespace vprof {

// A reentrant checkpoint runs its forward without autograd, so it saves none of the parameters that it uses.
// In backward it runs that forward again, and saves them then. If a parameter was written in between, the new
// save has the new version and the new values: nothing looks wrong, yet the gradient is that of a forward
// which never ran. At the time of the write there is no save to hit, and we cannot know which parameters the
// checkpoint will use. So while any such checkpoint is waiting for its backward, every parameter or buffer
// that is written gets a guard: a Save of our own, which belongs to no SavedVariable and collects the history
// of the writes. When a recomputation later saves that parameter, the new save takes over the guard's history
// and is checked against it at the read. Guards that no recomputation claims are dropped when no checkpoint
// waits.
extern std::atomic<bool> checkpoints_wait;  // written under the lock

// These need the lock.
VPROF_RARE void note_checkpoint_save(Save& save, const Save* recomputing);
VPROF_RARE void claim_guard(Save& save, const Save& recomputing);
VPROF_RARE void add_parameter_guard(const c10::TensorImpl& written, const TensorLayout& layout);

// These take the lock.
// A checkpoint that has no saved inputs of torch's own waits for as long as this lives.
std::shared_ptr<Save> make_waiting_save(Site* site);
VPROF_RARE void checkpoint_ended(std::optional<uint64_t> serial);  // of its save; none for all
void trim_parameter_guards();

// A non-reentrant checkpoint recomputes into new memory, and replays its writes there. These note and recall
// the storages in which such a write hit a save, until the pass ends. They need the lock.
using ReplayedStorages = std::unordered_map<const c10::StorageImpl*, WeakStorage>;
void note_replayed(const Save& save);
bool was_replayed(const c10::StorageImpl* storage);
[[nodiscard]] ReplayedStorages forget_replayed();  // to be dropped after the lock

}  // namespace vprof
