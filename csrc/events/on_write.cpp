#include "events/on_write.h"

namespace vprof {
namespace {

Op& data_assignment = *new Op{{"Tensor.data", {}}, /*collective=*/false, /*unversioned=*/true};

}  // namespace

VPROF_HOT bool may_hit_saves(const Op& op, const c10::TensorImpl& tensor) {
  // Kernels write to their own fresh outputs all the time, and what has no second reference has no save.
  if (compat::is_unshared(tensor) || op.metadata_only) [[likely]] {
    return false;
  }
  const Locked lock;
  return tracker.saves().checkpoints.any_waits(lock) || tracker.values().repairs.has_swaps() ||
         tracker.saves().has_storage(lock, compat::storage_of(tensor).unsafeGetStorageImpl());
}

void record_inner_bump(ThreadState& thread, Op& op, const c10::TensorImpl& tensor, uint32_t before) {
  shielded([&] {
    SitePtr site = site_if_recording(thread);
    record_bump(write_moment(thread, std::move(site), &op, tensor, thread.clock.now()), tensor, before, true);
  });
}

Moment Write::moment(const c10::TensorImpl& tensor) {
  if (time_ == 0) {
    site_ = site_if_recording(thread_);
    time_ = thread_.clock.now();
  }
  return write_moment(thread_, site_, &op_, tensor, time_);
}

void Write::announce(const c10::TensorImpl& tensor) {
  tracker.origins().collectives.note(tensor, moment(tensor), is_awaited);
}

void Write::touch_saves(Target& target, const Selection* selection) {
  const c10::TensorImpl& tensor = *target.tensor;
  const c10::StorageImpl* storage = plain_storage(tensor);
  if (storage == nullptr) {
    if (repairing()) {
      back_up_for_write(tensor, {});
    }
    return;
  }
  if (tracker.values().repairs.has_swaps() && tracker.values().repairs.end_swaps_for_write(tensor))
      [[unlikely]] {
    return;
  }
  if (const Locked lock; tracker.saves().checkpoints.any_waits(lock) && !op_.batch_norm) [[unlikely]] {
    tracker.saves().checkpoints.watch_parameter(lock, tensor, TensorLayout(tensor));
  }
  auto is_hit = [](const Save& save) {
    return !save.exempt || (save.extras && save.extras->displaced == Displaced::Freed);
  };
  const auto hits = overwrite_saves(tensor, selection, &op_, is_hit, [&] {
    Moment write = moment(tensor);
    tracker.origins().graphs.add_line_of_write(write, tensor, /*by_version=*/false);
    return write;
  });
  target.hit = hits.has_value();
  if (hits) {
    hits_.insert(hits_.end(), hits->begin(), hits->end());
  }
}

void Write::exempt_own_save(const c10::TensorImpl& tensor) {
  const c10::StorageImpl* storage = plain_storage(tensor);
  if (storage == nullptr || tracker.last_serial.load(std::memory_order_relaxed) == thread_.older_saves) {
    return;
  }
  Locked lock;
  Save* newest = nullptr;
  tracker.saves().for_each_in(lock, storage, [&](Save& save) {
    if (save.thread == thread_.number && save.serial > (newest ? newest->serial : thread_.older_saves)) {
      newest = &save;
    }
  });
  if (newest == nullptr) {
    return;
  }
  extras_of(lock, *newest).ignored = op_.batch_norm;
  newest->exempt = true;
  tracker.saves().ignore_writes(lock, *newest);
  filled_ = {op_.batch_norm ? nullptr : newest, &tensor};
  // What it held before this call says nothing of a recomputation either.
  if (const auto checkpointed = newest->extras->checkpointed) {
    lock.unlock();
    std::lock_guard own(checkpointed->checkpoint->mutex);
    checkpointed->sample.reset();
  }
}

// From now on it is a save like any other, whose values are those that the operator has left.
void Write::follow_filled_save() {
  const auto [save, tensor] = filled_;
  SaveExtras stale;
  Locked lock;
  save->exempt = false;
  tracker.saves().index_storage(lock, *save, plain_storage(*tensor));
  std::swap(stale.sample, save->extras->sample);
  std::swap(stale.fingerprint, save->extras->fingerprint);
  lock.unlock();
  if (options().deep) {
    add_fingerprint(*save, *tensor);
  }
  if (tracker.auditing && !save->replay) {
    tracker.values().audits.audit(*save, *tensor);
  }
  if (const auto checkpointed = save->extras->checkpointed) {
    std::lock_guard own(checkpointed->checkpoint->mutex);
    checkpointed->sample = under_lock([&save = save] { return save->extras->sample; });
    checkpointed->is_filled_later = true;
  }
}

// The fast path for a foreach operator, with one lock for all. It leaves the targets that have saves.
void Write::log_plain_bumps() {
  const c10::TensorImpl& first = *targets_.front().tensor;
  if (compat::version_of(first) == targets_.front().version || !plain_storage(first)) {
    return;
  }
  const Moment write = moment(first);
  if (!write.site || (write.site->flags & (kInCompiledGraph | kCallsWait))) {
    return;
  }
  with_log([&](const Locked& lock, Trace* trace) {
    for (Target& target : targets_) {
      const c10::TensorImpl& tensor = *target.tensor;
      const c10::StorageImpl* storage = plain_storage(tensor);
      const uint32_t version = compat::version_of(tensor);
      if (trace && version != target.version && storage && storage->device() == write.device_stream.device &&
          !tracker.saves().has_counter(lock, compat::counter_of(tensor))) {
        log_write(lock, *trace,
                  {write.site.get(), &op_, write.device_stream, write.thread, write.time, version, true},
                  tensor, storage, tracker.origins().names.find(lock, storage, tensor));
        target.version = version;
      }
    }
  });
}

void Write::finish(bool bump_may_follow) {
  if (targets_.size() > 2 && fast_paths() && !op_.unversioned && !repairing()) {
    log_plain_bumps();
  }
  for (const Hit& each : hits_) {
    if (each.ticket.writer != 0) {
      each.history->after_write(compat::storage_of(*each.tensor), each.ticket);
    }
  }
  if (filled_.first != nullptr) [[unlikely]] {
    follow_filled_save();
  }
  thread_.last_targets = 0;
  for (const Target& target : targets_) {
    const c10::TensorImpl& tensor = *target.tensor;
    if (compat::version_of(tensor) != target.version) {
      // Bumped inside the kernel, as foreach operators do. Inside a library's, the bump was recorded then.
      if (!op_.foreign) {
        record_bump(moment(tensor), tensor, target.version, true);
      }
    } else if (op_.unversioned && recording()) {
      const Moment write = moment(tensor);
      with_log([&](const Locked& lock, Trace* trace) {
        if (trace != nullptr) {
          log_write(lock, *trace, write, tensor, !op_.collective && !target.hit);
        }
      });
    } else if (targets_.size() > 1 && tracker.has_replicas.load(std::memory_order_relaxed) && recording()) {
      // No bump need follow for a list of tensors, as when a loss scaler divides the gradients.
      const Moment write = moment(tensor);
      tracker.values().replicas.note_write(Locked(), tensor, write.site.get(), &op_);
    }
    if (bump_may_follow && thread_.last_targets < thread_.last_counters.size()) {
      thread_.last_counters[thread_.last_targets++] = compat::counter_of(tensor);
    }
  }
  thread_.last_op = &op_;
  thread_.last_write_time = time_;
}

void Write::assign_data(const c10::TensorImpl& tensor, const std::function<void()>& assign,
                        const c10::TensorImpl& values) {
  ThreadState& thread = this_thread();
  if (thread.depth > 0 || plain_storage(tensor) == nullptr) {
    return assign();
  }
  // Held, so that its address is not reused before the saves have left its list.
  const c10::Storage old_storage = compat::storage_of(tensor);
  const TensorLayout old_layout(tensor);
  const bool comparable = plain_storage(values) && tensor.device() == values.device() &&
                          old_layout.same_shape(TensorLayout(values));
  // FSDP assigns each parameter the very memory that it has.
  if (comparable && plain_storage(values) == plain_storage(tensor) && TensorLayout(values) == old_layout) {
    return assign();
  }
  if (tracker.has_replicas.load(std::memory_order_relaxed) && recording()) {
    shielded([&] {
      tracker.values().replicas.note_assignment(tensor, current_site(thread).get(), &data_assignment);
    });
  }
  if (tracker.values().repairs.has_swaps()) [[unlikely]] {
    shielded([&] { tracker.values().repairs.end_swaps_for_write(tensor, /*may_be_scratch=*/false); });
  }
  // A save of a view keeps the old memory. Only a save of this very tensor moves with it.
  auto moves = [&](const Save& save) { return save.data == &tensor; };
  auto moving_saves = [&](const Locked& lock) {
    std::vector<Save*> found;
    tracker.saves().for_each_overlapping(lock, old_storage.unsafeGetStorageImpl(), old_layout,
                                         [&](Save& save) {
                                           if (moves(save)) {
                                             found.push_back(&save);
                                           }
                                         });
    return found;
  };
  std::vector<WeakStorage> old_pins;
  ska::flat_hash_map<std::shared_ptr<OverwriteHistory>, size_t> moving;  // how many saves of each history
  Write write(thread, data_assignment);
  shielded([&] {
    Locked lock;
    for (const Save* save : moving_saves(lock)) {
      ++moving[save->history];
    }
    lock.unlock();
    if (moving.empty() || !comparable) {
      return;
    }
    for (const auto& [history, count] : moving) {
      if (history && history->saves > count) {
        const auto own = history->split_off();
        const Locked relock;
        for (Save* save : moving_saves(relock)) {
          if (save->history == history) {
            set_history(relock, *save, own);
          }
        }
      }
    }
    write.hits_ = overwrite_saves(tensor, nullptr, &data_assignment, moves, [&] {
                    return write.moment(tensor);
                  }).value_or(std::vector<Hit>());
    if (repairing() ||
        std::ranges::any_of(write.hits_, [](const Hit& each) { return each.ticket.writer != 0; })) {
      compat::use_on_current_stream(old_storage);  // it may be freed now, while a device is still copying it
    }
  });
  assign();
  if (moving.empty()) {
    return;
  }
  shielded([&] {
    const TensorLayout layout = comparable ? TensorLayout(tensor) : TensorLayout();
    Locked lock;
    for (Save* save : moving_saves(lock)) {
      tracker.saves().ignore_writes(lock, *save);
      save->exempt = !comparable;
      if (!comparable) {
        extras_of(lock, *save).displaced = Displaced::Replaced;
      } else {
        tracker.saves().note_move(lock, *save, layout);
        if (save->is_watched_tensor) {
          old_pins.push_back(std::exchange(save->pin, WeakStorage(tensor)));
        }
        tracker.saves().index_storage(lock, *save, plain_storage(tensor));
      }
    }
    lock.unlock();
    for (const Hit& each : write.hits_) {
      each.history->moved(layout);
    }
    write.finish(false);
  });
}

void Write::note_data_of_weight(const c10::TensorImpl& tensor, const c10::TensorImpl& values) {
  ThreadState& thread = this_thread();
  if (const c10::StorageImpl* storage = plain_storage(values);
      storage != nullptr && thread.depth == 0 && recording() && compat::was_told_to_require_grad(tensor) &&
      !(storage == plain_storage(tensor) && TensorLayout(values) == TensorLayout(tensor))) {
    const Moment write = Write(thread, data_assignment).moment(values);
    tracker.origins().last_writes.note_weight(Locked(), storage, write);
  }
}

void on_shrink(const c10::StorageImpl& storage, size_t new_bytes) {
  ThreadState& thread = this_thread();
  SitePtr site = thread.depth == 0 ? site_if_recording(thread) : SitePtr();
  const Locked lock;
  tracker.checks().note_freeing(
      lock, storage, {.site = std::move(site), .thread = thread.number, .time = thread.clock.now()});
  tracker.origins().names.note_resized(lock, &storage);
  tracker.saves().for_each_in(lock, &storage, [&](Save& save) {
    if (save.layout().bytes().end > static_cast<int64_t>(new_bytes)) {
      // The refill will write what was there before, so it gets no copy. On an audited step the sample will
      // tell, and the save stays in the index to learn who refills it.
      if (!std::exchange(save.exempt, true) && !save.is_parameter_watch && !save.consumed) {
        extras_of(lock, save).displaced = Displaced::Freed;
      }
      if (!save.extras || !save.extras->sample) {
        tracker.saves().ignore_writes(lock, save);
      }
    }
  });
}

}  // namespace vprof
