#pragma once

#include <sched.h>
#include <unistd.h>

#include <atomic>

#include "compat/attributes.h"

#if __has_include(<sys/single_threaded.h>)
#include <sys/single_threaded.h>
#endif

namespace vprof {

// True only if the process has never had a second thread. glibc and libstdc++ then leave out atomic
// instructions, and so can we.
inline bool single_threaded() {
#if __has_include(<sys/single_threaded.h>)
  return __libc_single_threaded;
#else
  return false;
#endif
}

// For sections of a few dozen nanoseconds, where a mutex would cost as much as the work.
class SpinLock {
 public:
  void lock() {
    if (!single_threaded() && held_.exchange(true, std::memory_order_acquire)) [[unlikely]] {
      wait();
    }
  }
  void unlock() { held_.store(false, std::memory_order_release); }

 private:
  VPROF_RARE void wait() {
    for (int tries = 0;
         held_.load(std::memory_order_relaxed) || held_.exchange(true, std::memory_order_acquire); ++tries) {
      if (tries > 1100) {
        usleep(50);  // a yield never runs a holder of lower priority
      } else if (tries > 1000) {
        sched_yield();
      }
    }
  }

  std::atomic<bool> held_{false};
};

}  // namespace vprof
