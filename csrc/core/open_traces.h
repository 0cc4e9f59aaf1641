// The traces that are being recorded. Findings go to all of them, and events only to the innermost.
#pragma once

#include "core/state.h"

namespace vprof {

// Under the lock, outermost first.
extern std::vector<std::shared_ptr<Trace>>& recorded_traces;

// Replaces the traces that are being recorded, outermost first. None stops recording.
void set_traces(std::vector<std::shared_ptr<Trace>> traces);
std::vector<std::shared_ptr<Trace>> current_traces();
VPROF_RARE void flush_traces(Urgency urgency);
// Has the Python side open the files that are still missing. May take the GIL.
VPROF_RARE void open_files(bool has_saved);
void count_in_traces(uint64_t StatusSlot::* counter, uint64_t amount = 1);

VPROF_RARE void flush_full_buffer();

// Lets go of the lock after events were appended, and flushes the buffer if it is full.
inline void end_log(std::unique_lock<SpinLock>& lock, const Trace* trace) {
  const bool full = trace != nullptr && trace->wants_flush();
  lock.release();
  g.lock.unlock();
  if (full) [[unlikely]] {
    flush_full_buffer();
  }
}

// Runs `work` under the lock, with the trace that gets events, or null where nothing is being recorded.
template <typename Work>
void with_log(Work&& work) {
  std::unique_lock lock(g.lock);
  work(g.event_trace);
  end_log(lock, g.event_trace);
}

}  // namespace vprof
