// All that depends on torch's version, and all access to its private members.
#pragma once

#include <ATen/core/Tensor.h>
#include <ATen/core/ivalue.h>
#include <pybind11/pybind11.h>
#include <torch/csrc/autograd/function.h>
#include <torch/csrc/autograd/graph_task.h>
#include <torch/csrc/autograd/saved_variable.h>

#include <optional>
#include <string>
#include <vector>

#include "compat/attributes.h"

namespace py = pybind11;

namespace vprof {

using torch::autograd::GraphTask;
using torch::autograd::Node;
using torch::autograd::SavedVariable;

namespace compat {

// shared_ptr<Node> in older releases, intrusive_ptr<Node> in newer.
using NodePtr = decltype(torch::autograd::Edge::function);

// An explicit instantiation may name a private member, and so hands out a pointer to it.
template <typename Tag, auto Member>
struct Expose {
  friend constexpr auto member(Tag) { return Member; }
};

#define VPROF_EXPOSE(Tag, pointer)     \
  struct Tag {                         \
    friend constexpr auto member(Tag); \
  };                                   \
  template struct Expose<Tag, pointer>

VPROF_EXPOSE(SavedData, &SavedVariable::data_);
VPROF_EXPOSE(SavedVersion, &SavedVariable::saved_version_);
VPROF_EXPOSE(SavedNothing, &SavedVariable::was_default_constructed_);
VPROF_EXPOSE(ForwardGradSlot, &SavedVariable::fw_grad_);
VPROF_EXPOSE(Counter, &c10::VariableVersion::version_counter_);
VPROF_EXPOSE(NodeMutex, &Node::mutex_);
VPROF_EXPOSE(SizesPolicy, &c10::TensorImpl::matches_policy);
VPROF_EXPOSE(TensorDevice, &c10::TensorImpl::device_opt_);
VPROF_EXPOSE(TensorMeta, &c10::TensorImpl::autograd_meta_);
VPROF_EXPOSE(TensorSizes, &c10::TensorImpl::sizes_and_strides_);
VPROF_EXPOSE(TensorOffset, &c10::TensorImpl::storage_offset_);
VPROF_EXPOSE(TensorElements, &c10::TensorImpl::numel_);
VPROF_EXPOSE(TensorStorage, &c10::TensorImpl::storage_);

inline const at::Tensor& saved_data(const SavedVariable& saved) {
  return saved.*member(SavedData{});
}

inline uint32_t saved_version(const SavedVariable& saved) {
  return saved.*member(SavedVersion{});
}

inline bool saved_nothing(const SavedVariable& saved) {
  return saved.*member(SavedNothing{});
}

template <typename Saved>
auto& forward_grad(Saved& saved) {
  return saved.*member(ForwardGradSlot{});
}

// In libstdc++ and libc++ alike, a shared_ptr is the pointer followed by its control block's.
template <typename T>
void* control_block(const std::shared_ptr<T>& pointer) {
  std::array<void*, 2> words;
  static_assert(sizeof(pointer) == sizeof(words));
  std::memcpy(words.data(), static_cast<const void*>(&pointer), sizeof(words));
  return words[1];
}

// A control block is polymorphic, so its first word tells what kind of deleter and allocator it has.
inline const void* type_of_control_block(const void* block) {
  return *static_cast<const void* const*>(block);
}

// The version counter that a tensor shares with its views. Null for an inference tensor.
VPROF_INLINE inline auto* counter_of(const c10::TensorImpl& tensor) {
  return (tensor.version_counter().*member(Counter{})).get();
}

VPROF_INLINE inline uint32_t version_of(const c10::TensorImpl& tensor) {
  const auto* counter = counter_of(tensor);
  return counter ? counter->version_.load(std::memory_order_relaxed) : 0;
}

// Whether a view, a detached tensor or a save has it too.
VPROF_INLINE inline bool shares_counter(const c10::TensorImpl& tensor) {
  return (tensor.version_counter().*member(Counter{})).use_count() > 1;
}

using WeakCounter = c10::weak_intrusive_ptr<
    std::remove_pointer_t<decltype(counter_of(std::declval<const c10::TensorImpl&>()))>>;

inline WeakCounter weak_counter(const c10::TensorImpl& tensor) {
  return WeakCounter(tensor.version_counter().*member(Counter{}));
}

// Unlike TensorImpl's accessors, these two never throw and never call Python.
inline std::optional<c10::Device> device_of(const c10::TensorImpl& tensor) {
  return tensor.*member(TensorDevice{});
}

inline const c10::Storage& storage_of(const c10::TensorImpl& tensor) {
  return tensor.*member(TensorStorage{});
}

// The strong and the weak count of an object. The strong references together count as one weak.
VPROF_INLINE inline std::pair<size_t, size_t> counts_of(const c10::intrusive_ptr_target& target) {
  auto borrowed =
      c10::intrusive_ptr<c10::intrusive_ptr_target>::reclaim(const_cast<c10::intrusive_ptr_target*>(&target));
  const std::pair<size_t, size_t> counts(borrowed.use_count(), borrowed.weak_use_count());
  borrowed.release();
  return counts;
}

inline bool has_weak_references(const c10::intrusive_ptr_target* target) {
  return target != nullptr && counts_of(*target).second > 1;
}

// Whether there is just one reference to the tensor, and none but the tensor's to its storage, not even weak.
inline bool is_unshared(const c10::TensorImpl& tensor) {
  auto only_one = [](const c10::intrusive_ptr_target* target) {
    return target != nullptr && counts_of(*target) == std::pair<size_t, size_t>(1, 1);
  };
  return only_one(&tensor) && only_one(storage_of(tensor).unsafeGetStorageImpl());
}

constexpr c10::DispatchKeySet kWrapperKeys({c10::DispatchKey::Python, c10::DispatchKey::Functionalize,
                                            c10::DispatchKey::FuncTorchBatched,
                                            c10::DispatchKey::FuncTorchGradWrapper,
                                            c10::DispatchKey::Batched});

// By value, because the method is not const in older releases.
inline uint64_t bits_of(c10::DispatchKeySet keys) {
  return keys.raw_repr();
}

inline bool wraps_another(const c10::TensorImpl& tensor) {
  return (bits_of(tensor.key_set()) & bits_of(kWrapperKeys)) != 0;
}

// False where sizes are symbolic, ragged or computed by Python.
inline bool has_plain_sizes(const c10::TensorImpl& tensor) {
  return !(tensor.*member(SizesPolicy{}))(c10::TensorImpl::SizesStridesPolicy::CustomSizes);
}

inline bool has_plain_strides(const c10::TensorImpl& tensor) {
  return !(tensor.*member(SizesPolicy{}))(c10::TensorImpl::SizesStridesPolicy::CustomStrides);
}

// These three need plain strides, and so spare the accessors' tests.
inline const c10::impl::SizesAndStrides& sizes_and_strides_of(const c10::TensorImpl& tensor) {
  return tensor.*member(TensorSizes{});
}

inline int64_t offset_of(const c10::TensorImpl& tensor) {
  return tensor.*member(TensorOffset{});
}

inline int64_t bytes_in(const c10::TensorImpl& tensor) {
  return tensor.*member(TensorElements{}) * static_cast<int64_t>(tensor.dtype().itemsize());
}

inline bool is_differentiable_view(const c10::TensorImpl& tensor) {
  const auto* meta = static_cast<const torch::autograd::AutogradMeta*>((tensor.*member(TensorMeta{})).get());
  return meta != nullptr && meta->is_view_;
}

using ViewMeta = torch::autograd::DifferentiableViewMeta;

// The record of a view that autograd will not let be written in place, or null.
inline const ViewMeta* protected_view(const c10::TensorImpl& tensor) {
  const auto* view =
      is_differentiable_view(tensor) ? static_cast<ViewMeta*>(tensor.autograd_meta()) : nullptr;
  const bool is_protected =
      view && view->has_bw_view() && view->get_creation_meta() != torch::autograd::CreationMeta::DEFAULT;
  return is_protected ? view : nullptr;
}

// Set only on a leaf.
inline bool was_told_to_require_grad(const c10::TensorImpl& tensor) {
  const auto* meta = static_cast<const torch::autograd::AutogradMeta*>((tensor.*member(TensorMeta{})).get());
  return meta != nullptr && meta->requires_grad_;
}

// Another reference to a tensor that is alive.
inline at::Tensor borrow(const c10::TensorImpl& tensor) {
  using Pointer = c10::intrusive_ptr<c10::TensorImpl, c10::UndefinedTensorImpl>;
  return at::Tensor(Pointer::reclaim_copy(const_cast<c10::TensorImpl*>(&tensor)));
}

// The node that adds a gradient to a leaf's `.grad`, and that leaf. Undefined for any other node.
extern const std::type_info& accumulator_type;
at::Tensor accumulated_leaf(Node& node);

// The engine does not say which backward call a task belongs to, but both have the same first root.
inline const Node* first_root(const GraphTask& task) {
  return task.graph_roots_.empty() ? nullptr : task.graph_roots_[0];
}

inline bool keeps_graph(const GraphTask& task) {
  return task.keep_graph_;
}

// The nodes that a task runs, each with whether it is still waiting for a gradient and so has not run yet.
std::vector<std::pair<Node*, bool>> nodes_of(GraphTask& task);

// True while torch.compile or torch.export runs the program on fake tensors to trace it.
bool is_tracing();

// Calls `visit` with the name of each direct submodule. Needs the GIL, and runs no Python code.
void for_each_submodule(PyObject* module, const std::function<void(const char*, PyObject*)>& visit);

// Whether the module has a submodule, a parameter or a buffer. Needs the GIL, and runs no Python code.
bool has_members(PyObject* module);

VPROF_RARE bool views_trained_leaf(const torch::autograd::AutogradMeta& view);

// Whether the tensor, or the one that it is a view of, is a leaf that requires grad.
VPROF_INLINE inline bool is_trained_leaf(const c10::TensorImpl& tensor) {
  const auto* meta = static_cast<const torch::autograd::AutogradMeta*>((tensor.*member(TensorMeta{})).get());
  return meta != nullptr && (meta->requires_grad_ || (meta->is_view_ && views_trained_leaf(*meta)));
}

// A hook on a node, which compiled autograd is to pass over. The method is const in newer releases.
template <typename Method>
struct Hook;

template <typename Base, typename Arguments>
struct Hook<void (Base::*)(Arguments) const> : Base {
  void compiled_args(Arguments) const override {}
};

template <typename Base, typename Arguments>
struct Hook<void (Base::*)(Arguments)> : Base {
  void compiled_args(Arguments) override {}
};

struct OwnPreHook : Hook<decltype(&torch::autograd::FunctionPreHook::compiled_args)> {};
struct OwnPostHook : Hook<decltype(&torch::autograd::FunctionPostHook::compiled_args)> {};

inline bool is_own(const std::unique_ptr<torch::autograd::FunctionPostHook>& hook) {
  return dynamic_cast<OwnPostHook*>(hook.get()) != nullptr;
}

// An in-place operation on a view wraps its node in CopySlices.
extern const std::type_info& copy_slices_type;
Node& unwrapped(Node& node);

// While this is set, the unpack hook only notes which save it was asked for.
extern thread_local std::vector<const SavedVariable*>* listing;

// Visits the saves of a node that PyTorch version-checks, and all those of a Python Function. Needs the GIL.
// Skips a node that is running on another thread.
void for_each_save(Node& node, const std::function<void(const SavedVariable&)>& visit);

// The node as Python sees it, which for a Function is its `ctx`. None where it has no such form. Needs the
// GIL.
py::object python_object_of(Node& node);

// The position of a save among the `saved_tensors` of a Python Function. Needs the GIL.
std::optional<size_t> index_of_save(Node& node, const SavedVariable& saved);

// False for a Python Function whose backward never names its saved tensors. Needs the GIL.
bool reads_its_saves(Node& node);

// The node's name for one of its saves, such as "self" or "weight". Needs the GIL.
std::optional<std::string> role_of(Node& node, const SavedVariable& saved);

// Before 2.10, a tensor that Python has dropped owns its Python object, and must not die while that is held.
bool is_kept_only_by_torch(PyObject* tensor);

// Whether a node such as batch norm's was made in training mode, where it says. Needs the GIL.
std::optional<bool> was_training(Node& node);

// Whether this output of a Python Function's node goes straight into the `.grad` of a leaf.
bool is_functions_leaf_gradient(Node& node, size_t output);

// For such an output, the attributes that the program has set on the leaf and that hold a tensor of its size.
// Needs the GIL.
std::vector<std::string> tensor_attributes_of_leaf(Node& node, size_t output);

// Those in an operator's argument.
template <typename Visit>
void for_each_tensor(const c10::IValue& value, const Visit& visit) {
  if (value.isTensor() && value.toTensor().defined()) {
    visit(value.toTensor());
  } else if (value.isList()) {
    for (const c10::IValue& item : value.toListRef()) {
      for_each_tensor(item, visit);
    }
  }
}

// This process's rank in the ProcessGroup that a c10d operator was given.
int group_rank(const c10::IValue& group);
// The address of that ProcessGroup, and of the one inside a Python object. They are only to be compared.
const void* group_address(const c10::IValue& group);
const void* group_address(py::handle group);

// The tensor inside a Python object, or null. Needs the GIL.
const at::Tensor* tensor_of(PyObject* object);
// The reverse.
py::object object_of(const at::Tensor& tensor);

}  // namespace compat
}  // namespace vprof
