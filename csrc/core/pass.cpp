#include "core/pass.h"

#include "core/open_traces.h"

namespace vprof {

std::vector<std::shared_ptr<Pass>>& running_passes = *new std::vector<std::shared_ptr<Pass>>;

bool runs_alone(const Pass& pass) {
  g.lock.check_held();
  return std::ranges::all_of(running_passes,
                             [&](const auto& other) { return other->outcome == pass.outcome; });
}

Site* site_of_finishing_pass() {
  const int task = torch::autograd::get_current_graph_task_id();
  std::lock_guard lock(g.lock);
  const auto pass = std::ranges::find(running_passes, task, &Pass::task);
  const bool found =
      task != -1 && pass != running_passes.end() && (*pass)->call.thread != this_thread().number;
  return found ? (*pass)->call.site.get() : nullptr;
}

TraceSteps current_steps(const ThreadState& thread) {
  if (thread.pass != nullptr) {
    return thread.pass->outcome->steps;
  }
  TraceSteps steps;
  std::lock_guard lock(g.lock);
  for (const auto& trace : recorded_traces) {
    steps.emplace_back(trace, trace->step());
  }
  return steps;
}

}  // namespace vprof
