#include "trace/trace.h"

#include <fcntl.h>

#include <cstdio>
#include <cstring>

namespace vprof {
namespace {

std::atomic<uint32_t> last_trace_serial{0};

// Room that only a late identity may use: the rank, or the error that ended the process.
constexpr uint64_t kIdentityReserve = 2048;

}  // namespace

void warn(const std::string& message) {
  // Where standard error was closed, its descriptor may now be a file of the program's. Python opens those
  // with close-on-exec, which an inherited or redirected stream does not have.
  if (fcntl(STDERR_FILENO, F_GETFD) == 0) {
    std::fprintf(stderr, "torch_vprof: %s\n", message.c_str());
  }
}

Trace::Trace(SpinLock& lock, uint64_t max_bytes)
    : serial_(++last_trace_serial),
      lock_(lock),
      quotas_(max_bytes),
      symbols_(quotas_.symbol_bytes, /*keeps_all=*/false),
      evidence_(quotas_.evidence_bytes, /*keeps_all=*/true) {}

void Trace::try_io(const std::function<void()>& io) {
  try {
    if (!closed_) {
      io();
    }
  } catch (const std::exception& error) {
    closed_ = true;
    file_->give_up(error.what());
    std::unique_lock lock(lock_);
    const std::string path = path_;
    lock.unlock();
    warn("recording stopped, because " + path + " cannot be written: " + error.what() +
         ". Training goes on. Record to a file that has room and that nothing else changes.");
  }
  if (closed_) {
    file_.reset();
  }
}

void Trace::identify(int32_t rank, int32_t world_size, std::string_view json) {
  {
    std::lock_guard lock(lock_);
    status_.rank = rank;
    status_.world_size = world_size;
    evidence_.set_quota(quotas_.evidence_bytes);
    evidence_.add(RecordType::Identity, json);
  }
  if (identified_) {
    flush(Urgency::High);
  } else {
    writer_.hold();
    identified_ = true;
  }
}

void Trace::name_file(std::string path) {
  std::lock_guard lock(lock_);
  path_.swap(path);
}

void Trace::attach(int fd) {
  file_ = std::make_unique<TraceFile>(fd, quotas_);
  std::unique_lock lock(lock_);
  const StatusSlot status = status_;
  lock.unlock();
  try_io([&] { file_->begin(unix_start_, status); });
  writer_.release(shared_from_this());
}

bool Trace::flush(Urgency urgency, double seconds) {
  if (closed_) {
    return true;
  }
  std::unique_lock lock(lock_);
  const size_t held = events_.bytes();
  auto is_blind_spot = [&](uint64_t key) { return recorded_.at(key).severity == Severity::BlindSpot; };
  if (urgency == Urgency::Routine && std::ranges::all_of(recounted_, is_blind_spot) &&
      evidence_.size() == status_.evidence_bytes) {
    urgency = Urgency::Events;
  }
  flush_after_ = identified_ ? std::min<size_t>(held + kFlushAfter, kMostHeld) : kMostHeld;
  lock.unlock();
  const bool written = identified_ && writer_.request(shared_from_this(),
                                                      held >= kMostHeld ? Urgency::High : urgency, seconds);
  if (held >= kMostHeld) {
    drop_events();
  }
  return written;
}

void Trace::drop_events() {
  std::lock_guard lock(lock_);
  const std::span events = events_.events();
  if (events_.bytes() < kMostHeld) {
    return;
  }
  count_checked(events);
  events_.clear();
  if (!identified_) {
    status_.first_event = status_.events += events.size();
    return;
  }
  // The ring keeps what it has, and one event in it stands for all that were dropped in a row.
  const bool follows_gap = events.front().kind == EventKind::Gap;
  const uint64_t dropped = events.size() - follows_gap;
  status_.dropped_events = std::min<uint64_t>(status_.dropped_events + dropped, UINT32_MAX);
  append({.time = events.back().time,
          .value = dropped + (follows_gap ? events.front().value : 0),
          .kind = EventKind::Gap});
}

// Needs the lock. Counting here, once for a whole buffer, costs the hooks nothing.
void Trace::count_checked(std::span<const Event> events) {
  uint64_t saves = 0, writes = 0;
  for (const Event& event : events) {
    saves += event.kind == EventKind::Save;
    writes += event.kind == EventKind::Write;
  }
  for (Trace* trace = this; trace != nullptr; trace = trace->outer_.get()) {
    trace->status_.saves += saves;
    trace->status_.writes += writes;
  }
}

void Trace::write_out() {
  std::string symbols, evidence;
  std::vector<Recorded> tallies;
  StatusSlot status;
  flushing_.clear();
  {
    std::lock_guard lock(lock_);
    flushing_.swap(events_);
    flush_after_ = kFlushAfter;
    symbols = symbols_.take_pending();
    evidence = evidence_.take_pending();
    for (uint64_t key : std::exchange(recounted_, {})) {
      tallies.push_back(recorded_.at(key));
    }
    status_.events += flushing_.events().size();
    count_checked(flushing_.events());
    status_.symbol_bytes = symbols_.size();
    status_.evidence_bytes = evidence_.size();
    status = status_;
  }
  if (tallies.empty() && std::memcmp(&status, &flushed_, sizeof(StatusSlot)) == 0) {
    return;
  }
  flushed_ = status;
  file_->write(Section::Evidence, status.evidence_bytes - evidence.size(), evidence);
  for (const Recorded& recorded : tallies) {
    file_->write(Section::Evidence, recorded.offset,
                 framed(RecordType::Tally, recorded.id, bytes_of(recorded.tally)));
  }
  file_->write(Section::Symbols, status.symbol_bytes - symbols.size(), symbols);
  const std::span events = flushing_.events();
  for (Event& event : events) {
    event.time = elapsed(event.time);
  }
  file_->write_events(status.events - events.size(), events);
  status.time = elapsed(now_ns());
  file_->commit(status);
  if (status.state == FileState::Complete) {
    closed_ = true;
  }
  // Unless another thread has begun the second buffer, go on in the one that the processor has cached.
  std::lock_guard lock(lock_);
  if (events_.bytes() == 0) {
    events_.swap(flushing_);
    events_.clear();
  }
}

bool Trace::finish(double seconds) {
  {
    std::lock_guard lock(lock_);
    status_.state = FileState::Complete;
  }
  if (!identified_) {
    closed_ = true;
  }
  return flush(Urgency::High, seconds);
}

void Trace::abandon() {
  closed_ = true;
  std::unique_ptr<TraceFile> file;
  writer_.if_idle([&] { file.swap(file_); });
}

std::pair<std::string, bool> Trace::evidence() {
  std::unique_lock lock(lock_);
  std::pair result(evidence_.all(), status_.marks != 0);
  const auto recorded = recorded_;
  lock.unlock();
  for (const auto& [key, each] : recorded) {
    const std::string tally = framed(RecordType::Tally, each.id, bytes_of(each.tally));
    result.first.replace(each.offset, tally.size(), tally);
  }
  return result;
}

std::set<int> Trace::buffered_kinds() {
  std::lock_guard lock(lock_);
  std::set<int> kinds;
  for (const Event& event : events_.events()) {
    kinds.insert(static_cast<int>(event.kind));
  }
  return kinds;
}

uint32_t Trace::counted(uint32_t id) {
  status_.dropped_symbols += id == 0;
  return id;
}

uint32_t Trace::intern(const Site& site) {
  const uint32_t stack = symbols_.intern_stack(site);
  Json json;
  return stack ? symbols_.intern(RecordType::Site, site.add_module(json.number("stack", stack)).str()) : 0;
}

uint32_t Trace::intern(const TensorName& name) {
  Json json;
  return symbols_.intern(RecordType::Tensor, name.add_to(json).text("model", name.model).str());
}

uint32_t Trace::intern(const OpName& op) {
  return symbols_.intern(RecordType::Op, Json().text("name", op.name).str());
}

uint16_t Trace::intern(c10::Device device, int64_t stream) {
  const uint64_t key = mix(mix(1, std::hash<c10::Device>{}(device)), stream);
  if (auto known = device_streams_.find(key); known != device_streams_.end()) {
    return known->second;
  }
  if (device_streams_.size() + 1 >= kUnknownDeviceStream) {
    return kUnknownDeviceStream;
  }
  const auto json = Json().text("device", device.str()).number("stream", stream).str();
  const uint32_t id = counted(symbols_.add(RecordType::DeviceStream, json));
  return device_streams_[key] = id ? id : kUnknownDeviceStream;
}

bool Trace::would_describe(uint64_t key, bool raised) const {
  lock_.check_held();
  return !evidence_full_[raised] && recorded_.count(key) == 0;
}

void Trace::add_values(uint64_t key, const Values& values) {
  lock_.check_held();
  const auto known = recorded_.find(key);
  if (known == recorded_.end()) {
    return;
  }
  auto harm = [](const Values& each) { return std::tuple(each.state, each.relative, each.largest); };
  Recorded& recorded = known->second;
  const double effect = std::max(values.effect, recorded.tally.worst.effect);
  if (harm(values) > harm(recorded.tally.worst)) {
    recorded.tally.worst = values;
  }
  recorded.tally.worst.effect = effect;
  recounted_.insert(key);
}

void Trace::withdraw_evidence(uint64_t key) {
  lock_.check_held();
  if (const auto known = recorded_.find(key); known != recorded_.end() && known->second.tally.count > 0) {
    --known->second.tally.count;
    add_values(key, {});
  }
}

uint32_t Trace::unmuted_record(uint64_t key, const Values& values) const {
  lock_.check_held();
  const auto known = recorded_.find(key);
  if (known == recorded_.end() || !identified_ || closed_) {
    return 0;
  }
  const auto muted = muted_.find(known->second.id);
  return muted == muted_.end() || values.relative > muted->second ? known->second.id : 0;
}

bool Trace::add_evidence(uint64_t key, Severity severity, Step step, uint64_t time, const Values& values,
                         const Describe& describe) {
  lock_.check_held();
  Tally tally{1, step.pass, step.marks, elapsed(time), values};
  if (auto known = recorded_.find(key); known != recorded_.end()) {
    Tally& earlier = known->second.tally;
    tally.count += earlier.count;
    tally.worst = earlier.worst;
    earlier = tally;
    add_values(key, values);
    return false;
  }
  const bool raised = severity == Severity::Raised;
  if (!evidence_full_[raised]) {
    // Findings that keep arising must not crowd out the error that ends the job.
    evidence_.set_quota(raised ? quotas_.evidence_bytes - kIdentityReserve : quotas_.evidence_bytes / 4 * 3);
    bool whole = true;
    std::string json = describe([&](const Site& site) {
      const uint32_t id = evidence_.intern_stack(site);
      whole = whole && id != 0;
      return id;
    });
    // A tally across two blocks would take two writes, and a kill could fall between them.
    const uint64_t tally_at = evidence_.size() + sizeof(RecordHeader) + json.size();
    if (const uint64_t room = quotas_.block_size - tally_at % quotas_.block_size;
        room < sizeof(RecordHeader) + sizeof(Tally)) {
      json.append(room, ' ');
    }
    if (whole && json.size() <= kLongestRecord &&
        evidence_.fits(2 * sizeof(RecordHeader) + json.size() + sizeof(Tally))) {
      const uint32_t id = evidence_.add(RecordType::Evidence, json);
      recorded_.emplace(key, Recorded{id, evidence_.size(), tally, severity});
      evidence_.add(RecordType::Tally, bytes_of(tally));
      return true;
    }
    evidence_full_[raised] = true;
  }
  ++status_.dropped_evidence;
  return false;
}

}  // namespace vprof
