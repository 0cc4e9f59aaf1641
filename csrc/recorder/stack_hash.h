// Hashes a thread's Python stack without the GIL: instruction pointers, and the modules that are running.
//
// While a function's call lasts, no frame outside it can move on. So a deep stack is walked only as far as an
// anchor: a frame that we have marked, with the hash of all that is outside it.
#pragma once

#include <array>

#include "compat/attributes.h"
#include "compat/python.h"
#include "trace/encoding.h"

namespace vprof {

// `module_call` is the code of Module.__call__, whose first local is the running module.
inline PyObject* running_module(const python::RawFrame* frame, const PyObject* module_call) {
  return python::executable(frame) == module_call ? python::first_local(frame) : nullptr;
}

// One for each thread. Starts out zeroed.
class StackHasher {
 public:
  // A polynomial, so that a stack has one hash wherever its anchors are.
  uint64_t hash(const python::RawFrame* frame, const PyObject* module_call) {
    uint64_t sum = 0, weight = 1;
    uint32_t depth = 0;
    do {
      const auto module = reinterpret_cast<uintptr_t>(running_module(frame, module_call));
      sum += weight * mix(python::position(frame), kBase * module);
      weight *= kBase;
      if (const size_t mark = python::mark_of(frame); mark < kAnchors) [[unlikely]] {
        if (anchors_[mark].frame == frame) {
          sum += weight * anchors_[mark].outside;
          break;
        }
      }
      ++depth;
    } while ((frame = python::caller(frame)) != nullptr);
    walked_ += depth > kShallow ? depth : 0;
    return sum;
  }

  // Whether walking deep stacks has by now cost many times what dropping anchors does.
  bool wants_anchors() const { return walked_ > kWalkedPerDrop; }
  // Takes the GIL.
  VPROF_RARE void drop_anchors(const python::RawFrame* top);

 private:
  static constexpr uint64_t kBase = 0xD1342543DE82EF95ull;
  static constexpr uint32_t kShallow = 32;
  static constexpr int64_t kWalkedPerDrop = 8192;
  static constexpr size_t kAnchors = 8;

  struct Anchor {
    const python::RawFrame* frame;
    uint64_t outside;
  };

  int64_t walked_;
  size_t next_anchor_;
  std::array<Anchor, kAnchors> anchors_;  // by mark
};

}  // namespace vprof
