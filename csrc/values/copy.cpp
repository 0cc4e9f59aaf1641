#include <ATen/ops/from_blob.h>
#include <ATen/ops/zeros.h>

#include "compat/unpacking.h"
#include "values/saved_values.h"

namespace vprof {
namespace {

// What a sample costs besides its values: itself, its save's extras and the budget's entry.
constexpr int64_t kOverheadBytes = 640;
// An evicted sample belongs to a leaked graph, and lies between that graph's blocks. Freeing thousands of
// small ones leaves holes all over the heap, into which malloc then scatters the nodes of every later step.
// So those below this size stay until their save goes.
constexpr size_t kSmallestFreedBytes = 1024;

}  // namespace

at::Tensor copy_elements(const TensorLayout& from, const c10::Storage& storage, const TensorLayout& to) {
  const auto options = at::TensorOptions(storage.device()).dtype(at::kByte);
  const c10::Storage memory = at::empty({std::max<int64_t>(1, to.bytes().end)}, options).storage();
  if (to.elements() != 0) {
    to.arranged_like(to)->view(memory).copy_(readable(from.arranged_like(to)->view(storage)));
  }
  return to.view(memory);
}

Copy::Copy(Use use, const TensorLayout& part, const c10::Storage& storage, const TensorLayout* held)
    : use(use), device(storage.device()), part_(part), written_(device) {
  int64_t bytes = part.elements() * static_cast<int64_t>(part.dtype.itemsize());
  if (use == Use::Sample && device.is_cpu() && fast_paths()) {
    host_.resize(bytes);
    gather(part, storage, host_.data());
  } else {
    const c10::InferenceMode for_autograd(false);
    const Unobserved unobserved(device);
    if (held != nullptr) {
      values_ = copy_elements(part, storage, *held);
      bytes = static_cast<int64_t>(values_.storage().nbytes());
    } else {
      const at::Tensor now = readable(part.view(storage));
      values_ = at::empty(now.sizes(), now.options()).copy_(now);
    }
    if (use == Use::Snapshot) {
      writers_ = at::zeros(values_.sizes(), values_.options().dtype(at::kByte));
      bytes += part.elements();
    }
    written_.record();
  }
  set_bytes(bytes + (use == Use::Sample ? kOverheadBytes : 0));
}

Copy::Copy(const at::Tensor& sparse) : use(Use::Backup), device(sparse.device()), written_(device) {
  const c10::InferenceMode for_autograd(false);
  const Unobserved unobserved(device);
  values_ = sparse.clone();
  written_.record();
  set_bytes(std::max<int64_t>(1, compat::sparse_bytes(sparse)));
}

void Copy::set_bytes(int64_t bytes) {
  const int64_t before = bytes_.exchange(bytes);
  tracker.values().budget.bytes_held(use) += bytes - before;
  tracker.copies += (bytes != 0) - (before != 0);
}

bool Copy::read(c10::function_ref<void(const at::Tensor&, const at::Tensor&)> work) {
  std::lock_guard lock(mutex_);
  if (bytes_ == 0) {
    return false;
  }
  const Unobserved unobserved(device);
  at::Tensor values = values_;
  if (!values.defined()) {
    std::vector<int64_t> sizes;
    std::ranges::transform(part_.dims, std::back_inserter(sizes), &TensorLayout::Dim::size);
    values = at::from_blob(host_.data(), sizes, at::TensorOptions(part_.dtype));
    values._set_conj(part_.conjugate);
    values._set_neg(part_.negative);
  }
  written_.block_current_stream();
  const auto parts = compat::sparse_parts(values);
  std::ranges::for_each(parts, compat::use_on_current_stream, &at::Tensor::storage);
  if (parts.empty()) {
    compat::use_on_current_stream(values.storage());
  }
  if (writers_.defined()) {
    compat::use_on_current_stream(writers_.storage());
  }
  work(values, writers_);
  if (writers_.defined()) {
    written_.record();
  }
  return true;
}

std::optional<bool> Copy::has_same_bytes(const TensorLayout& part, const c10::Storage& storage) {
  std::lock_guard lock(mutex_);
  if (host_.empty()) {
    return std::nullopt;
  }
  const std::unique_ptr<std::byte[]> now(new std::byte[host_.size()]);
  gather(part, storage, now.get());
  return std::memcmp(now.get(), host_.data(), host_.size()) == 0;
}

void Copy::try_evict() {
  // The caller may be reading another copy, and their mutexes have no order among them.
  if (std::unique_lock lock(mutex_, std::try_to_lock); lock) {
    set_bytes(0);
    host_.clear();
    if (host_.capacity() >= kSmallestFreedBytes) {
      host_.shrink_to_fit();
    }
    values_.reset();
    writers_.reset();
  }
}

Values Comparison::values() const {
  Values values = difference ? difference.wait().values
                             : Values{.state = ValuesState::Equal, .changed = 0, .largest = 0, .relative = 0};
  values.changed *= repeats;
  values.compared = compared * repeats;
  values.elements = elements;
  return values;
}

}  // namespace vprof
