#include "events/on_fork.h"

#include <pthread.h>

#include "core/open_traces.h"
#include "core/python_calls.h"
#include "evidence/pending.h"
#include "evidence/unreported.h"
#include "saves/swap.h"
#include "saves/writer_search.h"

namespace vprof {
namespace {

void start_child() {
  g.active = false;
  g.event_trace = nullptr;
  // Never destroyed: a thread that no longer exists may have held their mutexes.
  const auto* inherited = new std::vector(std::exchange(recorded_traces, {}));
  for (const auto& trace : *inherited) {
    trace->abandon();
  }
  saves_by_storage.clear();
  saves_by_counter.clear();
  abandon_comparisons();
  abandon_writer_searches();
  abandon_swaps();
  abandon_unreported();
  python_calls::reset_after_fork();
  g.lock.unlock();
}

}  // namespace

void handle_forks() {
  // Holding the lock across the fork leaves the child's tables whole.
  pthread_atfork([] { g.lock.lock(); }, [] { g.lock.unlock(); }, start_child);
}

}  // namespace vprof
