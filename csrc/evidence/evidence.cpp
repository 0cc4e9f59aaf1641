
#include "evidence/checks.h"

namespace vprof {
namespace {

void look_up_name(Evidence::Subject& subject) {
  const void* counter = subject.counter ? subject.counter->_unsafe_get_target() : nullptr;
  const Locked lock;
  if (NamedTensor* name =
          tracker.origins().names.find(lock, subject.storage.address(), subject.layout, counter)) {
    subject.name = NamedTensorPtr::reclaim_copy(name);
  }
}

uint64_t key_of(const Evidence& evidence) {
  uint64_t key = mix(evidence.raised, std::string_view(evidence.kind));
  auto add_site = [&](const Moment& moment) { key = mix(key, moment.site ? moment.site->key : 0); };
  add_site(evidence.saved);
  add_site(evidence.write);
  add_site(evidence.checkpoint.value_or(Moment{}));
  add_site(evidence.is_keyed_by_read ? evidence.read : Moment{});
  key = mix(key, reinterpret_cast<uintptr_t>(evidence.write.op));
  key = mix(mix(mix(key, evidence.node.value_or("")), evidence.role.value_or("")),
            static_cast<uint64_t>(evidence.values.state));
  for (const auto& [name, fact] : evidence.facts) {
    key = mix(mix(key, name), fact.identity);
  }
  if (evidence.repair_bytes || evidence.unrepaired) {
    key = mix(key, std::string_view(evidence.unrepaired      ? evidence.unrepaired
                                    : *evidence.repair_bytes ? "copied"
                                                             : ""));
  }
  key = mix(key, std::hash<std::vector<bool>>{}(evidence.needed));
  return evidence.subject && evidence.subject->name ? mix(key, evidence.subject->name->name) : key;
}

void note_unrepaired(Evidence& evidence, const char* reason) {
  if (reason != nullptr && evidence.repair_bytes) {
    evidence.repair_bytes.reset();
    evidence.unrepaired = reason;
  }
}

// Returns whether the evidence is to be recorded now. If the repair's outcome is still open, a copy waits.
bool settle_repair(Evidence& evidence) {
  if (evidence.held) {
    const Locked lock;
    const auto& outcome = evidence.held->outcome;
    if (!outcome || !outcome->is_used) {
      if (!outcome) {
        evidence.held->waiting.push_back(evidence);
      }
      return false;
    }
    note_unrepaired(evidence, outcome->unrepaired);
    evidence.raised = outcome->raised;
    evidence.doubt = outcome->doubt;
  }
  evidence.held.reset();
  const Doubt doubt = std::exchange(evidence.doubt, {});
  if (doubt.ready()) {
    note_unrepaired(evidence, doubt.wait());
    return true;
  }
  tracker.values().when_ready(*evidence.subject->device, evidence.steps, all_ready(doubt), [=]() mutable {
    note_unrepaired(evidence, doubt.wait());
    record_evidence(evidence);
  });
  return false;
}

}  // namespace

// A role belongs to a member of a node's class, so the GIL is needed once for each.
std::optional<std::string> Checks::role_of(Node& node, const SavedVariable& saved) {
  constexpr uintptr_t kLargestNode = 4096;
  const uintptr_t offset = reinterpret_cast<uintptr_t>(&saved) - reinterpret_cast<uintptr_t>(&node);
  if (offset >= kLargestNode) {
    return std::nullopt;
  }
  const uint64_t key = mix(offset, std::string_view(typeid(node).name()));
  {
    const Locked lock;
    if (auto known = roles_.find(key); known != roles_.end()) {
      return known->second;
    }
  }
  python_calls::Gil gil;
  auto role = gil ? compat::role_of(node, saved) : std::nullopt;
  const Locked lock;
  return roles_[key] = role;
}

Evidence::Evidence(const char* kind, const ThreadState& thread)
    : kind(kind), steps(tracker.traces().current_steps(thread)) {
  if (thread.pass != nullptr) {
    read.site = thread.pass->call.site;
    pass = thread.pass->shared_from_this();
  }
  read.thread = thread.number;
  read.time = this_thread().clock.now();
}

void Evidence::add_flag(const char* key, bool holds) {
  if (holds) {
    add_json(key, "true");
  } else {
    facts.erase(key);
  }
}

void Evidence::set_node(Node& outer, const SavedVariable* saved) {
  Node& inner = compat::unwrapped(outer);
  node = inner.name();
  role = saved ? tracker.checks().role_of(inner, *saved) : std::nullopt;
  if (role && role->starts_with("running_")) {
    python_calls::Gil gil;
    if (const auto training = gil ? compat::was_training(inner) : std::nullopt) {
      add_json("training", *training ? "true" : "false", *training);
    }
  }
  for (size_t output = 0; output < outer.num_outputs(); ++output) {
    needed.push_back(outer.task_should_compute_output(output));
  }
  if (saved != nullptr) {
    tracker.origins().graphs.add_line_of_save(this->saved, outer, *saved);
  }
}

void Evidence::set_tensor(const Save* save, const at::Tensor& tensor) {
  Subject& about = subject.emplace(Subject{});
  if (save != nullptr) {
    saved = save->moment();
    add_flag("hooked", save->hooked);
    const Locked lock;
    about.name = save->name;
    const bool is_at_hand = !save->hooked && tensor.defined() && plain_storage(*tensor.unsafeGetTensorImpl());
    about.storage = is_at_hand ? WeakStorage(*tensor.unsafeGetTensorImpl()) : save->pin;
    if (save->storage() != nullptr) {
      about.layout = save->layout();
      about.has_shape = true;
      about.device = save->device_stream().device;
    }
  }
  if (tensor.defined() && !about.has_shape) {
    const c10::TensorImpl& impl = *tensor.unsafeGetTensorImpl();
    if (plain_storage(impl)) {
      about.storage = WeakStorage(impl);
      about.layout.assign(impl);
    } else if (compat::has_plain_sizes(impl)) {
      for (int64_t size : impl.sizes()) {
        about.layout.dims.push_back({size, 0});
      }
    }
    about.layout.dtype = impl.dtype();
    about.has_shape = compat::has_plain_sizes(impl);
    about.device = compat::device_of(impl);
  }
  if (tensor.defined() && !(save && save->hooked)) {
    about.counter = compat::weak_counter(*tensor.unsafeGetTensorImpl());
  }
}

void Evidence::set_write(const Moment& blamed, const std::vector<Moment>& writes) {
  constexpr size_t kMostLater = 7;
  write = blamed;
  for (const Moment& each : writes) {
    if (each.time > blamed.time && later.size() < kMostLater) {
      later.push_back(each);
    }
  }
}

void Evidence::set_repair(const Repair& repair) {
  if (repair.values.defined()) {
    repair_bytes = repair.bytes;
    held = repair.held;
    doubt = repair.doubt;
    unrepaired = nullptr;
  } else if (repair.unrepaired != nullptr) {
    unrepaired = repair.unrepaired;
  }
}

// A buffer may have been rebound, or a model built, since the names were last collected.
void name_subject(Evidence& evidence, bool search) {
  if (!evidence.subject) {
    return;
  }
  look_up_name(*evidence.subject);
  const uint64_t key = key_of(evidence);
  Locked lock;
  const bool is_new = std::ranges::any_of(
      evidence.steps, [&](const auto& step) { return step.first->would_describe(key, evidence.raised); });
  lock.unlock();
  if (search && is_new && !(evidence.pass && evidence.pass->outcome->searched.exchange(true))) {
    if (python_calls::Gil gil; gil) {
      tracker.origins().models.search_for_finding();
    }
    look_up_name(*evidence.subject);
  }
}

void release_evidence(HeldEvidence& held, HeldEvidence::Outcome outcome) {
  std::list<Evidence> waiting;
  {
    const Locked lock;
    held.outcome = std::move(outcome);
    waiting.swap(held.waiting);
  }
  std::ranges::for_each(waiting, record_evidence);
}

uint64_t record_evidence(Evidence& evidence) {
  tracker.traces().open_files(true);
  name_subject(evidence, true);
  // A save that a reentrant checkpoint made again has the backward call's stack, which tells the user little.
  if (const Pass* pass = evidence.pass.get();
      pass && pass->checkpoint && !evidence.checkpoint && evidence.saved.time > pass->outer->call.time) {
    evidence.checkpoint = pass->checkpoint;
  }
  if (!settle_repair(evidence)) {
    return key_of(evidence);
  }
  const uint64_t key = key_of(evidence);
  for (const auto& [trace, step] : evidence.steps) {
    Locked lock;
    auto describe = [&evidence, &trace = *trace, step = step](const auto& stack_id) {
      return evidence_json(evidence, trace, step, stack_id);
    };
    const auto severity = evidence.raised ? Trace::Severity::Raised : Trace::Severity::Finding;
    const bool is_new =
        trace->add_evidence(key, severity, step, evidence.read.time, evidence.values, describe);
    if (const uint32_t record = trace->unmuted_record(key, evidence.values)) {
      tracker.checks().add_unreported(lock, trace, record, evidence.pass.get());
    }
    lock.unlock();
    if (is_new) {
      trace->flush(Urgency::High);
    }
  }
  return key;
}

void withdraw_evidence(const TraceSteps& traces, uint64_t key) {
  const Locked lock;
  for (const auto& [trace, step] : traces) {
    trace->withdraw_evidence(key);
  }
}

}  // namespace vprof
