// What PyTorch refuses outside backward: a write to a leaf that requires grad, to a view that it cannot give
// a new history, or to memory that overlaps; the use of such a view once its base has been written; and an
// inference tensor outside its mode.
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

// The evidence so far, and the line that has been refused. The caller says which part that line plays.
std::pair<Evidence, Moment> begin_refusal(const char* kind, std::string_view reason,
                                          const c10::TensorImpl& tensor) {
  Evidence evidence(kind, this_thread());
  evidence.raised = true;
  evidence.add_text("refused", reason);
  evidence.set_tensor(nullptr, compat::borrow(tensor));
  Moment line = evidence.present_line();
  tracker.origins().graphs.add_line_of_write(line, tensor, /*by_version=*/true);
  return {evidence, line};
}

void set_origin(Evidence& evidence, const Origin& origin) {
  evidence.saved = origin.made;
  evidence.node = origin.node;
  evidence.add_flag("approximate", origin.approximate);
}

bool may_explain() {
  return recording() && this_thread().depth == 0;
}

const std::pair<std::string, std::string>* find_reason(
    const std::vector<std::pair<std::string, std::string>>& reasons, const std::exception& error) {
  const auto* torchs = dynamic_cast<const c10::Error*>(&error);
  const std::string_view message = torchs ? torchs->what_without_backtrace() : "";
  const auto found = std::ranges::find_if(
      reasons, [&](const auto& each) { return message.find(each.second) != std::string_view::npos; });
  return found != reasons.end() ? &*found : nullptr;
}

bool repeats_elements(const at::Tensor& tensor) {
  return plain_storage(*tensor.unsafeGetTensorImpl()) &&
         std::ranges::any_of(TensorLayout(*tensor.unsafeGetTensorImpl()).dims,
                             [](const auto& dim) { return dim.size > 1 && dim.stride == 0; });
}

// An argument that shares a part of the target's memory, or else all of it.
const at::Tensor* overlapping_input(const at::Tensor& target, const std::vector<at::Tensor>& arguments) {
  const c10::TensorImpl& written = *target.unsafeGetTensorImpl();
  const at::Tensor* found = nullptr;
  int given = 0;
  for (const at::Tensor& each : arguments) {
    const c10::TensorImpl& read = *each.unsafeGetTensorImpl();
    if (plain_storage(written) && plain_storage(read) == plain_storage(written) &&
        overlaps(TensorLayout(read), TensorLayout(written)) && (&read != &written || ++given > 1)) {
      found = found && TensorLayout(read) == TensorLayout(written) ? found : &each;
    }
  }
  return found;
}

}  // namespace

void Checks::hold_refusal(Evidence given, const Moment& refused, const std::string& phrase) {
  std::list<Refusal> held;
  Refusal& refusal = held.emplace_back(Refusal{std::move(given), phrase, lines_of_stack(this_thread())});
  name_subject(refusal.evidence, /*search=*/false);
  note_blind_spot(BlindSpot::CaughtError, refused.site.get(), refusal.evidence.steps);
  const Locked lock;
  refusals_.splice(refusals_.begin(), held);
  const auto same =
      std::ranges::find(std::next(refusals_.begin()), refusals_.end(), refusal.lines, &Refusal::lines);
  if (same != refusals_.end() || refusals_.size() > kMostRefusals) {
    held.splice(held.end(), refusals_, same != refusals_.end() ? same : std::prev(refusals_.end()));
  }
}

void Checks::on_refused_leaf(const c10::TensorImpl& leaf, std::string_view message) {
  if (may_explain()) {
    auto [evidence, line] = begin_refusal(
        "forbidden_write", message.starts_with(phrases.view_of_leaf) ? "view_of_leaf" : "leaf", leaf);
    evidence.write = line;
    set_origin(evidence, tracker.origins().protected_tensors.origin_of_leaf(leaf));
    hold_refusal(evidence, line, phrases.leaf);
  }
}

void Checks::on_refused_view(const compat::ViewMeta& view, bool through_base) {
  if (!may_explain()) {
    return;
  }
  const c10::TensorImpl& base = *view.get_backward_view().base_.unsafeGetTensorImpl();
  auto [evidence, line] = begin_refusal("forbidden_write", reason_of(view.get_creation_meta()), base);
  evidence.write = through_base ? tracker.origins().last_writes.last_bump(base) : line;
  const Site* writing = through_base ? nullptr : line.site.get();
  set_origin(evidence, tracker.origins().protected_tensors.origin_of_view(view, writing));
  if (through_base) {
    evidence.add_moment("use", line);
  }
  hold_refusal(evidence, line, through_base ? phrases.modified_view : phrases.protected_view);
}

void Checks::on_refused_inference(const at::Tensor& tensor, const std::exception& error) {
  const auto* reason = find_reason(phrases.inference, error);
  if (reason == nullptr || !may_explain()) {
    return;
  }
  auto [evidence, line] = begin_refusal("inference_tensor", reason->first, *tensor.unsafeGetTensorImpl());
  const auto parts = plain_parts(tensor);
  evidence.saved = line;
  evidence.write =
      tracker.origins().inference.entry_of(*(parts.empty() ? tensor : parts.front()).unsafeGetTensorImpl());
  hold_refusal(evidence, line, reason->second);
}

void Checks::on_refused_operator(Op& op, const std::vector<at::Tensor>& targets,
                                 const std::vector<at::Tensor>& arguments, const std::exception& error) {
  // A foreach operator moves the versions itself.
  if (const auto made = std::ranges::find_if(targets, &at::Tensor::is_inference); made != targets.end()) {
    on_refused_inference(*made, error);
  }
  const auto* reason = find_reason(phrases.overlap, error);
  if (reason == nullptr || !may_explain() || targets.empty()) {
    return;
  }
  const bool is_own = reason->first == "self_overlap";
  auto target = std::ranges::find_if(targets, [&](const at::Tensor& each) {
    return is_own ? repeats_elements(each) : overlapping_input(each, arguments) != nullptr;
  });
  const bool is_known = target != targets.end() || targets.size() == 1;
  target = target != targets.end() ? target : targets.begin();
  const c10::TensorImpl& tensor = *target->unsafeGetTensorImpl();
  auto [evidence, line] = begin_refusal("forbidden_write", reason->first, tensor);
  evidence.write = line;
  evidence.write.op = &op;
  if (!is_known) {
    evidence.subject.reset();
  } else if (is_own && repeats_elements(*target)) {
    evidence.add_json("strides", c10::str(target->strides()));
  } else if (const at::Tensor* input = overlapping_input(*target, arguments);
             input && input->dtype() == target->dtype()) {
    evidence.add_json("shift", std::to_string(input->storage_offset() - target->storage_offset()));
  }
  if (is_known && is_own && compat::was_told_to_require_grad(tensor)) {
    set_origin(evidence, tracker.origins().protected_tensors.origin_of_leaf(tensor));
  }
  hold_refusal(evidence, line, reason->second);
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
    trace->counters().failed = trace->elapsed(evidence.read.time);
  }
  lock.unlock();
  record_evidence(evidence);
  return true;
}

}  // namespace vprof
