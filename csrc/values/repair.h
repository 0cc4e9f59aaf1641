// With repair=True, backward reads the values that were saved, whatever has been written since.
//
// A healthy step copies no save. The first write that overlaps a save gives it a Backup, and the read
// hands that to the node; where Python reads, events/on_repair.h puts it in the tensor's place instead. Three
// things make this sound.
//
// A write rebases the tensor's history, and with create_graph=True the derivative must flow to where the
// tensor came from when it was saved. Writes and bumps are seen before the rebase, so the first of either
// keeps the gradient edge.
//
// A bump whose write lay beside the save needs no copy; only PyTorch's version check has to be skipped. That
// holds as long as every bump is accounted for. torch's custom operators and compiled graphs bump first and
// write afterwards, so their bump counts as the write. Any other bump without a seen write, such as that of
// `mark_dirty` after a raw kernel, may come too late, and rules the repair out.
//
// A raw write that moves no version is seen by no hook, so a later backup would hold its result. So every
// save keeps a sample, against which its backup is checked. It keeps a fingerprint of all its values too
// where a raw write is more likely or would matter: numpy has its memory, or a save from that line has needed
// a backup.
#pragma once

#include "saves/live_saves.h"
#include "values/copy.h"

namespace vprof {

// Why a save was not repaired. docs/repair.md says what each means.
namespace unrepaired {
constexpr const char* kBudget = "budget";
constexpr const char* kUnseenWrite = "unseen_write";
constexpr const char* kRecomputation = "recomputation";
constexpr const char* kOpaqueTensor = "opaque_tensor";
constexpr const char* kDisplaced = "displaced";
constexpr const char* kInFlight = "transfer_in_flight";
constexpr const char* kInUse = "in_use";
constexpr const char* kUnchecked = "unchecked";
constexpr const char* kGraphCapture = "graph_capture";
constexpr const char* kSavedEarlier = "saved_earlier";
constexpr const char* kNotReached = "not_reached";
constexpr const char* kUnsupported = "unsupported";
}  // namespace unrepaired

class Swap;
struct HeldEvidence;

// A whole copy of a save from just before its first write, which backward can read in its place. Saves of the
// same elements that one write touches first share one. Unlike a Snapshot, it is refused only for want of
// memory. Thread-safe.
class Backup {
 public:
  // `layout` is that of the save, and means nothing for a sparse one.
  Backup(const TensorLayout& layout, c10::Device device) : device(device), saved_(layout) {}

  // Every writer calls this before it writes. The first makes the copy, and the others wait for it.
  void fill(const c10::Storage& storage, const at::Tensor& sparse);
  // Why there is no copy, or null. It is null until fill() has run.
  const char* failure() const;
  int64_t bytes() const { return is_settled_ && copy_ ? copy_->bytes() : 0; }

  // Whether a plain tensor has the values that were saved. This waits for a device.
  bool equals(const at::Tensor& now);
  // The saved values with their strides, which compiled graphs assert. A node may use what it reads as
  // scratch memory, so only the last reader gets the backup's own. Undefined where there is no copy.
  at::Tensor restore(bool is_last_reader);

  const c10::Device device;

 private:
  const TensorLayout saved_;
  Mutex mutex_;
  std::atomic<bool> is_settled_{false};  // the two below no longer change
  std::shared_ptr<Copy> copy_;
  bool was_capturing_ = false;
};

// Of a save that a write or a bump has reached. Under the lock. It is settled once it has a backup, or a
// reason why there can be none.
struct RepairRecord {
  torch::autograd::Edge edge;  // from before the first write, where autograd keeps the tensor itself
  uint32_t version;            // up to which every bump is accounted for
  std::shared_ptr<Backup> backup = nullptr;
  const char* unrepaired = nullptr;
  // Of the write that the backup was made for.
  uint64_t older_saves = 0;
  uint32_t thread = 0;
  bool is_repeat = false;  // it was the end of a swap
};

// The reason, or null, for which a check may yet show a repair to have failed. Nothing waits for a device, so
// there the answer comes too late to decline, and only changes what the finding says.
using Doubt = Pending<const char*>;

// What became of one read. It is all empty without the option.
struct Repair {
  at::Tensor values = {};  // what backward is given, where it is repaired
  int64_t bytes = 0;       // of the backup
  const char* unrepaired = nullptr;
  bool is_repeat = false;  // it follows from another repair, and is no finding of its own
  std::shared_ptr<HeldEvidence> held = nullptr;
  Doubt doubt = {};

  // The values are wrong for this reason if the answer is true. On the CPU, that sets `unrepaired` at once.
  void rule_out_if(const Pending<bool>& answer, const char* reason);
};

// The backups that one write needs. They are chosen under the lock and filled after it.
class Backups {
 public:
  // With a `reason`, the saves are ruled out instead.
  Backups(const c10::TensorImpl& target, const Moment& write, const char* reason = nullptr);
  void add(const Locked& lock, Save& save);
  void fill();

