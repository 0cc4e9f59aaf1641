// A write to a gradient that another branch has yet to use.
//
// An addition's backward hands one tensor to both of its branches, and a view's hands on a view of it.
// PyTorch's own nodes never write to their gradient, but a Function's backward or a hook can, and then the
// other branch gets the result. So while such Python code runs, each gradient that the engine holds for
// another node in the same memory is watched, and is checked when the code has
// returned. On audited steps that goes for a leaf's `.grad` too, which may be such a view, or a buffer that a
// Function has lent it and still keeps.
//
// The engine adds a gradient in place only into a tensor that nobody else holds. So the check runs in a hook
// after the node, and lets go of everything before the engine passes the node's results on. That hook
// cannot be added beside another thread's pass, and the check then follows the engine.
//
// To find those gradients takes a look at all that wait, and after a `stack` of thousands that would take
// quadratic time. So these searches have a budget. Without one, the node's own gradient is followed instead,
// and the search is made only if that has been written to.
#pragma once

#include "evidence/checks.h"

namespace vprof {

class SharedGradients {
 public:
  // Before the thread's node runs on these gradients.
  SharedGradients(ThreadState& thread, compat::Engine& engine, GraphTask& task,
                  const std::vector<at::Tensor>& inputs);
  bool watches_any() const { return !watched_.empty(); }
  bool wants_results() const { return !leaves_.empty(); }
  // Right after a Function's backward.
  void note_results(const std::vector<at::Tensor>& results);
  // The node runs a pass of its own, which may rightly add to a leaf's `.grad`.
  void release_leaves();
  // After the node. A second call does nothing.
  void check(bool results_are_out);

 private:
  struct Watched {
    compat::WaitingGradient waiting;
    bool is_own;        // the running node's, and `waiting` has only the gradient
    at::Tensor values;  // the gradient itself, or a tensor inside a wrapper
    std::shared_ptr<Save> save;
    bool is_lent;
  };

  std::optional<std::vector<compat::WaitingGradient>> search(std::span<const at::Tensor> own, bool is_needed);
  void watch(const compat::WaitingGradient& waiting, bool is_own, bool is_lent = false);
  void watch_lent();
  void check(Watched& watched, bool results_are_out);

  ThreadState& thread_;
  compat::Engine& engine_;
  GraphTask& task_;
  bool with_leaves_ = false;
  std::vector<Watched> watched_;
  std::vector<std::pair<size_t, compat::NodePtr>> leaves_;  // on an audited step, by the Function's result
};

}  // namespace vprof
