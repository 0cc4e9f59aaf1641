// deep=True: a hash of a save's values, which shows a change that no hook saw.
#pragma once

#include "saves/pool.h"

namespace vprof {

// The hash is a tensor on the values' device. Undefined where they cannot be read now, which is counted
// as unchecked or as a blind spot at `site`.
at::Tensor fingerprint(const TensorLayout& layout, const c10::Storage& storage, const Site* site);

// Takes the lock.
VPROF_RARE void add_fingerprint(Save& save, const c10::TensorImpl& tensor);

}  // namespace vprof
