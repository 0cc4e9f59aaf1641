#include "recorder/writes.h"

#include <algorithm>

#include "recorder/checkpoints.h"
#include "recorder/collectives.h"
#include "recorder/device.h"
#include "recorder/failures.h"
#include "recorder/sites.h"

namespace vprof {
namespace {

Op& data_assignment = *new Op{{"Tensor.data", {}}};

Moment write_moment(ThreadState& thread, SitePtr site, Op* op, const c10::TensorImpl& tensor, uint64_t time) {
  const c10::StorageImpl* storage = plain_storage(tensor);
  Moment write{std::move(site), op, {}, place_of(tensor, storage), thread.number, time};
  if (!write.site || (write.site->flags & kCallsWait)) [[unlikely]] {
    charge_to_collective(storage, write);
  }
  if (!recording()) [[unlikely]] {
    return {.time = time};
  }
  return write;
}

SitePtr site_if_recording(ThreadState& thread) {
  return recording() ? current_site(thread) : SitePtr();
}

// Needs the lock.
Event& append_write(Trace& trace, EventKind kind, const Moment& write, Site* site,
                    const c10::StorageImpl* storage, Named* name, uint8_t flags) {
  Event& event = trace.append(kind, write.time, flags);
  event.site = trace.id_of(site);
  event.aux = write.thread;
  event.tensor = trace.id_of<TensorName>(name);
  event.storage = storage_id(storage);
  event.op = static_cast<uint16_t>(trace.id_of<OpName>(write.op));
  event.place = trace.id_of(write.place);
  return event;
}

// Needs the lock.
void log_write(Trace& trace, const Moment& write, Site* site, const c10::TensorImpl& tensor,
               bool only_if_named) {
  const c10::StorageImpl* storage = plain_storage(tensor);
  Named* name = find_name(storage, tensor);
  if (name == nullptr && only_if_named) {
    return;
  }
  if (name != nullptr && name->parameter) {
    g.last_parameter_write.store(write.time, std::memory_order_relaxed);
  }
  Event& event =
      append_write(trace, EventKind::Write, write, site, storage, name, write.version ? kBumped : 0);
  event.value = storage ? tensor.numel() * tensor.dtype().itemsize() : 0;
  event.version = write.version.value_or(compat::version_of(tensor));
}

// Needs the lock. Returns null for a save that no longer follows writes.
std::shared_ptr<Damage> hit(Trace* trace, Save& save, const Moment& write) {
  if (save.damage && save.damage->doomed()) {
    unlink(save);
    return nullptr;
  }
  if (save.damage && save.damage->finished()) {
    saves_by_storage.erase(save.by_storage);
  }
  if (trace != nullptr && !save.shadow && !std::exchange(save.overwrite_logged, true)) {
    Event& event =
        append_write(*trace, EventKind::Overwrite, write, write.site.get(), save.storage, save.name.get(), 0);
    event.value = save.serial;
    event.aux = trace->id_of(save.site);
    event.version = save.version;
  }
  return damage_of(save);
}

[[gnu::noinline]] void record_bump(Moment write, const c10::TensorImpl& tensor, uint32_t version_before,
                                   bool seen) {
  write.version = compat::version_of(tensor);
  std::vector<std::shared_ptr<Damage>> hits;
  with_log([&](Trace* trace) {
    if (trace != nullptr) {
      log_write(*trace, write, write.site.get(), tensor, false);
    }
    saves_by_counter.for_each(compat::counter_of(tensor), [&](Save& save) {
      if (auto damage = hit(trace, save, write)) {
        hits.push_back(std::move(damage));
      }
    });
  });
  for (const auto& damage : hits) {
    damage->bumped(write, version_before, seen && plain_storage(tensor));
  }
}

VPROF_RARE void record_inner_bump(ThreadState& thread, Op& op, const c10::TensorImpl& tensor,
                                  uint32_t before) {
  shielded([&] {
    SitePtr site = site_if_recording(thread);
    record_bump(write_moment(thread, std::move(site), &op, tensor, thread.clock.now()), tensor, before, true);
  });
}

[[gnu::noinline]] void record_any_bump(ThreadState& thread, Op* op, const c10::TensorImpl& tensor,
                                       uint64_t time, uint32_t version_before, bool makes_node) {
  Moment write = write_moment(thread, site_if_recording(thread), op, tensor, time);
  if (makes_node) {
    note_view_write(write);
  }
  record_bump(std::move(write), tensor, version_before, op != nullptr);
}

// What nearly every bump is: made at a known site, to a tensor that nothing has saved. False if it is not.
bool log_plain_bump(ThreadState& thread, Op* op, const c10::TensorImpl& tensor, uint64_t time) {
  const Here here(thread);
  const Moment write{
      {}, op, compat::version_of(tensor), place_of(tensor, plain_storage(tensor)), thread.number, time};
  std::unique_lock guard(g.lock);
  Site* site = here.known();
  if (g.sink == nullptr || site == nullptr || (site->flags & kCallsWait) ||
      saves_by_counter.contains(compat::counter_of(tensor))) {
    return false;
  }
  log_write(*g.sink, write, site, tensor, false);
  end_log(guard);
  return true;
}

}  // namespace

[[gnu::noinline]] VPROF_HOT bool is_plain_write(const Op& op, const c10::TensorImpl& tensor) {
  // Kernels write to their own fresh outputs all the time, and what has no second reference has no save.
  if (compat::is_unshared(tensor)) {
    return true;
  }
  prefetch_name(tensor);
  if (op.metadata_only || g.links.load(std::memory_order_relaxed) == 0) {
    return true;
  }
  std::lock_guard guard(g.lock);
  return !checkpoints_wait.load(std::memory_order_relaxed) &&
         !saves_by_storage.contains(compat::storage_of(tensor).unsafeGetStorageImpl());
}

void finish_plain_write(ThreadState& thread, Op& op, const c10::TensorImpl& tensor, uint32_t version_before) {
  if (compat::version_of(tensor) != version_before) [[unlikely]] {
    record_inner_bump(thread, op, tensor, version_before);
  }
  thread.last_op = &op;
  thread.last_write_time = 0;
  thread.last_counters[0] = compat::counter_of(tensor);
  thread.last_targets = 1;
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

void Write::touch_saves(Target& target) {
  const c10::TensorImpl& tensor = *target.tensor;
  const c10::StorageImpl* storage = plain_storage(tensor);
  if (storage == nullptr) {
    return;
  }
  std::optional<TensorLayout> layout;
  auto is_hit = [&](const Save& save) {
    return !save.exempt && !save.consumed.load(std::memory_order_relaxed) &&
           overlaps(save.layout, layout ? *layout : layout.emplace(tensor));
  };
  {
    std::lock_guard guard(g.lock);
    if (checkpoints_wait.load(std::memory_order_relaxed) && !op_.batch_norm) [[unlikely]] {
      add_shadow(tensor, layout.emplace(tensor));
    }
    saves_by_storage.for_each(storage, [&](const Save& save) { target.hit = target.hit || is_hit(save); });
  }
  if (!target.hit) [[likely]] {
    return;
  }
  // The site may need the GIL, so it is found between two looks at the index.
  const Moment write = moment(tensor);
  const size_t first = hits_.size();
  with_log([&](Trace* trace) {
    saves_by_storage.for_each(storage, [&](Save& save) {
      if (!is_hit(save)) {
        return;
      }
      if (save.replay) {
        note_replayed(save);
      } else if (auto damage = hit(trace, save, write)) {
        hits_.push_back({std::move(damage), &tensor, 0});
      }
    });
  });
  for (Hit& each : std::span(hits_).subspan(first)) {
    each.writer = each.damage->before_write(compat::storage_of(tensor), write);
  }
}

void Write::exempt_own_save(const c10::TensorImpl& tensor) {
  const c10::StorageImpl* storage = plain_storage(tensor);
  if (storage == nullptr || g.last_serial.load(std::memory_order_relaxed) == thread_.older_saves) {
    return;
  }
  const Moment write = moment(tensor);
  std::lock_guard guard(g.lock);
  Save* newest = nullptr;
  saves_by_storage.for_each(storage, [&](Save& save) {
    if (save.thread == thread_.number && save.serial > (newest ? newest->serial : thread_.older_saves)) {
      newest = &save;
    }
  });
  if (newest != nullptr && newest->site && write.site && newest->site->key == write.site->key) {
    newest->exempt = true;
    saves_by_storage.erase(newest->by_storage);
  }
}

void Write::finish() {
  for (const Hit& each : hits_) {
    if (each.writer != 0) {
      each.damage->after_write(compat::storage_of(*each.tensor), each.writer);
    }
  }
  thread_.last_targets = 0;
  for (const Target& target : targets_) {
    const c10::TensorImpl& tensor = *target.tensor;
    if (compat::version_of(tensor) != target.version) {
      // Bumped inside the kernel, as foreach operators do.
      record_bump(moment(tensor), tensor, target.version, true);
    } else if (op_.unversioned && recording()) {
      const Moment write = moment(tensor);
      with_log([&](Trace* trace) {
        if (trace != nullptr) {
          log_write(*trace, write, write.site.get(), tensor, !op_.collective && !target.hit);
        }
      });
    }
    if (thread_.last_targets < thread_.last_counters.size()) {
      thread_.last_counters[thread_.last_targets++] = compat::counter_of(tensor);
    }
  }
  thread_.last_op = &op_;
  thread_.last_write_time = time_;
}

void Write::assign_data(const c10::TensorImpl& tensor, const std::function<void()>& assign,
                        const c10::TensorImpl& values) {
  ThreadState& thread = this_thread();
  const void* counter = compat::counter_of(tensor);
  // A save of a view keeps the old memory. Only a save of this very tensor moves with it.
  auto for_each_moving = [&](auto visit) {
    saves_by_counter.for_each(counter, [&](Save& save) {
      if (save.original == &tensor) {
        visit(save);
      }
    });
  };
  bool any = false;
  {
    std::lock_guard guard(g.lock);
    for_each_moving([&](Save&) { any = true; });
  }
  if (!any || thread.depth > 0) {
    return assign();
  }
  const bool comparable = plain_storage(tensor) && plain_storage(values) &&
                          tensor.device() == values.device() &&
                          TensorLayout(tensor).same_shape(TensorLayout(values));
  Write write(thread, data_assignment);
  shielded([&] {
    const Moment moment = write.moment(tensor);
    with_log([&](Trace* trace) {
      for_each_moving([&](Save& save) {
        const bool follows = comparable && !save.exempt && !save.consumed;
        if (auto damage = follows ? hit(trace, save, moment) : save.damage) {
          write.hits_.push_back({std::move(damage), &tensor, 0});
        }
      });
    });
    for (Hit& each : write.hits_) {
      each.writer = comparable ? each.damage->before_write(compat::storage_of(tensor), moment) : 0;
    }
  });
  assign();
  shielded([&] {
    const auto layout = comparable ? std::optional(TensorLayout(tensor)) : std::nullopt;
    {
      std::lock_guard guard(g.lock);
      for_each_moving([&](Save& save) {
        saves_by_storage.erase(save.by_storage);
        save.exempt = save.exempt || !comparable;
        if (!save.exempt) {
          save.storage = plain_storage(tensor);
          save.layout = *layout;
          saves_by_storage.insert(save.by_storage, save.storage);
        }
      });
    }
    for (const Hit& each : write.hits_) {
      each.damage->moved(layout ? &*layout : nullptr);
    }
    write.finish();
  });
}

void on_bump(const c10::TensorImpl& tensor, uint32_t version_before) {
  ThreadState& thread = this_thread();
  const void* counter = compat::counter_of(tensor);
  if (thread.depth > 0 || counter == nullptr) {
    return;
  }
  // An operator's bump follows its kernel. Any other comes from mark_dirty, a custom operator or a compiled
  // graph.
  const auto written = std::span(thread.last_counters).first(thread.last_targets);
  const auto known = std::ranges::find(written, counter);
  const bool seen = known != written.end();
  if (seen) {
    *known = nullptr;
  }
  // A wrapper, such as a DTensor or torch.func's, is bumped after a kernel has written the tensor inside it.
  const bool wrapped = !seen && !written.empty() && compat::wraps_another(tensor);
  const uint64_t time = seen && thread.last_write_time ? thread.last_write_time : thread.clock.now();
  Op* op = seen || wrapped ? thread.last_op : nullptr;
  const bool makes_node = compat::is_differentiable_view(tensor) && c10::GradMode::is_enabled();
  if (!recording() || makes_node || !log_plain_bump(thread, op, tensor, time)) [[unlikely]] {
    record_any_bump(thread, op, tensor, time, version_before, makes_node);
  }
}

void on_shrink(const c10::StorageImpl& storage, size_t new_bytes) {
  std::lock_guard guard(g.lock);
  note_resized(&storage);
  saves_by_storage.for_each(&storage, [&](Save& save) {
    if (save.layout.bytes().end > static_cast<int64_t>(new_bytes)) {
      save.exempt = true;
      saves_by_storage.erase(save.by_storage);
    }
  });
}

}  // namespace vprof
