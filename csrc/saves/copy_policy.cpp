#include "saves/copy_policy.h"

#include "compat/memory.h"
#include "saves/backup.h"
#include "saves/repair.h"
#include "saves/sample.h"

namespace vprof {
namespace {

constexpr int64_t kMiB = 1 << 20;

// Credit starts at the allowance, grows by a hundredth of the time that passes, and never exceeds the
// allowance. Spare work leaves a reserve, so that a new pair can still be checked in a program that wastes
// all it can get.
constexpr int64_t kAllowance = 120 * kMs;
constexpr int64_t kReserve = 40 * kMs;
constexpr int64_t kOverdraft = 60 * kMs;
constexpr int64_t kShareOfTime = 100;
// Work that finds a change is paid from a larger allowance, which is not refilled.
constexpr int64_t kAllowanceForFaults = 1000 * kMs;

// What copies may take until their pair has had a finding.
constexpr int64_t kBytesWithoutFinding = 40 * kMiB;
constexpr int64_t kTemporaryBytesEach = 40;
constexpr int64_t kSmallestPart = kMiB;

constexpr int64_t kBytesOfSamples = 12 * kMiB;
constexpr int64_t kBytesOfSamplesForRepair = 256 * kMiB;
constexpr int64_t kLargestSample = 4096;  // elements
constexpr int64_t kSmallestSample = 64;

// A leaked graph has its weights backed up at every step, and never reads them. Beyond this many bytes, a
// backup goes once so many steps have not freed it.
constexpr int64_t kBytesOfOldBackups = 256 * kMiB;
constexpr uint32_t kStepsOfABackup = 16;

constexpr size_t kMostPairs = 1 << 16;
// A pair's turn is one step, or this many requests in a program that runs no backward.
constexpr uint32_t kRequestsPerTurn = 256;
constexpr uint32_t kMostTurnsSkipped = 64;

// The turns for which a pair gets copies although backward reads none of them.
uint32_t trial_turns(CopyPolicy::Purpose purpose) {
  return purpose == CopyPolicy::Purpose::SilentChange ? 8 : 2;
}

// The estimated time of one pass over a copy. On a device most of it is the launching of kernels.
struct PassCost {
  double fixed;
  double per_element;

