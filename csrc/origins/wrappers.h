// Subclasses such as DTensor have no memory of their own. Their values lie in inner tensors, which the
// kernels write to, and which `__tensor_flatten__` names.
#pragma once

#include "core/tensor_layout.h"

namespace vprof {

// The plain tensors that hold this one's values: itself, or those inside a wrapper. Empty where they are out
// of reach. May take the GIL. It clears `is_whole` where a wrapper has tensors that are not known to be
// parts.
c10::SmallVector<at::Tensor, 2> plain_parts(const at::Tensor& tensor, bool* is_whole = nullptr);

}  // namespace vprof
