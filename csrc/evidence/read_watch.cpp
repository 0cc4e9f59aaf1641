// Watches what a Python backward does to a tensor that has changed; see experiment.h.
//
// A read is judged not when it is made, but before the next write and when the node ends. A kernel that we
// cannot see into may take the address in order to fill the tensor, and an update may undo the change. In
// both cases the values are the saved ones again by then. Where such a kernel has left yet other values, it
// is unknown whether it read any.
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
  const bool is_torchs = name.starts_with("aten::") || name.starts_with("c10d::");
  // A library's kernel is registered as a composite wherever it names no backend.
  const bool is_composite = is_torchs && handle.hasKernelForDispatchKey(Key::CompositeImplicitAutograd) &&
                            !handle.hasKernelForDispatchKey(tensor.options().computeDispatchKey());
  const bool takes_shape = name.ends_with("_like") || name.starts_with("aten::new_") ||
                           name.starts_with("aten::sym_") || name.starts_with("aten::is_") ||
                           name == "aten::record_stream";
  // `tensor_split` and its like read their sizes from a tensor themselves.
  if (is_composite && position > 0 && c10::isIntegralType(tensor.scalar_type(), false) &&
      !name.ends_with("_as") && name != "aten::to") {
    return Access::Read;
  }
  if (!is_torchs || name == "aten::resize_") {
    return !is_torchs && argument.alias_info() && argument.alias_info()->isWrite() ? Access::Unknown
                                                                                   : Access::Opaque;
  }
  if (is_composite || handle.hasTag(at::Tag::inplace_view) || (takes_shape && !argument.is_out())) {
    return std::nullopt;
  }
  const c10::AliasInfo* alias = argument.alias_info();
  if (name.starts_with("c10d::") && name.ends_with("_") && position == 0) {
    return Access::Unknown;
  }
  if (alias == nullptr) {
    const bool selects = name == "aten::index" || name.ends_with("_select") || name == "aten::gather" ||
                         name == "aten::take" || name == "aten::embedding";
    return selects && position == 0 ? Access::Select : Access::Read;
  }
  if (!alias->isWrite()) {
    return std::nullopt;  // it makes a view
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

ReadWatch::ReadWatch(Trial trial)
    : trial(std::move(trial)), layout_(*this->trial.used.unsafeGetTensorImpl()), owners_(count_owners()) {
  if (!this->trial.used.is_cpu()) {
    const compat::DeviceScope device(this->trial.used.device());
    last_work_ = std::make_shared<compat::DeviceEvent>(this->trial.used.device());
    last_work_->record();
  }
}

int64_t ReadWatch::count_owners() const {
  const python_calls::Gil gil;
  const bool has_object = gil && trial.saved != nullptr;
  return trial.used.storage().use_count() + (has_object ? compat::object_of(trial.used).ref_count() : 0);
}

// The backward may have switched streams since. Needs an Unobserved.
void ReadWatch::follow_last_work() const {
  if (last_work_) {
    last_work_->block_current_stream();
    for (const at::Tensor* each :
         {&trial.old, &trial.now, &has_read_a_change_, &may_have_read_a_change_, &was_rewritten_}) {
      if (each->defined()) {
        compat::use_on_current_stream(each->storage());
      }
    }
  }
}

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
  const bool writes = access > Access::Opaque;
  if (writes || access == Access::Select || (access == Access::Opaque) != are_reads_opaque_ ||
      reads_.size() >= kMostRegions) {
    compare_reads();
  }
  are_reads_opaque_ = access == Access::Opaque;
  was_last_written_ = writes;
  is_uncertain_ |= access == Access::Unknown;
  if (access == Access::Refill && region == layout_) {
    is_refilled_ = true;
  } else if (access == Access::Refill && refills_.size() < kMostRegions) {
    refills_.push_back(region);
  } else if (!writes || trial.saved != nullptr) {
    // What is only added to on `ctx` is an accumulator, such as a weight's `main_grad`.
    is_uncertain_ |= access == Access::Refill;
    if (!std::ranges::any_of(reads_, holds_it)) {
      reads_.push_back(region);
    }
  }
  if (access == Access::Select) {
    compare_reads(/*needs_all=*/true);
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

// With `needs_all`, it is unknown which of the elements were read.
void ReadWatch::compare_reads(bool needs_all) {
  if (reads_.empty()) {
    return;
  }
  const bool has_read_all = refills_.empty() && std::ranges::count(reads_, layout_) != 0;
  Verdict verdict = has_read_all && !is_uncertain_ && !needs_all ? Verdict::Untested : Verdict::Undecided;
  try {
    const Unobserved unobserved(trial.used.device());
    follow_last_work();
    const at::Tensor read = trial.old.defined() && !has_read_all ? elements_read() : at::Tensor();
    // The backward may have freed the memory.
    const at::Tensor live = layout_.view(trial.used.storage());
    if (trial.old.defined() && live.defined() && (has_read_all || read.defined())) {
      auto add = [](at::Tensor& flag, const at::Tensor& more) {
        flag = flag.defined() ? flag.logical_or(more) : more;
      };
      const at::Tensor present = readable(live);
      at::Tensor changed = differs(trial.now, trial.old);
      changed = has_read_all ? changed : changed.logical_and_(read);
      const at::Tensor stale = differs(present, trial.old).logical_and_(changed), any = stale.any();
      if (are_reads_opaque_) {
        add(was_rewritten_, differs(present, trial.now).logical_and_(changed).any());
      }
      const at::Tensor surely = !needs_all     ? any
                                : has_read_all ? stale.all()
                                               : stale.eq(read).all().logical_and_(any);
      add(may_have_read_a_change_, any);
      if (!is_uncertain_) {
        add(has_read_a_change_,
            was_rewritten_.defined() ? surely.logical_and(was_rewritten_.logical_not()) : surely);
      }
      if (last_work_) {
        last_work_->record();
      }
      verdict = trial.past.is_whole ? Verdict::Harmless : Verdict::Undecided;
    }
  } catch (const std::exception&) {
    // Out of memory.
  }
  verdict_ = verdict == Verdict::Harmless || verdict_ == Verdict::Untested ? verdict_ : verdict;
  reads_.clear();
}

Pending<Outcome> ReadWatch::finish() {
  compare_reads();
  // It has been kept for later, as a pipeline does to compute the weight's gradient in a pause.
  if (verdict_ == Verdict::Harmless && !is_refilled_ && count_owners() > owners_) {
    is_uncertain_ = true;
    reads_.push_back(layout_);
    compare_reads();
  }
  const Unobserved unobserved(trial.used.device());
  follow_last_work();
  // One on `ctx` that is read and then written is the Function's own state, such as a running maximum.
  const bool is_state = trial.saved == nullptr && was_last_written_;
  const auto surely = is_state ? Pending<bool>() : download_flag(has_read_a_change_);
  const auto maybe = download_flag(may_have_read_a_change_);
  // A watch learns nothing from a whole copy unless a part has left it undecided.
  const Outcome outcome{verdict_, -1, trial.subject, trial.past.is_whole || verdict_ != Verdict::Undecided};
  auto wait = [=]() -> Outcome {
    if (surely.wait()) {
      return {Verdict::Harmful, -1, outcome.subject, true};
    }
    const bool is_open = outcome.verdict == Verdict::Harmless && maybe.wait();
    return is_open ? Outcome{Verdict::Undecided, -1, outcome.subject, true} : outcome;
  };
  return {all_ready(surely, maybe), wait};
}

void Experiment::note_address(const at::Tensor& tensor) {
  for (ReadWatch& watch : watches_) {
    watch.note(tensor, Access::Opaque);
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
