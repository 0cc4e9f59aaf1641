#include "compat/memory.h"
#include "values/copy.h"

namespace vprof {
namespace {

constexpr int64_t kMiB = 1 << 20;

// Credit starts at the allowance, grows by a hundredth of the time that passes, and never exceeds the
// allowance. Spare work leaves a reserve, so that a new pair can still be checked in a program that wastes
// all it can get.
constexpr int64_t kAllowance = 120 * kMs;
constexpr int64_t kReserve = 40 * kMs;
// After this much, a new pair's work is spare too, or a leaked graph would use the reserve up by itself.
constexpr int64_t kShareOfANewPair = kReserve / 2;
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
constexpr int64_t kSmallestSample = 64;

// A leaked graph has its weights backed up at every step, and never reads them. Beyond this many bytes, a
// backup goes once so many steps have not freed it.
constexpr int64_t kBytesOfOldBackups = 256 * kMiB;
constexpr uint32_t kStepsOfABackup = 16;

constexpr size_t kMostPairs = 1 << 16;
// A pair's turn is one step, or this many requests in a program that runs no backward.
constexpr uint32_t kRequestsPerTurn = 256;
constexpr uint32_t kMostTurnsSkipped = 64;

// The estimated time of one pass over a copy. On a device most of it is the launching of kernels.
struct PassCost {
  double fixed;
  double per_element;

