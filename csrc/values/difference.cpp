#include <ATen/Dispatch.h>
#include <ATen/ops/full.h>
#include <ATen/ops/linalg_vector_norm.h>
#include <ATen/ops/scalar_tensor.h>
#include <ATen/ops/stack.h>

#include <cmath>

#include "values/difference.h"

namespace vprof {
namespace {

// The fast path for the CPU: one pass over the memory where the operators take eight.
template <typename T>
bool attribute_in_one_pass(const T* now, const T* copy, uint8_t* writers, int64_t count, uint8_t writer) {
  if (std::memcmp(now, copy, count * sizeof(T)) == 0) {
    std::memset(writers, 0, count);
    return false;
  }
  uint8_t any = 0;
  for (int64_t at = 0; at < count; ++at) {
    // Without a branch, so that the loop is vectorised.
    const bool both_nan = int{now[at] != now[at]} & int{copy[at] != copy[at]};
    const bool changed = int{now[at] != copy[at]} & int{!both_nan};
    any |= writers[at] = changed * (writers[at] ? writers[at] : writer);
  }
  return any != 0;
}

bool has_one_pass_loop(const at::Tensor& values) {
  const at::ScalarType type = values.scalar_type();
  return fast_paths() && values.is_cpu() &&
         (type == at::kFloat || type == at::kDouble || type == at::kHalf || type == at::kBFloat16);
}

template <typename T>
std::array<double, 4> sizes_in(const at::Tensor& downloaded) {
  const T* sizes = downloaded.const_data_ptr<T>();
  return {sizes[0], sizes[1], sizes[2], sizes[3]};
}

}  // namespace

at::Tensor differs(const at::Tensor& now, const at::Tensor& copy) {
  at::Tensor unequal = now.ne(copy);
  return at::isIntegralType(now.scalar_type(), true)
             ? unequal
             : unequal.logical_and_(now.eq(now).logical_or_(copy.eq(copy)));
}

bool attribute_changes(const at::Tensor& now, const at::Tensor& copy, const at::Tensor& writers,
                       uint8_t writer) {
  if (has_one_pass_loop(now)) {
    return AT_DISPATCH_FLOATING_TYPES_AND2(at::kHalf, at::kBFloat16, now.scalar_type(), "vprof", [&] {
      return attribute_in_one_pass(materialized(now).const_data_ptr<scalar_t>(),
                                   copy.const_data_ptr<scalar_t>(), writers.mutable_data_ptr<uint8_t>(),
                                   now.numel(), writer);
    });
  }
  const at::Tensor changed = differs(now, copy);
  writers.masked_fill_(writers.eq(0), writer).mul_(changed);
  return !now.is_cpu() || changed.any().item<bool>();
}

Pending<bool> any_differs(const at::Tensor& now, const at::Tensor& copy) {
  const Unobserved unobserved(now.device());
  compat::use_on_current_stream(copy.storage());
  const TensorLayout pattern(*now.unsafeGetTensorImpl()), other(*copy.unsafeGetTensorImpl());
  // Either may repeat elements that the other does not, once `p.data = new` has moved a save.
  const auto alike = other.arranged_like(pattern);
  const at::Tensor one = alike ? arranged(now, pattern) : now;
  const at::Tensor two = alike ? alike->view(copy.storage()) : copy;
  // On a device, slices would cost more in launches than they save in memory.
  if (!now.is_cpu()) {
    return download_flag(differs(readable(one), readable(two)).any());
  }
  bool any = false;
  for_each_slice([&](const auto&... slices) { any = any || differs(slices...).any().template item<bool>(); },
                 one, two);
  return {all_ready(), [any] { return any; }};
}

// Some accelerators have no float64, so there it is used only for values that have it already.
DifferenceSum::DifferenceSum(c10::Device device, at::ScalarType type)
    : real_(device.is_cpu() || type == at::kDouble || type == at::kComplexDouble ? at::kDouble : at::kFloat) {
  const auto options = at::TensorOptions(device);
  changed_ = at::scalar_tensor(0, options.dtype(at::kLong));
  first_writer_ = at::scalar_tensor(kUnknownWriter, options.dtype(at::kByte));
  largest_ = magnitude_ = change_norm_ = saved_norm_ = at::scalar_tensor(0, options.dtype(real_));
}

// In a type in which a difference neither wraps round nor overflows.
at::Tensor DifferenceSum::widened(const at::Tensor& values) const {
  return values.to(values.is_complex()          ? c10::toComplexType(real_)
                   : values.is_floating_point() ? real_
                                                : at::kLong);
}

// Values that are not finite, such as a mask's -inf, count as 0.
at::Tensor DifferenceSum::add_to_norm(const at::Tensor& values) {
  at::Tensor sizes = widened(values).abs().to(real_).nan_to_num_(0, 0, 0);
  saved_norm_ = saved_norm_.hypot(at::linalg_vector_norm(sizes));
  return sizes;
}

void DifferenceSum::add(const at::Tensor& now, const at::Tensor& copy, const at::Tensor& writers) {
  const at::Tensor same = differs(now, copy).logical_and_(writers).logical_not_();
  changed_ = changed_.add(same.logical_not().sum());
  first_writer_ = first_writer_.minimum(writers.masked_fill(same, kUnknownWriter).min());
  magnitude_ = magnitude_.maximum(add_to_norm(copy).masked_fill_(same, 0).max());
  const at::Tensor change = widened(now).sub(widened(copy)).abs().to(real_).masked_fill_(same, 0);
  largest_ = largest_.maximum(change.max());
  change_norm_ = change_norm_.hypot(at::linalg_vector_norm(change));
}

void DifferenceSum::add_all(const at::Tensor& now, const at::Tensor& copy) {
  for_each_slice(
      [&](const at::Tensor& one, const at::Tensor& other) {
        add(one, other, at::full(one.sizes(), kUnknownWriter, one.options().dtype(at::kByte)));
      },
      now, copy);
}

Pending<Difference> DifferenceSum::result() const {
  const auto sent = std::make_shared<Download>(at::stack({changed_, first_writer_.to(at::kLong)}));
  // The sizes follow the counts in the stream.
  auto interpret = [sent](const at::Tensor& sizes) -> Difference {
    const auto [largest, magnitude, change_norm, saved_norm] =
        sizes.scalar_type() == at::kDouble ? sizes_in<double>(sizes) : sizes_in<float>(sizes);
    const int64_t* counts = sent->wait<int64_t>();
    // A number that became a NaN has changed without bound.
    auto size = [](double value) { return std::isnan(value) ? INFINITY : value; };
    return {{.state = counts[0] != 0 ? ValuesState::Changed : ValuesState::Equal,
             .changed = counts[0],
             .largest = size(largest),
             .relative = counts[0] == 0           ? 0
                         : std::isinf(saved_norm) ? -1
                                                  : size(change_norm / saved_norm),
             .magnitude = magnitude},
            static_cast<uint8_t>(counts[1])};
  };
  return download<Difference>(at::stack({largest_, magnitude_, change_norm_, saved_norm_}), interpret);
}

Pending<Difference> difference_of(const at::Tensor& now, const at::Tensor& copy) {
  DifferenceSum sum(now.device(), now.scalar_type());
  sum.add_all(now, copy);
  return sum.result();
}

Pending<Difference> difference_on_host(const at::Tensor& now, const at::Tensor& copy) {
  return download<Difference>(at::stack({now, copy}), [](const at::Tensor& both) -> Difference {
    const auto* bytes = static_cast<const char*>(both.const_data_ptr());
    if (std::memcmp(bytes, bytes + both.nbytes() / 2, both.nbytes() / 2) == 0) {
      return {{.state = ValuesState::Equal, .changed = 0, .largest = 0, .relative = 0, .magnitude = 0}};
    }
    const Unobserved unobserved(at::kCPU);
    return difference_of(both[0], both[1]).wait();
  });
}

}  // namespace vprof