  int64_t of(int64_t elements) const { return static_cast<int64_t>(fixed + per_element * elements); }
};

PassCost pass_cost(c10::Device device) {
  return device.is_cpu() ? PassCost{8'000, 1.5} : PassCost{40'000, 0.3};
}

// Of taking a sample and comparing it.
PassCost sample_cost(c10::Device device) {
  return device.is_cpu() ? PassCost{800, 1.5} : PassCost{150'000, 0};
}

// Making the copy counts as two; then one after the write, and one at the read.
constexpr int64_t kPassesPerCopy = 4;

}  // namespace

CopyPolicy& copy_policy = *new CopyPolicy;

void CopyPolicy::renew() {
  std::lock_guard lock(g.lock);
  credit_ = kAllowance;
  credit_for_faults_ = kAllowanceForFaults;
  credited_at_ = now_ns();
  pairs_.clear();
}

std::optional<CopyPolicy::Claim> CopyPolicy::admit(uint64_t key, Purpose purpose) {
  std::lock_guard lock(g.lock);
  if (pairs_.size() >= kMostPairs) {
    pairs_.clear();
  }
  Pair& pair = pairs_[key];
  if (std::exchange(pair.step, steps_) != steps_ || pair.requests % kRequestsPerTurn == 0) {
    pair.requests = 0;
    ++pair.turn;
  }
  ++pair.requests;
  const uint32_t waited = pair.turn - pair.compared_at;
  const bool on_trial = waited <= trial_turns(purpose);
  // Values that are put back at every step, as by a sharded model's gathering, are checked ever more rarely.
  const bool rests =
      pair.restored >= 2 && waited < std::min(kMostTurnsSkipped, 1u << std::min(pair.restored - 1, 16u));
  if (rests || pair.not_used >= 2 || (pair.verdict == Verdict::None && !on_trial)) {
    return std::nullopt;
  }
  Priority priority = Priority::Spare;
  if (on_trial && pair.verdict == Verdict::Changed) {
    priority = Priority::Faulty;
  } else if (on_trial && pair.verdict == Verdict::Missed) {
    priority = Priority::Missed;
  } else if (pair.verdict == Verdict::None && purpose != Purpose::Conflict) {
    priority = Priority::New;
  }
  return Claim{key, priority, pair.turn, 0, pair.verdict == Verdict::Equal};
}

void CopyPolicy::note(const Claim& claim, Outcome outcome) {
  std::lock_guard lock(g.lock);
  const auto found = pairs_.find(claim.pair);
  if (found == pairs_.end()) {
    return;
  }
  Pair& pair = found->second;
  pair.not_used = outcome == Outcome::NotUsed ? pair.not_used + 1 : 0;
  if (outcome == Outcome::Compared) {
    pair.compared_at = pair.turn;
  } else if (outcome == Outcome::Unchecked && pair.verdict != Verdict::Equal) {
    pair.compared_at = pair.turn;
    pair.verdict = pair.verdict == Verdict::None ? Verdict::Missed : pair.verdict;
  } else if (outcome == Outcome::Changed) {
    pair.verdict = Verdict::Changed;
    pair.changed_at = claim.turn;
    pair.restored = 0;
    if (claim.priority != Priority::Faulty) {
      const int64_t refund = std::clamp<int64_t>(credit_for_faults_, 0, claim.spent);
      credit_for_faults_ -= refund;
      credit_ += refund;
    }
  } else if (outcome == Outcome::Equal || outcome == Outcome::Restored) {
    // Of several tensors on one line, one that has changed counts for more than the others.
    if (pair.verdict != Verdict::Changed || pair.changed_at < claim.turn) {
      pair.verdict = Verdict::Equal;
      pair.restored = outcome == Outcome::Restored ? pair.restored + 1 : 0;
    }
  }
}

// Needs the lock.
int64_t CopyPolicy::time_for(Priority priority) {
  const uint64_t now = now_ns();
  credit_ = std::min(kAllowance, credit_ + static_cast<int64_t>(now - credited_at_) / kShareOfTime);
  credited_at_ = now;
  switch (priority) {
    case Priority::Spare:
      return credit_ - kReserve;
    case Priority::New:
      return credit_;
    case Priority::Missed:
      return credit_ + kOverdraft;
    default:
      return credit_for_faults_ + std::max<int64_t>(0, credit_ - kReserve);
  }
}

// Needs the lock.
void CopyPolicy::spend(Claim& claim, int64_t cost) {
  const int64_t as_fault = claim.priority == Priority::Faulty ? std::min(cost, credit_for_faults_) : 0;
  credit_for_faults_ -= as_fault;
  credit_ -= cost - as_fault;
  claim.spent += cost;
}

// Our copies may take a quarter of what the program has left.
int64_t CopyPolicy::memory_limit(c10::Device device) {
  std::unique_lock lock(g.lock);
  MemoryLimit limit = memory_limits_[device];
  if (const uint64_t now = now_ns(); limit.read_at == 0 || now - limit.read_at > 100 * kMs) {
    lock.unlock();
    limit = {now, (compat::spare_memory(device) + Snapshot::bytes_held()) / 4};
    lock.lock();
    memory_limits_[device] = limit;
  }
  return limit.bytes;
}

int64_t CopyPolicy::grant_copy(Claim& claim, c10::Device device, int64_t elements, int64_t bytes_each,
                               const Evictable* asker) {
  const PassCost cost = pass_cost(device);
  std::unique_lock lock(g.lock);
  const auto affordable =
      static_cast<int64_t>((time_for(claim.priority) / kPassesPerCopy - cost.fixed) / cost.per_element);
  lock.unlock();
  // A part takes half of what there is, so that one huge tensor does not use up the room of all others.
  auto whole_or_part = [&](int64_t possible) {
    return possible >= elements ? elements : possible / 2 * bytes_each >= kSmallestPart ? possible / 2 : 0;
  };
  if (whole_or_part(affordable) == 0) {
    return 0;
  }
  const int64_t temporaries = std::min(elements, kSliceElements) * kTemporaryBytesEach;
  const int64_t wanted = std::min(elements, affordable) * bytes_each + temporaries;
  int64_t limit = claim.priority == Priority::Faulty ? byte_budget_.load()
                                                     : std::min(byte_budget_.load(), kBytesWithoutFinding);
  if (Snapshot::bytes_held() + wanted >= kMiB) {
    limit = std::min(limit, memory_limit(device));
  }
  while (Snapshot::bytes_held() + wanted > limit && temporaries < limit &&
         evict_one(snapshots_, claim.priority, asker)) {
  }
  const int64_t granted =
      whole_or_part(std::min(affordable, (limit - Snapshot::bytes_held() - temporaries) / bytes_each));
  lock.lock();
  spend(claim, granted == 0 ? 0 : kPassesPerCopy * cost.of(granted));
  return granted;
}

bool CopyPolicy::grant_pass(Claim& claim, c10::Device device, int64_t elements, bool spare) {
  const int64_t cost = pass_cost(device).of(elements);
  std::lock_guard lock(g.lock);
  const bool granted =
      cost <= time_for(spare && claim.priority != Priority::Faulty ? Priority::Spare : claim.priority);
  spend(claim, granted ? cost : 0);
  return granted;
}

void CopyPolicy::charge_pass(Claim& claim, c10::Device device, int64_t elements) {
  std::lock_guard lock(g.lock);
  spend(claim, pass_cost(device).of(elements));
}

CopyPolicy::SampleGrant CopyPolicy::grant_sample(const c10::Storage& storage, const TensorLayout& layout,
                                                 int64_t most) {
  const int64_t elements = std::min(layout.elements(), most), bytes_each = layout.dtype.itemsize();
  const c10::Device device = storage.device();
  const int64_t limit =
      repairing() ? kBytesOfSamplesForRepair : std::min(byte_budget_.load(), kBytesOfSamples);
  while (Sample::bytes_held() > limit / 2 && evict_one(samples_, Priority::Spare, nullptr)) {
  }
  // Samples shrink as their memory fills, so that the last layers of a deep model still get some.
  const int64_t room = limit - Sample::bytes_held();
  const int64_t granted =
      std::min({elements, kLargestSample, std::max(room / 512 / bytes_each, kSmallestSample)});
  // Foreign memory is read either whole or element by element; see core/foreign_memory.h.
  const int64_t cost =
      sample_cost(device).of(granted) +
      is_foreign(storage) * std::min((layout.bytes().end - layout.bytes().begin) / 4, granted * 250);
  const bool has_room = room > 2 * granted * bytes_each &&
                        (Sample::bytes_held() < kMiB || Sample::bytes_held() < memory_limit(device));
  std::lock_guard lock(g.lock);
  if (!has_room || (!repairing() && cost > time_for(Priority::Spare))) {
    return {};
  }
  credit_ -= repairing() ? 0 : cost;
  return {granted, steps_};
}

bool CopyPolicy::grant_backup(c10::Device device, int64_t bytes) {
  const int64_t held = Backup::bytes_held();
  // Half of what the program would have left without any backup.
  const int64_t limit =
      std::min(backup_budget_.load(), held + bytes < kMiB ? kMiB : 2 * memory_limit(device) + held / 2);
  auto exceeds = [&](int64_t most) { return Backup::bytes_held() + bytes > most; };
  auto has_leaked = [&] {
    std::lock_guard lock(g.lock);
    return !backups_.all.empty() && steps_ - backups_.all.front().step >= kStepsOfABackup;
  };
  while (bytes <= limit && (exceeds(limit) || (exceeds(kBytesOfOldBackups) && has_leaked())) &&
         evict_one(backups_, Priority::Spare, nullptr)) {
  }
  return !exceeds(limit);
}

void CopyPolicy::allow_backup_eviction(const std::shared_ptr<Evictable>& backup) {
  std::lock_guard lock(g.lock);
  backups_.add({backup, backup.get(), Priority::Spare, steps_});
}

void CopyPolicy::Holders::add(Holder holder) {
  if (all.size() >= sweep_at) {
    sweep_since(0);
    sweep_at = 64 + 2 * all.size();
  }
  all.push_back(std::move(holder));
}

void CopyPolicy::Holders::sweep_since(uint32_t step) {
  auto first = all.end();
  while (first != all.begin() && std::prev(first)->step >= step) {
    --first;
  }
  all.erase(std::remove_if(first, all.end(), [](const Holder& each) { return each.history.expired(); }),
            all.end());
}

// A weak pointer keeps the block of a copy that has died. Those blocks lie between the ones of their step's
// graph, so they would keep the heap in pieces, and slow malloc down on every later step.
void CopyPolicy::end_step() {
  g.lock.check_held();
  for (Holders* holders : {&snapshots_, &samples_, &backups_}) {
    holders->sweep_since(steps_ - 1);  // the forward ran before the step was counted
  }
}

void CopyPolicy::allow_eviction(const std::shared_ptr<Evictable>& holder, const Claim& claim) {
  std::lock_guard lock(g.lock);
  snapshots_.add({holder, holder.get(), claim.priority, steps_});
}

void CopyPolicy::allow_eviction(const std::shared_ptr<Evictable>& sample) {
  std::lock_guard lock(g.lock);
  samples_.add({sample, sample.get(), Priority::Spare, steps_});
}

// The oldest copy gives way to a request of higher priority, and to any once two steps have not read it.
bool CopyPolicy::evict_one(Holders& holders, Priority priority, const Evictable* asker) {
  std::shared_ptr<Evictable> victim;  // outlives the lock, because its destructor must not run under it
  std::unique_lock lock(g.lock);
  auto is_old = [&](const Holder& each) { return steps_ - each.step >= 2; };
  auto& all = holders.all;
  if (all.empty() || (priority == Priority::Spare && !is_old(all.front()))) {
    return false;
  }
  const auto oldest = std::ranges::find_if(all, [&](const Holder& each) {
    return each.address != asker && (each.priority < priority || is_old(each));
  });
  if (oldest == all.end()) {
    return false;
  }
  victim = oldest->history.lock();
  all.erase(oldest);
  lock.unlock();
  if (victim) {
    victim->try_evict();
  }
  return true;
}

}  // namespace vprof
