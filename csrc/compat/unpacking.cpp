#include "compat/unpacking.h"

#include <ATen/SparseCsrTensorImpl.h>
#include <ATen/SparseTensorImpl.h>

namespace vprof::compat {

using torch::autograd::AutogradMeta;
using torch::autograd::Edge;

VPROF_EXPOSE(SavedOriginal, &SavedVariable::saved_original_);
VPROF_EXPOSE(SavedLeaf, &SavedVariable::is_leaf_);
VPROF_EXPOSE(SavedOutputNumber, &SavedVariable::output_nr_);
VPROF_EXPOSE(SavedInPlaceOnView, &SavedVariable::is_inplace_on_view_);
VPROF_EXPOSE(SavedWeakNode, &SavedVariable::weak_grad_fn_);

namespace {

const AutogradMeta* autograd_meta_of(const c10::TensorImpl& tensor) {
  return static_cast<const AutogradMeta*>(tensor.autograd_meta());
}

}  // namespace

Edge recorded_edge(const c10::TensorImpl& tensor) {
  const AutogradMeta* meta = autograd_meta_of(tensor);
  return meta != nullptr && meta->grad_fn_ ? Edge(meta->grad_fn_, meta->output_nr_) : Edge();
}

std::optional<Edge> edge_when_saved(const SavedVariable& saved, const NodePtr& saved_for, Edge recorded) {
  if (!(saved.*member(SavedOriginal{}))) {  // an output of the node itself
    NodePtr node = saved.*member(SavedInPlaceOnView{}) ? (saved.*member(SavedWeakNode{})).lock() : nullptr;
    node = node ? node : saved_for;
    return node ? std::optional(Edge(node, saved.*member(SavedOutputNumber{}))) : std::nullopt;
  }
  if (!(saved.*member(SavedLeaf{}))) {  // it has no edge left after detach_()
    return recorded.function ? std::optional(std::move(recorded)) : std::nullopt;
  }
  const at::Tensor& data = saved_data(saved);
  const AutogradMeta* meta = autograd_meta_of(*data.unsafeGetTensorImpl());
  const bool accumulates = meta != nullptr && meta->requires_grad_ && !meta->grad_fn_;
  return accumulates ? Edge(torch::autograd::impl::grad_accumulator(data), 0) : Edge();
}

bool is_original(const SavedVariable& saved) {
  return saved.*member(SavedOriginal{});
}

at::Tensor with_edge(const at::Tensor& values, Edge edge) {
  at::Tensor result(values.unsafeGetTensorImpl()->shallow_copy_and_detach(
      values.unsafeGetTensorImpl()->version_counter(), /*allow_tensor_metadata_change=*/true));
  if (edge.function) {
    torch::autograd::impl::set_gradient_edge(result, std::move(edge));
  }
  return result;
}

bool has_tangent(const c10::TensorImpl& tensor) {
  const AutogradMeta* meta = autograd_meta_of(tensor);
  return meta != nullptr && meta->fw_grad_ && !meta->fw_grad_->empty();
}

at::Tensor shared(const c10::TensorImpl& tensor) {
  using Pointer = c10::intrusive_ptr<c10::TensorImpl, c10::UndefinedTensorImpl>;
  return at::Tensor(Pointer::reclaim_copy(const_cast<c10::TensorImpl*>(&tensor)));
}

std::vector<at::Tensor> sparse_parts(const at::Tensor& tensor) {
  const c10::TensorImpl* impl = tensor.unsafeGetTensorImpl();
  if (wraps_another(*impl)) {
    return {};
  }
  if (impl->is_sparse()) {
    const auto& coordinates = static_cast<const at::SparseTensorImpl&>(*impl);
    return {coordinates.values(), coordinates.indices()};
  }
  if (impl->is_sparse_compressed()) {
    const auto& compressed = static_cast<const at::SparseCsrTensorImpl&>(*impl);
    return {compressed.values(), compressed.compressed_indices(), compressed.plain_indices()};
  }
  return {};
}

}  // namespace vprof::compat
