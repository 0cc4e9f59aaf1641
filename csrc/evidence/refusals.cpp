// Writes that autograd refuses: to a leaf that requires grad, or to a view that it cannot give a new history.
//
// Libraries provoke that error as a probe, and Dynamo meets it on fake tensors and recovers. Whether it will
// be caught cannot be known when it is raised. So a refusal first counts as a blind spot, and becomes
// evidence when Python reports that this error has left the recording or is ending the process.
#include "evidence/checks.h"

namespace vprof {
namespace {

constexpr size_t kMostRefusals = 32;

std::vector<int> lines_of_stack(ThreadState& thread) {
  std::vector<int> lines;
  const python_calls::Gil gil;
  for (const python::RawFrame* frame = gil ? top_frame(thread) : nullptr; frame != nullptr;
       frame = python::caller(frame)) {
    if (const int offset = python::instruction_offset(frame); offset >= 0) {
      lines.push_back(PyCode_Addr2Line(reinterpret_cast<PyCodeObject*>(python::executable(frame)), offset));
    }
  }
  return lines;
}

const char* reason_of(torch::autograd::CreationMeta creation) {
  switch (creation) {
    case torch::autograd::CreationMeta::IN_CUSTOM_FUNCTION:
      return "function";
    case torch::autograd::CreationMeta::MULTI_OUTPUT_NODE:
      return "several_views";
    case torch::autograd::CreationMeta::INFERENCE_MODE:
      return "inference_mode";
    default:
      return "no_grad";
  }
}

}  // namespace

// `tensor` is the leaf, or the base of the view.
void Checks::hold_refusal(const c10::TensorImpl& tensor, const char* reason, const std::string& phrase,
                          const std::function<Origin(const Site*)>& find_origin) {
  ThreadState& thread = this_thread();
  if (thread.depth > 0) {
    return;
  }
  std::list<Refusal> held;
  Refusal& refusal =
      held.emplace_back(Refusal{Evidence("forbidden_write", thread), phrase, lines_of_stack(thread)});
  Evidence& evidence = refusal.evidence;
  evidence.raised = true;
  evidence.add_text("refused", reason);
  evidence.write = {.site = current_site(thread), .thread = thread.number, .time = evidence.read.time};
  evidence.set_tensor(nullptr, compat::borrow(tensor));
  const Origin origin = find_origin(evidence.write.site.get());
  evidence.saved = origin.made;
  evidence.node = origin.node;
  evidence.add_flag("approximate", origin.approximate);
  tracker.origins().graphs.add_line_of_write(evidence.write, tensor, /*by_version=*/true);
  name_subject(evidence, /*search=*/false);
  note_blind_spot(BlindSpot::CaughtError, evidence.write.site.get(), evidence.steps);
  const Locked lock;
  refusals_.splice(refusals_.begin(), held);
  const auto same =
      std::ranges::find(std::next(refusals_.begin()), refusals_.end(), refusal.lines, &Refusal::lines);
  if (same != refusals_.end() || refusals_.size() > kMostRefusals) {
    held.splice(held.end(), refusals_, same != refusals_.end() ? same : std::prev(refusals_.end()));
  }
}

void Checks::on_refused_leaf(const c10::TensorImpl& leaf, std::string_view message) {
  const bool is_view = message.starts_with(phrases.view_of_leaf);
  hold_refusal(leaf, is_view ? "view_of_leaf" : "leaf", phrases.leaf,
               [&](const Site*) { return tracker.origins().protected_tensors.origin_of_leaf(leaf); });
}

void Checks::on_refused_view(const compat::ViewMeta& view) {
  hold_refusal(*view.get_backward_view().base_.unsafeGetTensorImpl(), reason_of(view.get_creation_meta()),
               phrases.protected_view, [&](const Site* write) {
                 return tracker.origins().protected_tensors.origin_of_view(view, write);
               });
}

// Code that runs while an error is on its way may meet refusals of its own, and catch them.
bool Checks::on_uncaught_error(std::string_view text, const std::vector<int>& lines) {
  auto fit = [&](const Refusal& each) {
    return text.find(each.phrase) == std::string_view::npos
               ? -1
               : std::ranges::mismatch(lines, each.lines).in1 - lines.begin();
  };
  std::list<Refusal> taken;
  Locked lock;
  const auto best = std::ranges::max_element(refusals_, {}, fit);
  if (best == refusals_.end() || fit(*best) < 0) {
    return false;
  }
  // The same error may be reported again further out, and must not then be matched with another.
  taken.swap(refusals_);
  Evidence& evidence = best->evidence;
  for (const auto& [trace, step] : evidence.steps) {
    withdraw_blind_spot(lock, *trace, BlindSpot::CaughtError);
    trace->counters().failed = trace->elapsed(evidence.write.time);
  }
  lock.unlock();
  record_evidence(evidence);
  return true;
}

}  // namespace vprof
