// Autocast keeps its cast of a weight until the outermost block ends, and does not notice a write to the
// weight. Whether the cast is stale is decided by its values, since the write may have been undone, or lost
// in rounding.
#include "evidence/checks.h"

namespace vprof {
namespace {

// Compares all the elements, or as many as a sample has. It has no difference where the budget grants
// neither.
Comparison compare_cast(const at::Tensor& weight, const at::Tensor& cast, Budget::Claim& claim) {
  const c10::Device device = weight.device();
  Budget& budget = tracker.values().budget;
  TensorLayout now(*weight.unsafeGetTensorImpl()), old(*cast.unsafeGetTensorImpl());
  if (!budget.grant_pass(claim, device, 2 * weight.numel(), false)) {
    if (now.dims != old.dims || !budget.grant_pass(claim, device, 2 * kLargestSample, false)) {
      return {};
    }
    for (TensorLayout* each : {&now, &old}) {
      const int64_t offset = each->offset;
      *each = each->thinned(kLargestSample, budget.step());
      each->offset += offset;
    }
  }
  const Unobserved unobserved(device);
  const at::Tensor present = now.view(weight.storage());
  if (!present.defined()) {
    return {};  // FSDP has freed it
  }
  DifferenceSum sum(device, cast.scalar_type());
  for_each_slice([&](const at::Tensor& written,
                     const at::Tensor& kept) { sum.add_all(written.to(kept.scalar_type()), kept); },
                 present, old.view(cast.storage()));
  Comparison result;
  result.elements = weight.numel();
  result.compared = now.elements();
  result.difference = sum.result();
  return result;
}

}  // namespace

void check_cached_cast(const at::Tensor& whole_weight, const at::Tensor& whole_cast, bool is_new) {
  ThreadState& thread = this_thread();
  if (thread.depth > 0 || compat::is_tracing()) {
    return;
  }
  const auto weights = plain_parts(whole_weight), casts = plain_parts(whole_cast);
  if (weights.size() != 1 || casts.size() != 1 || weights[0].sizes() != casts[0].sizes() ||
      weights[0].numel() == 0) {
    return;
  }
  const at::Tensor &weight = weights[0], &cast = casts[0];
  const c10::StorageImpl* storage = plain_storage(*weight.unsafeGetTensorImpl());
  LastWrites& writes = tracker.origins().last_writes;
  if (is_new) {
    return writes.forget(storage);
  }
  const auto write = writes.write_to_weight(storage);
  if (!write) {
    return;
  }
  Evidence evidence("stale_cast", thread);
  evidence.saved = evidence.present_line();
  evidence.write = *write;
  evidence.set_tensor(nullptr, whole_weight);
  Budget& budget = tracker.values().budget;
  auto key = [](const Moment& moment) { return moment.site ? moment.site->key : 0; };
  auto claim = budget.admit(mix(key(evidence.saved), key(*write)), Budget::Purpose::SilentChange);
  const bool is_possible =
      claim && weight.device() == cast.device() && !compat::may_be_capturing(weight.device());
  const Comparison comparison = is_possible ? compare_cast(weight, cast, *claim) : Comparison();
  if (!comparison.difference) {
    return note_blind_spot(BlindSpot::CopyBudget, evidence.saved.site.get());
  }
  budget.note(*claim, Budget::Outcome::Read);
  if (!weight.is_cpu()) {
    name_subject(evidence, false);
  }
  auto conclude = [=, &budget, &writes]() mutable {
    evidence.values = comparison.values();
    const bool is_stale = comparison.has_changed();
    budget.note(*claim, is_stale ? Budget::Outcome::Changed : Budget::Outcome::Harmless);
    if (is_stale) {
      record_evidence(evidence);
    } else if (comparison.compared != comparison.elements) {
      note_blind_spot(BlindSpot::CopyBudget, evidence.saved.site.get(), evidence.steps);
    } else if (const auto last = writes.write_to_weight(storage); last && last->time == write->time) {
      writes.forget(storage);
    }
  };
  tracker.values().when_ready(weight.device(), evidence.steps, all_ready(comparison), conclude);
}

}  // namespace vprof
