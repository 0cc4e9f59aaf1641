#include "recorder/stack_hash.h"

#include "recorder/host.h"
#include "recorder/state.h"

namespace vprof {

void StackHasher::drop_anchors(const python::RawFrame* top) {
  // There is no telling which calls will last, so anchors go at several depths.
  constexpr size_t kDepths[] = {64, 16, 4};
  if (host::Gil gil; gil) {
    for (const size_t depth : kDepths) {
      const size_t mark = next_anchor_++ % kAnchors;
      anchors_[mark] = {};
      if (const python::RawFrame* frame = python::mark_frame(depth, mark)) {
        anchors_[mark] = {frame, hash(python::caller(frame), g.module_call)};
      }
    }
  }
  walked_ = 0;
  hash(top, g.module_call);
  // The walk is still long where the stack is all generators, and trying again soon would not help.
  walked_ = walked_ == 0 ? 0 : -1000 * kWalkedPerDrop;
}

}  // namespace vprof
