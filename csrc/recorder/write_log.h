// What writes and version bumps have in common: their moment, their event, and the saves that they hit.
#pragma once

#include "recorder/saves.h"

namespace vprof {

// These take the lock. Between recordings, a write has only its time.
SitePtr site_if_recording(ThreadState& thread);
Moment write_moment(ThreadState& thread, SitePtr site, Op* op, const c10::TensorImpl& tensor, uint64_t time);

// A Moment that holds no reference, for while the lock is held.
struct WriteFacts {
  Site* site;
  Op* op;
  Place place;
  uint32_t thread;
  uint64_t time;
  uint32_t version;
  bool bumped;
};

// These need the lock.
void log_write(Trace& trace, const WriteFacts& write, const c10::TensorImpl& tensor,
               const c10::StorageImpl* storage, Named* name);
void log_write(Trace& trace, const Moment& write, const c10::TensorImpl& tensor, bool only_if_named);
// Returns null for a save that no longer follows writes.
std::shared_ptr<Damage> hit(Trace* trace, Save& save, const Moment& write);

}  // namespace vprof
