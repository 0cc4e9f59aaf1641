// How the recorder reads values and runs operators of its own.
//
// Memory that torch does not own, such as that of `from_numpy`, `frombuffer` or a mapping, can be closed
// under a live save, and the program runs well if backward needs only the shape. So we read it through the
// kernel, which returns an error where a load would fault. A device's memory has no such call, and is not
// read.
#pragma once

#include <ATen/ops/empty.h>
#include <ATen/record_function.h>

#include <mutex>
#include <optional>

#include "compat/device.h"
#include "core/tensor_layout.h"
#include "core/tracker.h"

namespace vprof {

// A slice of another storage has that one's allocator, but no memory of its own.
inline bool is_foreign(const c10::Storage& storage) {
  return storage.allocator() == nullptr ||
         (!storage.resizable() && storage.data_ptr().get_context() != storage.data());
}

struct UnreadableMemory : std::runtime_error {
  UnreadableMemory() : std::runtime_error("memory that torch does not own cannot be read") {}
};

// Copies the bytes of these elements of a storage on the host, in the order of their indices. The layout has
// at least one dimension. Throws UnreadableMemory.
void gather(const TensorLayout& layout, const c10::Storage& storage, std::byte* to);

// The tensor itself, or a copy where its memory is foreign. Needs an Unobserved. Throws UnreadableMemory.
at::Tensor readable(const at::Tensor& tensor);

// Hides our operators from autograd, autocast, subclasses, dispatch modes, torch.func, the profiler and our
// own hooks.
class Unobserved {
 public:
  explicit Unobserved(c10::Device device)
      : inside_(this_thread().depth),
        keys_(c10::DispatchKeySet(c10::DispatchKey::BackendSelect),
              c10::autograd_dispatch_keyset_with_ADInplaceOrView | c10::autocast_dispatch_keyset |
                  c10::python_ks),
        device_(device) {
    Locked::check_not_held();
  }

 private:
  ScopedCount inside_;
  c10::impl::ForceDispatchKeyGuard keys_;
  at::DisableRecordFunctionGuard no_profiler_;
  compat::DeviceScope device_;
};

// Our temporaries take several times the size of what they are computed from, so large tensors are worked on
// in slices of at most this many elements.
constexpr int64_t kSliceElements = 1 << 17;

// Calls `visit` on matching slices of tensors that have one shape. Throws UnreadableMemory.
template <typename Visit, typename... Others>
void for_each_slice(const Visit& visit, const at::Tensor& first, const Others&... others) {
  if (first.numel() <= kSliceElements) {
    return visit(readable(first), readable(others)...);
  }
  int64_t dim = 0;
  while (first.size(dim) == 1) {
    ++dim;
  }
  const int64_t size = first.size(dim), step = std::max<int64_t>(1, kSliceElements / (first.numel() / size));
  for (int64_t at = 0; at < size; at += step) {
    for_each_slice(visit, first.slice(dim, at, at + step), others.slice(dim, at, at + step)...);
  }
}

// See TensorLayout::arranged_like. Throws where that gives nothing.
inline at::Tensor arranged(const at::Tensor& tensor, const TensorLayout& pattern) {
  return TensorLayout(*tensor.unsafeGetTensorImpl()).arranged_like(pattern).value().view(tensor.storage());
}

// The values as plain contiguous memory.
inline at::Tensor materialized(const at::Tensor& slice) {
  return slice.resolve_conj().resolve_neg().contiguous();
}

// A small result on its way to the host. Nothing waits for the device unless asked to.
class Download {
 public:
  explicit Download(const at::Tensor& result) : host_(result), arrived_(result.device()) {
    if (!result.is_cpu()) {
      host_ = at::empty(result.sizes(), result.options().device(at::kCPU).pinned_memory(true));
      host_.copy_(result, /*non_blocking=*/true);
      arrived_.record();
    }
  }

  bool ready() const { return arrived_.has_passed(); }

  template <typename T>
  const T* wait() const {
    arrived_.wait();
    return host_.const_data_ptr<T>();
  }
  const at::Tensor& values() const {
    arrived_.wait();
    return host_;
  }

 private:
  at::Tensor host_;
  compat::DeviceEvent arrived_;
};

// An answer that a device may still be computing. Its copies share it, on any thread. An empty one is for a
// question that was not put: it is ready, and answers T().
template <typename T>
class Pending {
 public:
  Pending() = default;
  // `compute` runs once, and waits for no device after `ready` has returned true.
  Pending(std::function<bool()> ready, std::function<T()> compute)
      : state_(new State{std::move(ready), std::move(compute)}) {}

  explicit operator bool() const { return state_ != nullptr; }
  bool ready() const { return !state_ || state_->ready(); }
  T wait() const {
    if (!state_) {
      return T();
    }
    // Not std::call_once: a device's error throws, and on some platforms the next call would then hang.
    const std::lock_guard lock(state_->mutex);
    return state_->answer ? *state_->answer : state_->answer.emplace(state_->compute());
  }

 private:
  struct State {
    std::function<bool()> ready;
    std::function<T()> compute;
    std::mutex mutex = {};  // held while `compute` runs, which waits only for answers older than this one
    std::optional<T> answer = {};
  };

  std::shared_ptr<State> state_;
};

template <typename... Answers>
std::function<bool()> all_ready(const Answers&... answers) {
  return [=] { return (answers.ready() && ...); };
}

// What `interpret` makes of a small result once that is on the host. Empty where the result is undefined.
template <typename T>
Pending<T> download(const at::Tensor& result, std::function<T(const at::Tensor&)> interpret) {
  if (!result.defined()) {
    return {};
  }
  const auto sent = std::make_shared<Download>(result);
  return {[=] { return sent->ready(); }, [=] { return interpret(sent->values()); }};
}

inline Pending<bool> download_flag(const at::Tensor& flag) {
  return download<bool>(flag, [](const at::Tensor& value) { return *value.const_data_ptr<bool>(); });
}

}  // namespace vprof
