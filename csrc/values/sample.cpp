#include <ATen/ops/arange.h>
#include <ATen/ops/scalar_tensor.h>

#include "values/saved_values.h"

namespace vprof {
namespace {

bool fits(const TensorLayout& layout, const c10::Storage& storage) {
  return storage.data() != nullptr && layout.bytes().end <= static_cast<int64_t>(storage.nbytes());
}

at::Tensor fingerprint(const TensorLayout& layout, const c10::Storage& storage, const Site* site) try {
  if (compat::may_be_capturing(storage.device())) {
    tracker.traces().count(&StatusSlot::unchecked);
    return {};
  }
  const Unobserved unobserved(storage.device());
  const at::Tensor values = layout.arranged_like(layout)->view(storage);
  if (!values.defined()) {
    return {};
  }
  const auto options = values.options().dtype(at::kLong);
  if (values.is_cpu()) {
    uint64_t hash = 0;
    auto add = [&](const at::Tensor& slice) {
      const at::Tensor dense = materialized(slice);
      hash = mix(hash, std::string_view(static_cast<const char*>(dense.const_data_ptr()), dense.nbytes()));
    };
    for_each_slice(add, values);
    return at::scalar_tensor(static_cast<int64_t>(hash), options);
  }
  at::Tensor hash = at::scalar_tensor(0, options);
  auto add = [&](const at::Tensor& slice) {
    const at::Tensor flat = materialized(slice).as_strided({slice.numel()}, {1});
    const at::Tensor words = flat.view(flat.element_size() % 2 == 0 ? at::kShort : at::kByte);
    const at::Tensor odd = at::arange(1, 2 * words.numel() + 1, 2, options);
    hash.mul_(0x100000001B3).add_(odd.mul(odd).mul_(odd).mul_(words).sum());
  };
  for_each_slice(add, values);
  return hash;
} catch (const UnreadableMemory&) {
  note_blind_spot(BlindSpot::ForeignMemory, site);
  return {};
}

}  // namespace

std::shared_ptr<Sample> Sample::take(const c10::TensorImpl& tensor, const Site* site, int64_t most) {
  return take(Use::Sample, tensor, site, [&] {
    return tracker.values().budget.grant_sample(compat::storage_of(tensor), TensorLayout(tensor), most,
                                                repairing());
  });
}

std::shared_ptr<Sample> Sample::take_whole(const c10::TensorImpl& tensor, const Site& site) {
  Budget& budget = tracker.values().budget;
  const TensorLayout layout(tensor);
  const int64_t elements = layout.arranged_like(layout)->elements();
  auto claim = elements > kLargestSample
                   ? budget.admit(mix(site.key, layout.dims.size()), Budget::Purpose::SilentChange)
                   : std::nullopt;
  if (!claim ||
      budget.grant_snapshot(*claim, tensor.device(), elements, layout.dtype.itemsize() + 1) != elements) {
    return take(tensor, &site);
  }
  auto sample = take(Use::Snapshot, tensor, &site, [&] { return elements; });
  if (sample) {
    sample->claim_ = claim;
  }
  return sample;
}

std::shared_ptr<Sample> Sample::take(Use use, const c10::TensorImpl& tensor, const Site* site,
                                     c10::function_ref<int64_t()> grant) {
  const c10::Storage& storage = compat::storage_of(tensor);
  const TensorLayout whole(tensor);
  const c10::Device device = storage.device();
  if (whole.elements() == 0 || !fits(whole, storage)) {
    return nullptr;
  }
  const bool compiled = site && (site->flags & kInCompiledGraph);
  if (compat::may_be_capturing(device)) {
    note_blind_spot(BlindSpot::GraphCapture, site);
    return nullptr;
  }
  if (compiled && !compat::is_on_default_stream(device)) {
    // It may be the warm-up of a CUDA graph, whose pool must hold nothing of ours.
    note_blind_spot(BlindSpot::NotAudited, site);
    return nullptr;
  }
  Budget& budget = tracker.values().budget;
  const int64_t granted = grant();
  if (granted == 0) {
    tracker.values().audits.note_refusal();
    note_blind_spot(BlindSpot::AuditBudget, site);
    return nullptr;
  }
  TensorLayout part = whole.thinned(granted, budget.step());
  part.offset += whole.offset;
  try {
    // Asked first, since a transfer may end just after the values were taken.
    const bool in_flight = tracker.origins().collectives.is_writing(storage.unsafeGetStorageImpl()) ||
                           compat::is_pinned(storage);
    auto sample = std::make_shared<Sample>(use, whole, part, storage, in_flight);
    budget.add(sample, Priority::Spare);
    return sample;
  } catch (const UnreadableMemory&) {
    note_blind_spot(BlindSpot::ForeignMemory, site);
    return nullptr;
  } catch (const std::exception&) {
    note_blind_spot(BlindSpot::AuditBudget, site);  // out of memory
    return nullptr;
  }
}

bool Sample::can_read(const TensorLayout& part, const c10::Storage& storage) const {
  return storage.device() == device && fits(part, storage) && !compat::may_be_capturing(device);
}

Comparison Sample::compare(const TensorLayout& layout, const c10::Storage& storage) {
  TensorLayout part = part_;
  part.offset += layout.offset - whole_.offset;
  Comparison result;
  if (!layout.congruent(whole_) || !can_read(part, storage)) {
    return result;
  }
  auto measure = [&](const at::Tensor& before, const at::Tensor&) {
    const at::Tensor now = part.view(storage);
    result.difference = !device.is_cpu() && use == Use::Sample ? difference_on_host(readable(now), before)
                                                               : difference_of(now, before);
  };
  try {
    if (has_same_bytes(part, storage) != true && !read(measure)) {
      return result;
    }
  } catch (const UnreadableMemory&) {
    result.unreadable = true;
    return result;
  } catch (const std::exception&) {
    return result;  // out of memory, or a dtype that cannot be compared
  }
  result.state = Comparison::State::Compared;
  result.elements = layout.elements();
  result.repeats = whole_.elements() / whole_.arranged_like(whole_)->elements();
  result.compared = part.elements();
  result.claim = claim_;
  if (claim_) {
    tracker.values().budget.note(*claim_, Budget::Outcome::Read);
  }
  return result;
}

Past Sample::past_of(const std::shared_ptr<Sample>& sample, const TensorLayout& layout) {
  auto put_back = [sample](const at::Tensor& copy) {
    TensorLayout part = sample->part_;
    part.offset -= sample->whole_.offset;
    if (!sample->read(
            [&](const at::Tensor& old, const at::Tensor&) { part.view(copy.storage()).copy_(old); })) {
      throw std::runtime_error("the sample has been evicted");
    }
  };
  return {layout, /*needs_strides=*/true,
          sample->part_.elements() == layout.arranged_like(layout)->elements(), put_back};
}

bool Sample::differs(const c10::Storage& storage) try {
  if (const auto same = can_read(part_, storage) ? has_same_bytes(part_, storage) : true) {
    return !*same;
  }
  return compare(whole_, storage).has_changed();
} catch (const UnreadableMemory&) {
  return false;
}

void add_fingerprint(Save& save, const c10::TensorImpl& tensor) {
  if (at::Tensor hash = fingerprint(save.layout(), compat::storage_of(tensor), save.site); hash.defined()) {
    const Locked lock;
    extras_of(lock, save).fingerprinted_layout = save.layout().hash();
    extras_of(lock, save).fingerprint = std::move(hash);
  }
}

Pending<bool> differs_from_fingerprint(const at::Tensor& saved, const TensorLayout& layout,
                                       const c10::Storage& storage, const Site* site) {
  const at::Tensor now = saved.defined() ? fingerprint(layout, storage, site) : at::Tensor();
  if (!now.defined()) {
    return {};
  }
  const Unobserved unobserved(now.device());
  compat::use_on_current_stream(saved.storage());
  return download_flag(now.ne(saved));
}

}  // namespace vprof
