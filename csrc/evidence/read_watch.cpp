// Watches what a Python backward does to a tensor that has changed; see experiment.h.
//
// A read is judged not when it is made, but before the next write and when the node ends. A kernel that we
// cannot see into may take the address in order to fill the tensor, and an update may undo the change. In
// both cases the values are the saved ones again by then.
#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/ops/zeros.h>

#include "evidence/checks.h"

namespace vprof {
namespace {

using Access = ReadWatch::Access;

constexpr size_t kMostRegions = 256;

// What an operator does to the elements of one of its arguments. Nothing where it leaves them alone, or where
// it only calls other operators, which are seen too.
std::optional<Access> access_by(const c10::OperatorHandle& handle, size_t position,
                                const at::Tensor& tensor) {
  using Key = c10::DispatchKey;
  const std::string& name = handle.operator_name().name;
  const c10::Argument& argument = handle.schema().arguments().at(position);
  const bool is_composite = handle.hasKernelForDispatchKey(Key::CompositeImplicitAutograd) &&
                            !handle.hasKernelForDispatchKey(tensor.options().computeDispatchKey());
  const bool is_torchs = name.starts_with("aten::") || name.starts_with("c10d::");
  const bool takes_shape = name.ends_with("_like") || name.starts_with("aten::new_") ||
                           name.starts_with("aten::sym_") || name.starts_with("aten::is_") ||
                           name == "aten::record_stream";
  if (is_composite || handle.hasTag(at::Tag::inplace_view) ||
      (is_torchs && takes_shape && !argument.is_out())) {
    return std::nullopt;
  }
  const c10::AliasInfo* alias = argument.alias_info();
  if (name.starts_with("c10d::") && name.ends_with("_") && position == 0) {
    return Access::Unknown;
  }
  if (alias == nullptr) {
    return Access::Read;
  }
  if (!alias->isWrite()) {
    return std::nullopt;  // it makes a view
  }
  if (!is_torchs) {
    return Access::Update;
  }
  const bool fills = name.ends_with(":copy_") || name.ends_with("_foreach_copy_") ||
                     name.ends_with(":fill_") || name.ends_with("zero_");
  return argument.is_out() || fills          ? Access::Refill
         : handle.hasTag(at::Tag::pointwise) ? Access::Update
                                             : Access::Unknown;
}

// The bytes of these elements in a mask that has one for each byte of a storage from `begin` on.
at::Tensor bytes_in(const at::Tensor& mask, const TensorLayout& layout, int64_t begin) {
  const auto item = static_cast<int64_t>(layout.dtype.itemsize());
  TensorLayout bytes;
  bytes.dtype = mask.dtype();
  bytes.offset = layout.offset * item - begin;
  for (const auto& dim : layout.dims) {
    bytes.dims.push_back({dim.size, dim.stride * item});
  }
  bytes.dims.push_back({item, 1});
  return bytes.view(mask.storage());
}

}  // namespace

bool ReadWatch::overlaps(const at::Tensor& tensor) const {
  return !is_refilled_ && tensor.defined() &&
         plain_storage(*tensor.unsafeGetTensorImpl()) == plain_storage(*trial.used.unsafeGetTensorImpl()) &&
         vprof::overlaps(layout_, TensorLayout(*tensor.unsafeGetTensorImpl()));
}

void ReadWatch::note(const at::Tensor& tensor, Access access) {
  if (!overlaps(tensor)) {
    return;
  }
  TensorLayout region(*tensor.unsafeGetTensorImpl());
  region = region.covers(layout_) ? layout_ : region;
  auto holds_it = [&](const TensorLayout& each) { return each.covers(region); };
  if (std::ranges::any_of(refills_, holds_it)) {
    return;
  }
  if (access != Access::Read || reads_.size() >= kMostRegions) {
    compare_reads();
  }
  if (access == Access::Refill && region == layout_) {
    is_refilled_ = true;
  } else if (access == Access::Refill && refills_.size() < kMostRegions) {
    refills_.push_back(region);
  } else if (access == Access::Read || access == Access::Update) {
    std::ranges::any_of(reads_, holds_it) ? void() : reads_.push_back(region);
  } else {
    is_uncertain_ = true;
    reads_.push_back(region);
  }
}

// For each element, whether it was read before any refill. Undefined where that would take too much memory.
at::Tensor ReadWatch::elements_read() const {
  Span span = layout_.bytes();
  for (const auto* regions : {&reads_, &refills_}) {
    for (const TensorLayout& region : *regions) {
      span = {std::min(span.begin, region.bytes().begin), std::max(span.end, region.bytes().end)};
    }
  }
  if (span.end - span.begin > (1 << 20) + 4 * static_cast<int64_t>(trial.old.nbytes())) {
    return {};
  }
  const at::Tensor mask = at::zeros({span.end - span.begin}, trial.used.options().dtype(at::kBool));
  for (const auto* regions : {&reads_, &refills_}) {
    for (const TensorLayout& region : *regions) {
      bytes_in(mask, *region.arranged_like(region), span.begin).fill_(regions == &reads_);
    }
  }
  return bytes_in(mask, layout_, span.begin).any(-1);
}

void ReadWatch::compare_reads() {
  if (reads_.empty()) {
    return;
  }
  const bool has_read_all = refills_.empty() && std::ranges::count(reads_, layout_) != 0;
  Verdict verdict = has_read_all && !is_uncertain_ ? Verdict::Untested : Verdict::Undecided;
  try {
    const Unobserved unobserved(trial.used.device());
    const at::Tensor read = trial.old.defined() && !has_read_all ? elements_read() : at::Tensor();
    // The backward may have freed the memory.
    const at::Tensor live = layout_.view(trial.used.storage());
    if (trial.old.defined() && live.defined() && (has_read_all || read.defined())) {
      at::Tensor stale = differs(readable(live), trial.old).logical_and_(differs(trial.now, trial.old));
      stale = (has_read_all ? stale : stale.logical_and_(read)).any();
      at::Tensor& flag = is_uncertain_ ? may_have_read_a_change_ : has_read_a_change_;
      flag = flag.defined() ? flag.logical_or(stale) : stale;
      verdict = trial.past.is_whole ? Verdict::Harmless : Verdict::Undecided;
    }
  } catch (const std::exception&) {
    // Out of memory.
  }
  verdict_ = verdict == Verdict::Harmless || verdict_ == Verdict::Untested ? verdict_ : verdict;
  reads_.clear();
}

PendingOutcome ReadWatch::finish() {
  compare_reads();
  const Unobserved unobserved(trial.used.device());
  auto download = [](const at::Tensor& flag) {
    return flag.defined() ? std::make_shared<Download>(flag) : nullptr;
  };
  const auto surely = download(has_read_a_change_);
  const auto maybe = download(may_have_read_a_change_);
  // A watch learns nothing from a whole copy unless a part has left it undecided.
  const Outcome outcome{verdict_, -1, trial.subject, trial.past.is_whole || verdict_ != Verdict::Undecided};
  auto wait = [=]() -> Outcome {
    if (surely && *surely->wait<bool>()) {
      return {Verdict::Harmful, -1, outcome.subject, true};
    }
    const bool is_open = outcome.verdict == Verdict::Harmless && maybe && *maybe->wait<bool>();
    return is_open ? Outcome{Verdict::Undecided, -1, outcome.subject, true} : outcome;
  };
  return {wait, [=] { return (!surely || surely->ready()) && (!maybe || maybe->ready()); }};
}

void Experiment::note_address(const at::Tensor& tensor) {
  for (ReadWatch& watch : watches_) {
    watch.note(tensor, Access::Read);
  }
}

std::unique_ptr<at::ObserverContext> Experiment::on_operator(const at::RecordFunction& call) {
  ThreadState& thread = this_thread();
  if (thread.depth > 0 || thread.experiment == nullptr) {
    return nullptr;
  }
  shielded([&] {
    const auto inputs = call.inputs();
    std::vector<std::tuple<Access, at::Tensor, ReadWatch*>> accesses;
    for (size_t position = 0; position < inputs.size(); ++position) {
      compat::for_each_tensor(inputs[position], [&](const at::Tensor& tensor) {
        for (ReadWatch& watch : thread.experiment->watches_) {
          const auto name = watch.overlaps(tensor) ? call.operator_name() : std::nullopt;
          const auto handle = name ? c10::Dispatcher::singleton().findSchema(*name) : std::nullopt;
          if (const auto access = handle ? access_by(*handle, position, tensor) : std::nullopt) {
            accesses.emplace_back(*access, tensor, &watch);
          }
        }
      });
    }
    // An operator reads its arguments before it writes any.
    std::ranges::stable_sort(accesses, {}, [](const auto& each) { return std::get<0>(each); });
    for (const auto& [access, tensor, watch] : accesses) {
      watch->note(tensor, access);
    }
  });
  return nullptr;
}

}  // namespace vprof
