// Kernels at BackendSelect, a key that is on in every thread and for every backend.
#include <ATen/core/Tensor.h>  // first, since the headers of operators do not declare all that they use
#include <ATen/ops/add_ops.h>
#include <ATen/ops/addcdiv_ops.h>
#include <ATen/ops/addcmul_ops.h>
#include <ATen/ops/addmm_ops.h>
#include <ATen/ops/as_strided_ops.h>
#include <ATen/ops/bernoulli_ops.h>
#include <ATen/ops/bmm_ops.h>
#include <ATen/ops/copy_ops.h>
#include <ATen/ops/div_ops.h>
#include <ATen/ops/fill_ops.h>
#include <ATen/ops/lerp_ops.h>
#include <ATen/ops/mm_ops.h>
#include <ATen/ops/mul_ops.h>
#include <ATen/ops/relu_ops.h>
#include <ATen/ops/resize_ops.h>
#include <ATen/ops/sigmoid_ops.h>
#include <ATen/ops/squeeze_ops.h>
#include <ATen/ops/sub_ops.h>
#include <ATen/ops/sum_ops.h>
#include <ATen/ops/tanh_ops.h>
#include <ATen/ops/transpose_ops.h>
#include <ATen/ops/unsqueeze_ops.h>
#include <ATen/ops/zero_ops.h>
#include <torch/library.h>

#include "core/python_calls.h"
#include "hooks/hooks.h"
#include "hooks/writers.h"

namespace vprof {
namespace {

constexpr c10::DispatchKeySet kBelowUs(c10::DispatchKeySet::FULL_AFTER, c10::DispatchKey::BackendSelect);

// A forked child records nothing, until a collective shows it to be a rank of its own.
void wake_forked_rank() {
  if (this_thread().depth == 0 && tracker.may_become_rank.exchange(false)) {
    if (python_calls::Gil gil; gil) {
      python_calls::call("resume_in_rank", py::tuple());
    }
  }
}

class BoxedKernel final : public c10::OperatorKernel {
 public:
  explicit BoxedKernel(const std::atomic<Writer*>& writer) : writer_(writer) {}

  void operator()(const c10::OperatorHandle& handle, c10::DispatchKeySet keys, torch::jit::Stack* stack) {
    Writer* writer = writer_.load(std::memory_order_acquire);
    if (writer != nullptr && writer->op.collective && tracker.may_become_rank.load(std::memory_order_relaxed))
        [[unlikely]] {
      shielded(wake_forked_rank);
    }
    // Also between recordings, or the ranks' counts would part.
    if (writer != nullptr && writer->group) [[unlikely]] {
      const auto& group = torch::jit::peek(*stack, *writer->group, handle.schema().arguments().size());
      shielded([&] { tracker.values().replicas.note_collective(compat::group_address(group)); });
    }
    // A write that is nested in another belongs to the outer one.
    if (writer == nullptr || !following_saves() || this_thread().depth > 0) {
      return handle.redispatchBoxed(keys & kBelowUs, stack);
    }
    ThreadState& thread = this_thread();
    std::vector<at::Tensor> held;
    Write write(thread, writer->op);
    shielded([&] {
      writer->add_targets(write, torch::jit::last(*stack, handle.schema().arguments().size()), held);
    });
    try {
      write.run([&] { handle.redispatchBoxed(keys & kBelowUs, stack); });
    } catch (const std::exception& error) {
      shielded([&] {
        std::vector<at::Tensor> arguments;  // those that still exist
        for (const c10::IValue& each :
             torch::jit::last(*stack, std::min(stack->size(), handle.schema().arguments().size()))) {
          compat::for_each_tensor(each, [&](const at::Tensor& tensor) { arguments.push_back(tensor); });
        }
        tracker.checks().on_refused_operator(writer->op, held, arguments, error);
      });
      throw;
    }
  }

 private:
  const std::atomic<Writer*>& writer_;
};

template <typename Argument>
const at::Tensor* as_tensor(const Argument& argument) {
  if constexpr (std::is_same_v<Argument, at::Tensor>) {
    return &argument;
  } else {
    return nullptr;
  }
}

VPROF_RARE void on_kernel_error(Op& op, const at::Tensor& target,
                                std::initializer_list<const at::Tensor*> arguments,
                                const std::exception& error) {
  shielded([&] {
    std::vector<at::Tensor> tensors;
    for (const at::Tensor* each : arguments) {
      if (each && each->defined()) {
        tensors.push_back(*each);
      }
    }
    tracker.checks().on_refused_operator(op, {target}, tensors, error);
  });
}

// For the hottest operators, since boxing alone costs 5% of a dispatch-bound step. Each writes one tensor:
// its last argument if that is `out`, else its first.
template <typename Operator, typename Schema = typename Operator::schema>
struct UnboxedKernel;

template <typename Operator, typename Result, typename... Arguments>
struct UnboxedKernel<Operator, Result(Arguments...)> {
  static inline Op* op = nullptr;

  static const at::Tensor& target(Arguments... arguments) {
    constexpr size_t kLast = sizeof...(Arguments) - 1;
    constexpr bool kIsOut =
        std::is_same_v<std::tuple_element_t<kLast, std::tuple<Arguments...>>, at::Tensor&>;
    return std::get<kIsOut ? kLast : 0>(std::forward_as_tuple(arguments...));
  }

  VPROF_RARE static Result call_with_write(c10::DispatchKeySet keys, Arguments... arguments) {
    ThreadState& thread = this_thread();
    Write write(thread, *op);
    shielded([&] { write.add(*target(arguments...).unsafeGetTensorImpl()); });
    return write.run(
        [&]() -> Result { return Operator::redispatch(keys, std::forward<Arguments>(arguments)...); });
  }

