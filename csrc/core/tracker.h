// The Tracker, which owns the recorder's state and its one lock, and the ThreadState of each thread.
//
// Locks are taken in this order: the GIL; the Mutex of the writer search or of a Checkpoint; that of an
// OverwriteHistory, a Backup or a Swap; that of a Copy; and last the Tracker's, which comments call "the
// lock". Never wait for the GIL while holding one of ours, nor inside a kernel that is nested in another,
// where torch may hold a lock of its own. Nor may a reference to a tensor, a storage or a node of the
// program's die under a lock: its deleter may take the GIL and run the program's code. Move it to a variable
// that was declared before the lock.
#pragma once

#include "compat/torch.h"
#include "core/mutex.h"
#include "core/stack_hash.h"
#include "trace/trace.h"

namespace vprof {

class Checks;
class Experiment;
class LiveSaves;
class Locked;
class PythonNodeRun;
class Recomputation;
class Restoration;
class SavedValues;
class Traces;
struct Origins;
struct Pass;
struct Save;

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
  bool in_backward = false;  // of a write
};

// The backward node that a thread is running. All null outside backward.
struct Running {
  Pass* pass;
  Node* node;
  const Save* checkpoint;  // set once the node has shown itself to be a reentrant checkpoint
  int unpacking;           // inside a saved-tensor unpack hook
  bool keep_graph;
  bool read_freed;           // see evidence/freed_storages.cpp
  bool had_no_post_hook;     // but for ours; see events/on_node.cpp
  Experiment* experiment;    // where one of its saves may have changed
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
  uint16_t inference_entry;          // see origins/origins.h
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
struct alignas(8) Options {
  bool nan = false;
  bool deep = false;
  bool audit_cpu = true;
  bool audit_devices = false;
  bool strict = false;  // a finding must be known before backward returns, so passes wait for the device
};

// Neither it nor its owners are ever destroyed, because saves die during interpreter shutdown, after static
// destructors. events/owners.cpp has the rest of it.
class alignas(64) Tracker {
 public:
  // Each owner uses only those before it.
  Traces& traces();
  Origins& origins();
  LiveSaves& saves();
  SavedValues& values();
  Checks& checks();

  // Before a recording that begins while none is running.
  void reset();
  // Makes a forked child drop its parent's traces and saves at once. Call once.
  void handle_forks();

  std::shared_ptr<Trace> make_trace(uint64_t max_bytes) { return std::make_shared<Trace>(lock_, max_bytes); }
  // The innermost open trace, which alone gets events. Null where nothing is being recorded.
  Trace* event_trace(const Locked&) const { return event_trace_; }

  // What every hook reads lies here, beside the lock, and not in five cache lines of five owners.
  std::atomic<bool> active{false};             // from Traces
  std::atomic<bool> wants_file{false};         // from Traces: one has yet to open its file
  std::atomic<bool> auditing{false};           // from Audits: saves may need a sample
  std::atomic<bool> searching{false};          // from the WriterSearch
  std::atomic<bool> may_become_rank{false};    // a forked child, which records from its first collective
  std::atomic<bool> has_replicas{false};       // from Replicas
  std::atomic<bool> checking_replicas{false};  // from Replicas: it must see writes before they happen

 private:
  friend class Locked;
  friend class Sites;
  friend class Traces;

  SpinLock lock_;
  Trace* event_trace_ = nullptr;
  Site* last_site_ = nullptr;

