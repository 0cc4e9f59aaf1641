// Evidence: the save, the write and the read of something that went wrong. Python decides what it means.
#pragma once

#include <list>

#include "core/pass.h"
#include "saves/pool.h"
#include "saves/repair.h"

namespace vprof {

struct Evidence {
  // Takes the backward call and its steps from the thread.
  Evidence(const char* kind, const ThreadState& thread);

  // May take the GIL. `saved` may be null.
  void set_node(Node& node, const SavedVariable* saved);
  // Either may be missing: a save made while not recording has no record, and a freed one no tensor.
  void set_tensor(const Save* save, const at::Tensor& tensor);
  // Names the write that is blamed, and those of `writes` that followed it.
  void set_write(const Moment& blamed, const std::vector<Moment>& writes);
  void set_repair(const Repair& repair);

  const char* kind;
  bool raised = false;
  bool hooked = false;
  bool recomputed = false;
  bool approximate = false;
  bool updated = false;
  bool followed = true;  // every write up to the read had its changes attributed
  bool reread = false;   // an earlier pass had read this save
  bool pinned = false;
  bool sampled = false;   // the change was seen in a sample
  bool refilled = false;  // the save's storage was freed or replaced, and filled again
  bool stashed = false;   // it was kept on `ctx`, as `attribute`
  bool traced = false;    // the write is a line that a search has found, and no operator
  bool survived = false;  // the node went on with a save that had no memory
  std::optional<bool> training;
  Moment saved, write, read;
  std::vector<Moment> later;
  std::optional<Moment> checkpoint;

  std::optional<Moment> update;           // for a refill, the last write to a parameter since the save
  std::optional<Moment> intact, noticed;  // see SearchResult in saves/writer_search.h

  // For a recomputation, what differs first, and where it was made the second time.
  std::optional<std::string> differs;
  std::optional<Moment> other;  // the recomputed save, or the other call that gave DDP a gradient
  std::optional<TensorLayout> recomputed_layout;

  std::optional<std::string> node, role;
  std::optional<std::string> attribute;
  std::optional<std::string> holder;   // the node that had yet to use a shared gradient
  std::optional<std::string> refused;  // why PyTorch refused a write or a gradient
  std::vector<bool> needed;

  Values values;

  // With repair=True, one of these is set: the bytes of the backup that backward read, or why it read none.
  std::optional<int64_t> repair_bytes;
  const char* unrepaired = repairing() ? obstacle::kUnsupported : nullptr;

  std::shared_ptr<HeldEvidence> held;
  std::vector<Doubt> doubts;

  // For a NaN, what tells a fault from the habits of mixed-precision training.
  struct Gradients {
    double loss_scale = 0;
    bool half_precision = false;
    double largest_input = 0;  // among the finite ones
    bool infinite_input = false;
    bool infinite_output = false;
    std::vector<std::string> leaf_attributes;
  };
  std::optional<Gradients> gradients;

  struct Subject {
    NamedTensorPtr name;
    WeakStorage storage;
    std::optional<compat::WeakCounter> counter;
    TensorLayout layout;
    bool has_shape = false;
    std::optional<c10::Device> device;
  };
  std::optional<Subject> subject;

  TraceSteps steps;
  std::shared_ptr<Pass> pass;
};

// Evidence of a repair whose outcome is not known yet; see events/on_repair.h. Under the lock.
struct HeldEvidence {
  struct Outcome {
    bool is_used;
    const char* obstacle;
    bool raised;
    std::vector<Doubt> doubts;
  };
  std::optional<Outcome> outcome;
  std::list<Evidence> waiting;
};
void release_evidence(HeldEvidence& held, HeldEvidence::Outcome outcome);

// Looks up the name of the evidence's tensor. With `search`, and for evidence that is new, it first searches
// the process for models again. May take the GIL.
void name_subject(Evidence& evidence, bool search);

// Writes the evidence to its traces at once, or counts it if they have it already. Returns the key under
// which they have it. May take the GIL.
uint64_t record_evidence(Evidence& evidence);

}  // namespace vprof
