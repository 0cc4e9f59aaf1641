// Sets experiments up, replays torch's nodes, and turns outcomes into findings.
#include <c10/util/ScopeExit.h>

#include "compat/unpacking.h"
#include "evidence/checks.h"

namespace vprof {
namespace {

constexpr size_t kMostSubjects = 1 << 16;
constexpr size_t kMostProvisional = 8;
// With more changed saves than this in one node, they are not told apart.
constexpr size_t kMostTrialsApart = 4;
// Kernels that add atomically differ from run to run. An effect must be this many times as large.
constexpr double kAboveNoise = 4;

// Kernels choose their order of summation by strides and alignment, so both copies get the same.
TensorLayout layout_of_copies(const Suspicion& suspicion) {
  const Past& past = suspicion.past;
  const bool is_all = past.layout == TensorLayout(*suspicion.used.unsafeGetTensorImpl());
  return is_all && !past.needs_strides ? past.layout.packed() : past.layout.at_start();
}

void make_copies(Trial& trial) {
  const Unobserved unobserved(trial.used.device());
  const TensorLayout whole = trial.past.layout, held = layout_of_copies(trial);
  TensorLayout part(*trial.used.unsafeGetTensorImpl());
  if (!whole.covers(part) || whole.dtype != part.dtype) {
    throw std::runtime_error("a hook has given the node other elements than those that were copied");
  }
  part.offset -= whole.offset;
  const at::Tensor now = copy_elements(whole, trial.used.storage(), held);
  const at::Tensor old = copy_elements(held, now.storage(), held);
  trial.past.put_back(old);
  const bool is_all = whole.at_start() == part;
  trial.now = is_all ? now : part.view(now.storage());
  trial.old = is_all ? old : part.view(old.storage());
}

// The values of a sparse gradient, where it has the indices of the other.
at::Tensor dense_part(const at::Tensor& gradient, const at::Tensor& other) {
  const auto own = compat::sparse_parts(gradient), others = compat::sparse_parts(other);
  const bool is_alike =
      !own.empty() && own.size() == others.size() && gradient.is_cpu() &&
      std::equal(own.begin() + 1, own.end(), others.begin() + 1, std::mem_fn(&at::Tensor::equal));
  return is_alike ? own.front() : gradient;
}

// Throws where a gradient cannot be compared, or lies on another device than the first.
Pending<Difference> compare_results(const std::vector<at::Tensor>& results,
                                    const std::vector<at::Tensor>& reference, c10::Device device) {
  const bool is_double = std::ranges::any_of(reference, [](const at::Tensor& each) {
    return each.defined() && c10::toRealValueType(each.scalar_type()) == at::kDouble;
  });
  DifferenceSum sum(device, is_double ? at::kDouble : at::kFloat);
  for (size_t index = 0; index < reference.size(); ++index) {
    if (reference[index].defined() != results.at(index).defined()) {
      throw std::runtime_error("the node gives other gradients");
    }
    if (!reference[index].defined() || reference[index].numel() == 0 || reference[index]._is_zerotensor()) {
      continue;
    }
    const at::Tensor values = dense_part(reference[index], results[index]);
    if (!plain_storage(*values.unsafeGetTensorImpl()) || reference[index].device() != device) {
      throw std::runtime_error("the gradient cannot be compared");
    }
    sum.add_all(dense_part(results[index], reference[index]), values);
  }
  return sum.result();
}

// Inductor's kernels read their inputs unseen.
bool can_be_watched(Node& node) {
  PyObject* context = compat::python_context(node);
  return context != nullptr && !compat::is_compiled_graph(context);
}

bool has_changed(const Pending<Difference>& difference) {
  return difference.wait().has_changed();
}

}  // namespace

Experiment::Experiment(ThreadState& thread, const std::vector<at::Tensor>& gradients)
    : thread_(thread), is_python_(can_be_watched(*thread.node)) {
  thread.experiment = this;
  if (!is_python_) {
    note_gradients(gradients);
  }
}

Experiment::~Experiment() {
  shielded([&] { end(nullptr); });
  tracker.values().budget.bytes_held(Use::Snapshot) -= bytes_;
  thread_.experiment = nullptr;
}

void Experiment::note_gradients(const std::vector<at::Tensor>& gradients) {
  weak_gradients_.clear();
  for (const at::Tensor& each : gradients) {
    weak_gradients_.push_back(each.defined() ? std::optional(Weak(each.getIntrusivePtr())) : std::nullopt);
  }
}

void Experiment::note_unpacked(const SavedVariable& saved, const at::Tensor& tensor) {
  if (!trials_.empty()) {
    unpacked_.emplace_back(&saved, tensor);
  } else if (!is_python_ && !has_ended_ && tensor.defined()) {
    weak_unpacked_.emplace_back(&saved, Weak(tensor.getIntrusivePtr()));
  }
}

// Returns whether the node can be replayed. The operators of a subclass would run the program's code.
bool Experiment::hold_inputs() {
  if (!trials_.empty() || !compat::can_run_twice(*thread_.node)) {
    return !trials_.empty();
  }
  std::vector<at::Tensor> gradients;
  for (const auto& weak : weak_gradients_) {
    const at::Tensor& gradient = gradients.emplace_back(weak ? at::Tensor(weak->lock()) : at::Tensor());
    if (weak && (!gradient.defined() || !plain_storage(*gradient.unsafeGetTensorImpl()))) {
      return false;
    }
  }
  gradients_ = std::move(gradients);
  for (const auto& [saved, weak] : weak_unpacked_) {
    unpacked_.emplace_back(saved, at::Tensor(weak.lock()));
  }
  return true;
}

void Experiment::add(Suspicion suspicion) {
  Trial trial{std::move(suspicion)};
  const c10::Device device = trial.used.device();
  const auto offset = reinterpret_cast<uintptr_t>(trial.saved) - reinterpret_cast<uintptr_t>(thread_.node);
  trial.subject = mix(trial.site ? trial.site->key : 1, offset < 4096 ? offset : 4096 + trial.used.dim());
  // Part of a tensor of indices or offsets, put back, may lead a kernel out of bounds.
  const bool is_safe =
      trial.past.is_whole || !c10::isIntegralType(trial.used.scalar_type(), /*includeBool=*/false);
  const bool is_repeat = !is_python_ && std::ranges::count(trials_, trial.saved, &Trial::saved) != 0;
  const bool is_possible = !has_ended_ && !is_repeat && thread_.reader() &&
                           !compat::may_be_capturing(device) && (is_python_ || hold_inputs());
  if (!is_possible) {
    return trial.conclude({});
  }
  const std::optional<Verdict> last = tracker.checks().last_verdict(trial.subject);
  Budget& budget = tracker.values().budget;
  // What has been judged before can wait, and what is not known to have changed probably has not.
  const bool is_urgent = last ? last == Verdict::Untested : trial.is_certain;
  Budget::Claim claim{.priority = is_urgent ? Priority::Faulty : Priority::Spare};
  const int64_t bytes = 2 * layout_of_copies(trial).bytes().end;
  // The results of two runs are held at a time, and an embedding's are far larger than its saves.
  const auto [results, result_bytes] =
      is_python_ ? std::pair<int64_t, int64_t>() : compat::size_of_results(*thread_.node);
  int64_t worked_on = trial.used.numel() + results;
  for (const at::Tensor& gradient : gradients_) {
    worked_on += gradient.defined() ? 2 * gradient.numel() : 0;
  }
  try {
    if (trial.past.put_back && (is_python_ || is_safe) && (trial.is_certain || trial.is_likely || last) &&
        budget.grant_experiment(claim, device, worked_on, bytes + 2 * result_bytes)) {
      make_copies(trial);
      budget.bytes_held(Use::Snapshot) += bytes;
      bytes_ += bytes;
    }
  } catch (const std::exception&) {
    // Out of memory, or the old values have just been evicted.
  }
  if (is_python_) {
    if (!callback_) {
      callback_ = at::addThreadLocalCallback(
          at::RecordFunctionCallback(on_operator).needsInputs(true).scopes({at::RecordScope::FUNCTION}));
      ++tracker.experiments;
    }
    ReadWatch& watch = watches_.emplace_back(std::move(trial));
    if (watch.trial.is_array) {
      watch.note(watch.trial.used, ReadWatch::Access::Opaque);
    }
  } else if (trial.old.defined()) {
    trials_.push_back(std::move(trial));
  } else {
    if (trials_.empty()) {
      gradients_.clear();
      unpacked_.clear();
    }
    const Outcome outcome{last == Verdict::Harmless ? Verdict::Undecided : Verdict::Untested, -1,
                          trial.subject};
    trial.conclude({all_ready(), [=] { return outcome; }});
  }
}

at::Tensor Experiment::substitute(const SavedVariable& saved) const {
  if (const auto trial = std::ranges::find(trials_, &saved, &Trial::saved); trial != trials_.end()) {
    return std::ranges::count(*changed_, &saved, &Trial::saved) != 0 ? trial->now : trial->old;
  }
  const auto known = std::ranges::find(unpacked_, &saved, &decltype(unpacked_)::value_type::first);
  const at::Tensor& tensor = known != unpacked_.end() ? known->second : compat::saved_data(saved);
  if (!tensor.defined() || compat::wraps_another(*tensor.unsafeGetTensorImpl())) {
    throw std::runtime_error("the save cannot be given to the node again");
  }
  return tensor;
}

std::vector<at::Tensor> Experiment::run_with(std::span<const Trial> changed) {
  const auto restore = c10::make_scope_exit([&] { changed_.reset(); });
  changed_ = changed;
  return compat::run_node(*thread_.node, gradients_);
}

void Experiment::replay() {
  const c10::Device device = trials_.front().used.device();
  const Unobserved unobserved(device);
  const c10::AutoGradMode no_graph(false);
  // A Jacobian-vector product differentiates this pass by a gradient that is all zeros.
  std::vector<Pending<bool>> were_zeros;
  for (at::Tensor& gradient : gradients_) {
    if (gradient.defined() && (gradient.requires_grad() || gradient._fw_grad(0).defined())) {
      const at::Tensor is_zero = gradient.eq(0).all();
      were_zeros.push_back(download_flag(is_zero));
      gradient = gradient.add(is_zero.to(gradient.scalar_type()));
    }
  }
  const std::vector<at::Tensor> reference = run_with({});
  auto effect_of = [&](std::span<const Trial> changed) {
    return compare_results(run_with(changed), reference, device);
  };
  const auto total = effect_of(trials_);
  const bool may_differ = !device.is_cpu() || has_changed(total);
  const auto noise = may_differ ? effect_of({}) : Pending<Difference>();
  std::vector<Pending<Difference>> alone;
  if (may_differ && trials_.size() > 1 && trials_.size() <= kMostTrialsApart) {
    for (const Trial& trial : trials_) {
      alone.push_back(effect_of({&trial, 1}));
    }
  }
  const bool is_complete = std::ranges::all_of(trials_, [](const Trial& each) { return each.past.is_whole; });
  for (size_t index = 0; index < trials_.size(); ++index) {
    auto wait = [=, subject = trials_[index].subject]() -> Outcome {
      Values values = total.wait().values;
      // Two changes may do harm only together.
      const bool is_others_doing = std::ranges::any_of(alone, has_changed) && !has_changed(alone[index]);
      if (values.changed == 0 || is_others_doing) {
        return {is_complete ? Verdict::Harmless : Verdict::Undecided, -1, subject, is_complete};
      }
      if (has_changed(noise) && values.relative <= kAboveNoise * noise.wait().values.relative) {
        return {Verdict::Undecided, -1, subject, is_complete};
      }
      values = !alone.empty() && has_changed(alone[index]) ? alone[index].wait().values : values;
      const bool is_measured = is_complete && std::ranges::none_of(were_zeros, &Pending<bool>::wait);
      return {Verdict::Harmful, is_measured ? values.relative : -1, subject, is_complete};
    };
    trials_[index].outcome = {all_ready(!alone.empty() ? alone.back() : noise ? noise : total), wait};
  }
}

void Experiment::end(const std::vector<at::Tensor>* results) {
  if (std::exchange(has_ended_, true) || !has_trials()) {
    return;
  }
  if (callback_) {
    at::removeCallback(*callback_);
    --tracker.experiments;
  }
  std::vector<ReadWatch> watches = std::exchange(watches_, {});
  for (ReadWatch& watch : watches) {
    for (const at::Tensor& result : results ? *results : std::vector<at::Tensor>()) {
      watch.note(result, ReadWatch::Access::Read);
    }
    watch.trial.conclude(watch.finish());
  }
  if (results != nullptr && !trials_.empty()) {
    ++tracker.experiments;
    try {
      replay();
    } catch (const std::exception&) {
      // Out of memory, or the node has met something that it may not be given twice.
    }
    --tracker.experiments;
  }
  gradients_.clear();
  unpacked_.clear();
  for (const Trial& trial : std::exchange(trials_, {})) {
    trial.conclude(trial.outcome);
  }
}

void investigate(ThreadState& thread, Suspicion suspicion) {
  if (thread.experiment) {
    thread.experiment->add(std::move(suspicion));
  } else {
    suspicion.conclude({});
  }
}

std::optional<Verdict> Checks::last_verdict(uint64_t subject) {
  const Locked lock;
  const auto known = subjects_.find(subject);
  return known != subjects_.end() ? std::optional(known->second.verdict) : std::nullopt;
}

void Checks::record_change(Evidence& evidence, const Outcome& outcome) {
  const Verdict verdict = outcome.verdict;
  const SitePtr write = evidence.write.site;
  evidence.values.effect = outcome.effect;
  std::optional<uint64_t> key;
  if (verdict == Verdict::Undecided) {
    note_blind_spot(BlindSpot::UndecidedChange, evidence.saved.site.get(), evidence.steps, write.get());
  } else if (verdict != Verdict::Harmless) {
    key = record_evidence(evidence);
  }
  if (outcome.subject == 0) {
    return;
  }
  if (!outcome.is_complete && evidence.saved.site) {
    tracker.values().audits.ask_for_whole(*evidence.saved.site);
  }
  std::vector<std::pair<TraceSteps, uint64_t>> settled;
  Locked lock;
  if (subjects_.size() >= kMostSubjects && !subjects_.contains(outcome.subject)) {
    return;
  }
  // A finding that no experiment backs is taken back if the first that can be made finds the change harmless.
  Subject& subject = subjects_[outcome.subject];
  if (verdict == Verdict::Untested && subject.verdict == Verdict::Untested &&
      subject.provisional.size() < kMostProvisional) {
    subject.provisional.emplace_back(evidence.steps, *key);
  } else if (verdict == Verdict::Harmful ||
             (verdict == Verdict::Harmless && subject.verdict != Verdict::Harmful)) {
    subject.verdict = verdict;
    settled.swap(subject.provisional);
  }
  lock.unlock();
  for (const auto& [steps, earlier] : settled) {
    if (verdict == Verdict::Harmless) {
      withdraw_evidence(steps, earlier);
      note_blind_spot(BlindSpot::UndecidedChange, evidence.saved.site.get(), steps, write.get());
    }
  }
}

void Checks::reset() {
  has_seen_mismatch = false;
  const auto dropped = under_lock([&] { return std::exchange(subjects_, {}); });
}

}  // namespace vprof
