// Begins a check of replicas, adds samples to it as the writers change, and ends it.
#include "values/replica_set.h"
#include "values/saved_values.h"

namespace vprof {
namespace {

constexpr size_t kMostSamples = 5;

}  // namespace

void Replicas::add_sample(ReplicaSet& set, ReplicaCheck& check, int writer) {
  ReplicaSample sample{writer, 0, {}, nullptr};
  // Gradients matter only until an optimizer has used them.
  const bool wants_gradients = check.phase != kFinal && std::ranges::none_of(check.samples, [](auto& each) {
                                 return each.writer > 0;
                               });
  std::vector<ReplicaPlace> places;
  {
    const Locked lock;
    sample.collectives = set.at_end;
    places.reserve(2 * set.parameters.size());
    for (const bool gradient : {false, true}) {
      for (auto& parameter : set.parameters) {
        const bool changed = std::exchange(parameter.changed[gradient], false) || check.samples.empty();
        sample.unchanged.push_back(!changed || (gradient && !wants_gradients));
        if (sample.unchanged.back()) {
          places.emplace_back();
        } else {
          places.emplace_back(parameter.places[gradient]);
        }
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
  check.samples.push_back(std::move(sample));
}

void Replicas::begin_check(ReplicaSet& set, TraceSteps steps, const char* phase) {
  end_check(set);
  const auto check = std::make_shared<ReplicaCheck>();
  {
    const Locked lock;
    *check = {std::move(steps), phase,
              set.collectives,  phase == kFinal ? set.updates + set.rare_writes : set.digest,
              set.round,        set.lines};
  }
  add_sample(set, *check, -1);
  Locked lock;
  set.check = check;
  publish(lock);
  const bool is_audited =
      std::ranges::any_of(set.parameters, [](auto& each) { return each.counter.has_value(); });
  lock.unlock();
  if (!is_audited) {
    end_check(set);
  }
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
  if (device.is_cpu() && is_ready()) {
    write();
  } else {
    tracker.values().when_ready(device, {}, is_ready, write);
  }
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
    set->unless_busy([&, &set = set, is_parameter = is_parameter] {
      const auto check = under_lock([&] { return set->check; });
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
    set->unless_busy([&] {
      // With accumulated gradients, the update may be several passes away.
      if (open && (raised || open->samples.size() > 1)) {
        end_check(*set);
      }
      if (phase != nullptr && !raised) {
        find_tensors(*set);
        begin_check(*set, pass.outcome->steps, phase);
      }
    });
  }
}

void Replicas::check_last(const SetPtr& set) {
  set->unless_busy([&] {
    end_check(*set);
    Locked lock;
    // A program may end a recording at every step.
    if (!recording() || set->round <= set->last_final + set->last_final / 4) {
      return;
    }
    set->last_final = set->round;
    lock.unlock();
    TraceSteps steps = tracker.traces().current_steps(this_thread());
    if (const Locked again; this_thread().pass == nullptr) {
      for (auto& [trace, step] : steps) {
        step = trace->last_step();
      }
    }
    begin_check(*set, std::move(steps), kFinal);
    end_check(*set);
  });
}

void Replicas::end_checks(bool check_again) {
  for (const SetPtr& set : under_lock([&] { return sets_; })) {
    if (check_again) {
      check_last(set);
    } else {
      set->unless_busy([&] { end_check(*set); });
    }
  }
}

}  // namespace vprof
