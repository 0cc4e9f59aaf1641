#include "core/tensor_layout.h"

#include <algorithm>
#include <cmath>
#include <numeric>

namespace vprof {
namespace {

// Can `target` be written as a sum of multiples of the steps, each within its count?
class OverlapSearch {
 public:
  void add(int64_t step, int64_t most) {
    if (step == 0 || most == 0) {
      return;
    }
    for (Term& term : terms_) {
      if (term.step == step) {
        term.most += most;
        return;
      }
    }
    terms_.push_back({step, most, 0});
  }

  bool reaches(int64_t target) {
    std::sort(terms_.begin(), terms_.end(), [](const Term& a, const Term& b) { return a.step < b.step; });
    int64_t reach = 0;
    for (Term& term : terms_) {
      term.reach_below = reach;
      reach += term.step * term.most;
    }
    return search(terms_.size(), target);
  }

 private:
  struct Term {
    int64_t step;
    int64_t most;
    int64_t reach_below;  // of all smaller steps together
  };

  bool search(size_t count, int64_t target) {
    if (count == 0) {
      return target == 0;
    }
    const Term& term = terms_[count - 1];
    for (int64_t times = std::min(term.most, target / term.step);
         times >= 0 && target - times * term.step <= term.reach_below; --times) {
      if (--tries_left_ < 0 || search(count - 1, target - times * term.step)) {
        return true;
      }
    }
    return false;
  }

