// What it takes to do the work of SavedVariable::unpack with other values.
#pragma once

#include "compat/torch.h"

namespace vprof::compat {

// The node that made the tensor. Unlike grad_fn(), this does not bring a view's up to date with a write.
torch::autograd::Edge recorded_edge(const c10::TensorImpl& tensor);

// Where the gradient of an unhooked save goes. `recorded` is its tensor's edge from before any write. The
// edge is empty where it needs no gradient, and there is none where its node cannot be told.
std::optional<torch::autograd::Edge> edge_when_saved(const SavedVariable& saved, const NodePtr& saved_for,
                                                     torch::autograd::Edge recorded);

// Whether autograd keeps the tensor itself, and not an alias of one of the node's own outputs.
bool is_original(const SavedVariable& saved);

// A new tensor with these values and their version counter, whose gradient goes to the edge.
at::Tensor with_edge(const at::Tensor& values, torch::autograd::Edge edge);

// Whether it has a forward-mode gradient.
bool has_tangent(const c10::TensorImpl& tensor);

// Another reference to a tensor that autograd holds. That takes no GIL, as it cannot be the first beside the
// Python object's.
at::Tensor shared(const c10::TensorImpl& tensor);

// The values and indices of a sparse tensor. Empty for any other.
std::vector<at::Tensor> sparse_parts(const at::Tensor& tensor);

inline int64_t sparse_bytes(const at::Tensor& tensor) {
  int64_t bytes = 0;
  for (const at::Tensor& part : sparse_parts(tensor)) {
    bytes += static_cast<int64_t>(part.nbytes());
  }
  return bytes;
}

}  // namespace vprof::compat
