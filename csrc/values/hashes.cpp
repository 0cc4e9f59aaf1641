// An element is one word, or several if it has more than four bytes. Each word is mixed with its position,
// so that a permutation shows, and the results are summed, so that the order of the work does not matter.
#include "values/hashes.h"

#include <ATen/ops/arange.h>
#include <ATen/ops/zeros.h>

namespace vprof {
namespace {

constexpr uint32_t kPositionFactor = 0x2545F491, kWordFactor = 0x5BD1E995;
// Without the shift, two changes of sign would cancel.
constexpr int kHashShift = 15;
// On a device, small slices would cost more in launches than in work.
constexpr int64_t kDeviceSliceElements = 1 << 21;

template <typename Word>
VPROF_INLINE inline uint32_t sum_words(const Word* words, int64_t count, uint32_t first) {
  auto mixed = [](Word word, uint32_t position) {
    const auto product = static_cast<int32_t>((static_cast<uint32_t>(word) ^ position) * kWordFactor);
    return static_cast<uint32_t>(product ^ (product >> kHashShift));
  };
  // Compilers vectorize a loop of fixed length even at -O2.
  constexpr int kBlock = 256;
  uint32_t sum = 0, position = first * kPositionFactor;
  for (; count >= kBlock; count -= kBlock, words += kBlock) {
    for (int index = 0; index < kBlock; ++index, position += kPositionFactor) {
      sum += mixed(words[index], position);
    }
  }
  for (; count > 0; --count, position += kPositionFactor) {
    sum += mixed(*words++, position);
  }
  return sum;
}

#ifdef __x86_64__
template <typename Word>
[[gnu::target("avx2")]] uint32_t sum_words_with_avx2(const Word* words, int64_t count, uint32_t first) {
  return sum_words(words, count, first);
}
#endif

template <typename Word>
uint32_t sum_on_host(const at::Tensor& words, uint32_t first) {
#ifdef __x86_64__
  if (__builtin_cpu_supports("avx2")) {
    return sum_words_with_avx2(words.const_data_ptr<Word>(), words.numel(), first);
  }
#endif
  return sum_words(words.const_data_ptr<Word>(), words.numel(), first);
}

at::Tensor sum_on_device(const at::Tensor& words, uint32_t first) {
  const at::Tensor mixed = at::arange(words.numel(), words.options().dtype(at::kInt));
  mixed.add_(static_cast<int32_t>(first)).mul_(static_cast<int32_t>(kPositionFactor));
  mixed.bitwise_xor_(words).mul_(static_cast<int32_t>(kWordFactor));
  return mixed.bitwise_xor_(mixed.bitwise_right_shift(kHashShift)).sum(at::kInt);
}

// Calls `visit` with contiguous runs of the tensor's words, and the position of each.
template <typename Visit>
void for_each_word_run(const at::Tensor& tensor, const Visit& visit) {
  const size_t size = tensor.element_size();
  uint32_t first = 0;
  auto add = [&](const at::Tensor& slice) {
    const at::Tensor flat = materialized(slice).as_strided({slice.numel()}, {1});
    const at::Tensor words = flat.view(size == 1 ? at::kChar : size == 2 ? at::kShort : at::kInt);
    visit(words, first);
    first += words.numel();
  };
  if (!tensor.is_contiguous() || is_foreign(tensor.storage())) {
    return for_each_slice(add, tensor);
  }
  for (int64_t at = 0; at < tensor.numel(); at += kDeviceSliceElements) {
    add(tensor.view(-1).slice(0, at, at + kDeviceSliceElements));
  }
}

}  // namespace

Hashes::Hashes(const std::vector<at::Tensor>& tensors) : sums_(tensors.size()) {
  std::unordered_map<c10::Device, at::Tensor> on_devices;
  for (size_t index = 0; index < tensors.size(); ++index) {
    const at::Tensor& tensor = tensors[index];
    if (!tensor.defined()) {
      continue;
    }
    const Unobserved unobserved(tensor.device());
    uint32_t sum = 0;
    try {
      for_each_word_run(tensor, [&](const at::Tensor& words, uint32_t first) {
        if (words.is_cpu()) {
          sum += words.element_size() == 4   ? sum_on_host<int32_t>(words, first)
                 : words.element_size() == 2 ? sum_on_host<int16_t>(words, first)
                                             : sum_on_host<int8_t>(words, first);
          return;
        }
        at::Tensor& sums = on_devices[words.device()];
        if (!sums.defined()) {
          sums = at::zeros({std::ssize(tensors)}, words.options().dtype(at::kInt));
        }
        sums[index].add_(sum_on_device(words, first));
      });
      sums_[index] = sum;
    } catch (const UnreadableMemory&) {
    }
  }
  for (const auto& [device, sums] : on_devices) {
    const Unobserved unobserved(device_ = device);
    downloads_.emplace_back(sums);
  }
}

bool Hashes::ready() const {
  return std::ranges::all_of(downloads_, &Download::ready);
}

std::vector<uint32_t> Hashes::wait() const {
  std::vector<const int32_t*> parts;
  for (const Download& download : downloads_) {
    parts.push_back(download.wait<int32_t>());
  }
  std::vector<uint32_t> hashes(sums_.size());
  for (size_t index = 0; index < hashes.size(); ++index) {
    uint32_t sum = sums_[index].value_or(0);
    for (const int32_t* part : parts) {
      sum += part[index];
    }
    hashes[index] = sums_[index] ? std::max(sum, 1u) : 0;
  }
  return hashes;
}

}  // namespace vprof
