// One trace: buffers events and records in memory, and flushes them to its file once it has one.
//
// Nothing here waits for the GIL, and only attach() and the writer's thread wait for the file system.
#pragma once

#include <c10/core/Device.h>

#include <functional>
#include <set>

#include "trace/clock.h"
#include "trace/event_buffer.h"
#include "trace/file.h"
#include "trace/spin_lock.h"
#include "trace/symbols.h"
#include "trace/writer_thread.h"

namespace vprof {

// Python's warnings could be filtered into errors, and that would stop training.
void warn(const std::string& message);

struct DeviceStream {
  c10::Device device = c10::kCPU;
  int64_t stream = 0;
};

// The two step counters at a backward call.
struct Step {
  uint64_t pass = 0;
  uint64_t marks = 0;
};

class Trace : public std::enable_shared_from_this<Trace> {
 public:
  // Writes a record's JSON, given a way to turn a site into a stack id. Runs under the lock.
  using Describe = std::function<std::string(const std::function<uint32_t(const Site&)>&)>;

  Trace(SpinLock& lock, uint64_t max_bytes);

  // Call these without the lock.
  // The first call of identify() announces a file, which attach() must then bring.
  void identify(int32_t rank, int32_t world_size, std::string_view json);
  void name_file(std::string path);  // for a warning
  void attach(int fd);
  // These two return whether all has been written; see WriterThread::request.
  bool flush(Urgency urgency, double seconds = 0);
  bool finish(double seconds);
  void before_fork() { writer_.dismiss(); }
  bool is_behind() { return writer_.is_behind(); }
  // The evidence section as it is or will be in the file, and whether steps count marks.
  std::pair<std::string, bool> evidence();

  bool identified() const { return identified_; }
  bool closed() const { return closed_; }
  uint64_t elapsed(uint64_t time) const { return time > start_ ? time - start_ : 0; }
  // Writes nothing more. It never waits, so a forked child may call it.
  void abandon();
  // For the self-test.
  std::set<int> buffered_kinds();

  // Call the rest with the lock held.
  // Fills in the step. Until the flush, an event's time is the clock's own.
  void append(Event event) {
    lock_.check_held();
    event.step = step_;
    event.flags |= step_flag_;
    events_.append() = event;
  }
  bool wants_flush() const { return events_.bytes() >= flush_after_; }

  template <typename Symbol>
  uint32_t id_of(Symbol* symbol) {
    lock_.check_held();
    if (symbol == nullptr) {
      return 0;
    }
    if (symbol->cached.trace != serial_) [[unlikely]] {
      learn_id(*symbol);
    }
    return symbol->cached.id;
  }
  uint16_t id_of(const DeviceStream& device_stream) {
    if (device_stream.device.is_cpu()) [[likely]] {
      return 0;
    }
    if (device_stream.device != last_stream_.device || device_stream.stream != last_stream_.stream) {
      last_stream_ = device_stream;
      last_stream_id_ = intern(device_stream.device, device_stream.stream);
    }
    return last_stream_id_;
  }

  Step step() const { return {status_.passes, status_.marks}; }
  // Between passes, the step that ran last. A program may leave its loop before it marks that step.
  Step last_step() const {
    const bool is_marked = status_.marks != 0 && status_.passes == passes_at_mark_;
    return {status_.passes - (status_.passes != 0), status_.marks - is_marked};
  }
  void begin_pass() { ++status_.passes; }
  void end_pass() { step_ += status_.marks == 0; }
  void mark_step() {
    step_ = static_cast<uint32_t>(++status_.marks);
    step_flag_ = kStepIsMarks;
    passes_at_mark_ = status_.passes;
  }
  StatusSlot& counters() {
    lock_.check_held();
    return status_;
  }

  // A recording that encloses this one gets no events meanwhile, but its saves and writes are still checked.
  void set_outer(std::shared_ptr<Trace> outer) { outer_ = std::move(outer); }

  bool would_describe(uint64_t key, bool raised) const;
  // The kinds of evidence differ in the room that they may take, and in how soon a repeat must be written.
  enum class Severity { BlindSpot, Finding, Raised };
  // Returns whether the evidence is new, and so must be flushed at once.
  bool add_evidence(uint64_t key, Severity severity, Step step, uint64_t time, const Values& values,
                    const Describe& describe);
  // Takes one occurrence back. Readers skip evidence that has none left.
  void withdraw_evidence(uint64_t key);
  // For evidence that is there already, such as a conflict whose values a device has only now delivered.
  void add_values(uint64_t key, const Values& values);
  // Calls `add` with the evidence section, of which replicas may fill half. Returns what that returns.
  bool add_replica_records(const std::function<bool(RecordTable&)>& add) {
    evidence_.set_quota(quotas_.evidence_bytes / 2);
    return add(evidence_);
  }

  // For evidence/unreported.cpp. The id of the record under `key`, or 0 if it is muted for such values or in
  // no file.
  uint32_t unmuted_record(uint64_t key, const Values& values) const;
  // An occurrence is not reported unless its relative change is more than `up_to`.
  void mute(uint32_t record, double up_to) { muted_[record] = up_to; }
  void unmute_all() { muted_.clear(); }

 private:
  static constexpr uint32_t kFlushAfter = 256 << 10;
  static constexpr uint32_t kMostHeld = sizeof(Event) << 16;

  struct Recorded {
    uint32_t id;
    uint64_t offset;  // of the tally record
    Tally tally;
    Severity severity;
  };

  template <typename Symbol>
  VPROF_RARE void learn_id(Symbol& symbol) {
    symbol.cached = {serial_, counted(intern(symbol))};
  }
  uint32_t intern(const Site& site);
  uint32_t intern(const TensorName& name);
  uint32_t intern(const OpName& op);
  VPROF_RARE uint16_t intern(c10::Device device, int64_t stream);
  uint32_t counted(uint32_t id);
  void count_checked(std::span<const Event> events);
  void drop_events();
  void write_out();
  void try_io(const std::function<void()>& io);

  // All that an event needs, in one cache line. Under lock_.
  alignas(64) const uint32_t serial_;
  uint32_t flush_after_ = kMostHeld;
  uint32_t step_ = 0;
  uint8_t step_flag_ = 0;
  uint16_t last_stream_id_ = 0;
  EventBuffer events_;
  DeviceStream last_stream_;

  SpinLock& lock_;
  const Quotas quotas_;
  const uint64_t start_ = now_ns();
  const uint64_t unix_start_ = now_ns(CLOCK_REALTIME);
  std::atomic<bool> identified_{false};
  std::atomic<bool> closed_{false};

  // Under lock_.
  StatusSlot status_;
  uint64_t passes_at_mark_ = 0;
  std::string path_;
  std::shared_ptr<Trace> outer_;
  RecordTable symbols_;
  RecordTable evidence_;
  ska::flat_hash_map<uint64_t, uint16_t> device_streams_;
  ska::flat_hash_map<uint64_t, Recorded> recorded_;
  std::set<uint64_t> recounted_;  // the keys of those whose tallies have yet to be written
  ska::flat_hash_map<uint32_t, double> muted_;
  bool evidence_full_[2] = {};  // by `raised`

  // Only for the thread that writes.
  std::unique_ptr<TraceFile> file_;
  EventBuffer flushing_;
  StatusSlot flushed_;

  WriterThread writer_{[this] { try_io([&] { write_out(); }); }};
};

}  // namespace vprof
