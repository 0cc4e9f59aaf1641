#include <sys/uio.h>

#include <climits>

#include "values/own_kernels.h"

namespace vprof {
namespace {

// The kernel takes about as long for each run of bytes as it does to copy this many.
constexpr int64_t kBytesForARun = 1024;
constexpr int64_t kLongestSpan = 4 << 20;

// Calls `visit` with the address and the length of each run of the layout's bytes, in order, and with the
// place to fill, whose end it returns. Kept in the visitor, that place would be reloaded after each memcpy.
// `Item` is the size of an element, which lets the compiler turn that memcpy into one instruction.
template <size_t Item, typename Visit>
std::byte* for_each_run(std::span<const TensorLayout::Dim> dims, const std::byte* first, std::byte* to,
                        Visit visit) {
  const auto [size, stride] = dims.front();
  if (dims.size() > 1) {
    for (int64_t index = 0; index < size; ++index) {
      to = for_each_run<Item>(dims.subspan(1), first + index * stride * Item, to, visit);
    }
  } else if (stride == 1) {
    to = visit(first, size * Item, to);
  } else {
    for (int64_t index = 0; index < size; ++index) {
      to = visit(first + index * stride * Item, std::integral_constant<size_t, Item>(), to);
    }
  }
  return to;
}

template <size_t Item = 1, typename Visit>
std::byte* for_each_run(const TensorLayout& layout, const std::byte* first, std::byte* to, Visit visit) {
  if (layout.dtype.itemsize() == Item) {
    return for_each_run<Item>(layout.dims, first, to, visit);
  } else if constexpr (Item < 16) {
    return for_each_run<2 * Item>(layout, first, to, visit);
  }
  return to;
}

void copy_runs(const TensorLayout& layout, const std::byte* first, std::byte* to) {
  for_each_run(layout, first, to, [](const std::byte* from, auto length, std::byte* place) {
    std::memcpy(place, from, length);
    return place + length;
  });
}

// Returns the end of what it has filled.
std::byte* read_through_kernel(std::span<const iovec> runs, std::byte* to) {
  iovec into{to, 0};
  for (const iovec& run : runs) {
    into.iov_len += run.iov_len;
  }
  if (!std::cmp_equal(process_vm_readv(getpid(), &into, 1, runs.data(), runs.size(), 0), into.iov_len)) {
    throw UnreadableMemory();
  }
  return to + into.iov_len;
}

iovec run_of(const std::byte* first, size_t length) {
  return {const_cast<std::byte*>(first), length};
}

}  // namespace

void gather(const TensorLayout& layout, const c10::Storage& storage, std::byte* to) {
  const Span span = layout.bytes();
  const std::byte* first = static_cast<const std::byte*>(storage.data()) + span.begin;
  if (!is_foreign(storage)) {
    return copy_runs(layout, first, to);
  }
  const int64_t length = span.end - span.begin;
  const int64_t run_count =
      layout.elements() / (layout.dims.back().stride == 1 ? layout.dims.back().size : 1);
  if (run_count > 1 && length <= std::min(kLongestSpan, run_count * kBytesForARun)) {
    const std::unique_ptr<std::byte[]> whole(new std::byte[length]);
    read_through_kernel(std::array{run_of(first, length)}, whole.get());
    return copy_runs(layout, whole.get(), to);
  }
  std::vector<iovec> runs;
  to = for_each_run(layout, first, to, [&](const std::byte* from, size_t size, std::byte* place) {
    if (runs.size() == IOV_MAX) {
      place = read_through_kernel(std::exchange(runs, {}), place);
    }
    runs.push_back(run_of(from, size));
    return place;
  });
  read_through_kernel(runs, to);
}

at::Tensor readable(const at::Tensor& tensor) {
  if (!is_foreign(tensor.storage()) || tensor.numel() == 0) {
    return tensor;
  }
  if (!tensor.is_cpu()) {
    throw UnreadableMemory();
  }
  const TensorLayout layout(*(tensor.dim() == 0 ? tensor.unsqueeze(0) : tensor).unsafeGetTensorImpl());
  const at::Tensor copy = at::empty(tensor.sizes(), tensor.options());
  gather(layout, tensor.storage(), static_cast<std::byte*>(copy.mutable_data_ptr()));
  copy._set_conj(layout.conjugate);
  copy._set_neg(layout.negative);
  return copy;
}

}  // namespace vprof
