#pragma once

#include <sched.h>
#include <unistd.h>

#include <atomic>

#include "compat/attributes.h"
#include "compat/checks.h"

namespace vprof {

// The hooks hold this for a few dozen nanoseconds, where a mutex would cost as much as the work. Rare work,
// such as writing out a finding, holds it for longer, so a waiter that has spun for a while sleeps.
class SpinLock {
 public:
  void lock() {
    check_not_held();
    if (held_.exchange(true, std::memory_order_acquire)) [[unlikely]] {
      wait();
    }
    set_owned(true);
  }
  void unlock() {
    check_held();
    set_owned(false);
    held_.store(false, std::memory_order_release);
  }

  void check_held() const { check(!kChecked || owned_, "this needs the lock"); }
  void check_not_held() const { check(!kChecked || !owned_, "this must not run under the lock"); }

 private:
  static void set_owned(bool owned) {
    if constexpr (kChecked) {
      owned_ = owned;
      count_locks(owned ? 1 : -1);
    }
  }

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
  static inline thread_local bool owned_ = false;  // by this thread; the process has only one such lock
};

}  // namespace vprof
