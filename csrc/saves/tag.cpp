// Ties a Save to its SavedVariable.
//
// A table from the SavedVariable's address would not work. Autograd builds each one as a temporary and moves
// it into its node, with code that we cannot hook, so the address that we see is gone at once. And Python
// Functions and dropped graphs free their saves by just destroying them, so the table would never learn that
// an entry had died. Instead the record rides inside the SavedVariable, in its shared_ptr to the forward-mode
// gradient. We keep the pointer's value, which is nearly always null, and give it a control block that lies
// in the first bytes of the Save: the tag. PyTorch only looks at the value, so it behaves as before. The
// control block follows every move, leads straight to the Save, and is deallocated exactly when the
// SavedVariable dies, which is when the Save goes back to the pool.
#include "saves/live_saves.h"

namespace vprof {
namespace {

using ForwardGradPtr = std::shared_ptr<torch::autograd::ForwardGrad>;

struct KeepForwardGrad {
  void operator()(torch::autograd::ForwardGrad*) {}
};

Save* owner_of(void* tag) {
  return static_cast<Save*>(static_cast<SaveHead*>(tag));
}

}  // namespace

void LiveSaves::forget_rare_facts(Save& save) {
  const auto dropped = under_lock([&] { return forward_grads_.extract(&save); });
  if (save.counted_checkpoint) {
    checkpoints.end(save.serial);
  }
}

// Puts the shared_ptr's control block inside the newest Save.
template <typename T>
struct TagAllocator {
  using value_type = T;

  TagAllocator() = default;
  template <typename U>
  TagAllocator(const TagAllocator<U>&) {}

  T* allocate(size_t) {
    static_assert(sizeof(T) <= sizeof(Save::tag));
    return reinterpret_cast<T*>(tracker.saves().newest()->tag);
  }
  VPROF_HOT void deallocate(T* tag, size_t) {
    Save& save = *owner_of(tag);
    if (!save.released) {
      shielded([&] { tracker.saves().freed_nodes.note_destroyed(save); });
    }
    if (save.has_forward_grad || save.counted_checkpoint) [[unlikely]] {
      shielded([&] { tracker.saves().forget_rare_facts(save); });
    }
    shielded([&] { tracker.saves().discard(save); });
  }
};

void LiveSaves::attach_tag(const Locked&, Save& save, SavedVariable& saved) {
  ForwardGradPtr& slot = compat::forward_grad(saved);
  auto* forward_grad = slot.get();
  // A real forward-mode gradient loses its control block to the tag, so we keep it alive instead.
  if (compat::control_block(slot) != nullptr) [[unlikely]] {
    forward_grads_[&save] = std::move(slot);
    save.has_forward_grad = true;
  }
  std::construct_at(&slot, forward_grad, KeepForwardGrad{}, TagAllocator<Save>());
  tag_type_.store(compat::type_of_control_block(save.tag), std::memory_order_relaxed);
}

Save* LiveSaves::save_of(const SavedVariable& saved) const {
  // std::get_deleter would do, at the price of a virtual call.
  void* block = compat::control_block(compat::forward_grad(saved));
  const bool is_tag =
      block && compat::type_of_control_block(block) == tag_type_.load(std::memory_order_relaxed);
  return is_tag ? owner_of(block) : nullptr;
}

std::optional<Moment> first_save_of(Node& node) {
  std::optional<Moment> first;
  compat::for_each_save(node, [&](const SavedVariable& saved) {
    if (const Save* save = tracker.saves().save_of(saved); save != nullptr && !first) {
      first = save->moment();
    }
  });
  return first;
}

}  // namespace vprof
