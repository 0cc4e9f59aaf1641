// Copies of the parts of a save that writes have come near, from just before the first such write.
//
// The save is seen as rows along its outermost dimension in memory, and is copied in runs of rows, so a write
// to a few rows of a large buffer costs a copy of only those. Everything here needs an Unobserved, and
// throws where a piece has been evicted.
#pragma once

#include <map>

#include "values/copy.h"

namespace vprof {

struct Rows {
  int64_t begin = 0;
  int64_t end = INT64_MAX;
};

// A write by index or by mask. It sets to true, in a tensor of its target's shape, the elements that it
// writes.
using Selection = std::function<void(const at::Tensor&)>;

// Whether such a write to `target` reaches an element of `saved`, as a tensor on the device. Both layouts
// have one element size, and `span` is the bytes from the start of the first to the end of the last.
at::Tensor selects_any(const Selection& selection, const TensorLayout& target, const TensorLayout& saved,
                       Span span, c10::Device device);

class Snapshot {
 public:
  explicit Snapshot(const TensorLayout& saved) : saved_(saved) {}

  // The save's values as they now lie in `storage`, in the form that the methods below take as `now`.
  // Undefined where they cannot be matched with the saved ones.
  at::Tensor arrange(const TensorLayout& layout, const c10::Storage& storage) const;
  // At least those that share a byte with the span.
  static Rows rows_near(const at::Tensor& now, Span bytes);

  std::vector<Rows> missing(Rows rows) const;
  int64_t elements_held(Rows rows = {}) const;

  // Where the rows have more than `most` elements, it copies a part, and each turn chooses the next one.
  void copy(const at::Tensor& now, Rows rows, int64_t most, const Budget::Claim& claim);
  // See attribute_changes.
  bool attribute(const at::Tensor& now, Rows rows, uint8_t writer);
  // Gives each element that a write has changed its old value. `now` must be a copy of our own.
  void put_back(const at::Tensor& now);
  // With `rest_unchanged`, the rows that were not copied count towards the norm of the saved values.
  Pending<Difference> measure(const at::Tensor& now, bool rest_unchanged);

 private:
  struct Piece {
    int64_t rows, row_elements;
    std::shared_ptr<Copy> copy;
  };
  using Pieces = std::map<int64_t, Piece>;  // by first row

  // clang 14 cannot compile libstdc++'s subrange.
  struct PieceRange {
    Pieces::const_iterator first, last;

    auto begin() const { return first; }
    auto end() const { return last; }
  };

  PieceRange pieces_in(Rows rows) const;
  void for_each_part(
      const at::Tensor& now, Rows rows,
      const std::function<void(const at::Tensor&, const at::Tensor&, const at::Tensor&)>& visit);

  const TensorLayout saved_;
  Pieces pieces_;
};

}  // namespace vprof
