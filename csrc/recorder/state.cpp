#include "recorder/state.h"

#include <algorithm>

#include "recorder/host.h"

namespace vprof {
namespace {

// Needs the lock.
void choose_sink() {
  g.sink = nullptr;
  bool wants_file = false;
  for (const auto& trace : recorded_traces) {
    if (!trace->closed()) {
      g.sink = trace.get();
      wants_file |= !trace->attached();
    }
  }
  g.wants_file = wants_file;
  g.active = g.sink != nullptr;
}

}  // namespace

std::vector<std::shared_ptr<Trace>>& recorded_traces = *new std::vector<std::shared_ptr<Trace>>;
constinit thread_local ThreadState thread_state{};

void number_thread(ThreadState& thread) {
  thread.number = ++g.threads;
}

void report_internal_error(const std::exception& error) {
  static std::atomic<bool> reported{false};
  if (!reported.exchange(true)) {
    const std::string_view message = error.what();
    warn("an event went unrecorded: " + std::string(message.substr(0, message.find('\n'))) +
         ". Training is not affected, but a finding may be missed. Please report this.");
  }
}

void set_traces(std::vector<std::shared_ptr<Trace>> traces) {
  std::lock_guard guard(g.lock);
  recorded_traces.swap(traces);
  choose_sink();
}

std::vector<std::shared_ptr<Trace>> current_traces() {
  std::lock_guard guard(g.lock);
  return recorded_traces;
}

void flush_traces() {
  for (const auto& trace : current_traces()) {
    trace->flush();
  }
  std::lock_guard guard(g.lock);
  choose_sink();
}

void open_files(bool has_saved) {
  if (!g.wants_file.load(std::memory_order_relaxed) || this_thread().depth > 0) {
    return;
  }
  if (host::Gil gil; gil) {
    host::call("open_files", py::make_tuple(has_saved));
  }
  std::lock_guard guard(g.lock);
  choose_sink();
}

void flush_full_buffer() {
  open_files(false);
  flush_traces();
}

void count_in_traces(uint64_t Status::* counter, uint64_t amount) {
  std::lock_guard guard(g.lock);
  for (const auto& trace : recorded_traces) {
    trace->counters().*counter += amount;
  }
}

}  // namespace vprof
