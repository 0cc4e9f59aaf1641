// The owner of what must be remembered to explain a fault, and the checks that need nothing remembered. Each
// kind of finding has a file of its own. Any of these may take the GIL unless it is given the lock.
#pragma once

#include "evidence/experiment.h"

namespace vprof {

// The words by which torch's errors are known. They come from torch_facts.py, and are set before any hook
// runs.
struct ErrorPhrases {
  std::string freed_graph;
  std::string reentrant_checkpoint;
  std::string checkpoint_error;  // the name of a class
  std::string leaf, view_of_leaf, protected_view, modified_view;
  // By the reason that the evidence gives, which may have several.
  std::vector<std::pair<std::string, std::string>> inference, overlap;
  std::string ready_twice;
  std::vector<std::string> freed_storage;
};

class Checks {
 public:
  // evidence.cpp. The node's name for one of its saves.
  std::optional<std::string> role_of(Node& node, const SavedVariable& saved);

  // experiment.cpp. Records values that have changed as a finding, as a blind spot, or not at all.
  void record_change(Evidence& evidence, const Outcome& outcome);
  // Nothing where no such save has been seen to change.
  std::optional<Verdict> last_verdict(uint64_t subject);

  // freed_storages.cpp
  void note_freeing(const Locked& lock, const c10::StorageImpl& storage, Moment call);
  // Whether the tensor that backward has fetched lacks its memory.
  bool check_for_freed_storage(ThreadState& thread, const SavedVariable& saved, const Save& save,
                               const at::Tensor& result);
  // The running node, for which `read_freed` is set, has ended.
  VPROF_RARE void conclude_freed_reads(const ThreadState& thread, bool raised_for_it);

  // mismatch.cpp. Pairs of sites that differ between a forward and its recomputation, and that an audit has
  // found to save the same.
  void note_harmless_path(uint64_t key);
  bool is_harmless_path(const Locked&, uint64_t key) const { return harmless_paths_.count(key) != 0; }

  // ready_twice.cpp. The running node has accumulated a gradient and run its hooks, or DDP has raised in it.
  [[gnu::noinline]] void note_gradient_ready(const ThreadState& thread);
  VPROF_RARE void record_ready_twice(const ThreadState& thread);

  // refusals.cpp
  VPROF_RARE void on_refused_leaf(const c10::TensorImpl& leaf, std::string_view message);
  // With `through_base`, the write has succeeded, and it is the view's next use that is refused.
  VPROF_RARE void on_refused_view(const compat::ViewMeta& view, bool through_base);
  // These two look at any error, and do nothing unless it is one that they know.
  VPROF_RARE void on_refused_inference(const at::Tensor& tensor, const std::exception& error);
  VPROF_RARE void on_refused_operator(Op& op, const std::vector<at::Tensor>& targets,
                                      const std::vector<at::Tensor>& arguments, const std::exception& error);
  // An error with this text was not caught, or caused one that was not. `lines` are those of its traceback,
  // innermost first. Returns whether it was a refusal.
  bool on_uncaught_error(std::string_view text, const std::vector<int>& lines);

  // shared_gradients.cpp. A Function has given a leaf a gradient in memory that something else holds too.
  void note_lent_gradient(const c10::TensorImpl& gradient);
  bool is_lent(const c10::StorageImpl* storage);

  // unreported.cpp. `pass` may be null.
  void add_unreported(const Locked& lock, const std::shared_ptr<Trace>& trace, uint32_t record,
                      const Pass* pass);
  // After `pass` has ended, or with null when a recording stops. Runs the program's handlers and callbacks on
  // this thread, and throws the Python exception that it is to get, if any.
  void report_evidence(const Pass* pass, bool may_raise);

  void reset();
  void after_fork(const Locked&) { abandon(unreported_); }

  ErrorPhrases phrases;
  std::atomic<bool> has_seen_mismatch{false};       // from then on, a device replays what it has recomputed
  std::atomic<int64_t> looks_left_after_writes{0};  // beyond a first store; see shared_gradients.cpp

 private:
  // One save of one line, whose values have changed.
  struct Subject {
    Verdict verdict = Verdict::Untested;
    std::vector<std::pair<TraceSteps, uint64_t>> provisional;  // its findings so far, by their keys
  };

  struct FreedRead {
    const Node* node;
    Evidence evidence;
    std::optional<uint64_t> key;  // if it was written in advance
    std::shared_ptr<Pending<Outcome>> outcome = std::make_shared<Pending<Outcome>>();
  };

  // A pass that has accumulated gradients. Its nodes begin at `first` in `ready_nodes_`.
  struct Arrival {
    uint32_t pass;
    size_t first;
    Moment call;  // of the checkpoint if it is one's, or else of backward
    bool is_checkpoint;
  };

  struct Refusal {
    Evidence evidence;
    std::string phrase;      // a part of the error's text
    std::vector<int> lines;  // of its stack, innermost first
  };

