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

#include "saves/backup.h"
#include "saves/pool.h"

namespace vprof {

// Why a save was not repaired. docs/repair.md says what each means.
namespace obstacle {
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
}  // namespace obstacle

struct HeldEvidence;

// A check that may yet show a repair to have failed. Nothing waits for a device, so there the answer comes
// too late to decline, and only changes what the finding says.
struct Doubt {
  const char* obstacle;
  c10::Device device;
  std::function<bool()> is_answered, holds;

  static Doubt unless_equal(const char* obstacle, const at::Tensor& one, const at::Tensor& other);
};

// What became of one read. It is all empty without the option.
struct Repair {
  at::Tensor values = {};  // what backward is given, where it is repaired
  int64_t bytes = 0;       // of the backup
  const char* obstacle = nullptr;
  bool is_repeat = false;  // it follows from another repair, and is no finding of its own
  std::shared_ptr<HeldEvidence> held = nullptr;
  std::vector<Doubt> doubts = {};

  // On the CPU, this sets the obstacle at once if the doubt holds.
  void add(Doubt doubt);
};

// Saves from this serial number on can be repaired. It stays between recordings, as the saves are followed.
inline constinit std::atomic<uint64_t> repairs_from{UINT64_MAX};

inline bool repairing() {
  return repairs_from.load(std::memory_order_relaxed) != UINT64_MAX;
}

void set_repairing(bool on);   // takes the lock
void forget_repaired_sites();  // so does this, which goes with a fresh start of the audits

// The rest is for while repairing(), and takes the lock unless it says otherwise.

VPROF_RARE void prepare_check_of_backup(Save& save, const c10::TensorImpl& tensor, bool has_sample);

// A sparse tensor has no storage, so its save is indexed under null, which sends writes to it the slow way.
VPROF_RARE void watch_sparse_save(Save& save, const at::Tensor& tensor);

// Before `target` is written. `op` is the operator that is called, which `write` may blame on another.
VPROF_RARE void back_up_for_write(const c10::TensorImpl& target, const Op* op, const Moment& write);
// Before `target.data = new`, which moves only the saves of that very tensor.
VPROF_RARE void back_up_for_assignment(const c10::TensorImpl& target, const Moment& write);
// Before a swap ends, for the saves after this serial number, which were made of its old values.
void back_up_saves_of_old_values(const c10::TensorImpl& target, uint64_t after);
// After a bump. `seen` says that it belongs to a write whose elements we know.
VPROF_RARE void account_for_bump(const c10::TensorImpl& tensor, const Moment& write, uint32_t version_before,
                                 bool seen);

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
// A standalone save whose backup has the values that `used` had in a checkpoint's forward, whose own saves
// have these serial numbers. Null where it has not been written since, or there is no such backup.
std::shared_ptr<Save> save_from_forward(const c10::TensorImpl& used, uint64_t first, uint64_t last);

// These two need the lock. They tell whether the save must stay in the index: for a later write to copy it,
// or for a recomputation to find its backup.
bool awaits_backup(const Save& save);
bool serves_recomputation(const Save& save);

}  // namespace vprof
