// Replicas are parameters that should be equal on the ranks of a process group. Each rank hashes its own now
// and then, and the analysis compares the traces, so the recorder needs no collective.
//
// A check begins at the end of a backward pass. Checks of two ranks are compared only at the same moment:
//   - A pass that issued a collective on the group is *synchronised*, and its moment is the number of such
//     collectives so far. Those checks fall due by that number alone, so the ranks agree on them.
//   - Any other is *local*. Its moment also has a digest of the lines that have written to the parameters
//     since the first pass after the last collective. A pass that a rank makes alone then adds no moment, and
//     one on weights that it has swapped in matches no other.
//
// The check stays open through the update that follows, and hashes what has changed whenever the writer
// changes between the optimizer and the rest of the program. That tells who parted the replicas, and clears
// a job that perturbs its weights only for a pass. Between checks, writes are only counted, by line.
#pragma once

#include "origins/origins.h"
#include "values/hashes.h"

namespace vprof {

struct ReplicaCheck;
struct ReplicaPlace;
struct ReplicaSet;

class Replicas {
 public:
  // These may take the GIL.
  void note_collective(const void* group);
  void end_pass(const Pass& pass, bool raised);
  // Only while tracker.checking_replicas is set.
  VPROF_RARE void before_write(const c10::TensorImpl& tensor, c10::function_ref<SitePtr()> site);
  // Before a recording ends. With `check_again`, a drift since the last check is not missed.
  void end_checks(bool check_again);

  void begin_pass(const Locked& lock);
  // The site saves for the first time. It may be a forward that goes around DDP.
  void note_path(Site& site);
  // A DTensor is known to be a replica only after a pass, but may have been loaded before.
  void note_wrapped_write(const Locked& lock, const c10::TensorImpl& parameter, Site* site, Op* op);

  // These three are for while tracker.has_replicas is set.
  // DDP's hook on this leaf has run. Its gradient is new at each step, and must be found to count its writes.
  void note_gradient(const at::Tensor& leaf);
  // Without a site where the line was not seen.
  [[gnu::noinline]] void note_write(const Locked& lock, const c10::TensorImpl& tensor, Site* site, Op* op);
  void note_assignment(const c10::TensorImpl& tensor, Site* site, Op* op);

  void after_fork(const Locked& lock);

  const PyObject* ddp_constructor = nullptr;  // its code

 private:
  using SetPtr = std::shared_ptr<ReplicaSet>;

  struct Slot {
    ReplicaSet* set;
    uint32_t index;
    bool gradient;

    bool operator==(const Slot&) const = default;
  };
  using Slots = c10::SmallVector<Slot, 2>;

  struct WrappedWrite {
    compat::WeakCounter counter;
    SitePtr site;
    Op* op;
  };

  // In replicas.cpp.
  void reindex(const Locked& lock, Slot slot, const void* from, const void* to);
  void relocate(const Locked& lock, Slot slot, ReplicaPlace& place);
  void publish(const Locked& lock);
  void adopt(py::handle wrapper);
  void retire(const SetPtr& set);
  void find_tensors(ReplicaSet& set);

  // In replica_writes.cpp.
  Slots slots_of(const Locked& lock, const c10::TensorImpl& tensor) const;
  void count(const Locked& lock, Slot slot, Site* site, Op* op);

  // In replica_checks.cpp.
  void add_sample(ReplicaSet& set, ReplicaCheck& check, int writer);
  void begin_check(ReplicaSet& set, TraceSteps steps, const char* phase);
  void end_check(ReplicaSet& set);
  void check_last(const SetPtr& set);

  // All under the lock.
  std::vector<SetPtr> sets_;
  // By the address of a storage or of a version counter. The sets pin those.
  ska::flat_hash_map<const void*, Slots> slots_;
  std::vector<SitePtr> new_paths_;            // since the last pass
  std::vector<WrappedWrite> wrapped_writes_;  // likewise
  int passes_running_ = 0;
};

}  // namespace vprof
