// The owner of the traces that are being recorded, and of the backward passes that report to them. Findings
// go to all of the traces, and events only to the innermost.
#pragma once

#include "core/pass.h"

namespace vprof {

class Traces {
 public:
  // Outermost first. None stops recording.
  void set(std::vector<std::shared_ptr<Trace>> traces);
  const std::vector<std::shared_ptr<Trace>>& all(const Locked&) const { return traces_; }
  VPROF_RARE void flush(Urgency urgency);
  // Has the Python side open the files that are still missing. May take the GIL.
  VPROF_RARE void open_files(bool has_saved);
  void count(uint64_t StatusSlot::* counter, uint64_t amount = 1);

  void add_pass(const Locked& lock, const std::shared_ptr<Pass>& pass);
  // Returns whether any other is still running.
  bool remove_pass(const Locked& lock, const Pass& pass);
  // The pass of another thread's backward call. A device's thread may still be in a node when that has
  // raised.
  std::shared_ptr<Pass> borrow_pass(const GraphTask& task);
  // Whether no other thread's backward call is running. None can begin while the lock is held.
  bool runs_alone(const Locked& lock, const Pass& pass) const;
  // The backward call whose final callbacks this thread of the engine is running, outside any node.
  VPROF_RARE Site* site_of_finishing_pass();
  // The traces that the running pass reports to, with its step in each.
  TraceSteps current_steps(const ThreadState& thread);

  void after_fork(const Locked& lock);

 private:
  void choose_event_trace(const Locked& lock);

  std::vector<std::shared_ptr<Trace>> traces_;
  std::vector<std::shared_ptr<Pass>> passes_;  // oldest first
  uint32_t last_pass_id_ = 0;
};

// Lets go of the lock after events were appended, and flushes the buffer if it is full.
inline void end_log(Locked& lock, const Trace* trace) {
  const bool full = trace != nullptr && trace->wants_flush();
  lock.unlock();
  if (full) [[unlikely]] {
    tracker.traces().open_files(false);
    tracker.traces().flush(Urgency::None);
  }
}

// Runs `work` under the lock, with the trace that gets events, or null where nothing is being recorded.
template <typename Work>
void with_log(Work&& work) {
  Locked lock;
  work(lock, tracker.event_trace(lock));
  end_log(lock, tracker.event_trace(lock));
}

// What the recorder knows that it could not check. A trace has one record for each reason, with the first
// place where it arose and a count. docs/limits.md says what each means.
enum class BlindSpot {
  CopyBudget,
  NotAudited,
  AuditBudget,
  GraphCapture,
  OpaqueTensor,
  DataReplaced,
  RefilledStorage,
  TransferInFlight,
  Recomputation,
  NestedBackward,
  ContextTensor,
  SavedBeforeRecording,
  CompiledGraph,
  FreedStorage,
  CaughtError,
  ForeignMemory,
  CrowdedGradient,
  UndecidedChange,
  ReplicaRoom,
};

// The sites may be null. Without `traces`, it is for those that are being recorded now.
VPROF_RARE void note_blind_spot(BlindSpot reason, const Site* site);
VPROF_RARE void note_blind_spot(const Locked& lock, BlindSpot reason, const Site* site);
VPROF_RARE void note_blind_spot(BlindSpot reason, const Site* site, const TraceSteps& traces,
                                const Site* write = nullptr);
VPROF_RARE void withdraw_blind_spot(const Locked& lock, Trace& trace, BlindSpot reason);

}  // namespace vprof
