// Each replacement tests an atomic first, calls the original whatever happens, and lets only the original
// throw.
#include <torch/csrc/autograd/engine.h>

#include "hooks/hooks.h"
#include "hooks/slots.h"
#include "recorder/bumps.h"
#include "recorder/failures.h"
#include "recorder/nan.h"
#include "recorder/reads.h"
#include "recorder/writes.h"

namespace vprof {
namespace {

using torch::autograd::Engine;

// A replacement is a free function whose first parameter is `this`, which the Itanium ABI passes alike.
template <auto Replacement>
decltype(Replacement) original = nullptr;

template <auto Replacement>
Redirect redirect(std::string_view prefix, bool required = true) {
  return {prefix, reinterpret_cast<void*>(Replacement), reinterpret_cast<void**>(&original<Replacement>),
          required};
}

VPROF_HOT void construct_save(SavedVariable* self, const at::Tensor& tensor, bool is_output,
                              bool is_inplace_on_view) {
  if (!recording() || !tensor.defined()) {
    return original<construct_save>(self, tensor, is_output, is_inplace_on_view);
  }
  prefetch_for_save(*tensor.unsafeGetTensorImpl());
  original<construct_save>(self, tensor, is_output, is_inplace_on_view);
  shielded([&] { on_save(*self, *tensor.unsafeGetTensorImpl()); });
}

VPROF_HOT at::Tensor unpack_save(const SavedVariable* self, compat::NodePtr saved_for);

[[gnu::noinline]] at::Tensor unpack_and_check(const SavedVariable* self, compat::NodePtr& saved_for) {
  ThreadState& thread = this_thread();
  if (thread.depth > 0 && compat::listing != nullptr) {
    compat::listing->push_back(self);
    return {};
  }
  Save* save = save_of(*self);
  shielded([&] { before_read(thread, *self, save); });
  at::Tensor result = [&] {
    ScopedCount in_hook(thread.unpacking);
    return original<unpack_save>(self, std::move(saved_for));
  }();
  if (save != nullptr) {
    shielded([&] { after_read(thread, *self, *save, result); });
  }
  return result;
}

at::Tensor unpack_save(const SavedVariable* self, compat::NodePtr saved_for) {
  if (recording() && !compat::saved_nothing(*self)) {
    ThreadState& thread = this_thread();
    bool plain = false;
    shielded([&] { plain = thread.depth == 0 && note_plain_read(thread, *self, save_of(*self)); });
    if (!plain) [[unlikely]] {
      return unpack_and_check(self, saved_for);
    }
  }
  return original<unpack_save>(self, std::move(saved_for));
}

void register_hooks(SavedVariable* self, std::unique_ptr<torch::autograd::SavedVariableHooks>&& hooks) {
  on_late_hooks(*self);
  original<register_hooks>(self, std::move(hooks));
}

VPROF_HOT void release_save(SavedVariable* self) {
  on_release(*self);
  original<release_save>(self);
}

VPROF_HOT void bump_version(const at::Tensor& tensor) {
  if (!watching() || !tensor.defined()) {
    return original<bump_version>(tensor);
  }
  const c10::TensorImpl& impl = *tensor.unsafeGetTensorImpl();
  const uint32_t before = compat::version_of(impl);
  original<bump_version>(tensor);
  shielded([&] { on_bump(impl, before); });
}

void set_data(const at::TensorBase* self, const at::TensorBase& values) {
  if (g.links.load(std::memory_order_relaxed) == 0 || !self->defined() || !values.defined()) {
    return original<set_data>(self, values);
  }
  Write::assign_data(
      *self->unsafeGetTensorImpl(), [&] { original<set_data>(self, values); }, *values.unsafeGetTensorImpl());
}

template <c10::DeviceType Device>
void resize_storage(c10::StorageImpl* storage, size_t bytes) {
  if (watching() && bytes < storage->nbytes()) {
    shielded([&] { on_shrink(*storage, bytes); });
  }
  original<resize_storage<Device>>(storage, bytes);
}

// The parameters after the roots vary between releases.
template <typename Method>
struct Execute;

template <typename Result, typename... Rest>
struct Execute<Result (Engine::*)(const torch::autograd::edge_list&, Rest...)> {
  static Result call(Engine* self, const torch::autograd::edge_list& roots, Rest... rest) {
    std::shared_ptr<Pass> pass;
    if (recording()) {
      shielded([&] { pass = begin_pass(roots); });
    }
    if (!pass) {
      return original<call>(self, roots, rest...);
    }
    try {
      Result result = original<call>(self, roots, rest...);
      shielded([&] { end_pass(*pass, false); });
      return result;
    } catch (const std::exception&) {
      shielded([&] { end_pass(*pass, true); });
      throw;
    }
  }
};

template <typename Method>
struct Evaluate;

template <typename Task, typename... Rest>
struct Evaluate<void (Engine::*)(Task, Node*, Rest...)> {
  VPROF_HOT static void call(Engine* self, Task task, Node* node, Rest... rest) {
    if (!recording()) {
      return original<call>(self, task, node, rest...);
    }
    ThreadState& thread = this_thread();
    if (thread.own_pass == nullptr || thread.own_pass->first_root != first_root(*task)) [[unlikely]] {
      return run_for_another(thread, self, task, node, rest...);
    }
    run(thread, thread.own_pass, self, task, node, rest...);
  }

