#include "events/on_backward.h"

#include "core/open_traces.h"
#include "events/on_function.h"
#include "evidence/pending.h"
#include "evidence/unreported.h"
#include "origins/sites.h"
#include "saves/audit.h"
#include "saves/checkpoints.h"
#include "saves/writer_search.h"

namespace vprof {
namespace {

std::atomic<uint32_t> last_pass_id{0};

// Needs the lock.
void log_pass(Trace* trace, EventKind kind, const Pass& pass, uint64_t time, uint8_t flags) {
  if (trace != nullptr) {
    trace->append({.time = time,
                   .site = trace->id_of(pass.call.site.get()),
                   .aux = pass.call.thread,
                   .kind = kind,
                   .flags = static_cast<uint8_t>(flags | (pass.is_step ? 0 : kNested))});
  }
}

}  // namespace

std::shared_ptr<Pass> begin_pass(const torch::autograd::edge_list& roots,
                                 const std::vector<at::Tensor>& gradients) {
  ThreadState& thread = this_thread();
  if (thread.depth > 0 || roots.empty()) {
    return nullptr;
  }
  open_files(true);
  check_watched_saves(thread);
  if (thread.python != nullptr) {
    thread.python->on_nested_pass(roots, gradients);
  }
  auto pass = std::make_shared<Pass>();
  pass->id = ++last_pass_id;
  pass->call = {.site = current_site(thread), .thread = thread.number, .time = thread.clock.now()};
  pass->frame = top_frame(thread);
  pass->first_root = roots[0].function.get();
  pass->older_saves = g.last_serial;
  pass->is_step = torch::autograd::get_current_graph_task_id() == -1 && !compat::is_tracing();
  if (thread.pass != nullptr) {
    pass->outer = thread.pass->shared_from_this();
    pass->checkpoint = thread.checkpoint ? std::optional(thread.checkpoint->moment()) : std::nullopt;
  }
  if (pass->is_step) {
    copy_policy.note_step();
  }
  pass->outcome = pass->outer ? pass->outer->outcome : std::make_shared<PassOutcome>();
  std::lock_guard lock(g.lock);
  if (!pass->outer) {
    for (const auto& trace : recorded_traces) {
      pass->outcome->steps.emplace_back(trace, trace->step());
      if (pass->is_step) {
        trace->begin_pass();
      }
    }
  }
  log_pass(g.event_trace, EventKind::Backward, *pass, pass->call.time, 0);
  running_passes.push_back(pass);
  pass->previous_own = std::exchange(thread.own_pass, pass.get());
  return pass;
}

void end_pass(Pass& pass, bool raised) {
  this_thread().own_pass = pass.previous_own;
  const uint64_t time = this_thread().clock.now();
  {
    ReplayedStorages dropped;
    std::lock_guard lock(g.lock);
    std::erase_if(running_passes, [&](const auto& running) { return running.get() == &pass; });
    if (running_passes.empty()) {
      dropped = forget_replayed();
    }
    log_pass(g.event_trace, EventKind::BackwardEnd, pass, time, raised ? kRaised : 0);
    if (pass.outer) {
      return;
    }
    if (pass.is_step) {
      copy_policy.end_step();
    }
    for (const auto& [trace, step] : pass.outcome->steps) {
      if (pass.is_step) {
        trace->end_pass();
      }
      if (raised) {
        trace->counters().failed = trace->elapsed(time);
      }
    }
  }
  trim_parameter_guards();
  collect_comparisons(/*wait=*/strict && pass.is_step && !raised);
  if (pass.is_step) {
    end_audit_step();
  }
  flush_traces(raised ? Urgency::High : Urgency::Routine);
}

std::shared_ptr<Pass> borrow_pass(const GraphTask& task) {
  std::lock_guard lock(g.lock);
  for (auto pass = running_passes.rbegin(); pass != running_passes.rend(); ++pass) {
    if ((*pass)->first_root == compat::first_root(task)) {
      (*pass)->task = torch::autograd::get_current_graph_task_id();
      this_thread().runs_for_others = true;
      return *pass;
    }
  }
  return nullptr;
}

}  // namespace vprof
