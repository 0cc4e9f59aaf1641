// Custom Functions and hooks: the Python code that runs as part of a graph, and keeps what autograd does not
// know.
#pragma once

#include "events/events.h"
#include "events/on_repair.h"
#include "evidence/shared_gradients.h"

namespace vprof {

struct FunctionCall;

// A Function's forward has returned these outputs. It has no node where they need no gradient. Needs the GIL
// if the node is Python's.
void on_function_forward(Node* node, const std::vector<std::optional<at::Tensor>>& outputs);

inline bool runs_python(Node& node) {
  return &typeid(node) == tracker.python_node_type.load(std::memory_order_relaxed) ||
         !node.tensor_pre_hooks().empty() || !node.pre_hooks().empty() ||
         (node.num_outputs() != 0 && !std::ranges::all_of(node.post_hooks(), compat::is_own));
}

// Goes around the thread's node, where runs_python() holds for it.
class PythonNodeRun {
 public:
  PythonNodeRun(ThreadState& thread, compat::Engine& engine, GraphTask& task,
                const std::vector<at::Tensor>& inputs);
  // From hooks on the node, in this order. The second throws PyTorch's error for a conflict whose repair has
  // failed.
  void before_backward(const std::vector<at::Tensor>& gradients);
  std::vector<at::Tensor> after_backward(std::vector<at::Tensor> results);
  void after_hooks() { shared_.check(/*results_are_out=*/false); }
  // Not called where the node raises.
  void finish();

  // The node is calling the engine, on these gradients.
  void on_nested_pass(const torch::autograd::edge_list& roots, const std::vector<at::Tensor>& gradients);

 private:
  ThreadState& thread_;
  PyObject* const context_;
  std::shared_ptr<FunctionCall> call_;
  SharedGradients shared_;
  std::optional<Restoration> restoration_;
  std::vector<const c10::StorageImpl*> input_storages_;  // only ever compared
  bool restores_ = false;
  bool has_nested_ = false;
};

}  // namespace vprof
