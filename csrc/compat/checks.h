// The checked build, made with -DVPROF_CHECKED. It aborts where the recorder breaks a rule of its own: the
// locks know their owners, nothing asks for the GIL or drops a storage under one, and free saves are
// poisoned. In an ordinary build all of this compiles to nothing.
#pragma once

#include <cstdio>
#include <cstdlib>

namespace vprof {

#ifdef VPROF_CHECKED
constexpr bool kChecked = true;
#else
constexpr bool kChecked = false;
#endif

inline void check(bool holds, const char* rule) {
  if (kChecked && !holds) {
    std::fprintf(stderr, "torch_vprof: check failed: %s\n", rule);
    std::abort();
  }
}

inline thread_local int locks_held = 0;  // by this thread, in a checked build

inline void count_locks(int change) {
  if constexpr (kChecked) {
    locks_held += change;
  }
}

inline void check_no_lock(const char* rule) {
  check(!kChecked || locks_held == 0, rule);
}

// Each fast path has a slow path beside it that handles every case. With VPROF_SLOW_PATHS=1, a checked build
// takes only the slow ones, so the same tests show that the two agree.
inline bool fast_paths() {
  if constexpr (kChecked) {
    static const bool forced_slow = std::getenv("VPROF_SLOW_PATHS") != nullptr;
    return !forced_slow;
  }
  return true;
}

}  // namespace vprof