  VPROF_INLINE static Result call(c10::DispatchKeySet keys, Arguments... arguments) try {
    keys = keys & kBelowUs;
    ThreadState* thread = following_saves() ? &this_thread() : nullptr;
    if (thread == nullptr || thread->depth > 0) {
      return Operator::redispatch(keys, std::forward<Arguments>(arguments)...);
    }
    const c10::TensorImpl& tensor = *target(arguments...).unsafeGetTensorImpl();
    if (!is_plain_write(*op, tensor)) [[unlikely]] {
      return call_with_write(keys, std::forward<Arguments>(arguments)...);
    }
    const uint32_t version = compat::version_of(tensor);
    tracker.origins().names.prefetch(tensor);
    Result result = [&]() -> Result {
      ScopedCount nested(thread->depth);
      return Operator::redispatch(keys, std::forward<Arguments>(arguments)...);
    }();
    finish_plain_write(*thread, *op, tensor, version);
    return result;
  } catch (const std::exception& error) {
    on_kernel_error(*op, target(arguments...), {as_tensor(arguments)...}, error);
    throw;
  }

  static std::optional<torch::CppFunction> make_for(const c10::OperatorName& name, Op& described) {
    if (name.name != Operator::name || name.overload_name != Operator::overload_name) {
      return std::nullopt;
    }
    op = &described;
    return torch::CppFunction(TORCH_FN(call));
  }
};

template <typename... Operators>
torch::CppFunction choose_kernel(const c10::OperatorName& name, const std::atomic<Writer*>& writer, Op& op) {
  for (auto make : {&UnboxedKernel<Operators>::make_for...}) {
    if (auto kernel = fast_paths() ? make(name, op) : std::nullopt) {
      return std::move(*kernel);
    }
  }
  return torch::CppFunction::makeFromBoxedFunctor(std::make_unique<BoxedKernel>(writer));
}

torch::CppFunction kernel_for(const c10::OperatorName& name, const std::atomic<Writer*>& writer, Op& op) {
  using namespace at::_ops;
  return choose_kernel<add__Tensor, add__Scalar, sub__Tensor, mul__Tensor, mul__Scalar, div__Tensor,
                       div__Scalar, addcmul_, addcdiv_, lerp__Scalar, copy_, fill__Scalar, zero_,
                       bernoulli__float, relu_, sigmoid_, tanh_, resize_, as_strided_, squeeze__dim,
                       unsqueeze_, transpose_, addmm_, addmm_out, mm_out, bmm_out, mul_out, div_out, add_out,
                       sum_IntList_out>(name, writer, op);
}

// Libraries define operators at any time, and may define one again with another schema. The dispatcher tells
// of that while it holds its own mutex, under which no kernel can be registered. So the listener only
// describes the operator, and its kernel follows at the interpreter's next pause or at the next new site.
class Registry final : public c10::OpRegistrationListener {
 public:
  void onOperatorRegistered(const c10::OperatorHandle& handle) override {
    shielded([&] { note(handle.operator_name(), Writer::describe(handle)); });
  }
  void onOperatorDeregistered(const c10::OperatorHandle& handle) override {
    shielded([&] { note(handle.operator_name(), nullptr); });
  }

  // Needs the GIL, which guards the entries' kernels.
  void update_kernels() {
    std::unique_lock lock(mutex_);
    const auto changed = std::exchange(changed_, {});
    lock.unlock();
    auto& dispatcher = c10::Dispatcher::singleton();
    for (auto* pair : changed) {
      auto& [name, entry] = *pair;
      const auto handle = dispatcher.findSchema(name);
      Writer* writer = entry.writer;
      if (writer == nullptr) {
        entry.kernel.reset();
      } else if (handle && !handle->hasKernelForDispatchKey(c10::DispatchKey::BackendSelect)) {
        entry.kernel =
            std::make_unique<torch::Library>(torch::Library::IMPL, std::string(*name.getNamespace()),
                                             c10::DispatchKey::BackendSelect, __FILE__, __LINE__);
        entry.kernel->impl(c10::toString(name).c_str(), kernel_for(name, entry.writer, writer->op));
      }
    }
  }

 private:
  struct Entry {
    std::atomic<Writer*> writer{nullptr};
    std::unique_ptr<torch::Library> kernel;
  };
  using Entries = std::unordered_map<c10::OperatorName, Entry>;

  void note(const c10::OperatorName& name, Writer* writer) {
    std::lock_guard lock(mutex_);
    if (writer == nullptr && !entries_.contains(name)) {
      return;
    }
    auto& entry = *entries_.try_emplace(name).first;
    entry.second.writer = writer;
    changed_.push_back(&entry);
    // Libraries are also unloaded after the interpreter has gone.
    if (writer != nullptr && !std::exchange(is_scheduled_, true) && Py_IsInitialized()) {
      is_scheduled_ = Py_AddPendingCall(&at_pause, this) == 0;
    }
  }

  static int at_pause(void* self) {
    auto& registry = *static_cast<Registry*>(self);
    {
      std::lock_guard lock(registry.mutex_);
      registry.is_scheduled_ = false;
    }
    shielded([&] { registry.update_kernels(); });
    return 0;
  }

  std::mutex mutex_;  // taken after the dispatcher's
  Entries entries_;   // never erased, since a kernel may be running
  std::vector<Entries::value_type*> changed_;
  bool is_scheduled_ = false;
};

}  // namespace

void hook_dispatcher() {
  static Registry* registry = nullptr;
  if (registry == nullptr) {
    std::unique_ptr<c10::OpRegistrationListener> listener(registry = new Registry);
    new auto(c10::Dispatcher::singleton().addRegistrationListener(std::move(listener)));
  }
  registry->update_kernels();
}

}  // namespace vprof
