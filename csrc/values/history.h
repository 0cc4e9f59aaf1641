// What has been written to a save. It is made at the first write that touches the save, so a healthy step has
// none. Saves of the same elements that one write touches first share a history, and so a copy.
#pragma once

#include "values/snapshot.h"

namespace vprof {

// A write to the storage of a save.
struct Overwrite {
  const Moment& moment;
  const c10::TensorImpl& target;
  const TensorLayout& layout;  // of the target
  const Selection* selection;  // null where it writes all of the target
};

// torch.compile warms a CUDA graph up on a stream of its own before it captures it. This thread's allocations
// then go to the graph's pool, and one that the graph does not know makes it raise.
inline bool warms_graph_up(const Moment& write, int64_t stream_of_save) {
  return write.site && (write.site->flags & kInCompiledGraph) && write.device_stream.stream != stream_of_save;
}

// Thread-safe.
class OverwriteHistory {
 public:
  enum class State {
    Following,  // each write is noted, and its changes are attributed to it
    BumpsOnly,  // the budget has refused more work on the values
    Abandoned,  // nothing more is noted: a conflict is certain, or the save has outlived many restored
                // versions
  };

  // The save, as far as its history needs to know it.
  struct Subject {
    TensorLayout layout;
    const void* counter;  // null where PyTorch does not check the save's version
    uint32_t version;
    uint64_t key;  // of its site and its tensor's name
    int64_t stream;
    bool is_parameter_watch;
  };

  // What after_write needs. It has nothing to do where the writer is 0.
  struct Ticket {
    uint8_t writer = 0;
    Rows rows;
  };

  explicit OverwriteHistory(Subject subject) : subject_(std::move(subject)) {}

  Ticket before_write(const Overwrite& write);
  void after_write(const c10::Storage& storage, Ticket ticket);
  // `seen` says that the bump belongs to a write whose elements we know.
  void bumped(const Moment& write, uint32_t version_before, bool seen);
  // `p.data = new` has moved the save to this layout.
  void moved(const TensorLayout& layout);
  // For the saves that it moved, where others that share this history stayed. Their values go unchecked.
  std::shared_ptr<OverwriteHistory> split_off() const;

  // These run in the backward pass with the given id. Without a layout, the values lie where they were saved.
  Comparison compare(const c10::Storage& storage, const TensorLayout* layout, uint32_t pass);
  // A recomputed tensor is another copy of the saved one, in which a checkpoint has replayed the writes.
  Comparison compare_recomputed(const c10::TensorImpl& tensor);
  // After a comparison with this layout, which is null as it was there.
  static Past past_of(const std::shared_ptr<OverwriteHistory>& history, const TensorLayout* layout,
                      bool is_whole);
  // Tells the budget of a read that ended without a comparison.
  void note(Budget::Outcome outcome);

  // The write that took the version away from the saved one.
  Moment first_bump() const;
  Moment first_write() const;
  std::vector<Moment> writes() const;
  // Whether a collective or a download has written, and may still be writing.
  bool has_running_writer() const;

  State state() const { return state_.load(std::memory_order_relaxed); }

  std::atomic<size_t> saves{0};  // that have shared it

 private:
  Ticket follow(const Overwrite& write);
  at::Tensor arrange(const TensorLayout& layout, const c10::Storage& storage) const;
  bool copy_missing(const at::Tensor& now, Rows rows);
  void note_selection(const Overwrite& write);
  uint8_t number_of(const Moment& write);
  void remember(const Moment& write);
  void stop_following();
  void lose_snapshot();
  void lose_snapshot(const std::exception& error);
  Comparison compare_with(const c10::Storage& storage, const TensorLayout& layout, bool recomputed);

  std::atomic<State> state_{State::Following};
  mutable Mutex mutex_;
  Subject subject_;

  // The writes and the bumps.
  std::vector<Moment> first_writes_;
  std::optional<Moment> bump_;
  int overlapping_writes_ = 0;
  int bumps_while_stale_ = 0;
  int bumps_from_saved_version_ = 0;
  bool all_seen_ = true;
  std::vector<Pending<bool>> selected_;  // see Comparison

  // The values.
  Budget::Claim claim_;
  std::unique_ptr<Snapshot> snapshot_;
  bool unreadable_ = false;
  bool partial_ = false;  // a write came near elements that the snapshot lacks
  std::vector<Moment> writers_;
  uint8_t running_writer_ = kUnknownWriter;  // gets the changes that are made between calls
  int comparisons_ = 0;
  // The last comparison and its pass, which the other saves that share this history reuse until the next
  // write.
  std::optional<std::pair<uint32_t, Comparison>> latest_;
};

}  // namespace vprof
