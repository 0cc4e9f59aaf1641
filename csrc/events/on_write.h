// Writes, and the live saves that they touch.
#pragma once

#include <c10/util/ScopeExit.h>

#include "events/events.h"

namespace vprof {

// Between recordings, a write has only its time.
SitePtr site_if_recording(ThreadState& thread);
Moment write_moment(ThreadState& thread, SitePtr site, Op* op, const c10::TensorImpl& tensor, uint64_t time);

// A Moment that holds no reference, for while the lock is held.
struct WriteFacts {
  Site* site;
  Op* op;
  DeviceStream device_stream;
  uint32_t thread;
  uint64_t time;
  uint32_t version;
  bool bumped;
};

void log_write(const Locked& lock, Trace& trace, const WriteFacts& write, const c10::TensorImpl& tensor,
               const c10::StorageImpl* storage, NamedTensor* name);
void log_write(const Locked& lock, Trace& trace, const Moment& write, const c10::TensorImpl& tensor,
               bool only_if_named);

void set_history(const Locked& lock, Save& save, std::shared_ptr<OverwriteHistory> history);

// The histories of the saves that one write or bump hits in one tensor, each once.
class HitHistories {
 public:
  void add(const Locked& lock, Save& save, const Moment& write);

  std::vector<std::shared_ptr<OverwriteHistory>> all;

 private:
  ska::flat_hash_set<const OverwriteHistory*> listed_;
  ska::flat_hash_map<uint64_t, std::shared_ptr<OverwriteHistory>> made_;  // by the elements and their version
};

struct Hit {
  std::shared_ptr<OverwriteHistory> history;
  const c10::TensorImpl* tensor;
  OverwriteHistory::Ticket ticket;
};

// Before a plain tensor is written. Gives a history, and the copies that are granted, to each save that it
// overlaps and that passes `is_hit`, which runs under the lock. Nothing where there is no such save. Only
// otherwise is `describe` called, which may take the GIL. Without `op`, a bump has made the backups.
std::optional<std::vector<Hit>> overwrite_saves(const c10::TensorImpl& target, const Selection* selection,
                                                const Op* op, c10::function_ref<bool(const Save&)> is_hit,
                                                c10::function_ref<Moment()> describe);

[[gnu::noinline]] bool may_hit_saves(const Op& op, const c10::TensorImpl& tensor);
VPROF_RARE void record_inner_bump(ThreadState& thread, Op& op, const c10::TensorImpl& tensor,
                                  uint32_t before);

// The fast path, for a write to a storage in which nothing is saved. That needs no Write, only the note that
// finish_plain_write leaves for the version bump.
VPROF_INLINE inline bool is_plain_write(const Op& op, const c10::TensorImpl& tensor) {
  return fast_paths() && !tracker.checking_replicas.load(std::memory_order_relaxed) &&
         (tracker.indexed.load(std::memory_order_relaxed) == 0 || !may_hit_saves(op, tensor));
}

VPROF_INLINE inline void finish_plain_write(ThreadState& thread, Op& op, const c10::TensorImpl& tensor,
                                            uint32_t version_before) {
  if (compat::version_of(tensor) != version_before) [[unlikely]] {
    record_inner_bump(thread, op, tensor, version_before);
  }
  thread.last_op = &op;
  thread.last_write_time = 0;
  thread.last_counters[0] = compat::counter_of(tensor);
  thread.last_targets = 1;
}

// One call of a writing operator. The tensors must outlive it.
class Write {
 public:
  Write(ThreadState& thread, Op& op) : thread_(thread), op_(op) {}

  bool is_awaited = false;  // of a collective: the caller waits for it at once

  // Before the operator runs.
  void add(const c10::TensorImpl& tensor, const Selection* selection = nullptr) {
    targets_.push_back({&tensor, compat::version_of(tensor)});
    if (op_.collective) {
      announce(tensor);
    }
    if (tracker.checking_replicas.load(std::memory_order_relaxed) && recording()) [[unlikely]] {
      tracker.values().replicas.before_write(tensor, [&] { return moment(tensor).site; });
    }
    if (tracker.indexed.load(std::memory_order_relaxed) != 0 && !op_.metadata_only) {
      touch_saves(targets_.back(), selection);
    }
  }
  // For an argument that autograd has just saved for this very call, and that the call fills or its backward
  // ignores.
  void exempt_own_save(const c10::TensorImpl& tensor);

  // Runs the operator. One that raises may have written a part, which must be attributed to it all the same.
  template <typename Kernel>
  decltype(auto) run(Kernel&& kernel) {
    const auto finish_anyway = c10::make_scope_exit([&, exceptions = std::uncaught_exceptions()] {
      shielded([&] { finish(std::uncaught_exceptions() == exceptions); });
    });
    int unused = 0;
    ScopedCount nested(op_.foreign ? unused : thread_.depth);
    return kernel();
  }

  // For a write that is no operator: `tensor.data = values`.
  static void assign_data(const c10::TensorImpl& tensor, const std::function<void()>& assign,
                          const c10::TensorImpl& values);
  // Before that, while autocast has casts.
  VPROF_RARE static void note_data_of_weight(const c10::TensorImpl& tensor, const c10::TensorImpl& values);

 private:
  struct Target {
    const c10::TensorImpl* tensor;
    uint32_t version;
    bool hit = false;
  };

  VPROF_RARE void follow_filled_save();
  void log_plain_bumps();
  void finish(bool bump_may_follow);
  VPROF_RARE void announce(const c10::TensorImpl& tensor);
  void touch_saves(Target& target, const Selection* selection);
  Moment moment(const c10::TensorImpl& tensor);

  ThreadState& thread_;
  Op& op_;
  SitePtr site_;
  uint64_t time_ = 0;
  c10::SmallVector<Target, 2> targets_;
  std::vector<Hit> hits_;
  std::pair<Save*, const c10::TensorImpl*> filled_;  // its own save, which its node keeps alive
};

// The storage is being freed on purpose, as FSDP does with parameters that backward will need.
void on_shrink(const c10::StorageImpl& storage, size_t new_bytes);

}  // namespace vprof
