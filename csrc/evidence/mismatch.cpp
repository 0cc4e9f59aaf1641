// A checkpoint that recomputed something else. values/recomputation.h says how the two runs are matched.
#include "evidence/checks.h"

namespace vprof {
namespace {

// Once rounding has shown itself, later values can differ by more: a difference cancels, or a maximum moves.
constexpr double kAfterRounding = 0.1;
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
  const bool is_inside = std::any_of(line, first->frames.rend(),
                                     [](const auto& frame) { return (frame->flags & kInCheckpoint) != 0; }) &&
                         std::none_of(first->frames.rbegin(), line,
                                      [](const auto& frame) { return (frame->flags & kInCheckpoint) != 0; });
  return is_inside &&
         std::ranges::none_of(second->frames, [&](const auto& frame) { return frame->key == (*line)->key; });
}

struct Verdict {
  enum { Same, Unclear, Differs } result = Same;
  const char* what = nullptr;
  Values values = {};
};

// Waits for the device. `after_rounding` is carried from each save to the next.
Verdict judge(const CheckpointedSave& save, bool& after_rounding) {
  const Comparison& comparison = save.recomputed->comparison;
  if (has_other_shape(save)) {
    return {Verdict::Differs, "shape"};
  }
  if (save.layout && save.layout->elements() == 0) {
    return {};
  }
  if (comparison.state == Comparison::State::Untouched) {
    if (!took_other_path(save)) {
      return {save.sample && !is_same_memory(save) ? Verdict::Unclear : Verdict::Same};
    }
    if (tracker.checks().is_harmless_path(Locked(), path_key(save))) {
      return {};
    }
    // Another line alone proves nothing: a first call often fills a cache, and then computes the same.
    return saved_other_parameter(save) ? Verdict{Verdict::Differs, "place"} : Verdict{Verdict::Unclear};
  }
  Values values = comparison.result().values;
  values.elements = save.layout->elements();
  if (values.state == ValuesState::Changed) {
    const bool is_exact =
        c10::isIntegralType(c10::typeMetaToScalarType(save.layout->dtype), /*includeBool=*/true);
    const double size = is_exact ? static_cast<double>(values.changed) / values.compared : values.relative;
    if (!save.meaningful) {
      return {Verdict::Unclear};
    }
    if (size > (after_rounding ? kAfterRounding : is_exact ? 0 : save.checkpoint->rounding)) {
      return {Verdict::Differs, "values", values};
    }
    after_rounding = true;
  }
  if (took_other_path(save)) {
    tracker.checks().note_harmless_path(path_key(save));
  }
  return {values.state == ValuesState::Changed ? Verdict::Unclear : Verdict::Same};
}

// Needs the checkpoint's mutex.
void describe(Evidence& evidence, const CheckpointedSave& save, const Verdict& verdict) {
  evidence.saved = save.saved;
  evidence.add_flag("hooked");
  evidence.add_flag("recomputed");
  evidence.add_text("differs", verdict.what);
  evidence.values = verdict.values;
  if (save.recomputed) {
    evidence.add_moment("twin", save.recomputed->saved);
    save.recomputed->layout ? evidence.add_json("twin_shape", shape_json(*save.recomputed->layout)) : void();
  }
  if (save.layout) {
    evidence.subject = {save.name, save.storage, {}, *save.layout, true, save.saved.device_stream.device};
  }
}

// Goes through the saves in the order of the forward, up to `last` or else all. Returns the verdict on the
// last that it met, and describes the first that differs. Needs the checkpoint's mutex.
Verdict judge_up_to(std::span<const std::shared_ptr<CheckpointedSave>> saves, const CheckpointedSave* last,
                    Evidence& evidence) {
  Verdict verdict;
  bool after_rounding = false;
  for (const auto& save : saves) {
    if (save && save->recomputed) {
      verdict = judge(*save, after_rounding);
      if (verdict.result == Verdict::Differs && !evidence.facts.contains("differs")) {
        describe(evidence, *save, verdict);
      }
      if (save.get() == last) {
        break;
      }
    }
  }
  return verdict;
}

// A difference matters only once backward uses it, since a branch that is only logged may well read any
// state.
void conclude_recomputed(Evidence& evidence, const CheckpointedSave& save) {
  Checkpoint& checkpoint = *save.checkpoint;
  const auto saves = checkpoint.live_saves();
  std::unique_lock lock(checkpoint.mutex);
  if (checkpoint.reported || !save.recomputed) {
    return;
  }
  const Verdict verdict = judge_up_to(saves, &save, evidence);
  checkpoint.reported = verdict.result == Verdict::Differs;
  lock.unlock();
  if (verdict.result == Verdict::Differs) {
    record_evidence(evidence);
  } else if (verdict.result == Verdict::Unclear) {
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

void check_recomputed(ThreadState& thread, const std::shared_ptr<CheckpointedSave>& save,
                      const at::Tensor& result) {
  const auto parts = plain_parts(result);
  std::unique_lock lock(save->checkpoint->mutex);
  // What backward gets proves that the recomputed saves were counted as PyTorch counts them.
  if (save->checkpoint->reported || !save->recomputed || parts.empty() ||
      plain_storage(*parts.front().unsafeGetTensorImpl()) != save->recomputed->storage.address()) {
    return;
  }
  const Comparison comparison = save->recomputed->comparison;
  bool unused = false;
  if (!comparison.difference && judge(*save, unused).result == Verdict::Same) {
    return;
  }
  lock.unlock();
  Evidence evidence("recompute_mismatch", thread);
  if (const c10::Device device = parts.front().device(); device.is_cpu() || !comparison.difference) {
    return conclude_recomputed(evidence, *save);
  } else {
    // The saves before this one are released before the answer comes, and may hold the first difference.
    const auto kept = save->checkpoint->live_saves();
    tracker.values().when_ready(
        device, evidence.steps, [=] { return comparison.is_ready(); },
        [evidence, save, kept]() mutable { conclude_recomputed(evidence, *save); });
  }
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
  for (size_t index = 0; index < saves.size() && !evidence.facts.contains("differs"); ++index) {
    if (const auto& save = saves[index]; save && save->recomputed && has_other_shape(*save)) {
      describe(evidence, *save, {Verdict::Differs, "shape"});
    }
  }
  if (refused && !evidence.facts.contains("differs") && recomputed_saves != saves.size()) {
    // Where one run saves more than the other, the first save that is out of step shows where they part.
    std::shared_ptr<CheckpointedSave> parting;
    for (size_t index = 0; index < saves.size(); ++index) {
      if (const auto& save = saves[index]) {
        parting = save;
        if (!save->recomputed || took_other_path(*save)) {
          break;
        }
      }
    }
    if (parting) {
      describe(evidence, *parting, {Verdict::Differs, "count"});
    }
  }
  lock.unlock();
  if (evidence.facts.contains("differs")) {
    record_evidence(evidence);
  }
}

}  // namespace vprof
