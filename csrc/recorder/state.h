// What the whole recorder shares.
//
// Lock order: the GIL, a Damage's mutex or a Trace's I/O mutex, then `Recorder::lock`. Never wait for the GIL
// under one of ours, nor inside a kernel that is nested in another, which may hold one of torch's.
//
// Globals are leaked on purpose: saves die during interpreter shutdown, after static destructors.
#pragma once

#include "compat/torch.h"
#include "recorder/stack_hash.h"
#include "trace/trace.h"

namespace vprof {

struct Pass;
struct Save;

// A writing operator. These live for ever.
struct Op : OpName {
  bool collective = false;   // may finish after the call has returned
  bool unversioned = false;  // writes without moving the version
  bool batch_norm = false;
  bool metadata_only = false;  // moves the version without writing elements
};

// A save, a write or a backward call. The site is null where it was not seen.
struct Moment {
  SitePtr site = {};
  Op* op = nullptr;
  std::optional<uint32_t> version = {};
  Place place = {};
  uint32_t thread = 0;
  uint64_t time = 0;
};

// The node that a thread is running, and what belongs to it.
struct Running {
  Pass* pass;
  Node* node;
  const Save* checkpoint;
  int unpacking;  // inside a saved-tensor unpack hook
  bool keep_graph;
};

// Trivially destructible, since a save may die after this thread's destructors have run.
struct ThreadState : Running {
  Pass* own_pass;              // the innermost backward call made by this thread
  PyThreadState* main_python;  // on the main thread, where it lasts; others ask each time
  uint32_t number;
  int depth;  // inside a writing kernel, or inside the recorder itself
  EventClock clock;

  // The last write, for the version bump that follows it.
  Op* last_op;
  uint64_t last_write_time;
  size_t last_targets;
  std::array<const void*, 8> last_counters;
  // Saves up to this serial number predate the last operator that writes to its own saves.
  uint64_t older_saves;

  StackHasher hasher;
};

// The first cache line has what every hook reads.
struct alignas(64) Recorder {
  SpinLock lock;
  std::atomic<bool> active{false};
  std::atomic<bool> nan{false};
  std::atomic<bool> deep{false};
  std::atomic<bool> wants_file{false};
  std::atomic<bool> dormant{false};      // a forked child that may yet turn out to be a rank
  std::atomic<size_t> links{0};          // entries in the indexes of live saves
  std::atomic<uint64_t> last_serial{0};  // of saves; written under the lock
  std::atomic<uint64_t> last_parameter_write{0};
  std::atomic<uint64_t> watched_deaths{0};  // see lifetimes.h
  const PyObject* module_call = nullptr;    // the code of Module.__call__

  // Under the lock.
  Site* last_site = nullptr;
  Trace* sink = nullptr;  // the innermost open trace, which alone gets events

  std::atomic<uint32_t> threads{0};
};
static_assert(std::is_trivially_destructible_v<Recorder>);

inline constinit Recorder g;
// Under the lock, outermost first. Findings go to them all.
extern std::vector<std::shared_ptr<Trace>>& recorded_traces;
extern constinit thread_local ThreadState thread_state;

inline bool recording() {
  return g.active.load(std::memory_order_relaxed);
}

// Live saves are followed between recordings too. Otherwise an unseen write would be blamed on a seen one.
inline bool watching() {
  return recording() || g.links.load(std::memory_order_relaxed) != 0;
}

VPROF_RARE void number_thread(ThreadState& thread);

VPROF_INLINE inline ThreadState& this_thread() {
  ThreadState* thread = &thread_state;
  asm("" : "+r"(thread));  // or the compiler looks the address up again at each use
  if (thread->number == 0) [[unlikely]] {
    number_thread(*thread);
  }
  return *thread;
}

class ScopedCount {
 public:
  explicit ScopedCount(int& count) : count_(++count) {}
  ScopedCount(const ScopedCount&) = delete;
  ~ScopedCount() { --count_; }

 private:
  int& count_;
};

VPROF_RARE void report_internal_error(const std::exception& error);

// No failure of ours may reach the program. Not catch (...): that would swallow a thread's forced unwind.
template <typename Work>
void shielded(Work&& work) {
  try {
    work();
  } catch (const std::exception& error) {
    report_internal_error(error);
  }
}

// Replaces the traces that are being recorded, outermost first. None stops recording.
void set_traces(std::vector<std::shared_ptr<Trace>> traces);
std::vector<std::shared_ptr<Trace>> current_traces();
VPROF_RARE void flush_traces();
// Has the Python side open the files that are still missing. May take the GIL.
VPROF_RARE void open_files(bool has_saved);
void count_in_traces(uint64_t Status::* counter, uint64_t amount = 1);

VPROF_RARE void flush_full_buffer();

// Lets go of the lock after events were appended, and flushes the buffer if it is full.
inline void end_log(std::unique_lock<SpinLock>& guard, const Trace* sink) {
  const bool full = sink != nullptr && sink->wants_flush();
  guard.release();
  g.lock.unlock();
  if (full) [[unlikely]] {
    flush_full_buffer();
  }
}

template <typename Work>
void with_log(Work&& work) {
  std::unique_lock guard(g.lock);
  work(g.sink);
  end_log(guard, g.sink);
}

inline uint32_t storage_id(const void* storage) {
  return static_cast<uint32_t>(reinterpret_cast<uintptr_t>(storage) >> 4);
}

}  // namespace vprof
