#include "events/on_write.h"

#include "core/open_traces.h"
#include "events/on_bump.h"
#include "evidence/freed_storages.h"
#include "origins/collectives.h"
#include "origins/compiled_graphs.h"
#include "saves/checkpoints.h"
#include "saves/event_log.h"
#include "saves/recomputation.h"
#include "saves/repair.h"
#include "saves/swap.h"

namespace vprof {
namespace {

Op& data_assignment = *new Op{{"Tensor.data", {}}, /*collective=*/false, /*unversioned=*/true};

}  // namespace

VPROF_HOT bool may_hit_saves(const Op& op, const c10::TensorImpl& tensor) {
  // Kernels write to their own fresh outputs all the time, and what has no second reference has no save.
  if (compat::is_unshared(tensor) || op.metadata_only) [[likely]] {
    return false;
  }
  std::lock_guard lock(g.lock);
  return checkpoints_wait.load(std::memory_order_relaxed) || any_swaps.load(std::memory_order_relaxed) ||
         saves_by_storage.contains(compat::storage_of(tensor).unsafeGetStorageImpl());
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
  note_collective(tensor, moment(tensor));
}

void Write::touch_saves(Target& target, const Selection* selection) {
  const c10::TensorImpl& tensor = *target.tensor;
  const c10::StorageImpl* storage = plain_storage(tensor);
  if (storage == nullptr) {
    return repairing() ? back_up_for_write(tensor, &op_, {}) : void();
  }
  if (any_swaps.load(std::memory_order_relaxed) && end_swaps_for_write(tensor)) [[unlikely]] {
    return;
  }
  const TensorLayout layout(tensor);
  auto is_freed = [](const Save& save) { return save.extras && save.extras->displaced == Displaced::Freed; };
  auto is_hit = [&](const Save& save) {
    return (!save.exempt || is_freed(save)) && !save.consumed.load(std::memory_order_relaxed) &&
           overlaps(save.layout, layout);
  };
  {
    std::lock_guard lock(g.lock);
    if (checkpoints_wait.load(std::memory_order_relaxed) && !op_.batch_norm) [[unlikely]] {
      add_parameter_guard(tensor, layout);
    }
    if (saves_by_storage.contains(storage)) {
      saves_by_storage.for_each_near(storage, layout,
                                     [&](const Save& save) { target.hit = target.hit || is_hit(save); });
    }
  }
  if (!target.hit) [[likely]] {
    return;
  }
  // The site may need the GIL, so it is found between two looks at the index.
  Moment write = moment(tensor);
  add_line_of_write(write, tensor, /*by_version=*/false);
  if (repairing()) {
    back_up_for_write(tensor, &op_, write);
  }
  HitHistories histories;
  with_log([&](Trace* trace) {
    saves_by_storage.for_each_near(storage, layout, [&](Save& save) {
      if (is_hit(save) && is_freed(save)) {
        save.extras->refill = write;
      } else if (is_hit(save)) {
        save.replay ? note_replayed(save) : histories.add(trace, save, write);
      }
    });
  });
  begin_overwrites(histories, {write, tensor, layout, selection});
}

void Write::begin_overwrites(HitHistories& histories, const Overwrite& write) {
  for (auto& history : histories.all) {
    const auto ticket = history->before_write(write);
    hits_.push_back({std::move(history), &write.target, ticket});
  }
}

void Write::exempt_own_save(const c10::TensorImpl& tensor) {
  const c10::StorageImpl* storage = plain_storage(tensor);
  if (storage == nullptr || g.last_serial.load(std::memory_order_relaxed) == thread_.older_saves) {
    return;
  }
  std::unique_lock lock(g.lock);
  Save* newest = nullptr;
  saves_by_storage.for_each(storage, [&](Save& save) {
    if (save.thread == thread_.number && save.serial > (newest ? newest->serial : thread_.older_saves)) {
      newest = &save;
    }
  });
  if (newest == nullptr) {
    return;
  }
  extras_of(*newest).ignored = op_.batch_norm;
  newest->exempt = true;
  saves_by_storage.erase(*newest);
  // What it held before this call says nothing of a recomputation either.
  if (const auto checkpointed = newest->extras->checkpointed) {
    lock.unlock();
    std::lock_guard own(checkpointed->checkpoint->mutex);
    checkpointed->sample.reset();
  }
}

void Write::finish(bool bump_may_follow) {
  for (const Hit& each : hits_) {
    if (each.ticket.writer != 0) {
      each.history->after_write(compat::storage_of(*each.tensor), each.ticket);
    }
  }
  thread_.last_targets = 0;
  for (const Target& target : targets_) {
    const c10::TensorImpl& tensor = *target.tensor;
    if (compat::version_of(tensor) != target.version) {
      // Bumped inside the kernel, as foreach operators do. Inside a library's, the bump was recorded then.
      op_.foreign ? void() : record_bump(moment(tensor), tensor, target.version, true);
    } else if (op_.unversioned && recording()) {
      const Moment write = moment(tensor);
      with_log([&](Trace* trace) {
        if (trace != nullptr) {
          log_write(*trace, write, tensor, !op_.collective && !target.hit);
        }
      });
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
  if (any_swaps) [[unlikely]] {
    shielded([&] { end_swaps_for_write(tensor, /*may_be_scratch=*/false); });
  }
  // A save of a view keeps the old memory. Only a save of this very tensor moves with it.
  auto for_each_moving = [&](auto visit) {
    saves_by_storage.for_each_near(old_storage.unsafeGetStorageImpl(), old_layout, [&](Save& save) {
      if (save.data == &tensor) {
        visit(save);
      }
    });
  };
  ska::flat_hash_map<std::shared_ptr<OverwriteHistory>, size_t> moving;  // how many saves of each history
  Write write(thread, data_assignment);
  shielded([&] {
    std::unique_lock lock(g.lock);
    for_each_moving([&](Save& save) { ++moving[save.history]; });
    lock.unlock();
    if (moving.empty() || !comparable) {
      return;
    }
    const Moment moment = write.moment(tensor);
    if (repairing()) {
      back_up_for_assignment(tensor, moment);
    }
    for (const auto& [history, count] : moving) {
      if (history && history->saves > count) {
        const auto own = history->split_off();
        std::lock_guard relock(g.lock);
        for_each_moving(
            [&, &shared = history](Save& save) { save.history == shared ? set_history(save, own) : void(); });
      }
    }
    HitHistories histories;
    with_log([&](Trace* trace) {
      for_each_moving([&](Save& save) { save.consumed ? void() : histories.add(trace, save, moment); });
    });
    write.begin_overwrites(histories, {moment, tensor, old_layout, nullptr});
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
    std::unique_lock lock(g.lock);
    std::vector<Save*> moved;
    for_each_moving([&](Save& save) { moved.push_back(&save); });
    for (Save* save : moved) {
      saves_by_storage.erase(*save);
      save->exempt = !comparable;
      if (!comparable) {
        extras_of(*save).displaced = Displaced::Replaced;
      } else {
        save->layout = layout;
        extras_of(*save).moved = true;
        saves_by_storage.insert(*save, plain_storage(tensor));
      }
    }
    lock.unlock();
    for (const Hit& each : write.hits_) {
      each.history->moved(layout);
    }
    write.finish(false);
  });
}

void on_shrink(const c10::StorageImpl& storage, size_t new_bytes) {
  ThreadState& thread = this_thread();
  SitePtr site = thread.depth == 0 ? site_if_recording(thread) : SitePtr();
  std::lock_guard lock(g.lock);
  note_freeing(storage, {.site = std::move(site), .thread = thread.number, .time = thread.clock.now()});
  note_resized(&storage);
  saves_by_storage.for_each(&storage, [&](Save& save) {
    if (save.layout.bytes().end > static_cast<int64_t>(new_bytes)) {
      // The refill will write what was there before, so it gets no copy. On an audited step the sample will
      // tell, and the save stays in the index to learn who refills it.
      if (!std::exchange(save.exempt, true) && !save.is_guard && !save.consumed) {
        extras_of(save).displaced = Displaced::Freed;
      }
      if (!save.extras || !save.extras->sample) {
        saves_by_storage.erase(save);
      }
    }
  });
}

}  // namespace vprof
