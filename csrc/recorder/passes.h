// Backward passes, and the node that a thread is running for one.
#pragma once

#include <torch/csrc/autograd/graph_task.h>

#include "recorder/state.h"

namespace vprof {

using torch::autograd::GraphTask;
using TraceSteps = std::vector<std::pair<std::shared_ptr<Trace>, Step>>;

// What a top-level pass shares with the passes nested in it.
struct PassOutcome {
  TraceSteps steps;
  std::atomic<bool> conflicted{false};
  std::atomic<bool> explained{false};  // its error has evidence already
  std::atomic<bool> searched{false};   // names were looked for
  std::atomic<bool> scaled{false};     // it started at a GradScaler
  std::atomic<bool> nan_seen{false};
  std::atomic<const SavedVariable*> raised_at{nullptr};
  // The last read. Under the lock, and kept only with nan=True.
  std::optional<Moment> last_saved;
  const Node* last_reader = nullptr;
};

struct Pass : std::enable_shared_from_this<Pass> {
  uint64_t id = 0;
  Moment call;
  const Node* first_root = nullptr;
  uint64_t older_saves = 0;  // saves up to this serial number were made before it
  bool is_step = false;
  std::shared_ptr<Pass> outer;
  std::optional<Moment> checkpoint;  // the call of the reentrant checkpoint that started this pass
  std::shared_ptr<PassOutcome> outcome;
  Pass* previous_own = nullptr;
};

// Null where the pass cannot be followed.
std::shared_ptr<Pass> begin_pass(const torch::autograd::edge_list& roots);
void end_pass(Pass& pass, bool raised);

// The traces that the running pass reports to, with its step in each.
TraceSteps current_steps(const ThreadState& thread);

// Marks this thread as running a node.
class NodeScope {
 public:
  NodeScope(ThreadState& thread, const GraphTask& task, Node* node)
      : thread_(thread),
        pass_(thread.pass),
        node_(thread.node),
        keep_graph_(thread.keep_graph),
        checkpoint_(thread.checkpoint),
        unpacking_(thread.unpacking) {
    const Node* root = task.graph_roots_.empty() ? nullptr : task.graph_roots_[0];
    const bool own = thread.own_pass != nullptr && thread.own_pass->first_root == root;
    thread.pass = own ? thread.own_pass : borrow(root);
    thread.node = node;
    thread.keep_graph = task.keep_graph_;
    thread.checkpoint = nullptr;
    thread.unpacking = 0;
  }
  NodeScope(const NodeScope&) = delete;
  ~NodeScope() {
    thread_.pass = pass_;
    thread_.node = node_;
    thread_.keep_graph = keep_graph_;
    thread_.checkpoint = checkpoint_;
    thread_.unpacking = unpacking_;
  }

 private:
  // A device's thread may still be in a node when the backward call has already raised.
  [[gnu::noinline]] Pass* borrow(const Node* root);

  ThreadState& thread_;
  Pass* const pass_;
  Node* const node_;
  const bool keep_graph_;
  const Save* const checkpoint_;
  const int unpacking_;
  std::shared_ptr<Pass> borrowed_;
};

}  // namespace vprof
