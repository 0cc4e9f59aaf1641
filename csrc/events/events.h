// What the hooks tell of saves, reads, bumps and backward passes. Each has a file of its own.
#pragma once

#include "evidence/checks.h"

namespace vprof {

// on_save.cpp
void on_save(SavedVariable& saved, const at::Tensor& variable, bool is_output);
// A pack hook has raised. That is how a checkpoint ends its recomputation once it has its last save.
VPROF_RARE void on_refused_save(const at::Tensor& tensor);
// Hooks are about to be registered on an existing save, which may then let go of its tensor.
void on_late_hooks(SavedVariable& saved);

// on_read.cpp. The fast path, for a save that nothing has written to. Where it returns false it has done
// nothing, and the two functions below must go around SavedVariable::unpack.
bool note_plain_read(ThreadState& thread, const SavedVariable& saved, Save* save);
// Before SavedVariable::unpack, which is about to raise if anything is found here. `save` may be null. Where
// a conflict is repaired, this returns what backward is to use, and unpack must not be called.
at::Tensor before_read(ThreadState& thread, const SavedVariable& saved, Save* save,
                       const compat::NodePtr& saved_for);
// After it, with what backward will use. The repair of a silent change replaces that.
void after_read(ThreadState& thread, const SavedVariable& saved, Save& save, at::Tensor& result,
                bool repaired);

// on_bump.cpp
void on_bump(const c10::TensorImpl& tensor, uint32_t version_before);
// For a bump made inside a writing kernel. `seen` says that it belongs to a write whose elements we know.
void record_bump(Moment write, const c10::TensorImpl& tensor, uint32_t version_before, bool seen);

// on_graph_write.cpp. Follows the values of the saves that the bump does not make stale. May take the GIL.
void on_graph_write(const Moment& bump, const c10::TensorImpl& input);

struct OverwrittenInput {
  std::shared_ptr<Save> save;
  Comparison comparison;
};

// For the end of a Function's forward. If that was such a graph, compares the inputs that were followed, and
// counts a blind spot for each other save that it may have overwritten.
std::vector<OverwrittenInput> on_graph_end(const Site* site);

// on_node.cpp. These are for the thread's node, which must not be a leaf's: a hook there would alter whether
// it takes its gradient without a copy. The first three return whether the hook is there.
bool hook_before_node(ThreadState& thread);
bool hook_after_node(ThreadState& thread);
bool hook_after_hooks(ThreadState& thread);
// Before the node runs, with nan=True or an experiment.
void prepare_node(ThreadState& thread);
// After the node has fetched a save, if it has an experiment and had no hook after it until then. Otherwise
// the engine might be going through those now.
void follow_trials(ThreadState& thread);

// on_backward.cpp. Null where the pass cannot be followed.
std::shared_ptr<Pass> begin_pass(const torch::autograd::edge_list& roots,
                                 const std::vector<at::Tensor>& gradients);
void end_pass(Pass& pass, bool raised);

}  // namespace vprof
