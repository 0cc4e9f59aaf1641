#include <ATen/ops/zeros.h>

#include "values/saved_values.h"

namespace vprof {
namespace {

// Rows are copied in blocks of about this many elements, since each piece costs a fixed time at every use.
constexpr int64_t kBlockElements = 4096;

}  // namespace

at::Tensor selects_any(const Selection& selection, const TensorLayout& target, const TensorLayout& saved,
                       Span span, c10::Device device) {
  const auto item = static_cast<int64_t>(target.dtype.itemsize());
  const at::Tensor mask =
      at::zeros({(span.end - span.begin) / item}, at::TensorOptions(device).dtype(at::kBool));
  auto part = [&](TensorLayout layout) {
    layout.dtype = mask.dtype();
    layout.conjugate = layout.negative = false;
    layout.offset -= span.begin / item;
    return layout.view(mask.storage());
  };
  selection(part(target));
  return part(*saved.arranged_like(saved)).any();
}

at::Tensor Snapshot::arrange(const TensorLayout& layout, const c10::Storage& storage) const {
  const auto arranged = layout.arranged_like(saved_);
  const bool moved_away = !pieces_.empty() && pieces_.begin()->second.copy->device != storage.device();
  return arranged && !moved_away ? arranged->view(storage) : at::Tensor();
}

Rows Snapshot::rows_near(const at::Tensor& now, Span bytes) {
  const int64_t count = now.size(0), stride = now.stride(0) * now.element_size();
  if (stride == 0 || now.numel() <= kBlockElements) {
    return {0, count};
  }
  const Span all = TensorLayout(*now.unsafeGetTensorImpl()).bytes();
  const int64_t first_row_end = all.end - (count - 1) * stride;
  const int64_t begin = bytes.begin < first_row_end ? 0 : (bytes.begin - first_row_end) / stride + 1;
  const int64_t end = (bytes.end - all.begin + stride - 1) / stride;
  const int64_t block = std::max<int64_t>(1, kBlockElements / (now.numel() / count));
  return {begin / block * block, std::min(count, (end + block - 1) / block * block)};
}

Snapshot::PieceRange Snapshot::pieces_in(Rows rows) const {
  auto first = pieces_.lower_bound(rows.begin);
  if (first != pieces_.begin() && std::prev(first)->first + std::prev(first)->second.rows > rows.begin) {
    --first;
  }
  return {first, pieces_.lower_bound(rows.end)};
}

std::vector<Rows> Snapshot::missing(Rows rows) const {
  std::vector<Rows> gaps;
  for (const auto& [first_row, piece] : pieces_in(rows)) {
    if (rows.begin < first_row) {
      gaps.push_back({rows.begin, first_row});
    }
    rows.begin = first_row + piece.rows;
  }
  if (rows.begin < rows.end) {
    gaps.push_back(rows);
  }
  return gaps;
}

int64_t Snapshot::elements_held(Rows rows) const {
  int64_t count = 0;
  for (const auto& [first_row, piece] : pieces_in(rows)) {
    count +=
        (std::min(first_row + piece.rows, rows.end) - std::max(first_row, rows.begin)) * piece.row_elements;
  }
  return count;
}

void Snapshot::copy(const at::Tensor& now, Rows rows, int64_t most, const Budget::Claim& claim) {
  const int64_t count = rows.end - rows.begin;
  const int64_t taken = std::clamp<int64_t>(most / (now.numel() / now.size(0)), 1, count);
  const int64_t first_row =
      std::min(rows.begin + claim.turn % ((count + taken - 1) / taken) * taken, rows.end - taken);
  at::Tensor part = now.narrow(0, first_row, taken);
  for (int64_t dim = 1; part.numel() > most; ++dim) {  // even one row is too much
    part = part.narrow(dim, 0, std::max<int64_t>(1, most / (part.numel() / part.size(dim))));
  }
  const auto copy =
      std::make_shared<Copy>(Use::Snapshot, TensorLayout(*part.unsafeGetTensorImpl()), part.storage());
  tracker.values().budget.add(copy, claim.priority);
  tracker.traces().count(&StatusSlot::copies, pieces_.empty());
  tracker.traces().count(&StatusSlot::copied_bytes, copy->bytes());
  pieces_.emplace(first_row, Piece{taken, part.numel() / taken, copy});
}

void Snapshot::for_each_part(
    const at::Tensor& now, Rows rows,
    const std::function<void(const at::Tensor&, const at::Tensor&, const at::Tensor&)>& visit) {
  for (const auto& [first_row, piece] : pieces_in(rows)) {
    const int64_t offset = now.storage_offset() + first_row * now.stride(0);
    const int64_t begin = std::max<int64_t>(0, rows.begin - first_row), end = rows.end - first_row;
    auto wanted = [&](const at::Tensor& whole) {
      return begin == 0 && end >= whole.size(0) ? whole : whole.slice(0, begin, end);
    };
    const bool is_held = piece.copy->read([&](const at::Tensor& values, const at::Tensor& writers) {
      for_each_slice(visit, wanted(now.as_strided(values.sizes(), now.strides(), offset)), wanted(values),
                     wanted(writers));
    });
    if (!is_held) {
      throw std::runtime_error("the copy has been evicted");
    }
  }
}

bool Snapshot::attribute(const at::Tensor& now, Rows rows, uint8_t writer) {
  bool may_differ = false;
  for_each_part(now, rows, [&](const at::Tensor& values, const at::Tensor& copy, const at::Tensor& writers) {
    may_differ |= attribute_changes(values, copy, writers, writer);
  });
  return may_differ;
}

void Snapshot::put_back(const at::Tensor& now) {
  for_each_part(now, {}, [](const at::Tensor& values, const at::Tensor& copy, const at::Tensor& writers) {
    values.copy_(copy.where(writers.ne(0), values));
  });
}

Pending<Difference> Snapshot::measure(const at::Tensor& now, bool rest_unchanged) {
  DifferenceSum sum(now.device(), now.scalar_type());
  for_each_part(now, {}, [&](const auto&... parts) { sum.add(parts...); });
  for (const Rows rows : rest_unchanged ? missing({0, now.size(0)}) : std::vector<Rows>()) {
    for_each_slice([&](const at::Tensor& slice) { sum.add_to_norm(slice); },
                   now.slice(0, rows.begin, rows.end));
  }
  return sum.result();
}

}  // namespace vprof
