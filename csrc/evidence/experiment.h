// Whether a change to a save made a difference, found by experiment while its node runs.
//
// Values that have changed are no fault yet: the node may use only their shape or their sign, multiply them
// by zero, or fill them again first.
//
// One of torch's own nodes is *replayed*: once it has run, it runs twice more on the same gradient, with
// copies of the old values and of the new. The difference between those two results, relative to the first,
// is the change's *effect*. Nothing of the real run is touched, and unpack hooks do not run again, since what
// they returned is kept.
//
// A Python backward cannot run twice, so it is *watched*: its operators, and the calls that take a tensor's
// address, show whether it reads an element that has changed before it writes over it.
//
// A change is found only when the save is fetched, by which time the engine has given the gradient away. So
// while any copy of values exists, each node starts with weak references to its gradient. Strong ones would
// keep the engine from adding in place.
#pragma once

#include <ATen/record_function.h>

#include "evidence/evidence.h"

namespace vprof {

enum class Verdict {
  Untested,  // no experiment was possible, so the change counts as a fault
  Harmless,
  Undecided,
  Harmful,
};

struct Outcome {
  Verdict verdict = Verdict::Untested;
  double effect = -1;
  // Stands for this save of this line, where a later experiment could tell more or has told what it could.
  uint64_t subject = 0;
  bool is_complete = false;  // all the old values were at hand
};

// A tensor whose values may have changed since the forward, and which the running node is about to use.
struct Suspicion {
  const SavedVariable* saved;  // null for a tensor on `ctx`
  at::Tensor used;
  const Site* site;
  Past past;
  bool is_certain;        // that it has changed; a device answers too late for that
  bool is_likely = true;  // or else it is tried only if its like has changed before
  bool is_array = false;  // see KeptOnContext
  // Called once, at the latest when the node has ended.
  std::function<void(const Pending<Outcome>&)> conclude = nullptr;
};

// A suspicion with copies of the tensor as it was and as it is, which are undefined where there is no past.
struct Trial : Suspicion {
  at::Tensor old = {}, now = {};
  uint64_t subject = 0;
  Pending<Outcome> outcome = {};
};

// What a Python backward does to one trial's memory.
class ReadWatch {
 public:
  enum class Access {
    Read,
    Select,   // of some elements, by index
    Opaque,   // by code that we cannot see into, which may read, write or both
    Update,   // a write that uses the old values
    Refill,   // one that does not
    Unknown,  // one of which we cannot tell
  };

  // Takes the GIL, as does finish().
  explicit ReadWatch(Trial trial);
  bool overlaps(const at::Tensor& tensor) const;
  // Before the access.
  void note(const at::Tensor& tensor, Access access);
  Pending<Outcome> finish();

  Trial trial;

 private:
  int64_t count_owners() const;
  void follow_last_work() const;
  void compare_reads(bool needs_all = false);
  at::Tensor elements_read() const;

  TensorLayout layout_;
  int64_t owners_;  // at the start
  std::shared_ptr<compat::DeviceEvent> last_work_;
  std::vector<TensorLayout> reads_, refills_;
  bool is_refilled_ = false;
  bool are_reads_opaque_ = false;
  bool was_last_written_ = false;
  bool is_uncertain_ = false;  // from now on
  Verdict verdict_ = Verdict::Harmless;
  at::Tensor has_read_a_change_, may_have_read_a_change_, was_rewritten_;
};

// Goes around the thread's node.
class Experiment {
 public:
  Experiment(ThreadState& thread, const std::vector<at::Tensor>& gradients);
  Experiment(const Experiment&) = delete;
  ~Experiment();

  // Hooks have replaced them.
  void note_gradients(const std::vector<at::Tensor>& gradients);
  // What a saved-tensor hook has given the node.
  void note_unpacked(const SavedVariable& saved, const at::Tensor& tensor);

  // Whether the node is watched rather than replayed.
  bool watches() const { return is_python_ && !has_ended_; }
  void add(Suspicion suspicion);
  bool has_trials() const { return !trials_.empty() || !watches_.empty(); }
  // Right after the node, from a hook. `results` is null where it has raised, or where no hook could be
  // added.
  void end(const std::vector<at::Tensor>* results);

  // During a replay, what the node is given for a save.
  bool is_replaying() const { return changed_.has_value(); }
  at::Tensor substitute(const SavedVariable& saved) const;
  // Code that we cannot see into has taken the tensor's address.
  void note_address(const at::Tensor& tensor);

 private:
  using Weak = c10::weak_intrusive_ptr<c10::TensorImpl, c10::UndefinedTensorImpl>;

  bool hold_inputs();
  void replay();
  std::vector<at::Tensor> run_with(std::span<const Trial> changed);
  static std::unique_ptr<at::ObserverContext> on_operator(const at::RecordFunction& call);

  ThreadState& thread_;
  const bool is_python_;
  bool has_ended_ = false;
  c10::SmallVector<std::optional<Weak>, 2> weak_gradients_;
  c10::SmallVector<std::pair<const SavedVariable*, Weak>, 2> weak_unpacked_;
  // These two are held from the first trial on.
  std::vector<at::Tensor> gradients_;
  std::vector<std::pair<const SavedVariable*, at::Tensor>> unpacked_;
  std::vector<Trial> trials_;
  int64_t bytes_ = 0;                              // of the trials' copies
  std::optional<std::span<const Trial>> changed_;  // in a replay, those that get their new values
  std::vector<ReadWatch> watches_;
  std::optional<at::CallbackHandle> callback_;
};

// Hands the suspicion to the running node's experiment, or concludes it as untested where there is none.
void investigate(ThreadState& thread, Suspicion suspicion);

}  // namespace vprof
