#include "saves/event_log.h"

#include "core/open_traces.h"
#include "origins/collectives.h"
#include "origins/sites.h"
#include "saves/audit.h"
#include "saves/repair.h"

namespace vprof {

SitePtr site_if_recording(ThreadState& thread) {
  return recording() ? current_site(thread) : SitePtr();
}

Moment write_moment(ThreadState& thread, SitePtr site, Op* op, const c10::TensorImpl& tensor, uint64_t time) {
  const c10::StorageImpl* storage = plain_storage(tensor);
  Moment write{std::move(site), op, {}, device_stream_of(tensor, storage), thread.number, time};
  if (!write.site || (write.site->flags & kCallsWait)) [[unlikely]] {
    attribute_to_collective(storage, write);
  }
  if (!recording()) [[unlikely]] {
    return {.time = time};
  }
  return write;
}

void log_write(Trace& trace, const WriteFacts& write, const c10::TensorImpl& tensor,
               const c10::StorageImpl* storage, NamedTensor* name) {
  if (name != nullptr ? name->parameter : compat::is_trained_leaf(tensor)) {
    g.last_parameter_write.store(write.time, std::memory_order_relaxed);
    if (g.auditing.load(std::memory_order_relaxed) && this_thread().pass == nullptr) [[unlikely]] {
      note_update(write.site, write.op, write.time);
    }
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

void log_write(Trace& trace, const Moment& write, const c10::TensorImpl& tensor, bool only_if_named) {
  const c10::StorageImpl* storage = plain_storage(tensor);
  if (NamedTensor* name = find_name(storage, tensor);
      name != nullptr || !only_if_named || compat::is_trained_leaf(tensor)) {
    const WriteFacts facts{write.site.get(),
                           write.op,
                           write.device_stream,
                           write.thread,
                           write.time,
                           write.version.value_or(compat::version_of(tensor)),
                           write.version.has_value()};
    log_write(trace, facts, tensor, storage, name);
  }
}

[[gnu::noinline]] VPROF_HOT void log_read(ThreadState& thread, Save& save) {
  const uint64_t time = thread.clock.now();
  with_log([&](Trace* trace) {
    save.overwrite_logged = false;
    if (trace != nullptr) {
      trace->append({.time = time,
                     .value = save.serial,
                     .site = trace->id_of(save.site),
                     .aux = thread.number,
                     .tensor = trace->id_of<TensorName>(save.name.get()),
                     .storage = storage_id(save.storage()),
                     .version = save.version,
                     .device_stream = trace->id_of(save.device_stream),
                     .kind = EventKind::Read});
    }
  });
}

void HitHistories::add(Trace* trace, Save& save, const Moment& write) {
  // A save that later writes cannot affect leaves the indexes, or a leaked graph would slow every step more.
  using State = OverwriteHistory::State;
  if (save.history && save.history->state() == State::Abandoned) {
    return awaits_backup(save) ? void() : unlink(save);
  }
  if (save.history && save.history->state() == State::BumpsOnly && !serves_recomputation(save)) {
    saves_by_storage.erase(save);
    saves_by_counter.set_aside(save);
  }
  if (trace != nullptr && !save.is_guard && !std::exchange(save.overwrite_logged, true)) {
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
  if (!save.history) {
    const TensorLayout& layout = save.storage() ? save.layout : TensorLayout();
    const void* counter = save.ByCounter::previous ? save.ByCounter::key : nullptr;
    const uint64_t elements = mix(mix(layout.hash(), reinterpret_cast<uintptr_t>(save.storage())),
                                  reinterpret_cast<uintptr_t>(counter));
    auto& history = made_[mix(mix(elements, save.version), save.is_guard ? save.serial : 0)];
    if (!history) {
      const uint64_t key = mix(save.site ? save.site->key : 0, save.name ? save.name->name : "");
      history = std::make_shared<OverwriteHistory>(OverwriteHistory::Subject{
          layout, counter, save.version, key, save.device_stream.stream, save.is_guard});
    }
    set_history(save, history);
  }
  if (listed_.insert(save.history.get()).second) {
    all.push_back(save.history);
  }
}

}  // namespace vprof
