// The one search for the saves that a write overwrites, and how writes become events of the trace.
#include "events/on_write.h"

namespace vprof {

SitePtr site_if_recording(ThreadState& thread) {
  return recording() ? current_site(thread) : SitePtr();
}

Moment write_moment(ThreadState& thread, SitePtr site, Op* op, const c10::TensorImpl& tensor, uint64_t time) {
  const c10::StorageImpl* storage = plain_storage(tensor);
  Moment write{std::move(site),       op, {}, device_stream_of(tensor, storage), thread.number, time,
               thread.node != nullptr};
  if (!write.site || (write.site->flags & kCallsWait)) [[unlikely]] {
    tracker.origins().collectives.attribute(storage, write);
  }
  if (!recording()) [[unlikely]] {
    return {.time = time};
  }
  return write;
}

namespace {

[[gnu::noinline]] void remember_write(const Locked& lock, const WriteFacts& facts,
                                      const c10::TensorImpl& tensor, const c10::StorageImpl* weight) {
  const Moment write{SitePtr::reclaim_copy(facts.site),
                     facts.op,
                     facts.version,
                     facts.device_stream,
                     facts.thread,
                     facts.time,
                     this_thread().node != nullptr};
  LastWrites& writes = tracker.origins().last_writes;
  if (facts.bumped) {
    writes.note(lock, compat::counter_of(tensor), write, !compat::shares_counter(tensor));
  }
  if (weight && writes.has_casts()) {
    writes.note_weight(lock, weight, write);
  }
}

}  // namespace

void log_write(const Locked& lock, Trace& trace, const WriteFacts& write, const c10::TensorImpl& tensor,
               const c10::StorageImpl* storage, NamedTensor* name) {
  const bool is_weight = name != nullptr ? name->parameter : compat::is_trained_leaf(tensor);
  const bool is_audited = tracker.auditing.load(std::memory_order_relaxed);
  if (is_weight) {
    tracker.last_parameter_write.store(write.time, std::memory_order_relaxed);
    if (storage == nullptr) [[unlikely]] {
      tracker.values().replicas.note_wrapped_write(lock, tensor, write.site, write.op);
    }
    if (is_audited && this_thread().pass == nullptr) [[unlikely]] {
      tracker.values().audits.note_update(
          lock, {.site = SitePtr::reclaim_copy(write.site), .op = write.op, .time = write.time});
    }
  }
  if (tracker.has_replicas.load(std::memory_order_relaxed)) {
    tracker.values().replicas.note_write(lock, tensor, write.site, write.op);
  }
  if (is_audited || compat::shares_counter(tensor) ||
      (is_weight && tracker.origins().last_writes.has_casts())) {
    remember_write(lock, write, tensor, is_weight ? storage : nullptr);
  }
  trace.append({.time = write.time,
                .value = static_cast<uint64_t>(storage ? compat::bytes_in(tensor) : 0),
                .site = trace.id_of(write.site),
                .aux = write.thread,
                .tensor = trace.id_of<TensorName>(name),
                .storage = storage_id(storage),
                .version = write.version,
                .op = static_cast<uint16_t>(trace.id_of<OpName>(write.op)),
                .device_stream = trace.id_of(write.device_stream),
                .kind = EventKind::Write,
                .flags = static_cast<uint8_t>(write.bumped ? kBumped : 0)});
}

void log_write(const Locked& lock, Trace& trace, const Moment& write, const c10::TensorImpl& tensor,
               bool only_if_named) {
  const c10::StorageImpl* storage = plain_storage(tensor);
  if (NamedTensor* name = tracker.origins().names.find(lock, storage, tensor);
      name != nullptr || !only_if_named || compat::is_trained_leaf(tensor)) {
    const WriteFacts facts{write.site.get(),
                           write.op,
                           write.device_stream,
                           write.thread,
                           write.time,
                           write.version.value_or(compat::version_of(tensor)),
                           write.version.has_value()};
    log_write(lock, trace, facts, tensor, storage, name);
  }
}

void set_history(const Locked&, Save& save, std::shared_ptr<OverwriteHistory> history) {
  ++history->saves;
  save.history = std::move(history);
  save.unusual.store(true, std::memory_order_relaxed);
  save.overwritten.store(true, std::memory_order_release);
}

void HitHistories::add(const Locked& lock, Save& save, const Moment& write) {
  // A save that later writes cannot affect leaves the indexes, or a leaked graph would slow every step more.
  using State = OverwriteHistory::State;
  LiveSaves& saves = tracker.saves();
  const State state = save.history ? save.history->state() : State::Following;
  if (state == State::Abandoned) {
    if (!awaits_backup(lock, save)) {
      saves.ignore_writes(lock, save);
      saves.ignore_bumps(lock, save);
    }
    return;
  }
  if (state == State::BumpsOnly && !serves_recomputation(lock, save)) {
    saves.ignore_writes(lock, save);
    saves.set_aside(lock, save);
  }
  Trace* trace = tracker.event_trace(lock);
  if (trace != nullptr && !save.is_parameter_watch && !std::exchange(save.overwrite_logged, true)) {
    trace->append({.time = write.time,
                   .value = save.serial,
                   .site = trace->id_of(write.site.get()),
                   .aux = trace->id_of(save.site),
                   .tensor = trace->id_of<TensorName>(save.name.get()),
                   .storage = storage_id(save.storage()),
                   .version = save.version,
                   .op = static_cast<uint16_t>(trace->id_of<OpName>(write.op)),
                   .device_stream = trace->id_of(write.device_stream),
                   .kind = EventKind::Overwrite});
  }
  if (save.extras && save.extras->checkpointed) {
    save.extras->checkpointed->is_overwritten = true;
  }
  if (!save.history) {
    const TensorLayout& layout = save.storage() ? save.layout() : TensorLayout();
    const void* counter = save.ByCounter::previous ? save.ByCounter::key : nullptr;
    const uint64_t elements = mix(mix(layout.hash(), reinterpret_cast<uintptr_t>(save.storage())),
                                  reinterpret_cast<uintptr_t>(counter));
    auto& history = made_[mix(mix(elements, save.version), save.is_parameter_watch ? save.serial : 0)];
    if (!history) {
      history = std::make_shared<OverwriteHistory>(
          OverwriteHistory::Subject{layout, counter, save.version, save.place_key(),
                                    save.device_stream().stream, save.is_parameter_watch});
    }
    set_history(lock, save, history);
  }
  if (listed_.insert(save.history.get()).second) {
    all.push_back(save.history);
  }
}

std::optional<std::vector<Hit>> overwrite_saves(const c10::TensorImpl& target, const Selection* selection,
                                                const Op* op, c10::function_ref<bool(const Save&)> is_hit,
                                                c10::function_ref<Moment()> describe) {
  const c10::StorageImpl* storage = plain_storage(target);
  const TensorLayout layout(target);
  auto for_each_hit = [&](const Locked& lock, auto visit) {
    tracker.saves().for_each_overlapping(lock, storage, layout, [&](Save& save) {
      if (!save.consumed && is_hit(save)) {
        visit(save);
      }
    });
  };
  bool any = false;
  if (const Locked lock; tracker.saves().has_storage(lock, storage)) {
    for_each_hit(lock, [&](Save&) { any = true; });
  }
  if (!any) [[likely]] {
    return std::nullopt;
  }
  // The line may need the GIL, so it is found between two looks at the index.
  const Moment write = describe();
  // A collective that began before the save is landing, so the save never held settled values.
  const bool is_landing = op && !op->collective && write.op && write.op->collective;
  Backups backups(target, write, is_landing ? unrepaired::kInFlight : nullptr);
  HitHistories histories;
  with_log([&](const Locked& lock, Trace*) {
    for_each_hit(lock, [&](Save& save) {
      // A functional collective's result is a wrapper that waits before any use, and a Function that keeps a
      // collective's output on `ctx` has its handle too.
      if (is_landing && save.is_watched_tensor && !save.history) {
        return;
      }
      if (op && repairing()) {
        backups.add(lock, save);
      }
      if (save.extras && save.extras->displaced == Displaced::Freed) {
        save.extras->refill = write;
      } else if (save.replay) {
        tracker.saves().checkpoints.note_replayed(lock, save);
      } else {
        histories.add(lock, save, write);
      }
    });
  });
  backups.fill();
  std::vector<Hit> hits;
  for (auto& history : histories.all) {
    const auto ticket = history->before_write({write, target, layout, selection});
    hits.push_back({std::move(history), &target, ticket});
  }
  return hits;
}

}  // namespace vprof
