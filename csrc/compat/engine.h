// What the autograd engine and its Python bindings keep private: gradients that wait for their node, the
// `ctx` of a Function, and the hooks of a checkpoint.
#pragma once

#include <c10/util/FunctionRef.h>
#include <torch/csrc/autograd/engine.h>

#include "compat/torch.h"

namespace vprof::compat {

using torch::autograd::Engine;
using torch::autograd::InputBuffer;

// A gradient that the engine has been given and has not passed on yet.
struct WaitingGradient {
  NodePtr receiver;  // null for a result of autograd.grad
  uint32_t input;
  at::Tensor gradient;
  bool is_accumulated = false;  // the receiver has run, and this is its leaf's `.grad`
};

// It runs under the engine's locks, and may be given an undefined tensor.
using GradientTest = c10::function_ref<bool(const at::Tensor&)>;

// Makes the current streams wait until these have been computed, as the engine is about to.
void wait_for_gradients(const InputBuffer& inputs);

// Those of the task's waiting gradients that pass the test.
std::vector<WaitingGradient> gradients_waiting(Engine& engine, GraphTask& task, GradientTest is_wanted);

// Those `.grad` of the task's leaves that do. A leaf's node keeps its first gradient without a copy if it
// can. This walks the whole graph.
std::vector<WaitingGradient> gradients_accumulated(GraphTask& task, GradientTest is_wanted);

inline int64_t node_count(const GraphTask& task) {
  return std::ssize(task.nodes_in_graph_);
}

// The sequence number of the node that this thread made last.
uint64_t latest_node_number();

// Whether one of the last few nodes that led to the tensor, none of them older than `first`, has this name.
bool is_made_from(const at::Tensor& tensor, std::string_view name, uint64_t first);

// The one node of the task that gave a gradient to this input of `receiver` and another to a path that leads
// to `other`. Null where that is not certain.
Node* common_source(GraphTask& task, const Node* receiver, uint32_t input, const Node& other);

// The `ctx` of a Python Function's node, or null.
PyObject* python_context(Node& node);

// Whether the object is such a `ctx`. Needs the GIL.
bool is_context(PyObject* object);

// Whether it is that of a graph from torch.compile.
bool is_compiled_graph(PyObject* context);

// Whether the Function is one of torch's own, and keeps nothing of the program's on `ctx`. Needs the GIL.
bool is_torchs_function(PyObject* context);

// Whether this thread is in a method of that `ctx`, which calls the Function's backward, and not in a hook.
// Needs the GIL.
bool is_in_backward_of(const PyObject* context);

// Whether torch has generated the node from a formula, and it keeps no state between runs, as the recurrent
// layers' kernels do in their workspace.
bool can_run_twice(Node& node);

// The elements and the bytes of the gradients that the running pass needs of it.
std::pair<int64_t, int64_t> size_of_results(Node& node);

// Runs it as the engine does, but without its hooks. The gradients that the pass does not need are undefined.
std::vector<at::Tensor> run_node(Node& node, std::vector<at::Tensor> gradients);

// Makes both tensors have one `__dict__`, if `from` has any attribute. Returns false where it is of a
// subclass other than Parameter. Needs the GIL.
bool make_alike(const at::Tensor& from, const at::Tensor& to);

// The tensors that the innermost Python frame of this thread is calling the engine on. Needs the GIL.
std::vector<at::Tensor> roots_of_backward_call();

// The part that a save plays for a non-reentrant checkpoint.
struct CheckpointRole {
  PyObject* call =
      nullptr;  // in its forward: an object that belongs to this call alone, and outlives its saves
  bool recomputed = false;
};
CheckpointRole checkpoint_role(const SavedVariable& saved);

}  // namespace vprof::compat
