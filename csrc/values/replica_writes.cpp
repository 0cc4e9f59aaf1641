// Counts the writes to replicas and to their gradients, by line.
#include "values/replica_set.h"

namespace vprof {
namespace {

constexpr size_t kMostReplicaLines = 256, kMostNewPaths = 64, kMostWrappedWrites = 1 << 13;
constexpr uint64_t kRareRounds = 3;

}  // namespace

Replicas::Slots Replicas::slots_of(const Locked&, const c10::TensorImpl& tensor) const {
  // `.data` shares only the storage. `p.data = new` keeps only the counter, and a DTensor has nothing else.
  auto found = slots_.find(plain_storage(tensor));
  if (found == slots_.end()) {
    found = slots_.find(compat::counter_of(tensor));
    return found != slots_.end() ? found->second : Slots();
  }
  if (found->second.size() == 1) {
    return found->second;
  }
  Slots slots;
  const Span written = TensorLayout(tensor).bytes();
  std::ranges::copy_if(found->second, std::back_inserter(slots), [&](Slot slot) {
    const Span own = slot.set->parameters[slot.index].places[slot.gradient].layout.bytes();
    return own.begin < written.end && written.begin < own.end;
  });
  return slots;
}

void Replicas::count(const Locked& lock, Slot slot, Site* site, Op* op) {
  ReplicaSet& set = *slot.set;
  auto& parameter = set.parameters[slot.index];
  parameter.changed[slot.gradient] = true;
  // Only a write between backward and the update can undo a reduction.
  if (slot.gradient && (passes_running_ > 0 || parameter.updated_after == set.passes)) {
    return;
  }
  const bool unreduced = !slot.gradient && !set.reduced;
  auto is_same = [&](const ReplicaLine& line) {
    return (line.site && site ? line.site->stack_key == site->stack_key : line.site.get() == site) &&
           line.gradient == slot.gradient && line.unreduced == unreduced;
  };
  // The lines of the training loop come after those of the set-up.
  auto found = std::find_if(set.lines.rbegin(), set.lines.rend(), is_same);
  if (found == set.lines.rend()) {
    if (frames_with(site, kWrapsInDdp) > 0) {
      return;  // DDP's first broadcast does not write on every rank
    }
    if (site != nullptr && set.lines.size() >= kMostReplicaLines) {
      return count(lock, slot, nullptr, nullptr);
    }
    set.lines.push_back({SitePtr::reclaim_copy(site), op, slot.gradient, unreduced,
                         unreduced ? set.forward : SitePtr(), frames_with(site, kInOptimizer) > 0});
    found = set.lines.rbegin();
  }
  ReplicaLine& line = *found;
  line.counts.resize(set.parameters.size());
  ++line.counts[slot.index];
  const uint64_t since = set.round - std::exchange(line.last_round, set.round);
  if (!slot.gradient) {
    // A line that writes now and then may be averaging the replicas, and they agree only just after it.
    set.wanted |= (since > 1 || line.returns == 0) && std::has_single_bit(++line.returns);
    line.rounds += since > 0 || line.rounds == 0;
    // Updates tell the steps apart. A write that comes once must not keep all later steps from matching.
    const uint64_t key = site ? site->stack_key : 1;
    if (line.in_optimizer || line.rounds > kRareRounds) {
      set.updates += key;
    } else {
      set.rare_writes += mix(key, line.rounds);
    }
    set.written = true;
    parameter.updated_after = set.passes;
  }
}

void Replicas::note_write(const Locked& lock, const c10::TensorImpl& tensor, Site* site, Op* op) {
  for (const Slot slot : slots_of(lock, tensor)) {
    count(lock, slot, site, op);
  }
}

void Replicas::note_gradient(const at::Tensor& leaf) {
  if (!leaf.defined() || plain_storage(*leaf.unsafeGetTensorImpl()) == nullptr) {
    return;
  }
  ReplicaPlace places[2] = {ReplicaPlace(&leaf), ReplicaPlace(&leaf.grad())};
  const Locked lock;
  const auto found = slots_.find(compat::counter_of(*leaf.unsafeGetTensorImpl()));
  if (found == slots_.end() || found->second.size() != 1) {
    return;
  }
  const Slot slot = found->second[0];
  auto& parameter = slot.set->parameters[slot.index];
  if (parameter.places[0].storage.address() != places[0].storage.address()) {
    // An assignment to `.data` that no hook has told of.
    if (!parameter.assigned) {
      count(lock, slot, nullptr, nullptr);
    }
    relocate(lock, slot, places[0]);
  }
  parameter.assigned = false;
  relocate(lock, {slot.set, slot.index, true}, places[1]);
  slot.set->reached = true;
}

void Replicas::note_assignment(const c10::TensorImpl& tensor, Site* site, Op* op) {
  const Locked lock;
  if (const auto found = slots_.find(compat::counter_of(tensor)); found != slots_.end()) {
    for (const Slot slot : found->second) {
      count(lock, slot, site, op);
      slot.set->parameters[slot.index].assigned = true;
    }
  }
}

void Replicas::note_path(Site& site) {
  if (site.module && this_thread().pass == nullptr && frames_with(&site, kInDdp) == 0) {
    const Locked lock;
    if (new_paths_.size() < kMostNewPaths) {
      new_paths_.push_back(SitePtr::reclaim_copy(&site));
    }
  }
}

void Replicas::note_wrapped_write(const Locked&, const c10::TensorImpl& parameter, Site* site, Op* op) {
  if (wrapped_writes_.size() < kMostWrappedWrites && compat::counter_of(parameter) != nullptr) {
    wrapped_writes_.push_back({compat::weak_counter(parameter), SitePtr::reclaim_copy(site), op});
  }
}

}  // namespace vprof
