
#include "events/on_function.h"

namespace vprof {

// What is kept of one forward of a Function. Most have nothing.
struct FunctionCall {
  struct Kept {
    std::string attribute;
    bool is_array;
    std::shared_ptr<Save> save;
  };
  std::shared_ptr<ObjectInfo> type;  // of `ctx`
  std::vector<Kept> kept;            // on `ctx`
  // A framework's own reentrant checkpoint waits through this, as torch's does through its saved inputs.
  std::shared_ptr<Save> waiting;
  std::vector<std::shared_ptr<CheckpointedSave>>
      outputs;                                // of what may be a reentrant checkpoint, by the node's input
  std::vector<OverwrittenInput> overwritten;  // of a compiled graph
};

namespace {

// How many objects on `ctx` are looked at in every call, and on an audited step.
constexpr size_t kObjectsAtAGlance = 24;
constexpr size_t kMostObjects = 4096;

// Needs the GIL. A checkpoint's parameters are watched as such.
void watch_kept(FunctionCall& call, PyObject* context, Site* site, bool is_checkpoint) {
  const KeptOnContext kept = walk_context(context, kMostObjects);
  for (const auto& [attribute, tensor, is_array] : kept.tensors) {
    for (const at::Tensor& part : plain_parts(tensor)) {
      const auto save =
          part.numel() != 0 ? tracker.values().watch(*part.unsafeGetTensorImpl(), site) : nullptr;
      if (save && !(is_checkpoint && save->name)) {
        call.kept.push_back({attribute, is_array, save});
        tracker.values().audits.audit(*save, *part.unsafeGetTensorImpl());
      }
    }
  }
  if (!kept.is_complete && !is_checkpoint) {
    note_blind_spot(BlindSpot::ContextTensor, site);
  }
}

void sample_outputs(FunctionCall& call, const Node& node,
                    const std::vector<std::optional<at::Tensor>>& outputs, const Moment& moment) {
  call.outputs.resize(node.num_inputs());
  for (const auto& output : outputs) {
    const bool is_ours = output && output->defined() && output->grad_fn().get() == &node;
    const auto parts = is_ours ? plain_parts(*output) : decltype(plain_parts(*output))();
    if (parts.empty() || std::cmp_greater_equal(output->output_nr(), call.outputs.size())) {
      continue;
    }
    const c10::TensorImpl& values = *parts.front().unsafeGetTensorImpl();
    Moment made = moment;
    made.device_stream = device_stream_of(values, plain_storage(values));
    if (auto sample = tracker.values().audits.sample(values, moment.site.get())) {
      call.outputs[output->output_nr()] = add_to_checkpoint(std::make_shared<Checkpoint>(), std::move(made),
                                                            parts.front(), std::move(sample), true);
    }
  }
}

const c10::StorageImpl* storage_of_values(const at::Tensor& tensor) {
  const auto parts = plain_parts(tensor);
  return parts.empty() ? nullptr : plain_storage(*parts.front().unsafeGetTensorImpl());
}

}  // namespace

void on_function_forward(Node* node, const std::vector<std::optional<at::Tensor>>& outputs) {
  ThreadState& thread = this_thread();
  auto is_view = [](const auto& output) {
    return output && output->defined() && compat::protected_view(*output->unsafeGetTensorImpl());
  };
  PyObject* context = node ? compat::python_context(*node) : nullptr;
  if ((context == nullptr && std::ranges::none_of(outputs, is_view)) || thread.depth > 0 ||
      compat::is_tracing()) {
    return;
  }
  const SitePtr site = current_site(thread);
  for (const auto& output : outputs) {
    if (is_view(output)) {
      tracker.origins().protected_tensors.note_function_output(*output->unsafeGetTensorImpl(), node, site);
    }
  }
  if (context == nullptr) {
    return;
  }
  tracker.python_node_type.store(&typeid(*node), std::memory_order_relaxed);
  python_calls::Gil gil;
  if (!gil || !site) {
    return;
  }
  const bool is_new = !site->has_saved;
  const auto type = tracker.origins().objects.info_of(reinterpret_cast<PyObject*>(Py_TYPE(context)));
  FunctionFacts& facts = type->function;
  facts.is_torchs = facts.is_torchs ? *facts.is_torchs : compat::is_torchs_function(context);
  // A tensor that appears on `ctx` late in a run starts an audit, as a new line does.
  const KeptOnContext glance = *facts.is_torchs ? KeptOnContext() : walk_context(context, kObjectsAtAGlance);
  if (is_new || !glance.tensors.empty()) {
    tracker.values().audits.note_path(*site, glance.tensors.size());
  }
  const bool audited = tracker.auditing && (tracker.values().audits.is_due() || repairing());
  FunctionCall call;
  call.overwritten = on_graph_end(site.get());
  // Until its backward has run, only a function to call again hints that it is a checkpoint.
  const bool may_be_checkpoint =
      !*facts.is_torchs && (facts.nests_passes || (!facts.has_run_backward && glance.has_callable));
  if (may_be_checkpoint) {
    if (is_new) {
      tracker.origins().models.search_for_parameters();
    }
    call.waiting = tracker.saves().checkpoints.make_waiting_save(site.get());
  }
  if (!*facts.is_torchs && (audited || tracker.values().writer_search.is_wanted() || options().deep)) {
    watch_kept(call, context, site.get(), facts.nests_passes);
  }
  if (audited && (may_be_checkpoint || (site->flags & kReentrantCheckpoint))) {
    sample_outputs(call, *node, outputs, {.site = site, .thread = thread.number, .time = thread.clock.now()});
  }
  if (call.waiting || !call.kept.empty() || !call.outputs.empty() || !call.overwritten.empty()) {
    call.type = type;
    tracker.origins().objects.attach(context, std::make_shared<FunctionCall>(std::move(call)));
  }
}

PythonNodeRun::PythonNodeRun(ThreadState& thread, compat::Engine& engine, GraphTask& task,
                             const std::vector<at::Tensor>& inputs)
    : thread_(thread), context_(compat::python_context(*thread.node)), shared_(thread, engine, task, inputs) {
  Node& node = *thread.node;
  // A leaf's node has no results, and a hook would alter whether it takes its gradient without a copy.
  if (shared_.watches_any() && node.num_outputs() != 0) {
    hook_after_hooks(thread);
  } else if (shared_.wants_results()) {
    hook_after_node(thread);
  }
  // The program's own hooks on the node are to see the new values.
  if (context_ != nullptr && repairing() && tracker.values().budget.bytes_held(Use::Backup) != 0) {
    restores_ = tracker.traces().runs_alone(Locked(), *thread.pass);
    restores_ = restores_ && hook_before_node(thread) && hook_after_node(thread);
    if (!restores_) {
      restoration_.emplace(thread, nullptr).restore_saves(inputs, /*can_end_in_time=*/false);
    }
  }
  call_ = context_ ? tracker.origins().objects.attached<FunctionCall>(context_) : nullptr;
  if (call_) {
    thread.checkpoint = call_->waiting.get();
    for (const auto& [attribute, is_array, save] : call_->kept) {
      if (may_have_changed(*save) && !save->consumed) {
        check_kept_tensor(thread, *save, attribute, is_array);
      }
      save->consumed = true;
    }
    if (thread.experiment && thread.experiment->has_trials()) {
      hook_after_node(thread);
    }
    for (const auto& [save, comparison] : std::exchange(call_->overwritten, {})) {
      judge_earlier_comparison(thread, *save, comparison);
    }
    for (size_t input = 0; input < std::min(inputs.size(), call_->outputs.size()); ++input) {
      input_storages_.push_back(storage_of_values(inputs[input]));
    }
  }
}

void PythonNodeRun::on_nested_pass(const torch::autograd::edge_list& roots,
                                   const std::vector<at::Tensor>& gradients) {
  shared_.release_leaves();
  if (context_ == nullptr || has_nested_) {
    return;
  }
  python_calls::Gil gil;
  if (!gil || !compat::is_in_backward_of(context_)) {
    return;
  }
  has_nested_ = true;
  const bool is_torchs = thread_.checkpoint && (!call_ || !call_->waiting);
  const auto type = tracker.origins().objects.info_of(reinterpret_cast<PyObject*>(Py_TYPE(context_)));
  type->function.nests_passes = true;
  const auto recomputed =
      input_storages_.empty() ? std::vector<at::Tensor>() : compat::roots_of_backward_call();
  bool is_compared = false;
  // A checkpoint passes each gradient on as it came, which tells which output a root recomputes. Outputs that
  // are added share one gradient, and then it may be any of them.
  for (size_t root = 0;
       root < roots.size() && recomputed.size() == roots.size() && gradients.size() == roots.size(); ++root) {
    const c10::StorageImpl* given = storage_of_values(gradients[root]);
    std::vector<std::shared_ptr<CheckpointedSave>> outputs;
    for (size_t input = 0; given != nullptr && input < input_storages_.size(); ++input) {
      if (input_storages_[input] == given) {
        outputs.push_back(call_->outputs[input]);
      }
    }
    if (!outputs.empty() && std::ranges::count(outputs, nullptr) == 0) {
      check_recomputed_output(thread_, outputs, recomputed[root], is_torchs ? nullptr : type);
      is_compared = true;
    }
  }
  if (!is_torchs && !is_compared && !type->function.repeats_forward) {
    note_blind_spot(BlindSpot::NestedBackward,
                    thread_.checkpoint ? thread_.checkpoint->site : current_site(thread_).get());
  }
}

void PythonNodeRun::before_backward(const std::vector<at::Tensor>& gradients) {
  if (std::exchange(restores_, false)) {
    restoration_.emplace(thread_, nullptr).restore_saves(gradients, /*can_end_in_time=*/true);
  }
}

std::vector<at::Tensor> PythonNodeRun::after_backward(std::vector<at::Tensor> results) {
  shielded([&] { shared_.note_results(results); });
  std::exception_ptr refusal;
  shielded([&] { refusal = restoration_ ? restoration_->end(results) : nullptr; });
  if (refusal) {
    thread_.pass->outcome->conflicted = true;
    std::rethrow_exception(refusal);
  }
  return results;
}

void PythonNodeRun::finish() {
  restoration_.reset();
  shared_.check(/*results_are_out=*/thread_.node->num_outputs() != 0);
  if (call_) {
    call_->type->function.has_run_backward = true;
  }
  if (call_ && !thread_.keep_graph) {
    tracker.origins().objects.detach(context_);
  }
}

}  // namespace vprof
