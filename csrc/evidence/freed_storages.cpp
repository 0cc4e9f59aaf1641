// Saves whose storage was freed, as FSDP does, and has not been filled again when backward reads them.
//
// That alone is no fault: the node may want only the shape, or a Function may gather the values itself. Of
// the kernels that do need the values, some raise, some return garbage, and others read through the null
// pointer and kill the process. So evidence is written before the node goes on. If the node ends, that is
// withdrawn and replaced by evidence that says how it ended.
#include <ATen/ops/zeros.h>

#include "evidence/checks.h"

namespace vprof {

void Checks::note_freeing(const Locked&, const c10::StorageImpl& storage, Moment call) {
  constexpr size_t kMostFreeings = 1 << 16;
  if (freeings_.size() >= kMostFreeings) {
    freeings_.clear();
  }
  freeings_[&storage] = std::move(call);
}

bool Checks::check_for_freed_storage(ThreadState& thread, const SavedVariable& saved, const Save& save,
                                     const at::Tensor& result) {
  const c10::StorageImpl* storage = result.defined() ? plain_storage(*result.unsafeGetTensorImpl()) : nullptr;
  if (storage == nullptr || storage != save.storage() || result.numel() == 0 ||
      std::cmp_less_equal(TensorLayout(*result.unsafeGetTensorImpl()).bytes().end, storage->nbytes())) {
    return false;
  }
  FreedRead read{thread.node, Evidence("freed_storage", thread), std::nullopt};
  Evidence& evidence = read.evidence;
  evidence.set_tensor(&save, result);
  evidence.set_node(*thread.node, thread.reader() ? &saved : nullptr);
  Locked lock;
  if (const auto known = freeings_.find(storage);
      known != freeings_.end() && known->second.time > save.time) {
    evidence.write = known->second;
  }
  lock.unlock();
  if (evidence.role) {  // one of torch's own nodes, which is about to run its kernels
    read.key = record_evidence(evidence);
  }
  const bool can_be_tried = evidence.role && thread.experiment && result.is_floating_point() &&
                            !compat::may_be_capturing(result.device());
  const auto outcome = read.outcome;
  thread.read_freed = true;
  lock.lock();
  freed_reads_.push_back(std::move(read));
  lock.unlock();
  // Whether the node uses the values shows in a replay with any two sets of them.
  if (can_be_tried) {
    const at::Tensor zeros = [&] {
      const Unobserved unobserved(result.device());
      return at::zeros({}, result.options()).expand(result.sizes());
    }();
    const Past ones{TensorLayout(*zeros.unsafeGetTensorImpl()), false, true,
                    [](const at::Tensor& copy) { copy.fill_(1); }};
    investigate(thread, {.saved = &saved,
                         .used = zeros,
                         .site = save.site,
                         .past = ones,
                         .is_certain = false,
                         .conclude = [outcome](const Pending<Outcome>& found) { *outcome = found; }});
  }
  return true;
}

void Checks::conclude_freed_reads(const ThreadState& thread, bool raised_for_it) {
  std::list<FreedRead> own;
  Locked lock;
  for (auto each = freed_reads_.begin(); each != freed_reads_.end();) {
    const auto read = each++;
    if (read->node == thread.node) {
      own.splice(own.end(), freed_reads_, read);
    }
  }
  lock.unlock();
  for (const FreedRead& read : own) {
    if (read.key) {
      withdraw_evidence(read.evidence.steps, *read.key);
    }
  }
  for (FreedRead& read : own) {
    Evidence& evidence = read.evidence;
    evidence.raised = raised_for_it;
    evidence.add_flag("survived", !raised_for_it);
    auto conclude = [evidence, outcome = *read.outcome]() mutable {
      const Verdict verdict = outcome.wait().verdict;
      if (verdict == Verdict::Harmful) {
        evidence.add_flag("used");
        record_evidence(evidence);
      } else if (verdict != Verdict::Harmless) {
        note_blind_spot(BlindSpot::FreedStorage, evidence.saved.site.get(), evidence.steps);
      }
    };
    if (raised_for_it) {
      record_evidence(evidence);
    } else if (read.key) {
      tracker.values().when_ready(*evidence.subject->device, evidence.steps, all_ready(*read.outcome),
                                  conclude);
    }
  }
}

}  // namespace vprof
