// A checkpoint that recomputed something else. values/recomputation.h says how the two runs are matched.
#include "evidence/checks.h"

namespace vprof {
namespace {

// Once rounding has shown itself, later values can differ by more: a difference cancels, or a maximum moves.
constexpr double kAfterRounding = 0.1;
// A device's kernels may differ in the last bit, which flips a maximum that was nearly a tie.
constexpr double kFlippedOnDevice = 0.01;
constexpr size_t kMostHarmlessPaths = 4096;

uint64_t path_key(const CheckpointedSave& save) {
  return mix(save.saved.site->key, save.recomputed->saved.site->key);
}

bool has_other_shape(const CheckpointedSave& save) {
  return save.layout && save.recomputed->layout && !save.layout->same_shape(*save.recomputed->layout);
}

bool is_same_memory(const CheckpointedSave& save) {
  return save.layout && save.storage.address() == save.recomputed->storage.address();
}

// A model may have been given a longer name meanwhile, as part of a larger one.
bool are_other_names(std::string_view one, std::string_view other) {
  return !one.ends_with(other) && !other.ends_with(one);
}

bool saved_other_parameter(const CheckpointedSave& save) {
  return !is_same_memory(save) && save.name && save.recomputed->name &&
         are_other_names(save.name->name, save.recomputed->name->name);
}

// The recomputation's stack begins elsewhere and may have other wrappers, so it need only pass through the
// line.
bool took_other_path(const CheckpointedSave& save) {
  const Site *first = save.saved.site.get(), *second = save.recomputed->saved.site.get();
  if (first == nullptr || second == nullptr || is_same_memory(save)) {
    return false;
  }
  if (saved_other_parameter(save)) {
    return true;
  }
  auto is_torchs = [](const auto& frame) { return (frame->flags & kInTorch) != 0; };
  const auto line = std::find_if_not(first->frames.rbegin(), first->frames.rend(), is_torchs);
  // Where the function is a layer of torch's, the user's innermost line is the call of the checkpoint.
  auto is_checkpoints = [](const auto& frame) { return (frame->flags & kInCheckpoint) != 0; };
  const bool is_inside = std::any_of(line, first->frames.rend(), is_checkpoints) &&
                         std::none_of(first->frames.rbegin(), line, is_checkpoints);
  return is_inside &&
         std::ranges::none_of(second->frames, [&](const auto& frame) { return frame->key == (*line)->key; });
}

struct Match {
  enum { Same, Unclear, Differs } result = Same;
  const char* what = nullptr;
  Values values = {};
  bool is_rounding = false;
};

// Waits for the device. `after_rounding` says that an earlier save has differed by rounding.
Match compare_runs(const CheckpointedSave& save, bool after_rounding = false) {
  const Comparison& comparison = save.recomputed->comparison;
  if (has_other_shape(save)) {
    return {Match::Differs, "shape"};
  }
  // What a device's kernel leaves on the host is a seed, as attention's, which is not even set without
  // dropout.
  const bool is_seed =
      !save.meaningful && save.saved.device_stream.device.is_cpu() && !save.checkpoint->device.is_cpu();
  if (is_seed || (save.layout && save.layout->elements() == 0)) {
    return {};
  }
  if (comparison.state == Comparison::State::Untouched) {
    if (!took_other_path(save)) {
      return {save.sample && !is_same_memory(save) ? Match::Unclear : Match::Same};
    }
    if (tracker.checks().is_harmless_path(Locked(), path_key(save))) {
      return {};
    }
    // Another line alone proves nothing: a first call often fills a cache, and then computes the same.
    return saved_other_parameter(save) ? Match{Match::Differs, "place"} : Match{Match::Unclear};
  }
  const Values values = comparison.values();
  if (values.state == ValuesState::Changed) {
    const bool is_exact =
        c10::isIntegralType(c10::typeMetaToScalarType(save.layout->dtype), /*includeBool=*/true);
    const double size = is_exact ? static_cast<double>(values.changed) / values.compared : values.relative;
    if (!save.meaningful) {
      return {Match::Unclear};
    }
    const double flipped = save.saved.device_stream.device.is_cpu() ? 0 : kFlippedOnDevice;
    if (size > (after_rounding ? kAfterRounding : is_exact ? flipped : save.checkpoint->rounding)) {
      return {Match::Differs, "values", values};
    }
  }
  if (took_other_path(save)) {
    tracker.checks().note_harmless_path(path_key(save));
  }
  return values.state == ValuesState::Changed ? Match{.result = Match::Unclear, .is_rounding = true}
                                              : Match{};
}

// Needs the checkpoint's mutex.
void describe(Evidence& evidence, const CheckpointedSave& save, const Match& match) {
  evidence.saved = save.saved;
  evidence.add_flag("hooked");
  evidence.add_flag("recomputed");
  evidence.add_text("differs", match.what);
  evidence.values = match.values;
  if (save.recomputed) {
    evidence.add_moment("twin", save.recomputed->saved);
    if (save.recomputed->layout) {
      evidence.add_json("twin_shape", shape_json(*save.recomputed->layout));
    }
  }
  if (save.layout) {
    evidence.subject = {save.name, save.storage, {}, *save.layout, true, save.saved.device_stream.device};
  }
}

// Goes through the saves in the order of the forward, up to `last` or else all. Returns the match on the
// last that it met, and describes the first that differs. Needs the checkpoint's mutex.
Match compare_up_to(std::span<const std::shared_ptr<CheckpointedSave>> saves, const CheckpointedSave* last,
                    Evidence& evidence) {
  Match match;
  bool after_rounding = false, after_change = false;
  for (const auto& save : saves) {
    if (save && save->recomputed) {
      match = compare_runs(*save, after_rounding);
      if (match.result == Match::Differs && !evidence.facts.contains("differs")) {
        describe(evidence, *save, match);
        evidence.add_flag("unexplained", !after_change);
      }
      after_rounding |= match.is_rounding;
      after_change |= save->is_overwritten;
      if (save.get() == last) {
        break;
      }
    }
  }
  return match;
}

// A difference matters only once backward uses it, since a branch that is only logged may well read any
// state.
void conclude_recomputed(Evidence& evidence, const CheckpointedSave& save, const Outcome& outcome) {
  Checkpoint& checkpoint = *save.checkpoint;
  std::vector<std::shared_ptr<CheckpointedSave>> saves;
  std::unique_lock lock(checkpoint.mutex);
  if (checkpoint.reported || !save.recomputed) {
    return;
  }
  const Match alone = compare_runs(save);
  lock.unlock();
  // The saves before it can only excuse a difference, so one that has none needs no look at them.
  if (alone.result == Match::Unclear) {
    note_blind_spot(BlindSpot::Recomputation, save.saved.site.get(), evidence.steps);
  }
  if (alone.result != Match::Differs) {
    return;
  }
  saves = checkpoint.live_saves();
  lock.lock();
  if (checkpoint.reported || !save.recomputed) {
    return;
  }
  const Match match = compare_up_to(saves, &save, evidence);
  const bool is_cleared = outcome.verdict == Verdict::Harmless || outcome.verdict == Verdict::Undecided;
  checkpoint.reported = match.result == Match::Differs && !is_cleared;
  lock.unlock();
  if (match.result == Match::Differs) {
    tracker.checks().has_seen_mismatch = true;
    // The evidence is of the first save that differs, and the experiment was made on this one.
    if (outcome.subject && !outcome.is_complete && save.saved.site) {
      tracker.values().audits.ask_for_whole(*save.saved.site);
    }
    tracker.checks().record_change(evidence, outcome);
  } else if (match.result == Match::Unclear) {
    note_blind_spot(BlindSpot::Recomputation, save.saved.site.get(), evidence.steps);
  }
}

}  // namespace

void Checks::note_harmless_path(uint64_t key) {
  const Locked lock;
  if (harmless_paths_.size() < kMostHarmlessPaths) {
    harmless_paths_.insert(key);
  }
}

void check_recomputed(ThreadState& thread, const SavedVariable& saved,
                      const std::shared_ptr<CheckpointedSave>& save, const at::Tensor& result) {
  const auto parts = plain_parts(result);
  std::unique_lock lock(save->checkpoint->mutex);
  // What backward gets proves that the recomputed saves were counted as PyTorch counts them.
  if (save->checkpoint->reported || !save->recomputed || parts.empty() ||
      plain_storage(*parts.front().unsafeGetTensorImpl()) != save->recomputed->storage.address()) {
    return;
  }
  const at::Tensor& values = parts.front();
  const TensorLayout layout(*values.unsafeGetTensorImpl());
  if (save->is_filled_later && save->sample && !is_same_memory(*save)) {
    save->recomputed->comparison = save->sample->compare(layout, values.storage());
  }
  const Comparison comparison = save->recomputed->comparison;
  const c10::Device device = save->checkpoint->device;
  const bool is_at_hand = values.is_cpu() || !comparison.difference;
  const Match match = is_at_hand ? compare_runs(*save) : Match{Match::Unclear};
  if (match.result == Match::Same) {
    return;
  }
  const bool is_certain = match.result == Match::Differs && comparison.difference && !has_other_shape(*save);
  const Past past = comparison.difference && save->sample ? Sample::past_of(save->sample, layout) : Past();
  // The saves before this one are released before a device answers, and may hold the first difference.
  auto kept = save->checkpoint->kept.lock();
  lock.unlock();
  if (!kept) {
    kept = std::make_shared<const std::vector<std::shared_ptr<CheckpointedSave>>>(
        save->checkpoint->live_saves());
    std::lock_guard again(save->checkpoint->mutex);
    save->checkpoint->kept = kept;
  }
  auto are_earlier_ready = [=] {
    std::lock_guard again(save->checkpoint->mutex);
    return std::ranges::all_of(*kept, [](const auto& each) {
      return !each || !each->recomputed || each->recomputed->comparison.ready();
    });
  };
  // A save on the host is not in the device's order, and must not wait for those that are.
  const bool must_wait =
      !is_at_hand || (!device.is_cpu() && (compat::may_be_capturing(device) || !are_earlier_ready()));
  Evidence evidence("recompute_mismatch", thread);
  auto conclude = [=](const Pending<Outcome>& outcome) {
    auto judge = [=, evidence = evidence, kept = kept]() mutable {
      const Outcome found = outcome.wait();
      conclude_recomputed(evidence, *save, found);
      if (comparison.claim) {
        tracker.values().budget.note(*comparison.claim, found.verdict == Verdict::Harmful
                                                            ? Budget::Outcome::Changed
                                                            : Budget::Outcome::Restored);
      }
    };
    auto is_ready = [=] {
      return outcome.ready() && (is_at_hand ? are_earlier_ready() : comparison.ready());
    };
    if (must_wait) {
      tracker.values().when_ready(device, evidence.steps, is_ready, judge);
    } else {
      judge();
    }
  };
  if ((is_certain || !is_at_hand) && values.is_same(result)) {
    return investigate(thread, {&saved, result, save->saved.site.get(), past, is_certain,
                                /*is_likely=*/tracker.checks().has_seen_mismatch, false, conclude});
  }
  conclude({});
}

void check_recomputed_output(ThreadState& thread,
                             const std::vector<std::shared_ptr<CheckpointedSave>>& outputs,
                             const at::Tensor& recomputed, const std::shared_ptr<ObjectInfo>& function) {
  const auto parts = plain_parts(recomputed);
  if (parts.empty()) {
    return;
  }
  std::vector<std::shared_ptr<CheckpointedSave>> candidates;
  for (const auto& output : outputs) {
    // A record of its own for each comparison, since the next root may have the same gradient.
    const auto checkpoint = std::make_shared<Checkpoint>();
    checkpoint->rounding = output->checkpoint->rounding;
    const auto candidate = add_to_checkpoint(checkpoint, output->saved, {}, output->sample, true);
    static_cast<SaveOfRun&>(*candidate) = *output;
    Recomputation(thread, checkpoint).add(recomputed, nullptr);
    // With another shape, the gradient is a slice of the one that came, and the Function recomputes in
    // chunks.
    if (!has_other_shape(*candidate)) {
      candidates.push_back(candidate);
    }
  }
  Evidence evidence("recompute_mismatch", thread);
  auto judge = [=, site = outputs.front()->saved.site]() mutable {
    bool is_unclear = false;
    for (const auto& candidate : candidates) {
      const Match match = compare_runs(*candidate);
      const bool was_compared = candidate->recomputed->comparison.state != Comparison::State::Untouched;
      if (function && was_compared && (match.result == Match::Same || match.is_rounding)) {
        function->function.repeats_forward = true;
      }
      if (match.result == Match::Same) {
        return;
      }
      is_unclear |= match.result == Match::Unclear;
      if (match.result == Match::Differs) {
        describe(evidence, *candidate, match);
      }
    }
    if (candidates.empty() || (function && !function->function.repeats_forward)) {
      note_blind_spot(BlindSpot::NestedBackward, site.get(), evidence.steps);
    } else if (is_unclear) {
      note_blind_spot(BlindSpot::Recomputation, site.get(), evidence.steps);
    } else {
      record_evidence(evidence);
    }
  };
  auto is_ready = [=] {
    return std::ranges::all_of(candidates,
                               [](const auto& each) { return each->recomputed->comparison.ready(); });
  };
  tracker.values().when_ready(parts.front().device(), evidence.steps, is_ready, judge);
}

void explain_failed_recomputation(ThreadState& thread, Checkpoint& checkpoint, size_t recomputed_saves) {
  python_calls::Gil gil;
  const bool refused = gil.raising() == tracker.checks().phrases.checkpoint_error;
  Evidence evidence("recompute_mismatch", thread);
  evidence.raised = true;
  const auto saves = checkpoint.live_saves();
  std::unique_lock lock(checkpoint.mutex);
  // Any other error may have a cause of its own, such as a lack of memory. Then only a change of shape is
  // reported, which PyTorch would have refused next.
  const auto reshaped = std::ranges::find_if(
      saves, [](const auto& save) { return save && save->recomputed && has_other_shape(*save); });
  // Where one run saves more than the other, the first save that is out of step shows where they part.
  const CheckpointedSave* parting = nullptr;
  for (const auto& save : saves) {
    parting = save ? save.get() : parting;
    if (save && (!save->recomputed || took_other_path(*save))) {
      break;
    }
  }
  if (reshaped != saves.end()) {
    describe(evidence, **reshaped, {Match::Differs, "shape"});
  } else if (refused && parting && recomputed_saves != saves.size()) {
    describe(evidence, *parting, {Match::Differs, "count"});
  } else {
    return;
  }
  lock.unlock();
  record_evidence(evidence);
}

}  // namespace vprof