  // Who met it: a pass, or else a thread. Then the trace, and its record.
  using Unreported =
      std::set<std::tuple<std::shared_ptr<PassOutcome>, uint32_t, std::shared_ptr<Trace>, uint32_t>>;

  void forget_earlier_step(const Locked& lock, const Pass& pass);
  Arrival arrival_of(const Pass& pass) const;
  void hold_refusal(Evidence evidence, const Moment& refused, const std::string& phrase);
  Unreported take_unreported(const PassOutcome* own);
  VPROF_RARE static void report(const Unreported& records_due, bool may_raise);

  ska::flat_hash_map<uint64_t, std::optional<std::string>> roles_;
  std::unordered_map<uint64_t, Subject> subjects_;
  // A storage is freed again at every step, and only the last call counts.
  ska::flat_hash_map<const c10::StorageImpl*, Moment> freeings_;
  std::list<FreedRead> freed_reads_;
  ska::flat_hash_set<uint64_t> harmless_paths_;
  Swept<ska::flat_hash_map<const c10::StorageImpl*, WeakStorage>> lent_;
  std::vector<Arrival> arrivals_;
  std::vector<const Node*> ready_nodes_;  // only ever compared
  uint64_t saves_at_last_arrival_ = 0;
  std::list<Refusal> refusals_;  // the newest from each of the last few stacks, newest first
  Unreported unreported_;
  std::atomic<bool> any_unreported_{false};
};

// conflicts.cpp. `node` is null where the save is none of its own.
VPROF_RARE void record_conflict(ThreadState& thread, Node* node, const SavedVariable& saved, bool raised,
                                const Repair& repair);
// A recomputation has raised in the unpack hook of this save. A selective checkpoint does so where a result
// that it kept has been written.
VPROF_RARE void explain_mutated_cache(ThreadState& thread, const Save& save);
// PyTorch stops at the first conflict. This records those that the failing pass would have met next.
void record_waiting_conflicts(ThreadState& thread, GraphTask& task);

// stale_casts.cpp. Autocast has taken `cast` from its cache, or has just put it there, and some weight has
// been written since the cache was empty.
void check_cached_cast(const at::Tensor& weight, const at::Tensor& cast, bool is_new);

// unpacked.cpp. On an audited step, an unpack hook has returned `result` for this save.
VPROF_RARE void check_unpacked(ThreadState& thread, const SavedVariable& saved, Save& save,
                               const at::Tensor& result);

// graph_errors.cpp. The running node has raised.
VPROF_RARE void on_node_error(ThreadState& thread, GraphTask& task, const std::exception& error);
// An earlier pass has freed what the running node needs. `saved` is null where the node has raised without
// reading a save, and `save` may be null.
VPROF_RARE void record_freed_graph(ThreadState& thread, const SavedVariable* saved, const Save* save);

// mismatch.cpp. Backward is about to use `result` in place of this save.
VPROF_RARE void check_recomputed(ThreadState& thread, const SavedVariable& saved,
                                 const std::shared_ptr<CheckpointedSave>& save, const at::Tensor& result);
// A Function's backward is about to differentiate `recomputed`, with a gradient that it was given for one of
// these outputs. `function` is of its class, and null where it is known to be a checkpoint.
void check_recomputed_output(ThreadState& thread,
                             const std::vector<std::shared_ptr<CheckpointedSave>>& outputs,
                             const at::Tensor& recomputed, const std::shared_ptr<ObjectInfo>& function);
// Fetching a save has raised, after the recomputation had made this many.
VPROF_RARE void explain_failed_recomputation(ThreadState& thread, Checkpoint& checkpoint,
                                             size_t recomputed_saves);

// nan.cpp. The running node has made these outputs from these inputs.
void check_for_nan(const std::vector<at::Tensor>& outputs, const std::vector<at::Tensor>& inputs);

// silent.cpp. Whether anything could show a change in this save.
inline bool may_have_changed(const Save& save) {
  return save.overwritten.load(std::memory_order_acquire) || save.extras;
}
// How the running Function keeps a watched tensor on `ctx`; see KeptOnContext.
enum class OnContext { No, Tensor, Array };
// `result` is the tensor that backward would use without a repair. `saved` is null for a watched tensor,
// whose owner can add what only it knows through `amend`.
VPROF_RARE void check_for_silent_change(ThreadState& thread, const SavedVariable* saved, Save& save,
                                        const at::Tensor& result,
                                        const std::function<void(Evidence&)>& amend = {},
                                        const Repair& repair = {}, OnContext on_context = OnContext::No);
// For a watched tensor that the running Function keeps on `ctx`.
VPROF_RARE void check_kept_tensor(ThreadState& thread, Save& save, const std::string& attribute,
                                  bool is_array);
// For a watched tensor with a history, whose values the running node got as they were at that comparison.
VPROF_RARE void judge_earlier_comparison(ThreadState& thread, Save& save, const Comparison& comparison);

}  // namespace vprof
