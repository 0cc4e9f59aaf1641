#include "saves/fingerprint.h"

#include <ATen/ops/arange.h>
#include <ATen/ops/scalar_tensor.h>

#include "core/blind_spots.h"
#include "core/open_traces.h"
#include "core/own_kernels.h"

namespace vprof {

at::Tensor fingerprint(const TensorLayout& layout, const c10::Storage& storage, const Site* site) try {
  if (compat::may_be_capturing(storage.device())) {
    count_in_traces(&StatusSlot::unchecked);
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

void add_fingerprint(Save& save, const c10::TensorImpl& tensor) {
  if (at::Tensor hash = fingerprint(save.layout, compat::storage_of(tensor), save.site); hash.defined()) {
    std::lock_guard lock(g.lock);
    extras_of(save).fingerprinted_layout = save.layout.hash();
    extras_of(save).fingerprint = std::move(hash);
  }
}

}  // namespace vprof
