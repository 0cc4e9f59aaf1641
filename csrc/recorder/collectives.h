// gloo finishes a collective on a thread of its own, which has no stack. Its writes belong to the call.
#pragma once

#include "recorder/state.h"

namespace vprof {

void note_collective(const c10::TensorImpl& output, const Moment& call);

// On one of gloo's threads, gives `write` the site and operator of the collective that has this output.
void charge_to_collective(const c10::StorageImpl* storage, Moment& write);

}  // namespace vprof
