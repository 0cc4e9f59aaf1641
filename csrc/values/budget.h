// Decides how much work is done on saved values.
//
// Copying and comparing are the recorder's only costs that grow with the size of a tensor. A faulty program
// needs them, but many healthy ones overwrite live saves at every step too: a graph that is kept and never
// read, weights that are changed and put back, a buffer that is refilled. At the write the two look alike.
//
// So work is granted by the pair of lines that saved and wrote. A new pair gets copies for a few steps, and
// after that only if backward has read one of its saves. Its last read gives it a priority. The lower that
// is, the more time it must leave unused, and the sooner its copies give way to others. A pair that keeps
// putting its values back waits twice as long each time. What is refused counts as unchecked if backward
// reads it.
//
// Time is estimated from sizes and never measured: a device could be timed only by waiting for it, and a
// loaded machine should not make findings disappear. docs/limits.md has the numbers.
#pragma once

#include <deque>
#include <memory_resource>

#include "values/own_kernels.h"

namespace vprof {

class Copy;

// What a copy is for. Each has memory of its own, so that a sample never costs an overwritten save its copy.
enum class Use { Snapshot, Sample, Backup };

constexpr int64_t kLargestSample = 4096;  // elements

// Lowest first.
enum class Priority : uint8_t {
  Spare,   // its values were equal, or the result can wait
  New,     // backward has read none of its saves yet
  Missed,  // backward has read one that had no copy
  Faulty,  // its last comparison found a change
};

class Budget {
 public:
  enum class Purpose {
    SilentChange,    // without a copy, a wrong gradient would go unnoticed
    ParameterWatch,  // the same, but only if a checkpoint turns out to use the tensor
    Conflict,        // PyTorch will raise anyway, and the copy only refines the message
  };
  enum class Outcome {
    Unused,  // backward read something else, because a pack hook had made a copy
    Read,    // no more is known: it is a conflict, or a device has yet to answer
    Unchecked,
    Harmless,  // no silent change
    Restored,  // none, after several writes
    Changed,
  };

  // The right of one save's history to ask for work.
  struct Claim {
    uint64_t pair = 0;
    Priority priority = Priority::Spare;
    uint32_t turn = 0;  // counts the pair's steps
    int64_t spent = 0;
    bool was_harmless = false;
  };

  // `pair` is a hash of the save's site and tensor and the write's site. Nothing where it gets no copy this
  // time.
  std::optional<Claim> admit(uint64_t pair, Purpose purpose);
  // How many of these elements may be copied and compared once: all, a part of a large tensor, or none.
  int64_t grant_snapshot(Claim& claim, c10::Device device, int64_t elements, int64_t bytes_each);
  // For going over a copy again.
  bool grant_pass(Claim& claim, c10::Device device, int64_t elements, bool is_spare);
  // For work that has been done already.
  void charge_pass(Claim& claim, c10::Device device, int64_t elements);
  // For copies that live only while one node runs, and work on so many elements.
  bool has_room(c10::Device device, int64_t elements, int64_t bytes);
  // The same, with the time for a few passes.
  bool grant_experiment(Claim& claim, c10::Device device, int64_t elements, int64_t bytes);
  // Backward has read the save.
  void note(const Claim& claim, Outcome outcome);

  // Samples are spare work. What a repair needs, the program has asked for, so it is never refused for time.
  int64_t grant_sample(const c10::Storage& storage, const TensorLayout& layout, int64_t most,
                       bool for_repair);
  bool grant_backup(c10::Device device, int64_t bytes);

  // From now on the copy may be evicted for another.
  void add(const std::shared_ptr<Copy>& copy, Priority priority);
  std::atomic<int64_t>& bytes_held(Use use) { return account(use).bytes; }

  uint32_t step() const { return steps_; }
  void begin_step() { ++steps_; }
  void end_step(const Locked& lock);
  void reset();

  std::atomic<int64_t> most_bytes{256 << 20};  // of snapshots, and of samples
  std::atomic<int64_t> most_backup_bytes{INT64_MAX};

 private:
  struct Pair {
    Priority priority = Priority::New;
    uint32_t step = 0;
    uint32_t requests = 0;  // in this turn
    uint32_t turn = 0;
    uint32_t read_at = 0;  // these two are turns
    uint32_t changed_at = 0;
    uint32_t restored = 0;  // these two count times in a row
    uint32_t unused = 0;
    int64_t spent = 0;
  };

  struct Held {
    std::weak_ptr<Copy> copy;
    Priority priority;
    uint32_t step;
  };

  struct Account {
    std::atomic<int64_t> bytes{0};
    // Blocks that the queue gave back to malloc would be holes between those of a leaked graph.
    std::pmr::unsynchronized_pool_resource memory;
    std::pmr::deque<Held> copies{&memory};  // oldest first
    size_t sweep_at = 0;

    void sweep_since(uint32_t step);
  };

  Account& account(Use use) { return accounts_[static_cast<size_t>(use)]; }
  int64_t time_for(const Locked& lock, Priority priority);
  void spend(const Locked& lock, Claim& claim, int64_t cost);
  int64_t memory_limit(c10::Device device);
  int64_t make_room(Use use, int64_t limit, int64_t wanted, Priority priority, uint32_t stale_after = 2);

  std::atomic<uint32_t> steps_{0};
  // Times are in nanoseconds.
  int64_t credit_ = 0;
  int64_t credit_for_faults_ = 0;
  uint64_t credited_at_ = 0;
  ska::flat_hash_map<uint64_t, Pair> pairs_;
  std::array<Account, 3> accounts_;
  std::unordered_map<c10::Device, std::pair<uint64_t, int64_t>>
      memory_limits_;  // when it was read, and bytes
};

}  // namespace vprof
