#include "events/on_function.h"

namespace vprof {
namespace {

void log_pass(const Locked& lock, EventKind kind, const Pass& pass, uint64_t time, uint8_t flags) {
  if (Trace* trace = tracker.event_trace(lock)) {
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
  tracker.traces().open_files(true);
  tracker.values().writer_search.check(thread);
  if (thread.python != nullptr) {
    thread.python->on_nested_pass(roots, gradients);
  }
  auto pass = std::make_shared<Pass>();
  pass->call = {.site = current_site(thread), .thread = thread.number, .time = thread.clock.now()};
  pass->frame = top_frame(thread);
  pass->first_root = roots[0].function.get();
  pass->older_saves = tracker.last_serial;
  pass->is_step = torch::autograd::get_current_graph_task_id() == -1 && !compat::is_tracing();
  if (thread.pass != nullptr) {
    pass->outer = thread.pass->shared_from_this();
    pass->checkpoint = thread.checkpoint ? std::optional(thread.checkpoint->moment()) : std::nullopt;
  }
  if (pass->is_step) {
    tracker.values().budget.begin_step();
  }
  pass->outcome = pass->outer ? pass->outer->outcome : std::make_shared<PassOutcome>();
  const Locked lock;
  if (!pass->outer) {
    for (const auto& trace : tracker.traces().all(lock)) {
      pass->outcome->steps.emplace_back(trace, trace->step());
      if (pass->is_step) {
        trace->begin_pass();
      }
    }
  }
  if (pass->is_step && !pass->outer) {
    tracker.values().replicas.begin_pass(lock);
  }
  log_pass(lock, EventKind::Backward, *pass, pass->call.time, 0);
  tracker.traces().add_pass(lock, pass);
  pass->previous_own = std::exchange(thread.own_pass, pass.get());
  return pass;
}

void end_pass(Pass& pass, bool raised) {
  this_thread().own_pass = pass.previous_own;
  const uint64_t time = this_thread().clock.now();
  {
    Checkpoints::Replayed dropped;
    std::vector<compat::NodePtr> borrowers;
    const Locked lock;
    if (!tracker.traces().remove_pass(lock, pass)) {
      dropped = tracker.saves().checkpoints.forget_replayed(lock);
    }
    log_pass(lock, EventKind::BackwardEnd, pass, time, raised ? kRaised : 0);
    if (pass.outer) {
      return;
    }
    borrowers.swap(pass.outcome->borrowers);
    if (pass.is_step) {
      tracker.values().budget.end_step(lock);
      tracker.origins().last_writes.end_step(lock);
      tracker.origins().collectives.note_pass(lock, pass.call.time);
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
  tracker.saves().checkpoints.trim_watches();
  if (pass.is_step) {
    shielded([&] { tracker.values().replicas.end_pass(pass, raised); });
  }
  tracker.values().collect_results(/*wait=*/options().strict && pass.is_step && !raised);
  if (pass.is_step) {
    tracker.values().writer_search.end_step();
    tracker.values().audits.end_step();
  }
  tracker.traces().flush(raised ? Urgency::High : Urgency::Routine);
}

}  // namespace vprof
