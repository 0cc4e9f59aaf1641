// The state that the whole recorder shares: one Recorder for the process, and a ThreadState for each thread.
//
// Locks are taken in this order: the GIL; then the Mutex of the writer search or of a Checkpoint; then that
// of an OverwriteHistory, a Sample or a Backup; then `g.lock`, which comments call "the lock". Never wait for
// the GIL while holding one of ours, nor inside a kernel that is nested in another, where torch may hold a
// lock of its own. Nor may a reference to a tensor, a storage or a node of the program's die under a lock:
// its deleter may take the GIL and run the program's code. Move it to a variable that was declared before the
// lock.
//
// Globals are leaked on purpose, because saves die during interpreter shutdown, after static destructors.
#pragma once

#include "compat/torch.h"
#include "core/mutex.h"
#include "core/stack_hash.h"
#include "trace/trace.h"

namespace vprof {

struct Pass;
struct Save;
class PythonNodeRun;
class Recomputation;
class Restoration;

// A writing operator. These live for ever.
struct Op : OpName {
  bool collective = false;   // may finish after the call has returned
  bool unversioned = false;  // writes without moving the version
  bool batch_norm = false;
  bool copies = false;         // into pinned memory, it may finish after the call has returned
  bool metadata_only = false;  // moves the version without writing elements
  bool foreign = false;        // a library's, whose kernel may be any code, so what it calls is recorded too
};

// A save, a write or a backward call. The site is null where it was not seen.
struct Moment {
  SitePtr site = {};
  Op* op = nullptr;
  std::optional<uint32_t> version = {};
  DeviceStream device_stream = {};
  uint32_t thread = 0;
  uint64_t time = 0;
};

// The backward node that a thread is running. All null outside backward.
struct Running {
  Pass* pass;
  Node* node;
  const Save* checkpoint;  // set once the node has shown itself to be a reentrant checkpoint
  int unpacking;           // inside a saved-tensor unpack hook
  bool keep_graph;
  bool read_freed;           // see evidence/freed_storages.h
  PythonNodeRun* python;     // where the node is a Function's or has hooks
  Restoration* restoration;  // with `repair`, while Python may need old values

  // The node whose save is being read. Inside an unpack hook there is none: a checkpoint is fetching its
  // inputs.
  Node* reader() const { return unpacking > 0 ? nullptr : node; }
};

// Trivially destructible, since a save may die after this thread's destructors have run.
struct ThreadState : Running {
  Pass* own_pass;              // the innermost backward call made by this thread
  PyThreadState* main_python;  // on the main thread, where it lasts; others ask each time
  uint32_t number;
  int depth;                         // inside a writing kernel, or inside the recorder itself
  bool runs_for_others;              // it is one of the engine's threads
  Recomputation* recomputation;      // of the non-reentrant checkpoint whose save is being unpacked
  const c10::TensorImpl* last_leaf;  // see hooks/autograd.cpp; it may have died
  EventClock clock;

  // The last write. PyTorch bumps the version after the kernel has returned, and the bump does not say which
  // operator it is for, so events/on_bump.cpp finds that here by the version counter.
  Op* last_op;
  uint64_t last_write_time;
  size_t last_targets;
  std::array<const void*, 8> last_counters;
  // Saves up to this serial number predate the last operator that writes to its own saves.
  uint64_t older_saves;
  // The statistics that the running batch norm node has read and ignores; see events/on_read.cpp.
  struct {
    const Node* node;
    uint32_t pass;
    std::array<const c10::StorageImpl*, 2> storages;
  } ignored;

  StackHasher hasher;
};

// What record() can ask for. recording/native.py has the same fields.
struct alignas(4) Options {
  bool nan = false;
  bool deep = false;
  bool audit_cpu = true;
  bool audit_devices = false;
};

// The first cache line has what every hook reads.
struct alignas(64) Recorder {
  SpinLock lock;
  std::atomic<bool> active{false};
  std::atomic<bool> auditing{false};  // this step is audited, or a writer is searched for; see saves/audit.h
  std::atomic<bool> wants_file{false};       // a trace has yet to open its file
  std::atomic<bool> may_become_rank{false};  // a forked child, which records from its first collective
  std::atomic<Options> options{};
  std::atomic<size_t> indexed{0};                 // entries in the indexes of live saves
  std::atomic<uint64_t> last_serial{0};           // of saves; written under the lock
  std::atomic<uint64_t> last_parameter_write{0};  // or of any leaf that requires grad
  std::atomic<uint64_t> object_deaths{0};         // see origins/weak_cache.h
  const PyObject* module_call = nullptr;          // the code of Module.__call__

  // Under the lock.
  Site* last_site = nullptr;
  Trace* event_trace = nullptr;  // the innermost open trace, which alone gets events

  std::atomic<uint32_t> threads{0};
  std::atomic<bool> searching{false};  // see saves/writer_search.h
};
static_assert(std::is_trivially_destructible_v<Recorder>);

inline constinit Recorder g;
extern constinit thread_local ThreadState thread_state;

inline bool recording() {
  return g.active.load(std::memory_order_relaxed);
}

inline Options options() {
  return g.options.load(std::memory_order_relaxed);
}

// Live saves are followed between recordings too. Otherwise an unseen write would be blamed on a seen one.
inline bool following_saves() {
  return recording() || g.indexed.load(std::memory_order_relaxed) != 0;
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

inline uint32_t storage_id(const void* storage) {
  return static_cast<uint32_t>(reinterpret_cast<uintptr_t>(storage) >> 4);
}

}  // namespace vprof
