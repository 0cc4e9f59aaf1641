
#include "events/on_function.h"

namespace vprof {

// What is kept of one forward of a Function. Most have nothing.
struct FunctionCall {
  struct Stashed {
    std::string attribute;
    std::shared_ptr<Save> save;
  };
  std::vector<Stashed> stash;
  // A framework's own reentrant checkpoint waits through this, as torch's does through its saved inputs.
  std::shared_ptr<Save> waiting;
  std::vector<std::shared_ptr<CheckpointedSave>> outputs;  // of a reentrant checkpoint, by the node's input
  std::vector<OverwrittenInput> overwritten;               // of a compiled graph
};

namespace {

constexpr Py_ssize_t kLongestStash = 64;

// The plain tensors in an attribute of `ctx`, which may be a list or a tuple. Needs the GIL.
std::vector<at::Tensor> stashed_in(PyObject* context, const std::string& attribute) {
  const auto value =
      py::reinterpret_steal<py::object>(python::stored_attribute(context, py::str(attribute).ptr()));
  const bool is_list = value && (PyList_CheckExact(value.ptr()) || PyTuple_CheckExact(value.ptr()));
  const Py_ssize_t count = is_list ? std::min(kLongestStash, PySequence_Fast_GET_SIZE(value.ptr()))
                           : value ? 1
                                   : 0;
  std::vector<at::Tensor> found, parts;
  for (Py_ssize_t index = 0; index < count; ++index) {
    const at::Tensor* tensor =
        compat::tensor_of(is_list ? PySequence_Fast_GET_ITEM(value.ptr(), index) : value.ptr());
    found.push_back(tensor ? *tensor : at::Tensor());
  }
  for (const at::Tensor& tensor : found) {
    std::ranges::move(plain_parts(tensor), std::back_inserter(parts));
  }
  return parts;
}

// Needs the GIL.
bool is_dict_with_tensor(PyObject* context, const std::string& attribute) {
  const auto value =
      py::reinterpret_steal<py::object>(python::stored_attribute(context, py::str(attribute).ptr()));
  PyObject *key = nullptr, *item = nullptr;
  for (Py_ssize_t at = 0; value && PyDict_Check(value.ptr()) && PyDict_Next(value.ptr(), &at, &key, &item);) {
    if (compat::tensor_of(item)) {
      return true;
    }
  }
  return false;
}

bool is_reached(const FunctionFacts::Read& read, PyObject* context) {
  return std::ranges::all_of(read.needed_inputs, [&](size_t input) {
    const py::tuple needed = py::handle(context).attr("needs_input_grad");
    return input < needed.size() && needed[input].ptr() == Py_True;
  });
}

void follow_stash(FunctionCall& call, PyObject* context, const FunctionFacts& facts, Site* site) {
  std::set<std::string> read;
  for (const auto& each : facts.values_read) {
    if (is_reached(each, context)) {
      read.insert(each.attribute);
    }
  }
  bool is_blind = false;
  for (const std::string& attribute : read) {
    is_blind |= is_dict_with_tensor(context, attribute);
    for (const at::Tensor& tensor : stashed_in(context, attribute)) {
      call.stash.push_back({attribute, tracker.values().watch(*tensor.unsafeGetTensorImpl(), site)});
      tracker.values().audits.audit(*call.stash.back().save, *tensor.unsafeGetTensorImpl());
    }
  }
  for (const std::string& attribute : facts.maybe_read) {
    is_blind |= !read.contains(attribute) &&
                (!stashed_in(context, attribute).empty() || is_dict_with_tensor(context, attribute));
  }
  if (is_blind) {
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
    if (auto sample = audit_sample(values, moment.site.get())) {
      call.outputs[output->output_nr()] = add_to_checkpoint(std::make_shared<Checkpoint>(), std::move(made),
                                                            parts.front(), std::move(sample), true);
    }
  }
}

const c10::StorageImpl* storage_of_values(const at::Tensor& tensor) {
  const auto parts = plain_parts(tensor);
  return parts.empty() ? nullptr : plain_storage(*parts.front().unsafeGetTensorImpl());
}

using torch::autograd::variable_list;

// These three stay on their node, and do nothing unless its run has work for them.
struct BeforeBackward final : compat::OwnPreHook {
  variable_list operator()(const variable_list& gradients) override {
    if (PythonNodeRun* run = this_thread().python) {
      shielded([&] { run->before_backward(gradients); });
    }
    return gradients;
  }
};

struct AfterBackward final : compat::OwnPostHook {
  variable_list operator()(const variable_list& results, const variable_list&) override {
    PythonNodeRun* run = this_thread().python;
    return run ? run->after_backward(results) : results;
  }
};

struct AfterHooks final : compat::OwnPostHook {
  variable_list operator()(const variable_list& results, const variable_list&) override {
    if (PythonNodeRun* run = this_thread().python) {
      shielded([&] { run->after_hooks(); });
    }
    return results;
  }
};

// The engine goes through a node's hooks without a lock, so they may change only while no other thread's pass
// can be in that node. Returns whether the hook is there.
template <typename Own, typename Hooks>
bool add_hook(Hooks& hooks, const Pass& pass, bool is_first = false) {
  const Locked lock;
  if (!tracker.traces().runs_alone(lock, pass)) {
    return false;
  }
  std::erase_if(hooks, [](const auto& hook) { return dynamic_cast<Own*>(hook.get()) != nullptr; });
  hooks.insert(is_first ? hooks.begin() : hooks.end(), std::make_unique<Own>());
  return true;
}

}  // namespace

void on_function_forward(Node& node, const std::vector<std::optional<at::Tensor>>& outputs) {
  ThreadState& thread = this_thread();
  PyObject* context = thread.depth == 0 ? compat::python_context(node) : nullptr;
  if (context == nullptr || compat::is_tracing()) {
    return;
  }
  tracker.python_node_type.store(&typeid(node), std::memory_order_relaxed);
  const SitePtr site = current_site(thread);
  for (const auto& output : outputs) {
    output && output->defined()
        ? tracker.origins().protected_tensors.note_function_output(*output->unsafeGetTensorImpl(), node, site)
        : void();
  }
  const bool is_new = site && !site->has_saved;
  if (is_new) {
    tracker.values().audits.note_path(*site);
  }
  const bool audited = tracker.auditing && (tracker.values().audits.is_due() || repairing());
  python_calls::Gil gil;
  const auto facts = gil && site ? facts_of_function(context, /*learn=*/audited || options().deep) : nullptr;
  if (auto inputs = gil ? on_graph_end(site.get()) : std::vector<OverwrittenInput>(); !inputs.empty()) {
    auto call = std::make_shared<FunctionCall>();
    call->overwritten = std::move(inputs);
    return void(tracker.origins().objects.attach(context, call));
  }
  if (!facts) {
    return;
  }
  auto call = std::make_shared<FunctionCall>();
  const bool is_torchs = site->flags & kReentrantCheckpoint;
  if (!is_torchs && (facts->repeats_forward || facts->nests_passes)) {
    if (is_new) {
      tracker.origins().models.search_for_parameters();
    }
    call->waiting = tracker.saves().checkpoints.make_waiting_save(site.get());
  }
  if (audited || tracker.values().writer_search.is_wanted() || options().deep) {
    follow_stash(*call, context, *facts, site.get());
  }
  if (audited && (is_torchs || facts->repeats_forward)) {
    sample_outputs(*call, node, outputs, {.site = site, .thread = thread.number, .time = thread.clock.now()});
  }
  if (call->waiting || !call->stash.empty() || !call->outputs.empty()) {
    tracker.origins().objects.attach(context, call);
  }
}

PythonNodeRun::PythonNodeRun(ThreadState& thread, compat::Engine& engine, GraphTask& task,
                             const std::vector<at::Tensor>& inputs)
    : thread_(thread), context_(compat::python_context(*thread.node)), shared_(thread, engine, task, inputs) {
  Node& node = *thread.node;
  // A leaf's node has no results, and a hook would alter whether it takes its gradient without a copy.
  if (shared_.watches_any() && node.num_outputs() != 0) {
    add_hook<AfterHooks>(node.post_hooks(), *thread.pass);
  }
  // The program's own hooks on the node are to see the new values.
  if (context_ != nullptr && repairing() && tracker.values().budget.bytes_held(Use::Backup) != 0) {
    restores_ = add_hook<BeforeBackward>(node.pre_hooks(), *thread.pass) &&
                add_hook<AfterBackward>(node.post_hooks(), *thread.pass, /*is_first=*/true);
    if (!restores_) {
      restoration_.emplace(thread, nullptr).restore_saves(inputs, /*can_end_in_time=*/false);
    }
  }
  call_ = context_ ? tracker.origins().objects.attached<FunctionCall>(context_) : nullptr;
  if (call_) {
    thread.checkpoint = call_->waiting.get();
    check_stash();
    for (const auto& [save, comparison] : std::exchange(call_->overwritten, {})) {
      judge_earlier_comparison(thread, *save, comparison);
    }
    for (size_t input = 0; input < std::min(inputs.size(), call_->outputs.size()); ++input) {
      input_storages_.push_back(storage_of_values(inputs[input]));
    }
  }
}

void PythonNodeRun::check_stash() {
  for (const auto& [attribute, save] : call_->stash) {
    std::vector<at::Tensor> now;
    if (may_have_changed(*save) && !save->consumed) {
      python_calls::Gil gil;
      now = gil ? stashed_in(context_, attribute) : now;
    }
    // The program may have put another tensor there.
    const auto same = std::ranges::find(now, save->data, &at::Tensor::unsafeGetTensorImpl);
    if (same != now.end()) {
      check_for_silent_change(thread_, nullptr, *save, *same,
                              [&, &attribute = attribute](Evidence& evidence) {
                                evidence.add_flag("stashed");
                                evidence.add_text("attribute", attribute);
                              });
    }
    save->consumed = true;
  }
}

void PythonNodeRun::on_nested_pass(const torch::autograd::edge_list& roots,
                                   const std::vector<at::Tensor>& gradients) {
  shared_.release_leaves();
  if (context_ == nullptr || std::exchange(has_nested_, true)) {
    return;
  }
  std::vector<at::Tensor> recomputed;
  const bool is_torchs = thread_.checkpoint && (!call_ || !call_->waiting);
  if (python_calls::Gil gil; gil) {
    const auto facts = facts_of_function(context_, /*learn=*/false);
    if (facts && !facts->repeats_forward && !is_torchs) {
      facts->nests_passes = true;
      note_blind_spot(BlindSpot::NestedBackward,
                      thread_.checkpoint ? thread_.checkpoint->site : current_site(thread_).get());
    }
    recomputed = input_storages_.empty() ? recomputed : compat::roots_of_backward_call();
  }
  if (recomputed.size() != roots.size() || gradients.size() != roots.size()) {
    return;
  }
  // A checkpoint passes each gradient on as it came, which tells which output a root recomputes. Outputs
  // that are added share one gradient, so both lists are also gone through in order.
  size_t input = 0;
  for (size_t root = 0; root < roots.size(); ++root) {
    const c10::StorageImpl* given = storage_of_values(gradients[root]);
    const auto same = std::find(input_storages_.begin() + input, input_storages_.end(), given);
    const bool is_certain =
        std::ranges::count(input_storages_, given) == std::ranges::count(gradients, given, storage_of_values);
    if (given == nullptr || same == input_storages_.end() || !is_certain) {
      continue;
    }
    input = same - input_storages_.begin();
    const auto& output = call_->outputs[input++];
    const auto parts = output ? plain_parts(recomputed[root]) : decltype(plain_parts({}))();
    if (!parts.empty() && !output->layout->same_shape(TensorLayout(*parts.front().unsafeGetTensorImpl()))) {
      // The gradient is a slice of the one that came, so the Function recomputes in chunks.
      note_blind_spot(BlindSpot::NestedBackward, output->saved.site.get());
    } else if (output) {
      Recomputation(thread_, output->checkpoint).add(recomputed[root], nullptr);
      check_recomputed(thread_, output, recomputed[root]);
    }
  }
}

void PythonNodeRun::before_backward(const std::vector<at::Tensor>& gradients) {
  if (std::exchange(restores_, false)) {
    restoration_.emplace(thread_, nullptr).restore_saves(gradients, /*can_end_in_time=*/true);
  }
}

std::vector<at::Tensor> PythonNodeRun::after_backward(std::vector<at::Tensor> results) {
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
  if (call_ && !thread_.keep_graph) {
    tracker.origins().objects.detach(context_);
  }
}

}  // namespace vprof
