// An unpack hook that gives backward other values than were saved: those of a buffer that has been reused, or
// of another tensor. On audited steps what it returns is compared with the save's sample.
//
// Many hooks compress on purpose. So a difference is a fault only if the memory that comes back was written
// between the save and backward, if the hook has copied the tensor only after a write to it, if the values
// are integers, or if they are no nearer to the saved ones than the mean of those is.
#include "evidence/checks.h"

namespace vprof {
namespace {

// What quantizing to three bits stays below, relative to the norm.
constexpr double kErrorOfCompression = 0.25;

// How far the sample's mean is from it.
Pending<Difference> spread_of(Sample& sample) {
  Pending<Difference> spread;
  sample.read([&](const at::Tensor& values, const at::Tensor&) {
    const at::Tensor wide = values.is_complex() ? values : values.to(at::kFloat);
    spread = difference_of(wide.mean().expand_as(wide), wide);
  });
  return spread;
}

// The result with the strides that the sample was taken by. Undefined where there is no budget for a copy.
at::Tensor laid_out_like(const TensorLayout& saved, const at::Tensor& result) {
  const TensorLayout layout(*result.unsafeGetTensorImpl());
  if (layout.congruent(saved)) {
    return result;
  }
  Budget::Claim claim;
  const TensorLayout wanted = saved.at_start();
  Budget& budget = tracker.values().budget;
  if (!budget.has_room(result.device(), 0, wanted.bytes().end) ||
      !budget.grant_pass(claim, result.device(), result.numel(), true)) {
    return {};
  }
  // What the save only repeated may have come back in full.
  TensorLayout from = layout;
  for (size_t dim = 0; dim < from.dims.size(); ++dim) {
    from.dims[dim].stride = wanted.dims[dim].stride == 0 ? 0 : from.dims[dim].stride;
  }
  const Unobserved unobserved(result.device());
  return copy_elements(from, result.storage(), wanted);
}

}  // namespace

void check_unpacked(ThreadState& thread, const SavedVariable& saved, Save& save, const at::Tensor& result) {
  Locked lock;
  const auto sample = save.exempt || save.consumed ? nullptr : save.extras->sample;
  const TensorLayout layout = save.layout();
  const WeakStorage pin = save.pin;
  const auto history = save.history;
  lock.unlock();
  const c10::TensorImpl* given = result.defined() ? result.unsafeGetTensorImpl() : nullptr;
  if (!sample || sample->in_flight || !given || !plain_storage(*given) || result.device() != sample->device ||
      compat::may_be_capturing(sample->device) || result.numel() == 0) {
    return;
  }
  const TensorLayout returned(*given);
  if ((plain_storage(*given) == save.storage() && returned == layout) || !returned.same_shape(layout) ||
      returned.bytes().end > static_cast<int64_t>(result.storage().nbytes())) {
    return;
  }
  at::Tensor values;
  try {
    values = laid_out_like(layout, result);
  } catch (const std::exception&) {
    // Out of memory, or memory that cannot be read.
  }
  if (!values.defined()) {
    return note_blind_spot(BlindSpot::AuditBudget, save.site);
  }
  const TensorLayout compared(*values.unsafeGetTensorImpl());
  const Comparison comparison = sample->compare(compared, values.storage());
  if (!comparison.difference) {
    return;
  }
  // What the unpack hook writes is its own work, which may be to restore the values.
  Moment write = tracker.origins().last_writes.last_bump(*given);
  write = write.time > save.time && !write.in_backward ? write : Moment{};
  const bool is_exact = write.time != 0 || c10::isIntegralType(result.scalar_type(), /*includeBool=*/true);
  const c10::Storage original = pin.lock();
  const Comparison itself = original ? sample->compare(layout, original) : Comparison();
  auto follows_original = [=] {
    const Values found = comparison.values(), own = itself.values();
    return own.changed == found.changed && own.largest == found.largest && own.relative == found.relative;
  };
  auto is_large = [=] {
    const Values found = comparison.values();
    return found.changed != 0 &&
           (is_exact || found.relative < 0 || found.relative > kErrorOfCompression || follows_original());
  };
  const Moment own_write = history ? history->first_write() : Moment{};
  if (result.is_cpu() && !is_large()) {
    return;
  }
  const auto spread = is_exact ? Pending<Difference>() : spread_of(*sample);
  Evidence evidence("silent", thread);
  evidence.set_tensor(&save, result);
  if (Node* node = thread.reader()) {
    evidence.set_node(*node, &saved);
  }
  evidence.add_flag("sampled");
  auto conclude = [=, device = result.device()](const Pending<Outcome>& pending) {
    auto judge = [=]() mutable {
      if (!is_large()) {
        return;
      }
      Evidence found = evidence;
      found.values = comparison.values();
      found.write = follows_original() ? own_write : write;
      found.add_flag("unpacked", !follows_original());
      Outcome outcome = pending.wait();
      const bool may_be_meant =
          spread && !follows_original() && found.values.relative < spread.wait().values.relative;
      outcome.verdict =
          may_be_meant && outcome.verdict != Verdict::Harmless ? Verdict::Undecided : outcome.verdict;
      tracker.checks().record_change(found, outcome);
    };
    tracker.values().when_ready(device, evidence.steps, all_ready(comparison, itself, spread, pending),
                                judge);
  };
  // A watch follows the very memory that backward has.
  if (thread.experiment && thread.experiment->watches() && !values.is_same(result)) {
    return conclude({});
  }
  investigate(thread, {.saved = &saved,
                       .used = values,
                       .site = save.site,
                       .past = Sample::past_of(sample, compared),
                       .is_certain = result.is_cpu(),
                       .is_likely = false,
                       .conclude = conclude});
}

}  // namespace vprof
