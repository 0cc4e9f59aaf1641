#include "saves/backup.h"

#include <numeric>

#include "compat/unpacking.h"
#include "core/open_traces.h"
#include "saves/difference.h"

namespace vprof {
namespace {

std::atomic<int64_t> bytes_in_backups{0};

TensorLayout at_start(TensorLayout layout) {
  layout.offset = 0;
  return layout;
}

// Without its gaps, or each column of a buffer would take as much as the buffer.
TensorLayout packed(const TensorLayout& layout) {
  std::vector<size_t> order(layout.dims.size());
  std::iota(order.begin(), order.end(), 0);
  std::ranges::stable_sort(order, {}, [&](size_t dim) { return layout.dims[dim].stride; });
  TensorLayout dense = at_start(layout);
  int64_t stride = 1;
  for (const size_t index : order) {
    if (auto& dim = dense.dims[index]; dim.stride != 0) {
      dim.stride = std::exchange(stride, stride * dim.size);
    }
  }
  return dense.bytes().end < at_start(layout).bytes().end ? dense : at_start(layout);
}

// The elements that lie in `storage` as `from` says, in new memory as `to` says.
at::Tensor copy_elements(const TensorLayout& from, const c10::Storage& storage, const TensorLayout& to) {
  const auto options = at::TensorOptions(storage.device()).dtype(at::kByte);
  const c10::Storage memory = at::empty({std::max<int64_t>(1, to.bytes().end)}, options).storage();
  if (to.elements() != 0) {
    to.arranged_like(to)->view(memory).copy_(readable(from.arranged_like(to)->view(storage)));
  }
  return to.view(memory);
}

}  // namespace

int64_t Backup::bytes_held() {
  return bytes_in_backups;
}

Backup::Backup(const TensorLayout& layout, c10::Device device)
    : saved_(layout), device_(device), copied_(device) {}

Backup::~Backup() {
  bytes_in_backups -= bytes_;
}

void Backup::try_evict() {
  if (std::unique_lock lock(mutex_, std::try_to_lock); lock) {
    values_.reset();
    bytes_in_backups -= bytes_.exchange(0);
  }
}

void Backup::keep(int64_t bytes, const std::function<at::Tensor()>& copy) {
  std::lock_guard lock(mutex_);
  if (std::exchange(tried_, true) || !copy_policy.grant_backup(device_, bytes)) {
    return;
  }
  try {
    const c10::InferenceMode for_autograd(false);
    const Unobserved unobserved(device_);
    at::Tensor values = copy();
    copied_.record();
    values_ = std::move(values);
  } catch (const std::exception&) {
    return;  // out of memory, or a dtype that cannot be copied
  }
  bytes_in_backups += bytes_ = bytes;
  copy_policy.allow_backup_eviction(shared_from_this());
  count_in_traces(&StatusSlot::copies);
  count_in_traces(&StatusSlot::copied_bytes, bytes);
}

void Backup::fill(const c10::Storage& storage) {
  const TensorLayout to = packed(saved_);
  keep(to.bytes().end, [&] { return copy_elements(saved_, storage, to); });
}

void Backup::fill_sparse(const at::Tensor& tensor) {
  int64_t bytes = 0;
  for (const at::Tensor& part : compat::sparse_parts(tensor)) {
    bytes += static_cast<int64_t>(part.nbytes());
  }
  keep(bytes, [&] { return tensor.clone(); });
}

bool Backup::equals(const at::Tensor& now) {
  std::lock_guard lock(mutex_);
  const Unobserved unobserved(device_);
  copied_.block_current_stream();
  return values_.defined() && !any_differs(now, values_).item<bool>();
}

at::Tensor Backup::restore(bool is_last_reader) {
  std::lock_guard lock(mutex_);
  if (!values_.defined()) {
    return {};
  }
  const Unobserved unobserved(device_);
  copied_.block_current_stream();
  if (const auto parts = compat::sparse_parts(values_); !parts.empty()) {
    std::ranges::for_each(parts, compat::use_on_current_stream, &at::Tensor::storage);
    return values_.clone();
  }
  compat::use_on_current_stream(values_.storage());
  const TensorLayout held(*values_.unsafeGetTensorImpl()), wanted = at_start(saved_);
  return is_last_reader && held == wanted ? held.view(values_.storage())
                                          : copy_elements(held, values_.storage(), wanted);
}

}  // namespace vprof
