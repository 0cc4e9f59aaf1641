// Which bytes of a storage a tensor covers.
#pragma once

#include <c10/util/SmallVector.h>

#include "compat/torch.h"

namespace vprof {

// Pins the address of a storage, so that it cannot be reused, but not its memory.
using WeakStorage = c10::weak_intrusive_ptr<c10::StorageImpl>;

inline WeakStorage no_storage() {
  return WeakStorage(c10::intrusive_ptr<c10::StorageImpl>());
}

inline WeakStorage weak_storage(const c10::TensorImpl& tensor) {
  return compat::storage_of(tensor).getWeakStorageImpl();
}

// The storage of a dense CPU or CUDA tensor. Null for those whose elements we cannot reach: sparse, nested,
// quantized, meta, symbolic, and wrappers such as DTensor and torch.func's.
inline c10::StorageImpl* plain_storage(const c10::TensorImpl& tensor) {
  using Key = c10::DispatchKey;
  const c10::DispatchKeySet keys = tensor.key_set();
  const bool dense =
      keys.has_all(c10::DispatchKeySet(Key::CPU)) || keys.has_all(c10::DispatchKeySet(Key::CUDA));
  if (!dense || compat::wraps_another(tensor) || keys.has(Key::ZeroTensor) ||
      !compat::has_plain_sizes(tensor)) {
    return nullptr;
  }
  return compat::storage_of(tensor).unsafeGetStorageImpl();
}

struct Span {
  int64_t begin = 0;
  int64_t end = 0;
};

struct TensorLayout {
  struct Dim {
    int64_t size;
    int64_t stride;
  };

  TensorLayout() = default;
  explicit TensorLayout(const c10::TensorImpl& tensor) { assign(tensor); }

  void assign(const c10::TensorImpl& tensor) {
    const auto sizes = tensor.sizes();
    const auto strides = tensor.strides();
    dims.resize_for_overwrite(sizes.size());
    for (size_t dim = 0; dim < sizes.size(); ++dim) {
      dims[dim] = {sizes[dim], strides[dim]};
    }
    offset = tensor.storage_offset();
    dtype = tensor.dtype();
  }

  int64_t elements() const;
  Span bytes() const;
  bool same_shape(const TensorLayout& other) const;

  // A tensor of our own over these elements, unknown to autograd. Undefined where the storage is too small.
  at::Tensor view(const c10::Storage& storage) const;

  caffe2::TypeMeta dtype;
  int64_t offset = 0;
  c10::SmallVector<Dim, 4> dims;
};

// Whether two layouts of one storage share a byte. Exact, but for patterns so irregular that the search gives
// up and says yes.
[[gnu::noinline]] bool overlaps(const TensorLayout& one, const TensorLayout& other);

}  // namespace vprof
