// Decides how much work is done on saved values.
//
// Copying and comparing are the recorder's only costs that grow with the size of a tensor. A faulty program
// needs them, but many healthy ones overwrite live saves at every step too: a graph that is kept and never
// read, weights that are changed and put back, a buffer that is refilled. At the time of the write the two
// look alike. So one object grants all such work, from a budget of memory and a budget of time, and learns
// from each pair of places whether its copies were of use. Whatever it refuses is counted as unchecked if
// backward reads that save.
//
// Time is estimated from sizes and never measured: a device could be timed only by waiting for it, and a
// loaded machine should not make findings disappear. docs/limits.md has the numbers.
#pragma once

#include <deque>
#include <memory_resource>

#include "core/state.h"
#include "core/tensor_layout.h"

namespace vprof {

// Something that can give up its copy of values to make room for a new one.
class Evictable {
 public:
  virtual void try_evict() = 0;

 protected:
  ~Evictable() = default;
};

// The methods take the lock.
class CopyPolicy {
 public:
  enum class Purpose {
    SilentChange,  // without a copy, a wrong gradient would go unnoticed
    Guard,         // the same, but only if a checkpoint turns out to use the tensor
    Conflict,      // PyTorch will raise anyway, and the copy only refines the message
  };

  // Who is served when there is not enough for all, lowest first.
  enum class Priority {
    Spare,   // it has had its chance, or the result can wait
    New,     // nothing is known of this pair of places
    Missed,  // backward has read a save of this pair that had no copy
    Faulty,  // its last comparison found a change
  };

  // The right of one save's history to ask for work.
  struct Claim {
    uint64_t pair = 0;
    Priority priority = Priority::Spare;
    uint32_t turn = 0;  // counts the pair's steps
    int64_t spent = 0;
    bool found_equal_before = false;
  };

  enum class Outcome {
    Compared,  // a comparison has begun, or a conflict was read. The result may follow.
    Changed,
    Equal,
    Restored,  // equal, after several writes
    Unchecked,
    NotUsed,  // backward read something else, because a pack hook had made a copy
  };

  // `pair` is a hash of the save's site and tensor and the write's site. Nothing where it gets no copy this
  // time.
  std::optional<Claim> admit(uint64_t pair, Purpose purpose);
  // How many of these elements may be copied and compared once: all, a part of a large tensor, or none.
  int64_t grant_copy(Claim& claim, c10::Device device, int64_t elements, int64_t bytes_each,
                     const Evictable* asker);
  // For going over a copy again. After a save's first few writes, that is spare work.
  bool grant_pass(Claim& claim, c10::Device device, int64_t elements, bool spare);
  // For work that has been done already.
  void charge_pass(Claim& claim, c10::Device device, int64_t elements);
  void note(const Claim& claim, Outcome outcome);

  struct SampleGrant {
    int64_t elements;  // 0 for a refusal
    uint32_t turn;
  };
  // Samples are spare work, and have memory of their own, so that they never cost an overwritten save its
  // copy. With `repair` they are never refused for their time.
  SampleGrant grant_sample(const c10::Storage& storage, const TensorLayout& layout, int64_t most);

  // For a repair, which the program has asked for. It is never refused for its time, and has memory of its
  // own.
  bool grant_backup(c10::Device device, int64_t bytes);
  void allow_backup_eviction(const std::shared_ptr<Evictable>& backup);
  void set_backup_budget(int64_t bytes) { backup_budget_ = bytes; }

  void allow_eviction(const std::shared_ptr<Evictable>& holder, const Claim& claim);
  void allow_eviction(const std::shared_ptr<Evictable>& sample);
  void note_step() { ++steps_; }
  void end_step();  // needs the lock
  // Gives a new trace a fresh allowance of time, and forgets all pairs.
  void renew();
  void set_byte_budget(int64_t bytes) { byte_budget_ = bytes; }

 private:
  enum class Verdict : uint8_t { None, Missed, Equal, Changed };

  struct Pair {
    Verdict verdict = Verdict::None;
    uint32_t step = 0;
    uint32_t requests = 0;  // in this turn
    uint32_t turn = 0;
    uint32_t compared_at = 0;  // these two are turns
    uint32_t changed_at = 0;
    uint32_t restored = 0;  // times in a row
    uint32_t not_used = 0;
  };

  struct Holder {
    std::weak_ptr<Evictable> history;
    const Evictable* address;
    Priority priority;
    uint32_t step;
  };

  struct MemoryLimit {
    uint64_t read_at = 0;
    int64_t bytes = 0;
  };

  // Oldest first.
  struct Holders {
    // Blocks that the queue gave back to malloc would be holes between those of a leaked graph.
    std::pmr::unsynchronized_pool_resource memory;
    std::pmr::deque<Holder> all{&memory};
    size_t sweep_at = 0;

    void add(Holder holder);
    void sweep_since(uint32_t step);
  };

  int64_t time_for(Priority priority);
  void spend(Claim& claim, int64_t cost);
  int64_t memory_limit(c10::Device device);
  bool evict_one(Holders& holders, Priority priority, const Evictable* asker);

  std::atomic<int64_t> byte_budget_{256 << 20};
  std::atomic<int64_t> backup_budget_{INT64_MAX};
  std::atomic<uint32_t> steps_{0};

  // Under the lock. Times are in nanoseconds.
  int64_t credit_ = 0;
  int64_t credit_for_faults_ = 0;
  uint64_t credited_at_ = 0;
  ska::flat_hash_map<uint64_t, Pair> pairs_;
  Holders snapshots_;
  Holders samples_;
  Holders backups_;
  std::unordered_map<c10::Device, MemoryLimit> memory_limits_;
};

extern CopyPolicy& copy_policy;

}  // namespace vprof
