// The Tracker's owners. They lie here because only this layer knows them all.
#include <pthread.h>

#include "evidence/checks.h"

namespace vprof {
namespace {

struct Owners {
  Traces traces;
  Origins origins;
  LiveSaves saves;
  SavedValues values;
  Checks checks;
};

// At a fixed address, so that the hooks follow no pointer to it, and in a union, so that it is never
// destroyed.
union Immortal {
  Immortal() : owners() {}
  ~Immortal() {}

  Owners owners;
} immortal;

}  // namespace

Traces& Tracker::traces() {
  return immortal.owners.traces;
}

Origins& Tracker::origins() {
  return immortal.owners.origins;
}

LiveSaves& Tracker::saves() {
  return immortal.owners.saves;
}

SavedValues& Tracker::values() {
  return immortal.owners.values;
}

Checks& Tracker::checks() {
  return immortal.owners.checks;
}

void Tracker::reset() {
  saves().reset();
  values().reset();
  checks().reset();
}

void Tracker::handle_forks() {
  // Holding the lock across the fork leaves the child's tables whole.
  auto start_child = [] {
    tracker.lock_.unlock();
    const Locked lock;
    tracker.traces().after_fork(lock);
    tracker.saves().after_fork(lock);
    tracker.values().after_fork(lock);
    tracker.checks().after_fork(lock);
    python_calls::reset_after_fork();
  };
  pthread_atfork([] { tracker.lock_.lock(); }, [] { tracker.lock_.unlock(); }, start_child);
}

}  // namespace vprof
