#include "core/traces.h"

#include "core/python_calls.h"

namespace vprof {
namespace {

constexpr const char* kReasons[] = {
    "copy_budget",      "not_audited",      "audit_budget",     "graph_capture",
    "opaque_tensor",    "data_replaced",    "refilled_storage", "transfer_in_flight",
    "recomputation",    "nested_backward",  "context_tensor",   "saved_before_recording",
    "compiled_graph",   "freed_storage",    "caught_error",     "foreign_memory",
    "crowded_gradient", "undecided_change", "replica_room",
};
static_assert(std::size(kReasons) == static_cast<size_t>(BlindSpot::ReplicaRoom) + 1);

void add_blind_spot(Trace& trace, BlindSpot reason, const Site* site, const Site* write = nullptr) {
  const char* name = kReasons[static_cast<size_t>(reason)];
  trace.counters().unchecked += reason == BlindSpot::CopyBudget;
  auto describe = [&](const auto& stack_id) {
    auto place = [&](const Site* each) { return Json().number("stack", each ? stack_id(*each) : 0).str(); };
    Json json;
    json.text("kind", "blind_spot").text("reason", name).raw("saved", place(site));
    return (write ? json.raw("write", place(write)) : json).str();
  };
  // Each pair of lines has a record of its own.
  const uint64_t lines = write ? mix(write->stack_key, site ? site->stack_key : 0) : 0;
  trace.add_evidence(mix(lines, std::string_view(name)), Trace::Severity::BlindSpot, trace.step(), 0, {},
                     describe);
}

}  // namespace

void Traces::choose_event_trace(const Locked&) {
  tracker.event_trace_ = nullptr;
  bool wants_file = false;
  for (const auto& trace : traces_) {
    if (!trace->closed()) {
      tracker.event_trace_ = trace.get();
      wants_file |= !trace->identified();
    }
  }
  tracker.wants_file = wants_file;
  tracker.active = tracker.event_trace_ != nullptr;
}

void Traces::set(std::vector<std::shared_ptr<Trace>> traces) {
  const Locked lock;
  traces_.swap(traces);
  for (size_t index = 0; index < traces_.size(); ++index) {
    traces_[index]->set_outer(index > 0 ? traces_[index - 1] : nullptr);
  }
  choose_event_trace(lock);
}

void Traces::flush(Urgency urgency) {
  const std::vector traces = all(Locked());
  for (const auto& trace : traces) {
    trace->flush(urgency);
  }
  choose_event_trace(Locked());
}

void Traces::open_files(bool has_saved) {
  if (!tracker.wants_file.load(std::memory_order_relaxed) || this_thread().depth > 0) {
    return;
  }
  if (python_calls::Gil gil; gil) {
    python_calls::call("open_files", py::make_tuple(has_saved));
  }
  choose_event_trace(Locked());
}

void Traces::count(uint64_t StatusSlot::* counter, uint64_t amount) {
  const Locked lock;
  for (const auto& trace : traces_) {
    trace->counters().*counter += amount;
  }
}

void Traces::add_pass(const Locked&, const std::shared_ptr<Pass>& pass) {
  pass->id = ++last_pass_id_;
  passes_.push_back(pass);
}

bool Traces::remove_pass(const Locked&, const Pass& pass) {
  std::erase_if(passes_, [&](const auto& running) { return running.get() == &pass; });
  return !passes_.empty();
}

std::shared_ptr<Pass> Traces::borrow_pass(const GraphTask& task) {
  const Locked lock;
  for (auto pass = passes_.rbegin(); pass != passes_.rend(); ++pass) {
    if ((*pass)->first_root == compat::first_root(task)) {
      (*pass)->task = torch::autograd::get_current_graph_task_id();
      this_thread().runs_for_others = true;
      return *pass;
    }
  }
  return nullptr;
}

bool Traces::runs_alone(const Locked&, const Pass& pass) const {
  return std::ranges::all_of(passes_, [&](const auto& other) { return other->outcome == pass.outcome; });
}

Site* Traces::site_of_finishing_pass() {
  const int task = torch::autograd::get_current_graph_task_id();
  const Locked lock;
  const auto pass = std::ranges::find(passes_, task, &Pass::task);
  const bool found = task != -1 && pass != passes_.end() && (*pass)->call.thread != this_thread().number;
  return found ? (*pass)->call.site.get() : nullptr;
}

TraceSteps Traces::current_steps(const ThreadState& thread) {
  if (thread.pass != nullptr) {
    return thread.pass->outcome->steps;
  }
  TraceSteps steps;
  const Locked lock;
  for (const auto& trace : traces_) {
    steps.emplace_back(trace, trace->step());
  }
  return steps;
}

void Traces::after_fork(const Locked& lock) {
  std::ranges::for_each(traces_, &Trace::abandon);
  abandon(traces_);
  choose_event_trace(lock);
}

void note_blind_spot(BlindSpot reason, const Site* site) {
  note_blind_spot(Locked(), reason, site);
}

void note_blind_spot(const Locked& lock, BlindSpot reason, const Site* site) {
  for (const auto& trace : tracker.traces().all(lock)) {
    add_blind_spot(*trace, reason, site);
  }
}

void note_blind_spot(BlindSpot reason, const Site* site, const TraceSteps& traces, const Site* write) {
  const Locked lock;
  for (const auto& [trace, step] : traces) {
    add_blind_spot(*trace, reason, site, write);
  }
}

void withdraw_blind_spot(const Locked&, Trace& trace, BlindSpot reason) {
  trace.withdraw_evidence(mix(0, std::string_view(kReasons[static_cast<size_t>(reason)])));
}

void report_internal_error(const std::exception& error) {
  static std::atomic<bool> reported{false};
  if (!reported.exchange(true)) {
    const std::string_view message = error.what();
    warn("an event went unrecorded: " + std::string(message.substr(0, message.find('\n'))) +
         ". Training is not affected, but a finding may be missed. Please report this.");
  }
}

}  // namespace vprof
