#include "trace/writer_thread.h"

#include <signal.h>

#include <atomic>
#include <utility>

#include "trace/clock.h"

namespace vprof {
namespace {

constexpr int64_t kLongestWait = 2000 * kMs;
constexpr int64_t kRoutineWait = 250 * kMs;
constexpr int64_t kWaitingShare = 200;  // the allowance grows back by this part of the time that passes
// An urgent request waits at least until the running write is this old, as no sound file system takes so
// long.
constexpr int64_t kSoundWrite = 100 * kMs;
constexpr uint64_t kStepsWrittenAlone = 100;
constexpr int64_t kStepsGatherFor = 25 * kMs;
constexpr auto kIdleBeforeExit = std::chrono::seconds(1);

std::atomic<int64_t> refilled_at{0};  // when the allowance will be whole again

int64_t allowance_left(Urgency urgency, int64_t now) {
  const int64_t used = std::max<int64_t>(0, refilled_at - now) / kWaitingShare;
  return (urgency == Urgency::High ? kLongestWait : urgency != Urgency::None ? kRoutineWait : 0) - used;
}

void spend(int64_t since, int64_t now) {
  refilled_at = std::min(std::max(refilled_at.load(), now) + (now - since) * kWaitingShare,
                         now + kLongestWait * kWaitingShare);
}

}  // namespace

void WriterThread::hold() {
  std::lock_guard lock(mutex_);
  busy_since_ = now_ns();
}

void WriterThread::release(const std::shared_ptr<void>& owner) {
  std::unique_lock lock(mutex_);
  serve(lock);
  wake(owner, lock);
}

void WriterThread::serve(std::unique_lock<std::mutex>& lock) {
  const uint64_t serving = requests_;
  has_unwritten_steps_ = false;
  busy_since_ = now_ns();
  lock.unlock();
  write_();
  lock.lock();
  busy_since_ = 0;
  last_served_ = serving;
  served_.notify_all();
}

void WriterThread::wake(const std::shared_ptr<void>& owner, std::unique_lock<std::mutex>& lock) {
  if (busy_since_ != 0 || last_served_ == requests_) {
    return;
  }
  if (thread_.joinable()) {
    return wanted_.notify_all();
  }
  // The program's signals must go to its own threads, and a new thread inherits the mask.
  sigset_t all, before;
  sigfillset(&all);
  pthread_sigmask(SIG_SETMASK, &all, &before);
  try {
    thread_ = std::thread([this, owner] {
      std::unique_lock own(mutex_);
      auto is_dismissed = [&] { return thread_.get_id() != std::this_thread::get_id(); };
      auto has_work = [&] { return is_dismissed() || last_served_ < requests_; };
      // A program that hangs still gets its last steps written.
      while ((wanted_.wait_for(own, kIdleBeforeExit, has_work) || has_unwritten_steps_) && !is_dismissed()) {
        serve(own);
      }
      if (!is_dismissed()) {
        thread_.detach();
      }
    });
  } catch (const std::system_error&) {
    // Handled below.
  }
  pthread_sigmask(SIG_SETMASK, &before, nullptr);
  if (!thread_.joinable()) {
    serve(lock);  // the process is at its limit of threads
  }
}

bool WriterThread::request(const std::shared_ptr<void>& owner, Urgency urgency, double seconds) {
  const auto began = static_cast<int64_t>(now_ns());
  std::unique_lock lock(mutex_);
  if (urgency == Urgency::Events) {
    if (++steps_ > kStepsWrittenAlone && began - last_step_written_at_ < kStepsGatherFor &&
        thread_.joinable()) {
      has_unwritten_steps_ = true;
      return false;
    }
    last_step_written_at_ = began;
  }
  const uint64_t ticket = ++requests_;
  int64_t patience = std::max(allowance_left(urgency, began), static_cast<int64_t>(seconds * 1e9));
  if (urgency == Urgency::High) {
    last_urgent_ = ticket;
    patience =
        std::max(patience, kSoundWrite - (busy_since_ ? began - static_cast<int64_t>(busy_since_) : 0));
  }
  wake(owner, lock);
  if (patience >= kMs) {
    served_.wait_for(lock, std::chrono::nanoseconds(patience), [&] { return last_served_ >= ticket; });
    spend(began, static_cast<int64_t>(now_ns()));
  }
  return last_served_ >= ticket;
}

void WriterThread::dismiss() {
  std::unique_lock lock(mutex_);
  if (thread_.joinable() && last_served_ == requests_) {
    std::thread idle = std::move(thread_);
    wanted_.notify_all();
    lock.unlock();
    idle.join();
  }
}

bool WriterThread::is_behind() {
  std::lock_guard lock(mutex_);
  return last_served_ < last_urgent_;
}

void WriterThread::if_idle(const std::function<void()>& work) {
  if (std::unique_lock lock(mutex_, std::try_to_lock); lock && busy_since_ == 0) {
    work();
  }
}

}  // namespace vprof
