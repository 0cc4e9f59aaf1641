// Finds the line that writes to a save behind PyTorch's back.
//
// An audit shows that a save has changed, but not who changed it. The bug will come back, so the next saves
// from that place are hunted: their samples are compared at each line of Python, through a trace function,
// and the line after which one differs is the writer. That works for any writer, with no hook for each
// library. It slows those few steps down and may wait for a device, so all hunts of a recording share one
// allowance of time.
//
// A debugger or coverage may hold the trace function. So the samples are also compared at each save, read and
// backward call, which gives the two places between which the change was made.
//
// Another thread can write while this one is on an innocent line. All threads are therefore traced, a line is
// blamed only if no other thread began a line while it ran, and where others ran at all, two hunts must
// agree.
#pragma once

#include "saves/sample.h"
#include "saves/save.h"

namespace vprof {

// What a hunt has learnt of one save.
struct Clues {
  std::optional<Moment> writer;
  // The last event at which the values were intact, and the first at which they were not.
  std::optional<Moment> intact, noticed;
};

// A save from this site has changed, and no writer was seen.
void request_hunt(const Site& site, const TensorLayout& layout, const Values& change);
bool wants_hunt();
// How many of the save's elements a hunt wants to follow. 0 where it is not hunted.
int64_t hunted_elements(const Save& save);
// The hunt follows the save for as long as the result lives, or until it is concluded. Takes the GIL.
std::shared_ptr<Quarry> join_hunt(const Save& save, std::shared_ptr<Sample> sample,
                                  const c10::TensorImpl& tensor);
// At the read.
Clues conclude_hunt(ThreadState& thread, const std::shared_ptr<Quarry>& quarry);

VPROF_RARE void check_quarries(ThreadState& thread);

// At each event. May take the GIL.
inline void hunt_here(ThreadState& thread) {
  if (g.hunting.load(std::memory_order_relaxed)) [[unlikely]] {
    check_quarries(thread);
  }
}

void end_hunting_step();
void forget_hunts();
// In a forked child, where another thread may have held the mutex.
void abandon_hunts();

}  // namespace vprof
