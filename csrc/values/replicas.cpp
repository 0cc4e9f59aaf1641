#include <c10/util/ScopeExit.h>
#include <pybind11/stl.h>

#include "compat/frame_variables.h"
#include "values/replica_set.h"
#include "values/saved_values.h"

namespace vprof {
namespace {

constexpr size_t kMostReplicaLines = 256, kMostSamples = 5, kMostNewPaths = 64, kMostWrappedWrites = 1 << 13;
constexpr uint64_t kRareRounds = 3;

int frames_with(const Site* site, FrameFlag flag) {
  return site ? std::ranges::count_if(site->frames, [&](auto& frame) { return frame->flags & flag; }) : 0;
}

// Runs `work` unless another thread is hashing this set.
template <typename Work>
void unless_busy(ReplicaSet& set, Work&& work) {
  if (!set.busy.exchange(true)) {
    const auto done = c10::make_scope_exit([&] { set.busy = false; });
    work();
  }
}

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

void Replicas::reindex(const Locked&, Slot slot, const void* from, const void* to) {
  if (from == to) {
    return;
  }
  if (const auto found = slots_.find(from); found != slots_.end()) {
    Slots& slots = found->second;
    slots.erase(std::remove(slots.begin(), slots.end(), slot), slots.end());
    slots.empty() ? void(slots_.erase(found)) : void();
  }
  to ? slots_[to].push_back(slot) : void();
}

// Leaves the old place in `place`, to be dropped after the lock.
void Replicas::relocate(const Locked& lock, Slot slot, ReplicaPlace& place) {
  auto& parameter = slot.set->parameters[slot.index];
  ReplicaPlace& own = parameter.places[slot.gradient];
  parameter.changed[slot.gradient] |= own.storage.address() != place.storage.address();
  reindex(lock, slot, own.storage.address(), place.storage.address());
  std::swap(own, place);
}

void Replicas::publish(const Locked&) {
  tracker.has_replicas = !sets_.empty();
  tracker.checking_replicas =
      std::ranges::any_of(sets_, [](const SetPtr& set) { return set->check != nullptr; });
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
  if (set.last_line >= set.lines.size() || !is_same(set.lines[set.last_line])) {
    set.last_line = std::ranges::find_if(set.lines, is_same) - set.lines.begin();
  }
  if (set.last_line == set.lines.size()) {
    if (site != nullptr && set.lines.size() >= kMostReplicaLines) {
      return count(lock, slot, nullptr, nullptr);
    }
    set.lines.push_back({SitePtr::reclaim_copy(site), op, slot.gradient, unreduced,
                         unreduced ? set.forward : SitePtr(), frames_with(site, kWrapsInDdp) > 0,
                         frames_with(site, kInOptimizer) > 0});
  }
  ReplicaLine& line = set.lines[set.last_line];
  if (line.wraps) {
    return;
  }
  line.counts.resize(set.parameters.size());
  ++line.counts[slot.index];
  const uint64_t since = set.round - std::exchange(line.last_round, set.round);
  if (!slot.gradient) {
    // A line that writes now and then may be averaging the replicas, and they agree only just after it.
    set.wanted |= (since > 1 || line.returns == 0) && std::has_single_bit(++line.returns);
    line.rounds += since > 0 || line.rounds == 0;
    // Updates tell the steps apart. A write that comes once must not keep all later steps from matching.
    const uint64_t key = site ? site->stack_key : 1;
    line.in_optimizer || line.rounds > kRareRounds ? set.updates += key
                                                   : set.rare_writes += mix(key, line.rounds);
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
    parameter.assigned ? void() : count(lock, slot, nullptr, nullptr);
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
    new_paths_.size() < kMostNewPaths ? new_paths_.push_back(SitePtr::reclaim_copy(&site)) : void();
  }
}

void Replicas::note_wrapped_write(const Locked&, const c10::TensorImpl& parameter, Site* site, Op* op) {
  if (wrapped_writes_.size() < kMostWrappedWrites && compat::counter_of(parameter) != nullptr) {
    wrapped_writes_.push_back({compat::weak_counter(parameter), SitePtr::reclaim_copy(site), op});
  }
}

void Replicas::note_collective(const void* group) {
  if (compat::is_tracing()) {
    return;
  }
  ThreadState& thread = this_thread();
  // DDP's constructor has collectives, and from there on every write to its parameters counts.
  if (recording() && thread.depth == 0 && thread.pass == nullptr &&
      frames_with(current_site(thread).get(), kWrapsInDdp) > 0) [[unlikely]] {
    if (python_calls::Gil gil; gil) {
      for (const auto* frame = top_frame(thread); frame != nullptr; frame = python::caller(frame)) {
        if (python::instruction_offset(frame) >= 0 && python::executable(frame) == ddp_constructor) {
          adopt(python::variables_of(frame)["self"]);
        }
      }
    }
  }
  const Locked lock;
  for (const SetPtr& set : sets_) {
    set->collectives += set->group == group;
  }
}

// Needs the GIL. With None, it adopts what the search for models has met.
void Replicas::adopt(py::handle wrapper) {
  for (const py::handle found : python_calls::call("find_replicas", py::make_tuple(wrapper))) {
    const auto [handle, model, group] = found.cast<std::tuple<int64_t, py::object, py::object>>();
    const auto set = std::make_shared<ReplicaSet>();
    set->handle = handle;
    set->is_late = wrapper.is_none();
    set->group = compat::group_address(group);
    set->death = py::weakref(model, py::cpp_function([this, weak = std::weak_ptr(set)](py::handle) {
                               shielded([&] { retire(weak.lock()); });
                             }));
    unless_busy(*set, [&] {
      {
        const Locked lock;
        sets_.push_back(set);
        publish(lock);
      }
      find_tensors(*set);
    });
    const Locked lock;
    for (const auto& [counter, site, op] :
         set->is_late ? std::span(wrapped_writes_) : std::span<WrappedWrite>()) {
      const auto slots = slots_.find(counter._unsafe_get_target());
      for (const Slot slot : slots != slots_.end() ? slots->second : Slots()) {
        slot.set == set.get() ? count(lock, slot, site.get(), op) : void();
      }
    }
  }
}

// With the GIL, as the model dies. Its parameters are still there.
void Replicas::retire(const SetPtr& set) {
  if (!set) {
    return;
  }
  set->death = py::object();
  this_thread().depth == 0 ? shielded([&] { check_last(set); }) : void();
  const Locked lock;
  for (auto entry = slots_.begin(); entry != slots_.end();) {
    Slots& slots = entry->second;
    slots.erase(std::remove_if(slots.begin(), slots.end(), [&](Slot slot) { return slot.set == set.get(); }),
                slots.end());
    entry = slots.empty() ? decltype(entry)(slots_.erase(entry)) : std::next(entry);
  }
  set->is_retired = true;
  std::erase(sets_, set);
  publish(lock);
}

// The program may have replaced any parameter, its memory or its gradient.
void Replicas::find_tensors(ReplicaSet& set) {
  const python_calls::Gil gil;
  if (!gil) {
    return;
  }
  const py::tuple found = python_calls::call("list_replicas", py::make_tuple(set.handle));
  std::vector<ReplicaSet::Parameter> fresh;
  for (const py::handle entry : found[2]) {
    auto tensor = [&](int at) { return compat::tensor_of(PyTuple_GetItem(entry.ptr(), at)); };
    auto& parameter = fresh.emplace_back();
    parameter.places[0] = ReplicaPlace(tensor(1));
    parameter.places[1] = ReplicaPlace(tensor(2));
    if (parameter.places[0].storage.address() && compat::counter_of(*tensor(0)->unsafeGetTensorImpl())) {
      parameter.counter = compat::weak_counter(*tensor(0)->unsafeGetTensorImpl());
    }
  }
  auto description = found[0].cast<std::string>();
  auto modules = found[1].cast<std::vector<std::string>>();
  std::vector<ReplicaSet::Parameter> grown(fresh.size());
  const Locked lock;
  if (set.is_retired || fresh.size() < set.parameters.size()) {
    return;
  }
  set.description.swap(description);
  set.modules.swap(modules);
  std::ranges::swap_ranges(set.parameters, grown);
  set.parameters.swap(grown);
  for (uint32_t index = 0; index < fresh.size(); ++index) {
    auto address = [](const auto& counter) { return counter ? counter->_unsafe_get_target() : nullptr; };
    auto& counter = set.parameters[index].counter;
    reindex(lock, {&set, index, false}, address(counter), address(fresh[index].counter));
    counter.swap(fresh[index].counter);
    relocate(lock, {&set, index, false}, fresh[index].places[0]);
    relocate(lock, {&set, index, true}, fresh[index].places[1]);
  }
}

void Replicas::add_sample(ReplicaSet& set, ReplicaCheck& check, int writer) {
  ReplicaSample sample{writer, 0, {}, nullptr};
  std::vector<ReplicaPlace> places;
  {
    const Locked lock;
    sample.collectives = set.at_end;
    places.reserve(2 * set.parameters.size());
    for (const bool gradient : {false, true}) {
      for (auto& parameter : set.parameters) {
        const bool changed = std::exchange(parameter.changed[gradient], false) || check.samples.empty();
        const bool is_wanted = !gradient || (check.phase != kFinal && !check.has_update);
        sample.unchanged.push_back(!changed || !is_wanted);
        sample.unchanged.back() ? places.emplace_back() : places.emplace_back(parameter.places[gradient]);
      }
    }
  }
  std::vector<at::Tensor> tensors;
  for (const ReplicaPlace& place : places) {
    const c10::Storage storage = place.storage.lock();
    const bool is_readable = storage && !compat::may_be_capturing(storage.device());
    tensors.push_back(is_readable ? place.layout.view(storage) : at::Tensor());
  }
  sample.hashes = std::make_shared<Hashes>(tensors);
  check.has_update |= writer > 0;
  check.samples.push_back(std::move(sample));
}

void Replicas::begin_check(ReplicaSet& set, TraceSteps steps, const char* phase) {
  end_check(set);
  const auto check = std::make_shared<ReplicaCheck>();
  {
    const Locked lock;
    *check = {std::move(steps), phase,
              set.collectives,  phase == kFinal ? set.updates + set.rare_writes : set.digest,
              set.round,        {}};
    std::ranges::copy_if(set.lines, std::back_inserter(check->lines), std::not_fn(&ReplicaLine::wraps));
  }
  add_sample(set, *check, -1);
  Locked lock;
  set.check = check;
  publish(lock);
  const bool is_audited =
      std::ranges::any_of(set.parameters, [](auto& each) { return each.counter.has_value(); });
  lock.unlock();
  is_audited ? void() : end_check(set);
}

void Replicas::end_check(ReplicaSet& set) {
  Locked lock;
  const auto check = std::move(set.check);
  publish(lock);
  const std::string description = check ? set.description : "";
  lock.unlock();
  if (!check) {
    return;
  }
  auto write = [description, check] { write_replica_check(description, *check); };
  auto is_ready = [check] {
    return std::ranges::all_of(check->samples, [](auto& sample) { return sample.hashes->ready(); });
  };
  const c10::Device device = check->samples.front().hashes->device();
  device.is_cpu() && is_ready() ? write() : tracker.values().when_ready(device, {}, is_ready, write);
}

void Replicas::before_write(const c10::TensorImpl& tensor, c10::function_ref<SitePtr()> site) {
  std::vector<std::pair<SetPtr, bool>> open;  // with whether the tensor is one of its parameters
  {
    const Locked lock;
    const Slots slots = slots_of(lock, tensor);
    for (const SetPtr& set : sets_) {
      auto is_own = [&](Slot slot) { return slot.set == set.get() && !slot.gradient; };
      const bool is_parameter = std::ranges::any_of(slots, is_own);
      if (set->check && (--set->check->writes_left <= 0 || is_parameter) && passes_running_ == 0) {
        open.emplace_back(set, is_parameter);
      }
    }
  }
  for (const auto& [set, is_parameter] : open) {
    unless_busy(*set, [&, &set = set, is_parameter = is_parameter] {
      const auto check = (Locked(), set->check);
      if (!check || !is_parameter || check->samples.size() >= kMostSamples) {
        return end_check(*set);
      }
      if (const int writer = frames_with(site().get(), kInOptimizer);
          writer != check->samples.back().writer) {
        find_tensors(*set);
        add_sample(*set, *check, writer);
      }
    });
  }
}

void Replicas::begin_pass(const Locked&) {
  ++passes_running_;
  for (const SetPtr& set : sets_) {
    set->at_begin = set->collectives;
  }
}

void Replicas::end_pass(const Pass& pass, bool raised) {
  if (tracker.origins().models.has_new_model.exchange(false)) [[unlikely]] {
    if (python_calls::Gil gil; gil) {
      shielded([&] { adopt(py::none()); });
    }
  }
  Locked lock;
  passes_running_ = std::max(0, passes_running_ - 1);
  const std::vector<SitePtr> paths = std::exchange(new_paths_, {});
  wrapped_writes_.clear();
  const std::vector<SetPtr> sets = sets_;
  lock.unlock();
  for (const SetPtr& set : sets) {
    lock.lock();
    const char* phase = set->end_pass(paths, tracker.values().audits.longest_gap());
    const auto open = set->check;
    lock.unlock();
    if (phase == nullptr && !open) [[likely]] {
      continue;
    }
    unless_busy(*set, [&] {
      // With accumulated gradients, the update may be several passes away.
      open && (raised || open->samples.size() > 1) ? end_check(*set) : void();
      if (phase != nullptr && !raised) {
        find_tensors(*set);
        begin_check(*set, pass.outcome->steps, phase);
      }
    });
  }
}

void Replicas::check_last(const SetPtr& set) {
  unless_busy(*set, [&] {
    end_check(*set);
    Locked lock;
    // A program may end a recording at every step.
    if (!recording() || set->round <= set->last_final + set->last_final / 4) {
      return;
    }
    set->last_final = set->round;
    lock.unlock();
    TraceSteps steps = tracker.traces().current_steps(this_thread());
    begin_check(*set, std::move(steps), kFinal);
    end_check(*set);
  });
}

void Replicas::end_checks(bool check_again) {
  for (const SetPtr& set : std::vector((Locked(), sets_))) {
    check_again ? check_last(set) : unless_busy(*set, [&] { end_check(*set); });
  }
}

void Replicas::after_fork(const Locked& lock) {
  abandon(sets_);
  abandon(slots_);
  passes_running_ = 0;
  publish(lock);
}

}  // namespace vprof
