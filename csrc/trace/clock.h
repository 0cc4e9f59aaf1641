#pragma once

#include <time.h>

#include <algorithm>
#include <cstdint>

#include "compat/attributes.h"

namespace vprof {

constexpr int64_t kMs = 1'000'000;  // in nanoseconds

inline uint64_t now_ns(clockid_t clock = CLOCK_MONOTONIC) {
  timespec time;
  clock_gettime(clock, &time);
  return static_cast<uint64_t>(time.tv_sec) * 1'000'000'000 + time.tv_nsec;
}

// now_ns() for one thread's events, strictly increasing. The system's clock stalls the pipeline, so it is
// read only every few hundred microseconds, and the processor's counter fills in between. Starts out zeroed.
// c10's ApproximateClock converts ticks only after a run has ended, and a trace needs times as it goes.
class EventClock {
 public:
  uint64_t now() {
#if defined(__x86_64__)
    const uint64_t ticks = __builtin_ia32_rdtsc();
    const uint64_t since = ticks - base_ticks_;  // huge, and so harmless, if the counter went back
    uint64_t time = base_ns_ + (since * ns_per_tick_ >> 16);
    if (since >= kTicksPerCalibration) [[unlikely]] {
      time = calibrate(ticks);
    }
#else
    const uint64_t time = now_ns();
#endif
    return last_ = std::max(time, last_ + 1);
  }

 private:
  static constexpr uint64_t kTicksPerCalibration = 1 << 20;

  VPROF_RARE uint64_t calibrate(uint64_t ticks) {
    const uint64_t time = now_ns();
    const double rate = static_cast<double>(time - base_ns_) / static_cast<double>(ticks - base_ticks_);
    ns_per_tick_ = static_cast<uint64_t>(std::min(rate, 1.0) * (1 << 16));
    base_ticks_ = ticks;
    return base_ns_ = time;
  }

  uint64_t base_ticks_;
  uint64_t base_ns_;
  uint64_t ns_per_tick_;  // times 2^16
  uint64_t last_;
};

}  // namespace vprof
