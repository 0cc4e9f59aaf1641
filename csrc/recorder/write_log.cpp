#include "recorder/write_log.h"

#include "recorder/collectives.h"
#include "recorder/device.h"
#include "recorder/sites.h"

namespace vprof {

SitePtr site_if_recording(ThreadState& thread) {
  return recording() ? current_site(thread) : SitePtr();
}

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

void log_write(Trace& trace, const WriteFacts& write, const c10::TensorImpl& tensor,
               const c10::StorageImpl* storage, Named* name) {
  if (name != nullptr && name->parameter) {
    g.last_parameter_write.store(write.time, std::memory_order_relaxed);
  }
  trace.append({.time = write.time,
                .value = static_cast<uint64_t>(storage ? compat::bytes_in(tensor) : 0),
                .site = trace.id_of(write.site),
                .aux = write.thread,
                .tensor = trace.id_of<TensorName>(name),
                .storage = storage_id(storage),
                .version = write.version,
                .op = static_cast<uint16_t>(trace.id_of<OpName>(write.op)),
                .place = trace.id_of(write.place),
                .kind = EventKind::Write,
                .flags = static_cast<uint8_t>(write.bumped ? kBumped : 0)});
}

void log_write(Trace& trace, const Moment& write, const c10::TensorImpl& tensor, bool only_if_named) {
  const c10::StorageImpl* storage = plain_storage(tensor);
  if (Named* name = find_name(storage, tensor); name != nullptr || !only_if_named) {
    const WriteFacts facts{write.site.get(),
                           write.op,
                           write.place,
                           write.thread,
                           write.time,
                           write.version.value_or(compat::version_of(tensor)),
                           write.version.has_value()};
    log_write(trace, facts, tensor, storage, name);
  }
}

std::shared_ptr<Damage> hit(Trace* trace, Save& save, const Moment& write) {
  if (save.damage && save.damage->doomed()) {
    unlink(save);
    return nullptr;
  }
  if (save.damage && save.damage->finished()) {
    saves_by_storage.erase(save);
  }
  if (trace != nullptr && !save.shadow && !std::exchange(save.overwrite_logged, true)) {
    trace->append({.time = write.time,
                   .value = save.serial,
                   .site = trace->id_of(write.site.get()),
                   .aux = trace->id_of(save.site),
                   .tensor = trace->id_of<TensorName>(save.name.get()),
                   .storage = storage_id(save.storage()),
                   .version = save.version,
                   .op = static_cast<uint16_t>(trace->id_of<OpName>(write.op)),
                   .place = trace->id_of(write.place),
                   .kind = EventKind::Overwrite});
  }
  return damage_of(save);
}

}  // namespace vprof