  c10::SmallVector<Term, 10> terms_;
  int tries_left_ = 4096;
};

}  // namespace

int64_t TensorLayout::elements() const {
  int64_t count = 1;
  for (const Dim& dim : dims) {
    count *= dim.size;
  }
  return count;
}

Span TensorLayout::bytes() const {
  const auto item = static_cast<int64_t>(dtype.itemsize());
  int64_t last = offset;
  for (const Dim& dim : dims) {
    if (dim.size == 0) {
      return {offset * item, offset * item};
    }
    last += (dim.size - 1) * dim.stride;
  }
  return {offset * item, (last + 1) * item};
}

bool TensorLayout::same_shape(const TensorLayout& other) const {
  return dtype == other.dtype && std::ranges::equal(dims, other.dims, {}, &Dim::size, &Dim::size);
}

bool TensorLayout::congruent(const TensorLayout& other) const {
  auto alike = [](Dim one, Dim two) {
    return one.size == two.size && (one.size <= 1 || one.stride == two.stride);
  };
  return dtype == other.dtype && conjugate == other.conjugate && negative == other.negative &&
         std::ranges::equal(dims, other.dims, alike);
}

bool TensorLayout::covers(const TensorLayout& part) const {
  const TensorLayout own = *arranged_like(*this);
  int64_t dense_stride = 1;
  const bool has_no_gaps = std::all_of(own.dims.rbegin(), own.dims.rend(), [&](const Dim& dim) {
    return dim.stride == std::exchange(dense_stride, dense_stride * dim.size);
  });
  return has_no_gaps ? bytes().begin <= part.bytes().begin && part.bytes().end <= bytes().end
                     : own == part.arranged_like(part);
}

uint64_t TensorLayout::hash() const {
  const auto type = static_cast<uint64_t>(c10::typeMetaToScalarType(dtype));
  uint64_t hash = mix(mix(1, dims.size() << 16 | type << 2 | conjugate << 1 | negative), offset);
  for (const Dim& dim : dims) {
    hash = mix(mix(hash, dim.size), dim.stride);
  }
  return hash;
}

std::optional<TensorLayout> TensorLayout::arranged_like(const TensorLayout& pattern) const {
  if (!same_shape(pattern)) {
    return std::nullopt;
  }
  c10::SmallVector<size_t, 8> order;
  for (size_t dim = 0; dim < dims.size(); ++dim) {
    if (dims[dim].size == 0 || (dims[dim].size > 1 && pattern.dims[dim].stride != 0)) {
      order.push_back(dim);
    } else if (dims[dim].size > 1 && dims[dim].stride != 0) {
      return std::nullopt;
    }
  }
  std::ranges::stable_sort(order, std::greater(), [&](size_t dim) { return pattern.dims[dim].stride; });
  TensorLayout arranged = *this;
  arranged.dims.assign(std::max<size_t>(order.size(), 1), Dim{1, 1});
  std::ranges::transform(order, arranged.dims.begin(), [&](size_t dim) { return dims[dim]; });
  return arranged;
}

TensorLayout TensorLayout::at_start() const {
  TensorLayout moved = *this;
  moved.offset = 0;
  return moved;
}

TensorLayout TensorLayout::packed() const {
  std::vector<size_t> order(dims.size());
  std::iota(order.begin(), order.end(), 0);
  std::ranges::stable_sort(order, {}, [&](size_t dim) { return dims[dim].stride; });
  TensorLayout dense = at_start();
  int64_t stride = 1;
  for (const size_t index : order) {
    if (auto& dim = dense.dims[index]; dim.stride != 0) {
      dim.stride = std::exchange(stride, stride * dim.size);
    }
  }
  return dense.bytes().end < at_start().bytes().end ? dense : at_start();
}

TensorLayout TensorLayout::thinned(int64_t most, uint64_t turn) const {
  TensorLayout part = *arranged_like(*this);
  part.offset = 0;
  for (size_t dim = part.dims.size() - 1; dim > 0; --dim) {
    if (Dim& outer = part.dims[dim - 1], inner = part.dims[dim]; outer.stride == inner.size * inner.stride) {
      outer = {outer.size * inner.size, inner.stride};
      part.dims.erase(part.dims.begin() + dim);
    }
  }
  for (size_t index = 0; index < part.dims.size() && part.elements() > most; ++index) {
    // This dimension is thinned by its share of what is still too much, and the last by all of it.
    const double excess = static_cast<double>(part.elements()) / most;
    Dim& dim = part.dims[index];
    auto step = static_cast<int64_t>(std::ceil(std::pow(excess, 1.0 / (part.dims.size() - index))));
    // A step that shares no factor with the size meets every column of the matrices that were merged above.
    while (std::gcd(step, dim.size) != 1) {
      ++step;
    }
    const auto first = static_cast<int64_t>(turn % std::min(step, dim.size));
    part.offset += first * dim.stride;
    dim = {(dim.size - first + step - 1) / step, dim.stride * step};
  }
  return part;
}

at::Tensor TensorLayout::view(const c10::Storage& storage) const {
  if (storage.data() == nullptr || bytes().end > static_cast<int64_t>(storage.nbytes())) {
    return {};
  }
  const auto key = c10::computeDispatchKey(std::nullopt, c10::kStrided, storage.device());
  auto tensor =
      at::detail::make_tensor<c10::TensorImpl>(c10::Storage(storage), c10::DispatchKeySet(key), dtype);
  c10::SmallVector<int64_t, 8> sizes, strides;
  for (const Dim& dim : dims) {
    sizes.push_back(dim.size);
    strides.push_back(dim.stride);
  }
  tensor.unsafeGetTensorImpl()->set_sizes_and_strides(c10::IntArrayRef(sizes), c10::IntArrayRef(strides),
                                                      offset);
  tensor._set_conj(conjugate);
  tensor._set_neg(negative);
  return tensor;
}

bool overlaps(const TensorLayout& one, const TensorLayout& other) {
  const Span first = one.bytes(), second = other.bytes();
  if (std::max(first.begin, second.begin) >= std::min(first.end, second.end)) {
    return false;
  }
  // Count one layout up from its first byte and the other down from its last: they meet at a shared byte.
  OverlapSearch search;
  for (const TensorLayout* layout : {&one, &other}) {
    const auto item = static_cast<int64_t>(layout->dtype.itemsize());
    search.add(1, item - 1);
    for (const auto& dim : layout->dims) {
      search.add(dim.stride * item, dim.size - 1);
    }
  }
  return search.reaches(second.end - 1 - first.begin);
}

}  // namespace vprof
