// Does one trace's I/O on a thread of its own, so that a file system that stalls cannot stall training.
//
// A process may be killed at any time, so the thread that asks for a write would like to see it done. It
// waits for that out of an allowance of time which all traces share, and goes on when that is spent. Waking
// the thread costs as much as a tiny step does, so in a long run of those, the events of a few are written
// together.
#pragma once

#include <condition_variable>
#include <functional>
#include <memory>
#include <mutex>
#include <thread>

namespace vprof {

enum class Urgency {
  None,     // nobody waits
  Events,   // the events of a step, which may wait for those of the next
  Routine,  // the same with the count of a finding; both get only a small part of the allowance
  High,     // a finding, the end of a recording, or events that would be dropped
};

class WriterThread {
 public:
  // Each call of `write` writes all that there is. It must not throw.
  explicit WriterThread(std::function<void()> write) : write_(std::move(write)) {}

  // Requests are held back from `hold` until `release`, while the caller makes the file.
  void hold();
  void release(const std::shared_ptr<void>& owner);

  // `owner` keeps this object alive while the thread runs. With `seconds`, the caller waits so long whatever
  // is left of the allowance. Returns whether the write is done.
  bool request(const std::shared_ptr<void>& owner, Urgency urgency, double seconds = 0);
  // Ends the thread if it is idle. Python warns of a fork in a process that has several.
  void dismiss();
  // Whether an urgent request has yet to be served.
  bool is_behind();
  // Runs `work` unless a write may be under way. Never waits, so a forked child may call it.
  void if_idle(const std::function<void()>& work);

 private:
  void wake(const std::shared_ptr<void>& owner, std::unique_lock<std::mutex>& lock);
  void serve(std::unique_lock<std::mutex>& lock);

  const std::function<void()> write_;
  std::mutex mutex_;  // never held during I/O, nor together with another of ours
  std::condition_variable wanted_, served_;
  uint64_t requests_ = 0;
  uint64_t last_urgent_ = 0;
  uint64_t last_served_ = 0;
  uint64_t steps_ = 0;
  int64_t last_step_written_at_ = 0;
  bool has_unwritten_steps_ = false;
  uint64_t busy_since_ = 0;  // 0 while nothing is being written or made
  std::thread thread_;       // it leaves by itself when it has been idle for a while
};

}  // namespace vprof