 private:
  const char* reason_for(const Locked& lock, const Save& save, const RepairRecord& record) const;

  const c10::Storage& storage_;
  const c10::Device device_;
  const Moment& write_;
  const bool is_activation_;
  const char* const reason_;
  ska::flat_hash_map<uint64_t, std::shared_ptr<Backup>> made_;
  std::vector<std::pair<std::shared_ptr<Backup>, at::Tensor>> chosen_;
};

class Repairs {
 public:
  // It stays on between recordings, as the saves are followed.
  void set_on(bool on);
  bool is_on() const { return from_.load(std::memory_order_relaxed) != UINT64_MAX; }
  // What rules a repair out whatever is written.
  const char* standing_reason(const Locked& lock, const Save& save) const;

  VPROF_RARE void prepare_check(Save& save, const c10::TensorImpl& tensor, bool has_sample);
  void note_backup(const Locked&, const Save& save) {
    backed_up_sites_.insert(save.site ? save.site->key : 0);
  }

  // The swaps whose old values are in place. Each counts as an entry of the indexes, so that every write is
  // looked at.
  void add_swap(const Locked& lock, std::shared_ptr<Swap> swap);
  void remove_swap(const std::shared_ptr<Swap>& swap);
  bool has_swaps() const { return has_swaps_.load(std::memory_order_relaxed); }
  // With `wholly`, one swap must cover all of the tensor.
  VPROF_RARE bool is_swapped(const c10::TensorImpl& tensor, bool wholly);
  // A write belongs to the new values, so this puts those back, unless it returns true for a write to scratch
  // memory.
  VPROF_RARE bool end_swaps_for_write(const c10::TensorImpl& written, bool may_be_scratch = true);
  // What a write has got in the way of is not swapped again, since that write may be computed from the old
  // values. The key is of the line that saved and the tensor's name.
  void note_interrupted(const Locked&, uint64_t key) { interrupted_.insert(key); }
  bool was_interrupted(const Locked&, uint64_t key) const { return interrupted_.count(key) != 0; }

  void reset();
  void after_fork(const Locked& lock);

 private:
  std::atomic<uint64_t> from_{UINT64_MAX};  // the first serial number that can be repaired
  std::atomic<bool> has_swaps_{false};
  std::vector<std::shared_ptr<Swap>> swaps_;  // oldest first
  ska::flat_hash_set<uint64_t> backed_up_sites_, interrupted_;
};

// The rest is for while repairs are on. These are for writes, and backup.cpp has them.

// A sparse tensor has no storage, so its save is indexed under null, which sends writes to it the slow way.
VPROF_RARE void watch_sparse_save(Save& save, const at::Tensor& tensor);
// Before a write that no search for overwritten saves precedes: one to a sparse tensor, one that a bump
// announces, or the end of a swap. That is only for the saves `after` a serial number, which were made of its
// old values.
VPROF_RARE void back_up_for_write(const c10::TensorImpl& target, const Moment& write,
                                  std::optional<uint64_t> after = {});
// After a bump. `seen` says that it belongs to a write whose elements we know.
VPROF_RARE void account_for_bump(const c10::TensorImpl& tensor, const Moment& write, uint32_t version_before,
                                 bool seen);

// Whether the save must stay in the index: for a later write to copy it, or for a recomputation to find its
// backup.
bool awaits_backup(const Locked& lock, const Save& save);
bool serves_recomputation(const Locked& lock, const Save& save);

// These are for reads, and repair.cpp has them.

// For a save that PyTorch is about to refuse. `save` may be null. `in_place` is what became of a swap.
VPROF_RARE Repair repair_conflict(const ThreadState& thread, const SavedVariable& saved, Save* save,
                                  const compat::NodePtr& saved_for, const std::optional<Repair>& in_place);
// For one that it has unpacked as `result`. Where that is known to be intact, there are no values.
VPROF_RARE Repair repair_silent_change(const ThreadState& thread, Save& save, const at::Tensor& result);

// These are for a swap.
bool has_backup(const Save& save);
// Whether a tensor on the CPU is known to equal the save's backup.
bool has_its_old_values(Save& save, const at::Tensor& tensor);
// The values of its backup, which must not be written, once they have been checked.
Repair old_values_of(Save& save);
// Whether the write came from a thread that may still be running beside this one.
bool has_concurrent_writer(const Save& save);
// Whether a node of the graph had made the tensor, which is under no hook, when it was saved.
bool is_activation(const SavedVariable& saved, const Save& save);
// False for a save of a non-reentrant checkpoint whose recomputation did not use the save's old values.
bool was_recomputed_right(const Save& save);
// A watched tensor whose backup has the values that `used` had in a checkpoint's forward, whose own saves
// have these serial numbers. Null where it has not been written since, or there is no such backup.
std::shared_ptr<Save> save_from_forward(const c10::TensorImpl& used, uint64_t first, uint64_t last);

}  // namespace vprof
