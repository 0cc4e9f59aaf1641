// Follows each set of replicas from its model's first collective to its death, and indexes its tensors.
#include <pybind11/stl.h>

#include "compat/frame_variables.h"
#include "core/python_calls.h"
#include "values/replica_set.h"

namespace vprof {

void Replicas::reindex(const Locked&, Slot slot, const void* from, const void* to) {
  if (from == to) {
    return;
  }
  if (const auto found = slots_.find(from); found != slots_.end()) {
    Slots& slots = found->second;
    slots.erase(std::remove(slots.begin(), slots.end(), slot), slots.end());
    if (slots.empty()) {
      slots_.erase(found);
    }
  }
  if (to) {
    slots_[to].push_back(slot);
  }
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
    set->unless_busy([&] {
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
        if (slot.set == set.get()) {
          count(lock, slot, site.get(), op);
        }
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
  if (this_thread().depth == 0) {
    shielded([&] { check_last(set); });
  }
  const Locked lock;
  for (uint32_t index = 0; index < set->parameters.size(); ++index) {
    const auto& parameter = set->parameters[index];
    reindex(lock, {set.get(), index, false}, parameter.counter_address(), nullptr);
    for (const bool gradient : {false, true}) {
      reindex(lock, {set.get(), index, gradient}, parameter.places[gradient].storage.address(), nullptr);
    }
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
    auto& parameter = set.parameters[index];
    reindex(lock, {&set, index, false}, parameter.counter_address(), fresh[index].counter_address());
    parameter.counter.swap(fresh[index].counter);
    relocate(lock, {&set, index, false}, fresh[index].places[0]);
    relocate(lock, {&set, index, true}, fresh[index].places[1]);
  }
}

void Replicas::after_fork(const Locked& lock) {
  abandon(sets_);
  abandon(slots_);
  passes_running_ = 0;
  publish(lock);
}

}  // namespace vprof