 public:
  std::atomic<Options> options{};
  std::atomic<size_t> indexed{0};                 // from LiveSaves: the entries in its indexes, and any swaps
  std::atomic<uint64_t> last_serial{0};           // from LiveSaves, under the lock
  std::atomic<uint64_t> object_deaths{0};         // from Objects
  const PyObject* module_call = nullptr;          // the code of Module.__call__
  std::atomic<uint64_t> last_parameter_write{0};  // or of any leaf that requires grad
  // The type of a Python Function's node, once one has been made while recording.
  std::atomic<const std::type_info*> python_node_type{nullptr};
  std::atomic<uint32_t> copies{0};       // from SavedValues: without any, no node needs an Experiment
  std::atomic<uint32_t> experiments{0};  // that are replaying or watching now
  std::atomic<uint32_t> threads{0};
  // The main thread's, which outlives all others. A library's thread-local variable takes a call to find.
  std::atomic<const void*> main_thread{nullptr};
  ThreadState* main_state = nullptr;
};
static_assert(std::is_trivially_destructible_v<Tracker>);

inline constinit Tracker tracker;
inline constinit thread_local ThreadState thread_state{};

// Holds the lock. A function that needs the lock takes one as proof, and one that is not const if it may let
// go of the lock. Any other function of an owner takes the lock itself.
class Locked {
 public:
  Locked() { tracker.lock_.lock(); }
  Locked(const Locked&) = delete;
  ~Locked() {
    if (held_) {
      tracker.lock_.unlock();
    }
  }

  void unlock() {
    held_ = false;
    tracker.lock_.unlock();
  }
  void lock() {
    tracker.lock_.lock();
    held_ = true;
  }
  // For a checked build, since a proof outlives unlock().
  void check_held() const { tracker.lock_.check_held(); }
  static void check_not_held() { tracker.lock_.check_not_held(); }

 private:
  bool held_ = true;
};

// What `take` returns under the lock. The caller uses it, and destroys it, without the lock.
template <typename Take>
auto under_lock(Take take) {
  const Locked lock;
  return take();
}

inline bool recording() {
  return tracker.active.load(std::memory_order_relaxed);
}

inline Options options() {
  return tracker.options.load(std::memory_order_relaxed);
}

// Live saves are followed between recordings too. Otherwise an unseen write would be blamed on a seen one.
inline bool following_saves() {
  return recording() || tracker.indexed.load(std::memory_order_relaxed) != 0;
}

VPROF_RARE inline void number_thread(ThreadState& thread) {
  thread.number = ++tracker.threads;
}

VPROF_INLINE inline const void* thread_pointer() {
#if defined(__x86_64__)
  const void* pointer;
  asm("mov %%fs:0, %0" : "=r"(pointer));
  return pointer;
#else
  return __builtin_thread_pointer();
#endif
}

VPROF_INLINE inline ThreadState& this_thread() {
  if (tracker.main_thread.load(std::memory_order_relaxed) == thread_pointer()) [[likely]] {
    return *tracker.main_state;
  }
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

// For a forked child. Starts afresh without running a destructor: a thread that no longer exists may hold the
// object's mutex, and freeing its tensors would touch the parent's device.
template <typename T>
void abandon(T& object) {
  std::construct_at(&object);
}

struct AlreadyHashed {
  using hash_policy = ska::power_of_two_hash_policy;
  size_t operator()(uint64_t hash) const { return hash; }
};

// A map that removes its dead entries whenever it has doubled, which costs a constant time for each entry.
template <typename Map>
class Swept : public Map {
 public:
  // Call before adding. Returns what it removed, so that the caller can drop that after the lock.
  template <typename IsDead>
  auto sweep(IsDead&& is_dead, bool is_forced = false) {
    std::vector<typename Map::mapped_type> removed;
    if (is_forced || this->size() >= sweep_at_) {
      for (auto entry = this->begin(); entry != this->end();) {
        if (is_dead(entry->second)) {
          removed.push_back(std::move(entry->second));
          entry = this->erase(entry);
        } else {
          ++entry;
        }
      }
      sweep_at_ = 64 + 2 * this->size();
    }
    return removed;
  }
  bool is_due() const { return this->size() >= sweep_at_; }

 private:
  size_t sweep_at_ = 64;
};

inline uint32_t storage_id(const void* storage) {
  return static_cast<uint32_t>(reinterpret_cast<uintptr_t>(storage) >> 4);
}

}  // namespace vprof
