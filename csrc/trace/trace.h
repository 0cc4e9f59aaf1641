// One trace: buffers events and records in memory, and flushes them to its file once it has one.
//
// Lock order: io_mutex_, then the recorder's lock. Nothing here waits for the GIL.
#pragma once

#include <c10/core/Device.h>

#include <functional>
#include <mutex>
#include <set>

#include "trace/clock.h"
#include "trace/file.h"
#include "trace/spin_lock.h"
#include "trace/symbols.h"

namespace vprof {

// Python's warnings could be filtered into errors, and that would stop training.
void warn(const std::string& message);

struct Place {
  c10::Device device = c10::kCPU;
  int64_t stream = 0;
};

// The two step counters at a backward call.
struct Step {
  uint64_t pass = 0;
  uint64_t marks = 0;
};

class Trace {
 public:
  // Writes a record's JSON, given a way to turn a site into a stack id. Runs under the lock.
  using Describe = std::function<std::string(const std::function<uint32_t(const Site&)>&)>;

  Trace(SpinLock& lock, uint64_t max_bytes);

  // Call these without the lock.
  void attach(int fd, std::string path);
  void identify(int32_t rank, int32_t world_size, std::string_view json, std::string path);
  void flush();
  void finish();

  bool attached() const { return attached_; }
  bool closed() const { return closed_; }
  uint64_t elapsed(uint64_t time) const { return time > start_ ? time - start_ : 0; }
  // In a forked child, where io_mutex_ may be held by a thread that no longer exists.
  void abandon();
  // For the self-test.
  std::set<int> buffered_kinds();

  // Call the rest with the lock held.
  Event& append(EventKind kind, uint64_t time, uint8_t flags) {
    Event& event = events_.emplace_back();
    __builtin_prefetch(&event + 3, 1);
    event.kind = kind;
    event.time = elapsed(time);
    event.step = status_.marks ? status_.marks : passes_ended_;
    event.flags = flags | (status_.marks ? kStepIsMarks : 0);
    return event;
  }
  bool wants_flush() const { return events_.size() >= (attached_ ? kFlushAfter : kHoldWithoutFile); }

  template <typename Symbol>
  uint32_t id_of(Symbol* symbol) {
    if (symbol == nullptr) {
      return 0;
    }
    if (symbol->cached.trace != serial_) [[unlikely]] {
      symbol->cached = {serial_, counted(intern(*symbol))};
    }
    return symbol->cached.id;
  }
  uint16_t id_of(const Place& place) { return place.device.is_cpu() ? 0 : intern(place); }

  Step step() const { return {status_.passes, status_.marks}; }
  void begin_pass() { ++status_.passes; }
  void end_pass() { ++passes_ended_; }
  Status& counters() { return status_; }

  bool would_describe(uint64_t key, bool raised) const;
  // Returns whether the evidence is new, and so must be flushed at once.
  bool keep(uint64_t key, bool raised, Step step, uint64_t time, const Describe& describe);

 private:
  static constexpr size_t kFlushAfter = (64 << 10) / sizeof(Event);
  static constexpr size_t kHoldWithoutFile = 1 << 16;

  struct Kept {
    uint32_t id;
    uint64_t offset;  // of the tally record
    Tally tally;
    bool dirty;
  };

  VPROF_RARE uint32_t intern(const Site& site);
  VPROF_RARE uint32_t intern(const TensorName& name);
  VPROF_RARE uint32_t intern(const OpName& op);
  VPROF_RARE uint16_t intern(const Place& place);
  VPROF_RARE uint32_t counted(uint32_t id);
  uint64_t evidence_quota(bool raised) const;
  void write_out();
  void guard_io(const std::function<void()>& io);

  SpinLock& lock_;
  const Quotas quotas_;
  const uint32_t serial_;
  const uint64_t start_ = now_ns();
  const uint64_t unix_start_ = now_ns(CLOCK_REALTIME);
  std::atomic<bool> attached_{false};
  std::atomic<bool> closed_{false};

  // Under lock_.
  Status status_;
  uint64_t passes_ended_ = 0;
  std::vector<Event> events_;
  RecordTable symbols_;
  RecordTable evidence_;
  ska::flat_hash_map<uint64_t, uint16_t> places_;
  ska::flat_hash_map<uint64_t, Kept> kept_;
  std::vector<uint64_t> recounted_;
  bool evidence_full_[2] = {};  // by `raised`

  // Under io_mutex_.
  std::mutex io_mutex_;
  std::unique_ptr<TraceFile> file_;
  std::string path_;
  std::vector<Event> flushing_;
  Status flushed_;
};

}  // namespace vprof
