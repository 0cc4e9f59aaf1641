// Replacements for the functions behind autocast's cache and inference_mode, under the rules of autograd.cpp.
#include <c10/core/AutogradState.h>

#include "compat/symbols.h"
#include "evidence/checks.h"
#include "hooks/hooks.h"

namespace vprof {
namespace {

at::Tensor cast_weight(at::ScalarType type, const at::Tensor& tensor, c10::DeviceType device) {
  if (!recording() || !tensor.defined() || !compat::was_told_to_require_grad(*tensor.unsafeGetTensorImpl())) {
    return original<cast_weight>(type, tensor, device);
  }
  LastWrites& writes = tracker.origins().last_writes;
  if (!writes.has_casts()) [[unlikely]] {
    writes.begin_casts(this_thread().clock.now());
  }
  if (!writes.has_written_a_weight()) [[likely]] {
    return original<cast_weight>(type, tensor, device);
  }
  const uint64_t last_node = compat::latest_node_number();
  at::Tensor cast = original<cast_weight>(type, tensor, device);
  // The cache has a reference of its own, and a new cast makes a node.
  if (!cast.is_same(tensor) && cast.use_count() > 1) {
    shielded([&] { check_cached_cast(tensor, cast, /*is_new=*/compat::latest_node_number() != last_node); });
  }
  return cast;
}

void clear_casts() {
  tracker.origins().last_writes.end_casts();
  original<clear_casts>();
}

VPROF_HOT void construct_tensor(c10::TensorImpl* self, c10::Storage&& storage, c10::DispatchKeySet keys,
                                caffe2::TypeMeta type) {
  original<construct_tensor>(self, std::move(storage), keys, type);
  if (compat::counter_of(*self) == nullptr) {
    tracker.origins().inference.note_tensor(*self, thread_state.inference_entry);
  }
}

void set_autograd_state(c10::AutogradState state) {
  const bool enters = state.get_inference_mode() && !c10::InferenceMode::is_enabled();
  original<set_autograd_state>(std::move(state));
  // The library also comes here without the GIL, to give a thread the state of another.
  if (!enters || !python::holds_gil()) {
    return;
  }
  shielded([] {
    ThreadState& thread = this_thread();
    if (!recording() || thread.depth > 0) {
      thread.inference_entry = recording() ? thread.inference_entry : 0;
      return;
    }
    // Every new tensor comes through there, so only a program that uses the mode has that hook.
    static auto& redirects =
        *new Redirects{{redirect<construct_tensor>(compat::symbols::kTensorConstructor, false)}};
    if (redirects.scanned.empty()) {
      redirects.patch_new_libraries();
    }
    tracker.origins().inference.note_entry(thread);
  });
}

}  // namespace

void hook_modes() {
  namespace symbols = compat::symbols;
  static auto& redirects = *new Redirects{{
      redirect<cast_weight>(symbols::kCachedCast, false),
      redirect<clear_casts>(symbols::kClearCasts, false),
      // Other libraries call it twice for each node of backward.
      redirect<set_autograd_state>(symbols::kSetAutogradState, false, "libtorch_python"),
  }};
  redirects.patch_new_libraries();
}

}  // namespace vprof
