// What activation checkpoints hide from PyTorch's version check.
#pragma once

#include "recorder/saves.h"

namespace vprof {

// A reentrant checkpoint saves no parameter in forward, and recomputes with whatever values it finds later.
// So while one is waiting, a parameter or buffer that is written gets a shadow: a save of our own. A save
// that the recomputation then makes of that parameter takes over the shadow's evidence.
extern std::atomic<bool> checkpoints_wait;  // written under the lock

// These need the lock.
VPROF_RARE void note_checkpoint_save(Save& save, const Save* recomputing);
VPROF_RARE void add_shadow(const c10::TensorImpl& written, const TensorLayout& layout);

// These take the lock.
VPROF_RARE void checkpoint_ended(std::optional<uint64_t> serial);  // of its save; none for all
void trim_shadows();

// A non-reentrant checkpoint recomputes into new memory, and replays its writes there. These note and recall
// the storages in which such a write hit a save, until the pass ends. They need the lock.
void note_replayed(const Save& save);
bool was_replayed(const c10::StorageImpl* storage);
void forget_replayed();

}  // namespace vprof
