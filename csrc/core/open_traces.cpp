#include "core/open_traces.h"

#include "core/python_calls.h"

namespace vprof {
namespace {

// Needs the lock.
void choose_event_trace() {
  g.lock.check_held();
  g.event_trace = nullptr;
  bool wants_file = false;
  for (const auto& trace : recorded_traces) {
    if (!trace->closed()) {
      g.event_trace = trace.get();
      wants_file |= !trace->identified();
    }
  }
  g.wants_file = wants_file;
  g.active = g.event_trace != nullptr;
}

}  // namespace

std::vector<std::shared_ptr<Trace>>& recorded_traces = *new std::vector<std::shared_ptr<Trace>>;

void set_traces(std::vector<std::shared_ptr<Trace>> traces) {
  std::lock_guard lock(g.lock);
  recorded_traces.swap(traces);
  for (size_t index = 0; index < recorded_traces.size(); ++index) {
    recorded_traces[index]->set_outer(index > 0 ? recorded_traces[index - 1] : nullptr);
  }
  choose_event_trace();
}

std::vector<std::shared_ptr<Trace>> current_traces() {
  std::lock_guard lock(g.lock);
  return recorded_traces;
}

void flush_traces(Urgency urgency) {
  for (const auto& trace : current_traces()) {
    trace->flush(urgency);
  }
  std::lock_guard lock(g.lock);
  choose_event_trace();
}

void open_files(bool has_saved) {
  if (!g.wants_file.load(std::memory_order_relaxed) || this_thread().depth > 0) {
    return;
  }
  if (python_calls::Gil gil; gil) {
    python_calls::call("open_files", py::make_tuple(has_saved));
  }
  std::lock_guard lock(g.lock);
  choose_event_trace();
}

void flush_full_buffer() {
  open_files(false);
  flush_traces(Urgency::None);
}

void count_in_traces(uint64_t StatusSlot::* counter, uint64_t amount) {
  std::lock_guard lock(g.lock);
  for (const auto& trace : recorded_traces) {
    trace->counters().*counter += amount;
  }
}

}  // namespace vprof
