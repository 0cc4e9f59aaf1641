// Replacements for autograd's functions that save, read and bump tensors, or refuse a write. Each first tests
// whether there is anything to record, and always calls the original. Only the original may throw, so all of
// our work runs inside shielded().

#include <dlfcn.h>

#include "compat/symbols.h"

#include "events/on_repair.h"
#include "events/on_write.h"
#include "hooks/hooks.h"

namespace vprof {
namespace {

VPROF_HOT void construct_save(SavedVariable* self, const at::Tensor& tensor, bool is_output,
                              bool is_inplace_on_view);

VPROF_RARE void construct_inference_save(SavedVariable* self, const at::Tensor& tensor, bool is_output,
                                         bool is_inplace_on_view) try {
  original<construct_save>(self, tensor, is_output, is_inplace_on_view);
} catch (const std::exception& error) {
  shielded([&] { tracker.checks().on_refused_inference(tensor, error); });
  throw;
}

void construct_save(SavedVariable* self, const at::Tensor& tensor, bool is_output, bool is_inplace_on_view) {
  if (!recording() || !tensor.defined()) {
    return original<construct_save>(self, tensor, is_output, is_inplace_on_view);
  }
  tracker.saves().prefetch(*tensor.unsafeGetTensorImpl());
  tracker.origins().names.prefetch(*tensor.unsafeGetTensorImpl());
  if (compat::counter_of(*tensor.unsafeGetTensorImpl()) == nullptr) [[unlikely]] {
    return construct_inference_save(self, tensor, is_output, is_inplace_on_view);
  }
  // Each recomputation of a checkpoint ends in an exception, and to catch it would unwind the stack twice.
  auto if_refused = c10::make_scope_exit([&] { shielded([&] { on_refused_save(tensor); }); });
  original<construct_save>(self, tensor, is_output, is_inplace_on_view);
  if_refused.release();
  shielded([&] { on_save(*self, tensor, is_output); });
}

VPROF_HOT at::Tensor unpack_save(const SavedVariable* self, compat::NodePtr saved_for);

[[gnu::noinline]] at::Tensor unpack_and_check(const SavedVariable* self, compat::NodePtr& saved_for) {
  ThreadState& thread = this_thread();
  if (thread.depth > 0 && compat::listing != nullptr) {
    compat::listing->push_back(self);
    return {};
  }
  if (thread.experiment != nullptr && thread.experiment->is_replaying()) {
    return thread.experiment->substitute(*self);
  }
  Save* save = tracker.saves().save_of(*self);
  const bool may_add_hook = thread.experiment != nullptr && thread.node->post_hooks().empty();
  at::Tensor repaired;
  shielded([&] { repaired = before_read(thread, *self, save, saved_for); });
  at::Tensor result = repaired.defined() ? repaired : [&] {
    ScopedCount in_hook(thread.unpacking);
    if (save == nullptr || !save->extras || !save->extras->checkpointed) {
      return original<unpack_save>(self, std::move(saved_for));
    }
    const auto checkpoint = save->extras->checkpointed->checkpoint;
    const Recomputation recomputation(thread, checkpoint);
    std::optional<Restoration> restoration;
    if (repairing() && thread.pass != nullptr && tracker.values().budget.bytes_held(Use::Backup) != 0) {
      shielded([&] { restoration.emplace(thread, checkpoint.get()); });
    }
    try {
      return original<unpack_save>(self, std::move(saved_for));
    } catch (const std::exception&) {
      shielded([&] { explain_mutated_cache(thread, *save); });
      if (recomputation.size() != 0) {
        shielded([&] { explain_failed_recomputation(thread, *checkpoint, recomputation.size()); });
      }
      throw;
    }
  }();
  if (save != nullptr) {
    shielded([&] {
      after_read(thread, *self, *save, result, repaired.defined());
      if (may_add_hook) {
        follow_trials(thread);
      }
    });
  }
  return result;
}

at::Tensor unpack_save(const SavedVariable* self, compat::NodePtr saved_for) {
  // Another thread may stop the recording during a replay.
  if ((recording() || tracker.experiments.load(std::memory_order_relaxed) != 0) &&
      !compat::saved_nothing(*self)) {
    ThreadState& thread = this_thread();
    bool plain = false;
    shielded(
        [&] { plain = thread.depth == 0 && note_plain_read(thread, *self, tracker.saves().save_of(*self)); });
    if (!plain) [[unlikely]] {
      return unpack_and_check(self, saved_for);
    }
  }
  return original<unpack_save>(self, std::move(saved_for));
}

void register_hooks(SavedVariable* self, std::unique_ptr<torch::autograd::SavedVariableHooks>&& hooks) {
  shielded([&] { on_late_hooks(*self); });
  original<register_hooks>(self, std::move(hooks));
}

VPROF_HOT void release_save(SavedVariable* self) {
  if (Save* save = tracker.saves().save_of(*self); save != nullptr && !save->released) {
    shielded([&] { tracker.saves().release(*save, this_thread().pass); });
  }
  original<release_save>(self);
}

VPROF_HOT void bump_version(const at::Tensor& tensor) {
  if (!following_saves() || !tensor.defined()) {
    return original<bump_version>(tensor);
  }
  const c10::TensorImpl& impl = *tensor.unsafeGetTensorImpl();
  const uint32_t before = compat::version_of(impl);
  try {
    original<bump_version>(tensor);
  } catch (const std::exception& error) {
    shielded([&] { tracker.checks().on_refused_inference(tensor, error); });
    throw;
  }
  shielded([&] { on_bump(impl, before); });
}

void set_data(const at::TensorBase* self, const at::TensorBase& values) {
  if (tracker.origins().last_writes.has_casts() && self->defined() && values.defined()) [[unlikely]] {
    shielded(
        [&] { Write::note_data_of_weight(*self->unsafeGetTensorImpl(), *values.unsafeGetTensorImpl()); });
  }
  if ((tracker.indexed.load(std::memory_order_relaxed) == 0 && !tracker.has_replicas) || !self->defined() ||
      !values.defined()) {
    return original<set_data>(self, values);
  }
  Write::assign_data(
      *self->unsafeGetTensorImpl(), [&] { original<set_data>(self, values); }, *values.unsafeGetTensorImpl());
}

// Every view comes this way, and a leaf that a factory makes with requires_grad=True.
VPROF_HOT void set_autograd_meta(c10::TensorImpl* self, std::unique_ptr<c10::AutogradMetaInterface> meta) {
  original<set_autograd_meta>(self, std::move(meta));
  if (recording() && (compat::was_told_to_require_grad(*self) || compat::protected_view(*self)))
      [[unlikely]] {
    shielded([&] { tracker.origins().protected_tensors.note(*self); });
  }
}

void set_requires_grad(c10::TensorImpl* self, bool wanted) {
  const bool is_new = wanted && recording() && !self->requires_grad();
  try {
    original<set_requires_grad>(self, wanted);
  } catch (const std::exception& error) {
    shielded([&] { tracker.checks().on_refused_inference(compat::borrow(*self), error); });
    throw;
  }
  if (is_new && !compat::protected_view(*self)) {
    shielded([&] { tracker.origins().protected_tensors.note(*self); });
  }
}

// The check of a write to a leaf is inlined into every operator. It asks whether the tensor is a leaf and
// then fails at once, so at that failure the last leaf asked about is the one, and is still alive.
VPROF_HOT bool is_leaf(const at::TensorBase* self) {
  const bool answer = original<is_leaf>(self);
  if (answer && recording()) {
    this_thread().last_leaf = self->unsafeGetTensorImpl();
  }
  return answer;
}

void fail_check(const char* function, const char* file, uint32_t line, const char* text) {
  const c10::TensorImpl* leaf = std::exchange(thread_state.last_leaf, nullptr);
  const std::string_view message = text ? text : "";
  if (leaf != nullptr && recording() &&
      (message.starts_with(tracker.checks().phrases.leaf) ||
       message.starts_with(tracker.checks().phrases.view_of_leaf))) {
    shielded([&] { tracker.checks().on_refused_leaf(*leaf, message); });
  }
  original<fail_check>(function, file, line, text);
}

void check_view(compat::ViewMeta* view, bool through_base) {
  try {
    original<check_view>(view, through_base);
  } catch (const std::exception&) {
    // A view that was saved has a conflict instead.
    if (recording() && this_thread().unpacking == 0) {
      shielded([&] { tracker.checks().on_refused_view(*view, through_base); });
    }
    throw;
  }
}

template <c10::DeviceType Device>
void resize_storage(c10::StorageImpl* storage, size_t bytes) {
  if (following_saves() && bytes < storage->nbytes()) {
    shielded([&] { on_shrink(*storage, bytes); });
  }
  original<resize_storage<Device>>(storage, bytes);
}

void resize_other_storage(const c10::Storage& storage, const c10::SymInt& size) {
  const auto bytes = size.maybe_as_int();
  if (following_saves() && bytes && *bytes >= 0 && !storage.device().is_cpu()) {
    shielded([&] { on_shrink(*storage.unsafeGetStorageImpl(), *bytes); });
  }
  original<resize_other_storage>(storage, size);
}

// A library's binding takes each tensor through this, before its kernel reads the memory. Torch's own
// bindings call operators, which are seen.
bool cast_tensor(void* self, PyObject* object, bool convert) {
  if (tracker.experiments.load(std::memory_order_relaxed) != 0) [[unlikely]] {
    Dl_info caller{}, torch{};
    dladdr(__builtin_return_address(0), &caller);
    dladdr(reinterpret_cast<void*>(original<cast_tensor>), &torch);
    if (caller.dli_fbase != torch.dli_fbase) {
      on_address_taken(object);
    }
  }
  return original<cast_tensor>(self, object, convert);
}

// For a checked build. Torch calls one of these before it runs Python or frees a Python object, whether or
// not the thread has the GIL already.
template <auto Function>
auto enter_python() {
  check_no_lock("Python was entered under a lock");
  return Function();
}

template <auto Function>
Redirect redirect_python(const char* name) {
  return {name, reinterpret_cast<void*>(enter_python<Function>), nullptr, false, name};
}

std::vector<Redirect> autograd_redirects() {
  namespace symbols = compat::symbols;
  std::vector<Redirect> all{
      redirect<construct_save>(symbols::kSaveConstructor),
      redirect<unpack_save>(symbols::kSaveUnpack),
      redirect<register_hooks>(symbols::kSaveRegisterHooks),
      redirect<release_save>(symbols::kSaveResetData),
      redirect<bump_version>(symbols::kBumpVersion),

      redirect<set_autograd_meta>(symbols::kSetAutogradMeta, false),
      redirect<set_requires_grad>(symbols::kSetRequiresGrad, false),
      redirect<is_leaf>(symbols::kIsLeaf, false),
      redirect<fail_check>(symbols::kCheckFail, false),
      redirect<check_view>(symbols::kViewOnRebase, false),
      redirect<cast_tensor>(symbols::kCastTensor, false),
      redirect<set_data>(symbols::kSetData),
      redirect<resize_storage<c10::kCPU>>(symbols::kResizeBytesCpu),
      redirect<resize_storage<c10::kCUDA>>(symbols::kResizeBytesCuda, false),
      redirect<resize_other_storage>(symbols::kResizeBytesOther, false),
#ifdef VPROF_CHECKED
      redirect_python<PyGILState_Ensure>("PyGILState_Ensure"),
      redirect_python<python::current_thread>(symbols::kCurrentPythonThread),
#endif
  };
  std::ranges::copy(engine_redirects(), std::back_inserter(all));
  return all;
}

}  // namespace

void hook_autograd() {
  static auto& redirects = *new Redirects{autograd_redirects()};
  redirects.patch_new_libraries();
  for (const Redirect& each : redirects.all) {
    if (each.required && each.symbol.empty()) {
      throw std::runtime_error("this build of torch has no relocation slot for " + std::string(each.prefix));
    }
  }
}

}  // namespace vprof
