
#include "values/saved_values.h"

namespace vprof {
namespace {

constexpr size_t kWritesRemembered = 16;
constexpr int kMostStaleBumps = 8;
// DDP and FSDP2 bump and restore versions at every step, which would never rule a leaked save out.
constexpr int kMostRestoredBumps = 64;
// A graph that is kept but never read has its weights written at every step, so later writes are spare work.
constexpr int kEarlyWrites = 4;

uint64_t stack_of(const Moment& write) {
  return write.site ? write.site->stack_key : 0;
}

bool may_finish_later(const Overwrite& write) {
  const Op* op = write.moment.op;
  // Without an operator, it is a compiled graph that has announced its write.
  return !op || (op->collective || (op->copies && compat::is_pinned(compat::storage_of(write.target))));
}

}  // namespace

void OverwriteHistory::stop_following() {
  all_seen_ = false;
  if (state_ == State::Following) {
    state_ = State::BumpsOnly;
  }
}

void OverwriteHistory::lose_snapshot() {
  snapshot_.reset();
  stop_following();
}

// Memory has run out, has been evicted or cannot be read, or the dtype cannot be compared.
void OverwriteHistory::lose_snapshot(const std::exception& error) {
  unreadable_ = dynamic_cast<const UnreadableMemory*>(&error) != nullptr;
  lose_snapshot();
}

// As the snapshot does, but it throws where that has been lost or does not match.
at::Tensor OverwriteHistory::arrange(const TensorLayout& layout, const c10::Storage& storage) const {
  const at::Tensor now = snapshot_ ? snapshot_->arrange(layout, storage) : at::Tensor();
  return now.defined() ? now : throw std::runtime_error("the snapshot has been lost");
}

void OverwriteHistory::remember(const Moment& write) {
  if (!first_writes_.empty() && first_writes_.back().time == write.time) {
    first_writes_.back() = write;  // the bump that follows a write adds the version
  } else if (first_writes_.size() < kWritesRemembered) {
    first_writes_.push_back(write);
  }
}

// Numbers rise with time, so the lowest among the changed elements is the first write whose change has
// lasted. Once half of them are used, a line that writes again keeps its number. 0 where none is left.
uint8_t OverwriteHistory::number_of(const Moment& write) {
  for (size_t number = writers_.size() >= kUnknownWriter / 2 ? writers_.size() : 0; number > 0; --number) {
    if (stack_of(writers_[number - 1]) == stack_of(write) && writers_[number - 1].op == write.op) {
      return static_cast<uint8_t>(number);
    }
  }
  if (writers_.size() + 1 >= kUnknownWriter) {
    return 0;
  }
  writers_.push_back(write);
  return static_cast<uint8_t>(writers_.size());
}

OverwriteHistory::Ticket OverwriteHistory::before_write(const Overwrite& write) {
  std::lock_guard lock(mutex_);
  latest_.reset();
  if (state_ != State::Following) {
    return {};
  }
  remember(write.moment);
  ++overlapping_writes_;
  Ticket ticket;
  try {
    ticket = follow(write);
  } catch (const std::exception& error) {
    lose_snapshot(error);
  }
  if (snapshot_ && snapshot_->elements_held() == 0) {
    lose_snapshot();
  }
  return ticket;
}

OverwriteHistory::Ticket OverwriteHistory::follow(const Overwrite& write) {
  const c10::Storage& storage = compat::storage_of(write.target);
  const c10::Device device = storage.device();
  const Op* op = write.moment.op;
  const bool bumps = subject_.counter != nullptr && subject_.counter == compat::counter_of(write.target) &&
                     !(op && op->unversioned);
  if (overlapping_writes_ == 1) {
    using Purpose = Budget::Purpose;
    claim_.pair = mix(subject_.key, stack_of(write.moment));
    const auto claim =
        tracker.values().budget.admit(claim_.pair, subject_.is_parameter_watch ? Purpose::ParameterWatch
                                                   : bumps                     ? Purpose::Conflict
                                                                               : Purpose::SilentChange);
    if (!claim) {
      stop_following();
      return {};
    }
    claim_ = *claim;
    snapshot_ = std::make_unique<Snapshot>(subject_.layout);
  }
  if (warms_graph_up(write.moment, subject_.stream) || compat::may_be_capturing(device)) {
    stop_following();
    return {};
  }
  const Unobserved unobserved(device);
  const at::Tensor now = arrange(subject_.layout, storage);
  const Rows rows = Snapshot::rows_near(now, write.layout.bytes());
  const int64_t held = snapshot_->elements_held(rows);
  const bool granted = held == 0 || tracker.values().budget.grant_pass(claim_, device, 2 * held,
                                                                       overlapping_writes_ > kEarlyWrites);
  const uint8_t writer = granted ? number_of(write.moment) : 0;
  if (writer == 0) {
    stop_following();
    return {};
  }
  // What has changed since the last write was not changed by this one.
  if (held != 0) {
    snapshot_->attribute(now, rows, running_writer_);
  }
  // Rows that were once written without a copy no longer hold the saved values, so after a refusal none is
  // added.
  partial_ = partial_ || !copy_missing(now, rows);
  if (bumps && !partial_) {
    note_selection(write);
  }
  if (may_finish_later(write)) {
    running_writer_ = writer;
    return {};
  }
  return {writer, rows};
}

bool OverwriteHistory::copy_missing(const at::Tensor& now, Rows rows) {
  return std::ranges::all_of(snapshot_->missing(rows), [&](Rows gap) {
    const int64_t wanted = (gap.end - gap.begin) * (now.numel() / now.size(0));
    const int64_t granted =
        tracker.values().budget.grant_snapshot(claim_, now.device(), wanted, now.element_size() + 1);
    if (granted != 0) {
      snapshot_->copy(now, gap, granted, claim_);
    }
    return granted == wanted;
  });
}

void OverwriteHistory::note_selection(const Overwrite& write) {
  const TensorLayout& saved = subject_.layout;
  if (write.selection == nullptr || write.layout.dtype != saved.dtype ||
      selected_.size() >= kMostStaleBumps) {
    return;
  }
  const c10::Device device = compat::storage_of(write.target).device();
  const Span span{std::min(write.layout.bytes().begin, saved.bytes().begin),
                  std::max(write.layout.bytes().end, saved.bytes().end)};
  const int64_t elements = (span.end - span.begin) / static_cast<int64_t>(saved.dtype.itemsize());
  try {
    if (tracker.values().budget.grant_snapshot(claim_, device, elements, 1) == elements) {
      selected_.push_back(download_flag(selects_any(*write.selection, write.layout, saved, span, device)));
    }
  } catch (const std::exception&) {
    // An index is out of range, and the operator is about to say so itself.
  }
}

void OverwriteHistory::after_write(const c10::Storage& storage, Ticket ticket) {
  std::lock_guard lock(mutex_);
  try {
    const Unobserved unobserved(storage.device());
    if (snapshot_) {
      snapshot_->attribute(arrange(subject_.layout, storage), ticket.rows, ticket.writer);
    }
  } catch (const std::exception& error) {
    lose_snapshot(error);
  }
}

void OverwriteHistory::bumped(const Moment& write, uint32_t version_before, bool seen) {
  std::lock_guard lock(mutex_);
  latest_.reset();
  remember(write);
  all_seen_ = all_seen_ && seen;
  if (!writers_.empty() && writers_.back().time == write.time) {
    writers_.back().version = write.version;
  }
  // Compare versions, never count bumps: DDP and FSDP2 put versions back.
  if (version_before == subject_.version && ++bumps_from_saved_version_ > kMostRestoredBumps) {
    bump_.reset();
    stop_following();
    state_ = State::Abandoned;
  } else if (version_before == subject_.version) {
    bump_ = write;
    bumps_while_stale_ = 0;
  } else if (!bump_) {
    bump_.emplace();  // an earlier bump bypassed the hook
    all_seen_ = false;
  } else if (++bumps_while_stale_ >= kMostStaleBumps) {
    lose_snapshot();
    state_ = State::Abandoned;
  }
}

void OverwriteHistory::moved(const TensorLayout& layout) {
  std::lock_guard lock(mutex_);
  subject_.layout = layout;
}

std::shared_ptr<OverwriteHistory> OverwriteHistory::split_off() const {
  std::lock_guard lock(mutex_);
  auto other = std::make_shared<OverwriteHistory>(subject_);
  other->first_writes_ = first_writes_;
  other->bump_ = bump_;
  other->claim_.pair = claim_.pair;
  other->overlapping_writes_ = overlapping_writes_ + 1;
  other->stop_following();
  return other;
}

Comparison OverwriteHistory::compare_with(const c10::Storage& storage, const TensorLayout& layout,
                                          bool recomputed) {
  using Result = Comparison::State;
  const c10::Device device = storage.device();
  Comparison result;
  // An abandoned save has left the indexes, so it may have been written since.
  result.state =
      overlapping_writes_ == 0 && state_ != State::Abandoned ? Result::Untouched : Result::Unchecked;
  result.unreadable = unreadable_;
  result.all_seen = all_seen_;
  result.followed = state_ == State::Following;
  if (!snapshot_ || compat::may_be_capturing(device)) {
    return result;
  }
  try {
    const Unobserved unobserved(device);
    const at::Tensor now = snapshot_->arrange(layout, storage);
    const int64_t held = snapshot_->elements_held();
    // The first comparison was granted with the copy.
    if (!now.defined() ||
        (comparisons_ > 0 && !tracker.values().budget.grant_pass(claim_, device, held, false))) {
      return result;
    }
    result.covered = held == now.numel() || (!partial_ && state_ == State::Following);
    // A recomputation need not be deterministic, so there only the elements that a write has changed count.
    if (recomputed || snapshot_->attribute(now, {}, running_writer_)) {
      result.difference = snapshot_->measure(now, result.covered);
      tracker.values().budget.charge_pass(claim_, device, 3 * held + (result.covered ? now.numel() : 0));
    }
    result.state = Result::Compared;
    result.elements = layout.elements();
    result.repeats = layout.elements() / std::max<int64_t>(1, now.numel());
    result.compared = result.covered ? now.numel() : held;
  } catch (const std::exception& error) {
    lose_snapshot(error);
    result.covered = false;
    result.unreadable = unreadable_;
    return result;
  }
  result.was_harmless = claim_.was_harmless;
  result.writers = writers_;
  result.writes = first_writes_;
  if (std::cmp_equal(selected_.size(), overlapping_writes_)) {
    result.selected = selected_;
  }
  tracker.values().budget.note(claim_, Budget::Outcome::Read);
  if (comparisons_++ == 0) {
    result.claim = claim_;
  }
  return result;
}

Comparison OverwriteHistory::compare(const c10::Storage& storage, const TensorLayout* layout, uint32_t pass) {
  std::lock_guard lock(mutex_);
  const TensorLayout& where = layout ? *layout : subject_.layout;
  // A save that has moved since its last followed write, and one that a collective may be filling, are looked
  // at anew.
  const bool reusable = state_ == State::Following && running_writer_ == kUnknownWriter && pass != 0;
  if (reusable && latest_ && latest_->first == pass) {
    return latest_->second;
  }
  Comparison result = compare_with(storage, where, false);
  latest_.emplace(pass, result).second.claim.reset();
  return result;
}

Comparison OverwriteHistory::compare_recomputed(const c10::TensorImpl& tensor) {
  std::lock_guard lock(mutex_);
  return compare_with(compat::storage_of(tensor), TensorLayout(tensor), true);
}

Past OverwriteHistory::past_of(const std::shared_ptr<OverwriteHistory>& history, const TensorLayout* layout,
                               bool is_whole) {
  auto put_back = [history](const at::Tensor& copy) {
    std::lock_guard lock(history->mutex_);
    const at::Tensor now = history->arrange(TensorLayout(*copy.unsafeGetTensorImpl()), copy.storage());
    history->snapshot_->put_back(now);
  };
  std::lock_guard lock(history->mutex_);
  return {layout ? *layout : history->subject_.layout, /*needs_strides=*/false, is_whole, put_back};
}

void OverwriteHistory::note(Budget::Outcome outcome) {
  std::lock_guard lock(mutex_);
  tracker.values().budget.note(claim_, outcome);
}

Moment OverwriteHistory::first_bump() const {
  std::lock_guard lock(mutex_);
  return bump_.value_or(Moment{});
}

Moment OverwriteHistory::first_write() const {
  std::lock_guard lock(mutex_);
  return first_writes_.empty() ? Moment{} : first_writes_.front();
}

bool OverwriteHistory::has_running_writer() const {
  std::lock_guard lock(mutex_);
  return running_writer_ != kUnknownWriter;
}

std::vector<Moment> OverwriteHistory::writes() const {
  std::lock_guard lock(mutex_);
  return first_writes_;
}

}  // namespace vprof