  [[gnu::noinline]] static void run_for_another(ThreadState& thread, Engine* self, Task task, Node* node,
                                                Rest... rest) {
    run(thread, borrow_pass(*task).get(), self, task, node, rest...);
  }

  static void run(ThreadState& thread, Pass* pass, Engine* self, Task task, Node* node, Rest... rest) {
    const NodeScope scope(thread, pass, *task, node);
    if (g.nan.load(std::memory_order_relaxed)) [[unlikely]] {
      shielded([&] { watch_for_nan(*node); });
    }
    try {
      original<call>(self, task, node, rest...);
    } catch (const std::exception& error) {
      shielded([&] { on_node_error(thread, *task, error); });
      throw;
    }
    if (&typeid(*node) == &compat::copy_slices_type && !thread.keep_graph && thread.pass) [[unlikely]] {
      shielded([&] { note_view_write_freed(thread); });
    }
  }
};

}  // namespace

void hook_autograd() {
  static auto& redirects = *new std::vector<Redirect>{
      redirect<construct_save>("_ZN5torch8autograd13SavedVariableC1ERKN2at6TensorEbb"),
      redirect<unpack_save>("_ZNK5torch8autograd13SavedVariable6unpackE"),
      redirect<register_hooks>("_ZN5torch8autograd13SavedVariable14register_hooksE"),
      redirect<release_save>("_ZN5torch8autograd13SavedVariable10reset_dataEv"),
      redirect<bump_version>("_ZN5torch8autograd4impl12bump_versionERKN2at6TensorE"),
      redirect<Execute<decltype(&Engine::execute)>::call>("_ZN5torch8autograd6Engine7executeE"),
      redirect<Evaluate<decltype(&Engine::evaluate_function)>::call>(
          "_ZN5torch8autograd6Engine17evaluate_functionE"),
      redirect<set_data>("_ZNK2at10TensorBase8set_dataERKS0_"),
      redirect<resize_storage<c10::kCPU>>("_ZN2at6native16resize_bytes_cpuEPN3c1011StorageImplEm"),
      redirect<resize_storage<c10::kCUDA>>("_ZN2at6native17resize_bytes_cudaEPN3c1011StorageImplEm", false),
  };
  patch_new_libraries(redirects);
  for (const Redirect& each : redirects) {
    if (each.required && each.symbol.empty()) {
      throw std::runtime_error("this build of torch has no relocation slot for " + std::string(each.prefix));
    }
  }
}

}  // namespace vprof
