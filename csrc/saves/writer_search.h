// Finds the line that writes to a save behind PyTorch's back.
//
// An audit shows that a save has changed, but not who changed it. The bug will come back, so the next saves
// from that place are watched: their samples are compared at each line of Python, through a trace function,
// and the line after which one differs is the writer. That works for any writer, with no hook for each
// library. It slows those few steps down and may wait for a device, so all searches of a recording share one
// allowance of time.
//
// A debugger or coverage may hold the trace function. So the samples are also compared at each save, read and
// backward call, which gives the two places between which the change was made.
//
// Another thread can write while this one is on an innocent line. All threads are therefore traced, a line is
// blamed only if no other thread began a line while it ran, and where others ran at all, two searches must
// agree.
#pragma once

#include "saves/sample.h"
#include "saves/save.h"

namespace vprof {

// What a search has learnt of one save.
struct SearchResult {
  std::optional<Moment> writer;
  // The last event at which the values were intact, and the first at which they were not.
  std::optional<Moment> intact, noticed;
};

// A save from this site has changed, and no writer was seen.
void request_writer_search(const Site& site, const TensorLayout& layout, const Values& change);
bool wants_writer_search();
// How many of the save's elements a search wants to watch. 0 where none does.
int64_t elements_to_watch(const Save& save);
// The search watches the save for as long as the result lives, or until it is concluded. Takes the GIL.
std::shared_ptr<WatchedSave> watch_for_writer(const Save& save, std::shared_ptr<Sample> sample,
                                              const c10::TensorImpl& tensor);
// At the read.
SearchResult conclude_writer_search(ThreadState& thread, const std::shared_ptr<WatchedSave>& watched);

VPROF_RARE void compare_watched_saves(ThreadState& thread);

// At each event. May take the GIL.
inline void check_watched_saves(ThreadState& thread) {
  if (g.searching.load(std::memory_order_relaxed)) [[unlikely]] {
    compare_watched_saves(thread);
  }
}

void end_search_step();
void forget_writer_searches();
// In a forked child, where another thread may have held the mutex.
void abandon_writer_searches();

}  // namespace vprof
