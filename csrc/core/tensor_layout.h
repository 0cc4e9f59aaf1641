// Which bytes of a storage a tensor covers.
#pragma once

#include <c10/util/SmallVector.h>

#include "compat/attributes.h"
#include "compat/device.h"
#include "compat/torch.h"
#include "core/weak_storage.h"
#include "trace/trace.h"

namespace vprof {

// The storage of a dense tensor. Null for those whose elements we cannot reach: sparse, nested, quantized,
// meta, lazy, symbolic, and wrappers such as DTensor and torch.func's.
inline c10::StorageImpl* plain_storage(const c10::TensorImpl& tensor) {
  using Key = c10::DispatchKey;
  constexpr c10::DispatchKeySet kDense(Key::Dense), kBackends = compat::kPlainBackends;
  constexpr c10::DispatchKeySet kHollow = compat::kWrapperKeys | c10::DispatchKeySet(Key::ZeroTensor);
  const uint64_t dense = compat::bits_of(kDense), hollow = compat::bits_of(kHollow),
                 backends = compat::bits_of(kBackends) ^ dense;
  const uint64_t keys = compat::bits_of(tensor.key_set());
  if ((keys & (dense | hollow)) != dense || !(keys & backends) || !compat::has_plain_strides(tensor))
      [[unlikely]] {
    return nullptr;
  }
  return compat::storage_of(tensor).unsafeGetStorageImpl();
}

// Asks for the stream only where the tensor is real: a fake one's device may not exist.
inline DeviceStream device_stream_of(const c10::TensorImpl& tensor, const c10::StorageImpl* plain) {
  if (plain == nullptr) [[unlikely]] {
    return {compat::device_of(tensor).value_or(c10::kCPU), 0};
  }
  if (const c10::Device device = plain->device(); !device.is_cpu()) [[unlikely]] {
    return {device, compat::current_stream(device).id()};
  }
  return {};
}

struct Span {
  int64_t begin = 0;
  int64_t end = 0;
};

struct TensorLayout {
  struct Dim {
    int64_t size;
    int64_t stride;

    bool operator==(const Dim&) const = default;
  };

  TensorLayout() = default;
  explicit TensorLayout(const c10::TensorImpl& tensor) { assign(tensor); }

  // Needs a plain storage.
  void assign(const c10::TensorImpl& tensor) {
    const auto& shape = compat::sizes_and_strides_of(tensor);
    const int64_t *sizes = shape.sizes_data(), *strides = shape.strides_data();
    if (shape.size() > dims.capacity()) [[unlikely]] {
      make_room(shape.size());
    }
    dims.set_size(shape.size());
    for (Dim& dim : dims) {
      dim = {*sizes++, *strides++};
    }
    offset = compat::offset_of(tensor);
    dtype = tensor.dtype();
    conjugate = tensor.is_conj();
    negative = tensor.is_neg();
  }

  VPROF_RARE void make_room(size_t count) { dims.reserve(count); }

  int64_t elements() const;
  Span bytes() const;
  bool same_shape(const TensorLayout& other) const;
  // Whether the two differ in nothing but where they begin.
  bool congruent(const TensorLayout& other) const;
  // Whether every byte of `part`, in the same storage, is surely one of these.
  bool covers(const TensorLayout& part) const;
  bool operator==(const TensorLayout&) const = default;
  uint64_t hash() const;

  // These elements with the dimensions in the order in which `pattern`, a layout of the same shape, lies in
  // memory, and without those that the pattern only repeats. Nothing where this layout does not repeat them
  // too.
  std::optional<TensorLayout> arranged_like(const TensorLayout& pattern) const;

  // For a copy in new memory: with the same strides, or without gaps, since each column of a buffer would
  // otherwise take as much as the buffer.
  TensorLayout at_start() const;
  TensorLayout packed() const;

  // A part of these elements, at most about `most`, that is spread evenly over them. Its offset counts from
  // this layout's. Each `turn` chooses another such part.
  TensorLayout thinned(int64_t most, uint64_t turn) const;

  // A tensor of our own over these elements, unknown to autograd. Undefined where the storage is too small.
  at::Tensor view(const c10::Storage& storage) const;

  caffe2::TypeMeta dtype;
  bool conjugate = false;  // the values are the conjugates of what the memory holds
  bool negative = false;
  int64_t offset = 0;
  c10::SmallVector<Dim, 4> dims;
};

// Whether two layouts of one storage share a byte. Exact, but for patterns so irregular that the search gives
// up and says yes.
[[gnu::noinline]] bool overlaps(const TensorLayout& one, const TensorLayout& other);

}  // namespace vprof