  int64_t of(int64_t elements) const { return static_cast<int64_t>(fixed + per_element * elements); }
};

PassCost pass_cost(c10::Device device) {
  return device.is_cpu() ? PassCost{8'000, 1.5} : PassCost{40'000, 0.3};
}

// Of taking a sample and comparing it. On a device that is four launches.
PassCost sample_cost(c10::Device device) {
  return device.is_cpu() ? PassCost{800, 1.5} : PassCost{50'000, 0};
}

// Making the copy counts as two; then one after the write, and one at the read.
constexpr int64_t kPassesPerCopy = 4;
// An experiment's many small operators take as long as a pass over so many elements.
constexpr int64_t kElementsOfAnExperiment = 1 << 17;

}  // namespace

void Budget::reset() {
  const Locked lock;
  credit_ = kAllowance;
  credit_for_faults_ = kAllowanceForFaults;
  credited_at_ = now_ns();
  pairs_.clear();
}

std::optional<Budget::Claim> Budget::admit(uint64_t key, Purpose purpose) {
  const Locked lock;
  if (pairs_.size() >= kMostPairs) {
    pairs_.clear();
  }
  Pair& pair = pairs_[key];
  if (std::exchange(pair.step, steps_) != steps_ || pair.requests % kRequestsPerTurn == 0) {
    pair.requests = 0;
    ++pair.turn;
  }
  ++pair.requests;
  const uint32_t waited = pair.turn - pair.read_at;
  const bool is_recent = waited <= (purpose == Purpose::SilentChange ? 8 : 2);
  const bool rests =
      pair.restored >= 2 && waited < std::min(kMostTurnsSkipped, 1u << std::min(pair.restored - 1, 16u));
  if (rests || pair.unused >= 2 || (pair.priority == Priority::New && !is_recent)) {
    return std::nullopt;
  }
  const bool is_spare = !is_recent || purpose == Purpose::Conflict ||
                        (pair.priority == Priority::New && pair.spent > kShareOfANewPair);
  return Claim{key, is_spare ? Priority::Spare : pair.priority, pair.turn, 0,
               pair.priority == Priority::Spare};
}

void Budget::note(const Claim& claim, Outcome outcome) {
  const Locked lock;
  const auto found = pairs_.find(claim.pair);
  if (found == pairs_.end()) {
    return;
  }
  Pair& pair = found->second;
  pair.unused = outcome == Outcome::Unused ? pair.unused + 1 : 0;
  if (outcome == Outcome::Read) {
    pair.read_at = pair.turn;
  } else if (outcome == Outcome::Unchecked && pair.priority != Priority::Spare) {
    pair.read_at = pair.turn;
    pair.priority = std::max(pair.priority, Priority::Missed);
  } else if (outcome == Outcome::Changed) {
    pair.priority = Priority::Faulty;
    pair.changed_at = claim.turn;
    pair.restored = 0;
    const int64_t refund = claim.priority == Priority::Faulty ? 0 : std::min(credit_for_faults_, claim.spent);
    credit_for_faults_ -= refund;
    credit_ += refund;
  } else if ((outcome == Outcome::Harmless || outcome == Outcome::Restored) && pair.changed_at < claim.turn) {
    // Of several tensors on one line, one that has changed decides.
    pair.priority = Priority::Spare;
    pair.restored = outcome == Outcome::Restored ? pair.restored + 1 : 0;
  }
}

int64_t Budget::time_for(const Locked&, Priority priority) {
  const uint64_t now = now_ns();
  credit_ = std::min(kAllowance, credit_ + static_cast<int64_t>(now - credited_at_) / kShareOfTime);
  credited_at_ = now;
  const int64_t by_priority[] = {credit_ - kReserve, credit_, credit_ + kOverdraft,
                                 credit_for_faults_ + std::max<int64_t>(0, credit_ - kReserve)};
  return by_priority[static_cast<size_t>(priority)];
}

void Budget::spend(const Locked&, Claim& claim, int64_t cost) {
  const int64_t as_fault = claim.priority == Priority::Faulty ? std::min(cost, credit_for_faults_) : 0;
  credit_for_faults_ -= as_fault;
  credit_ -= cost - as_fault;
  claim.spent += cost;
  if (const auto pair = pairs_.find(claim.pair); pair != pairs_.end()) {
    pair->second.spent += cost;
  }
}

// Our copies may take a quarter of what the program has left.
int64_t Budget::memory_limit(c10::Device device) {
  Locked lock;
  auto [read_at, bytes] = memory_limits_[device];
  if (const uint64_t now = now_ns(); read_at == 0 || now - read_at > 100 * kMs) {
    lock.unlock();
    bytes = (compat::spare_memory(device) + bytes_held(Use::Snapshot)) / 4;
    lock.lock();
    memory_limits_[device] = {now, bytes};
  }
  return bytes;
}

// Returns the bytes that are free under the limit. The oldest copy gives way to a request of higher priority,
// and to any once so many steps have not freed it.
int64_t Budget::make_room(Use use, int64_t limit, int64_t wanted, Priority priority, uint32_t stale_after) {
  auto& copies = account(use).copies;
  auto is_stale = [&](const Held& each) { return steps_ - each.step >= stale_after; };
  while (bytes_held(use) + wanted > limit) {
    std::shared_ptr<Copy> victim;  // outlives the lock, because its destructor must not run under it
    Locked lock;
    const auto last = priority == Priority::Spare && !copies.empty() ? copies.begin() + 1 : copies.end();
    const auto oldest = std::find_if(
        copies.begin(), last, [&](const Held& each) { return each.priority < priority || is_stale(each); });
    if (oldest == last) {
      break;
    }
    victim = oldest->copy.lock();
    copies.erase(oldest);
    lock.unlock();
    if (victim) {
      victim->try_evict();
    }
  }
  return limit - bytes_held(use);
}

int64_t Budget::grant_snapshot(Claim& claim, c10::Device device, int64_t elements, int64_t bytes_each) {
  const PassCost cost = pass_cost(device);
  const auto affordable = static_cast<int64_t>(
      (time_for(Locked(), claim.priority) / kPassesPerCopy - cost.fixed) / cost.per_element);
  // A part takes half of what there is, so that one huge tensor does not use up the room of all others.
  auto whole_or_part = [&](int64_t possible) {
    return possible >= elements ? elements : possible / 2 * bytes_each >= kSmallestPart ? possible / 2 : 0;
  };
  const int64_t temporaries = std::min(elements, kSliceElements) * kTemporaryBytesEach;
  const int64_t wanted = std::min(elements, affordable) * bytes_each + temporaries;
  int64_t limit =
      std::min(most_bytes.load(), claim.priority == Priority::Faulty ? INT64_MAX : kBytesWithoutFinding);
  if (bytes_held(Use::Snapshot) + wanted >= kMiB) {
    limit = std::min(limit, memory_limit(device));
  }
  if (whole_or_part(affordable) == 0 || temporaries >= limit) {
    return 0;
  }
  const int64_t room = make_room(Use::Snapshot, limit, wanted, claim.priority);
  const int64_t granted = whole_or_part(std::min(affordable, (room - temporaries) / bytes_each));
  spend(Locked(), claim, granted == 0 ? 0 : kPassesPerCopy * cost.of(granted));
  return granted;
}

bool Budget::grant_pass(Claim& claim, c10::Device device, int64_t elements, bool is_spare) {
  const int64_t cost = pass_cost(device).of(elements);
  const Locked lock;
  const bool granted =
      cost <=
      time_for(lock, is_spare && claim.priority != Priority::Faulty ? Priority::Spare : claim.priority);
  spend(lock, claim, granted ? cost : 0);
  return granted;
}

bool Budget::has_room(c10::Device device, int64_t elements, int64_t bytes) {
  const int64_t needed = bytes + std::min(elements, kSliceElements) * kTemporaryBytesEach;
  // Kernels may make a dense copy of what they are given.
  const int64_t most = needed + elements * static_cast<int64_t>(sizeof(float));
  return needed <= most_bytes - bytes_held(Use::Snapshot) && (most < kMiB || most <= memory_limit(device));
}

bool Budget::grant_experiment(Claim& claim, c10::Device device, int64_t elements, int64_t bytes) {
  return has_room(device, elements, bytes) &&
         grant_pass(claim, device, kPassesPerCopy * elements + kElementsOfAnExperiment, false);
}

void Budget::charge_pass(Claim& claim, c10::Device device, int64_t elements) {
  spend(Locked(), claim, pass_cost(device).of(elements));
}

int64_t Budget::grant_sample(const c10::Storage& storage, const TensorLayout& layout, int64_t most,
                             bool for_repair) {
  const int64_t bytes_each = layout.dtype.itemsize();
  const int64_t limit = for_repair ? kBytesOfSamplesForRepair : std::min(most_bytes.load(), kBytesOfSamples);
  // Samples shrink as their memory fills, so that the last layers of a deep model still get some.
  const int64_t room = limit / 2 + make_room(Use::Sample, limit / 2, 0, Priority::Spare), held = limit - room;
  const int64_t granted =
      std::min({layout.elements(), most, kLargestSample, std::max(room / 512 / bytes_each, kSmallestSample)});
  // Foreign memory is read either whole or element by element.
  const int64_t cost =
      sample_cost(storage.device()).of(granted) +
      is_foreign(storage) * std::min((layout.bytes().end - layout.bytes().begin) / 4, granted * 250);
  const bool has_room =
      room > 2 * granted * bytes_each && (held < kMiB || held < memory_limit(storage.device()));
  const Locked lock;
  if (!has_room || (!for_repair && cost > time_for(lock, Priority::Spare))) {
    return 0;
  }
  credit_ -= for_repair ? 0 : cost;
  return granted;
}

bool Budget::grant_backup(c10::Device device, int64_t bytes) {
  const int64_t held = bytes_held(Use::Backup);
  // Half of what the program would have left without any backup.
  const int64_t limit =
      std::min(most_backup_bytes.load(), held + bytes < kMiB ? kMiB : 2 * memory_limit(device) + held / 2);
  if (bytes > limit) {
    return false;
  }
  make_room(Use::Backup, kBytesOfOldBackups, bytes, Priority::Spare, kStepsOfABackup);
  return make_room(Use::Backup, limit, bytes, Priority::Spare) >= bytes;
}

void Budget::add(const std::shared_ptr<Copy>& copy, Priority priority) {
  Account& own = account(copy->use);
  const Locked lock;
  if (own.copies.size() >= own.sweep_at) {
    own.sweep_since(0);
    own.sweep_at = 64 + 2 * own.copies.size();
  }
  own.copies.push_back({copy, priority, steps_});
}

void Budget::Account::sweep_since(uint32_t step) {
  auto first = copies.end();
  while (first != copies.begin() && std::prev(first)->step >= step) {
    --first;
  }
  copies.erase(std::remove_if(first, copies.end(), [](const Held& each) { return each.copy.expired(); }),
               copies.end());
}

// A weak pointer keeps the block of a copy that has died. Those blocks lie between the ones of their step's
// graph, so they would keep the heap in pieces, and slow malloc down on every later step.
void Budget::end_step(const Locked&) {
  for (Account& each : accounts_) {
    each.sweep_since(steps_ - 1);  // the forward ran before the step was counted
  }
}

}  // namespace vprof
