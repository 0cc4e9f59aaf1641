// A backward pass: one call of the autograd engine. A reentrant checkpoint nests one pass in another.
#pragma once

#include "core/tracker.h"

namespace vprof {

using TraceSteps = std::vector<std::pair<std::shared_ptr<Trace>, Step>>;

// What a top-level pass shares with the passes nested in it.
struct PassOutcome {
  TraceSteps steps;
  std::atomic<bool> conflicted{false};
  std::atomic<bool> explained{false};     // its error has evidence already
  std::atomic<bool> searched{false};      // names were looked for
  std::atomic<bool> has_reported{false};  // it has had its turn to report; see evidence/unreported.cpp
  std::atomic<bool> nan_seen{false};
  std::atomic<int64_t> gradient_looks_left{0};  // see evidence/shared_gradients.h
  std::atomic<const SavedVariable*> raised_at{nullptr};
  // With nan=True: whether a gradient was float16, and the largest of the scalar gradients with which the
  // pass began, or 0. A loss scaler's factor shows there.
  std::atomic<bool> half_precision{false};
  std::atomic<bool> past_scalars{false};
  std::atomic<double> loss_scale{0};
  // The last read. Under the lock, and kept only with nan=True.
  std::optional<Moment> last_saved;
  const Node* last_reader = nullptr;
  // The nodes of the last few leaves that were lent a gradient. Under the lock.
  std::vector<compat::NodePtr> borrowers;
};

struct Pass : std::enable_shared_from_this<Pass> {
  uint32_t id = 0;
  Moment call;
  const python::RawFrame* frame = nullptr;  // that made the call
  const Node* first_root = nullptr;
  uint64_t older_saves = 0;  // saves up to this serial number were made before it
  bool is_step = false;
  std::shared_ptr<Pass> outer;
  std::optional<Moment> checkpoint;  // the call of the reentrant checkpoint that started this pass
  std::shared_ptr<PassOutcome> outcome;
  Pass* previous_own = nullptr;
  // The engine's id for it, known once another thread has run one of its nodes. Under the lock.
  int task = -1;
};

// Notes the node that this thread is running, for as long as it runs.
class NodeScope {
 public:
  NodeScope(Running& running, Pass* pass, const GraphTask& task, Node* node)
      : running_(running),
        outer_(std::exchange(running, Running{pass, node, nullptr, 0, compat::keeps_graph(task), false, false,
                                              nullptr, nullptr, nullptr})) {}
  NodeScope(const NodeScope&) = delete;
  ~NodeScope() { running_ = outer_; }

 private:
  Running& running_;
  const Running outer_;
};

}  // namespace vprof
