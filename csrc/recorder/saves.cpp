#include "recorder/saves.h"

#include "recorder/catalog.h"
#include "recorder/checkpoints.h"
#include "recorder/device.h"
#include "recorder/failures.h"
#include "recorder/passes.h"
#include "recorder/sites.h"

namespace vprof {
namespace {

using ForwardGradPtr = std::shared_ptr<torch::autograd::ForwardGrad>;

// Under g.lock.
struct alignas(64) Pool {
  Save* free = nullptr;
  std::array<Save*, 4> recent = {};  // by serial number
  std::atomic<const void*> tag_vtable{nullptr};

  Save*& newest() { return recent[g.last_serial.load(std::memory_order_relaxed) % recent.size()]; }
};
constinit Pool pool;

// A SavedVariable is built as a temporary and moved, so its address identifies nothing. The tag is the
// deleter of its fw_grad_ pointer, whose value stays as it was: it follows moves, and it learns of
// destruction, the only release that Python Functions and dropped graphs give.
struct Tag {
  void operator()(torch::autograd::ForwardGrad*) {}
};

Save* owner_of(void* tag) {
  return static_cast<Save*>(static_cast<SaveHead*>(tag));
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
    return reinterpret_cast<T*>(pool.newest()->tag);
  }
  VPROF_HOT void deallocate(T* tag, size_t) {
    Save& save = *owner_of(tag);
    if (!save.released) {
      shielded([&] { note_destroyed(save); });
    }
    discard(save);
  }
};

VPROF_RARE void hold_forward_grad(Save& save, ForwardGradPtr& slot) {
  save.forward_grad = std::move(slot);
  save.has_forward_grad = true;
}

// Needs the lock, which must have been held since the save was allocated.
void attach_tag(Save& save, SavedVariable& saved) {
  ForwardGradPtr& slot = compat::forward_grad(saved);
  auto* forward_grad = slot.get();
  if (compat::control_block(slot) != nullptr) [[unlikely]] {
    hold_forward_grad(save, slot);
  }
  std::construct_at(&slot, forward_grad, Tag{}, TagAllocator<Save>());
  pool.tag_vtable.store(*reinterpret_cast<const void* const*>(save.tag), std::memory_order_relaxed);
}

// Needs the lock. Returns the flags of the save's event.
uint8_t index_save(Save& save, const c10::TensorImpl& tensor, const c10::StorageImpl* storage) {
  uint8_t flags = 0;
  if (storage != nullptr) [[likely]] {
    save.layout.assign(tensor);
    flags = saves_by_storage.insert(save, storage) ? kFirstOfStorage : 0;
  }
  if (save.hooked) [[unlikely]] {
    // PyTorch never checks the version of a hooked save.
    pin_storage(save, tensor);
    flags |= kHooked;
  } else if (const void* counter = compat::counter_of(tensor)) [[likely]] {
    saves_by_counter.insert(save, counter);
  }
  return flags;
}

template <size_t Lines>
void prefetch_save(const Save* save) {
#pragma GCC unroll 8
  for (size_t line = 0; line < Lines; ++line) {
    __builtin_prefetch(reinterpret_cast<const void*>(reinterpret_cast<uintptr_t>(save) + 64 * line), 1);
  }
}

// In slabs: lasting records strewn among a graph's short-lived blocks would slow malloc down for torch.
VPROF_RARE void grow_pool() {
  constexpr size_t kSlab = 1024;
  Save* slab = new Save[kSlab];
  for (size_t index = kSlab; index-- > 0;) {
    slab[index].neighbour = std::exchange(pool.free, &slab[index]);
  }
}

VPROF_RARE void before_first_save() {
  open_files(true);
  if (host::Gil gil; gil && recording()) {
    search_for_parameters();
  }
}

// Needs the lock, and lets go of it for a moment: what it drops frees tensors.
VPROF_RARE void drop_rare_parts(Save& save) {
  {
    const auto parts = std::tuple(std::move(save.damage), std::move(save.extras), std::move(save.pin));
    g.lock.unlock();
  }
  g.lock.lock();
}

VPROF_RARE void forget_rare_facts(Save& save) {
  save.forward_grad.reset();
  if (save.counted_checkpoint) {
    checkpoint_ended(save.serial);
  }
}

// Needs the lock, and may let go of it for a moment. Once unlinked, a save gains nothing more.
void retire_save(Save& save) {
  unlink(save);
  if (save.unusual.load(std::memory_order_relaxed)) [[unlikely]] {
    drop_rare_parts(save);
  }
}

VPROF_RARE void add_fingerprint(Save& save, const c10::Storage& storage) {
  const Unobserved unobserved;
  const at::Tensor values = save.layout.view(storage);
  if (values.defined() && !may_be_capturing(values.device())) {
    at::Tensor hash = fingerprint(values);
    std::lock_guard guard(g.lock);
    extras_of(save).fingerprint = std::move(hash);
  }
}

}  // namespace

Save& allocate_save() {
  if (pool.free == nullptr) [[unlikely]] {
    grow_pool();
  }
  Save& save = *std::exchange(pool.free, pool.free->neighbour);
  prefetch_save<4>(pool.free);
  static_cast<SaveFlags&>(save) = {};
  save.site = save.freed_by = nullptr;
  save.ByStorage::key = nullptr;
  save.serial = g.last_serial.load(std::memory_order_relaxed) + 1;
  g.last_serial.store(save.serial, std::memory_order_relaxed);
  save.neighbour = std::exchange(pool.newest(), &save);
  save.unusual.store(false, std::memory_order_relaxed);
  save.damaged.store(false, std::memory_order_relaxed);
  save.consumed.store(false, std::memory_order_relaxed);
  save.read_by.store(0, std::memory_order_relaxed);
  return save;
}

void unlink(Save& save) {
  saves_by_storage.erase(save);
  saves_by_counter.erase(save);
}

const std::shared_ptr<Damage>& damage_of(Save& save) {
  if (!save.damage) {
    using Kind = Damage::Kind;
    const Kind kind = save.shadow ? Kind::Shadow : save.hooked ? Kind::Hooked : Kind::Checked;
    save.damage = std::make_shared<Damage>(kind, save.storage() ? save.layout : TensorLayout(), save.version,
                                           save.site ? save.site->stack_key : 0);
    save.unusual.store(true, std::memory_order_relaxed);
    save.damaged.store(true, std::memory_order_release);
  }
  return save.damage;
}

SaveExtras& extras_of(Save& save) {
  if (!save.extras) {
    save.extras = std::make_unique<SaveExtras>();
    save.unusual.store(true, std::memory_order_relaxed);
  }
  return *save.extras;
}

[[gnu::noinline]] void pin_storage(Save& save, const c10::TensorImpl& tensor) {
  if (save.storage() != nullptr) {
    save.pin = weak_storage(tensor);
    save.unusual.store(true, std::memory_order_relaxed);
  }
}

void discard(Save& save) {
  if (save.has_forward_grad || save.counted_checkpoint) [[unlikely]] {
    forget_rare_facts(save);
  }
  std::lock_guard guard(g.lock);
  if (!save.released) {
    retire_save(save);
  }
  save.name.reset();
  let_go(save.site);
  let_go(save.freed_by);
  prefetch_save<2>(std::exchange(save.neighbour, std::exchange(pool.free, &save)));
}

Save* save_of(const SavedVariable& saved) {
  // std::get_deleter would do, at the price of a virtual call. A tag's control block is the start of its
  // Save.
  void* block = compat::control_block(compat::forward_grad(saved));
  return block && *static_cast<const void* const*>(block) == pool.tag_vtable.load(std::memory_order_relaxed)
             ? owner_of(block)
             : nullptr;
}

void on_save(SavedVariable& saved, const c10::TensorImpl& tensor) {
  ThreadState& thread = this_thread();
  if (thread.depth > 0) [[unlikely]] {
    return;
  }
  if (g.wants_file.load(std::memory_order_relaxed)) [[unlikely]] {
    before_first_save();
  }
  const Here here(thread);
  const c10::StorageImpl* storage = plain_storage(tensor);
  const Place place = place_of(tensor, storage);
  const uint64_t time = thread.clock.now();
  std::unique_lock guard(g.lock);
  Site* site = here.site();
  Trace* trace = g.sink;
  if (trace == nullptr) [[unlikely]] {
    return;
  }
  Save& save = allocate_save();
  attach_tag(save, saved);
  save.site = hold(site);
  save.time = time;
  save.place = place;
  save.thread = thread.number;
  save.version = compat::saved_version(saved);
  save.hooked = saved.has_hooks();
  save.replay = save.hooked && thread.unpacking > 0;
  save.original = compat::saved_data(saved).unsafeGetTensorImpl() == &tensor ? &tensor : nullptr;
  const uint8_t flags = index_save(save, tensor, storage);
  Named* name = find_name(storage, tensor);
  std::construct_at(&save.name, NamedPtr::reclaim_copy(name));
  if (thread.checkpoint != nullptr || (site && (site->flags & kReentrantCheckpoint))) [[unlikely]] {
    note_checkpoint_save(save, thread.checkpoint);
  }
  trace->append({.time = time,
                 .value = storage ? storage->nbytes() : 0,
                 .site = trace->id_of(site),
                 .aux = thread.number,
                 .tensor = trace->id_of<TensorName>(name),
                 .storage = storage_id(storage),
                 .version = save.version,
                 .place = trace->id_of(place),
                 .kind = EventKind::Save,
                 .flags = flags});
  end_log(guard, trace);
  if (g.deep.load(std::memory_order_relaxed) && storage != nullptr) [[unlikely]] {
    add_fingerprint(save, compat::storage_of(tensor));
  }
}

void on_late_hooks(SavedVariable& saved) {
  Save* save = save_of(saved);
  const at::Tensor& data = compat::saved_data(saved);
  if (save == nullptr || !data.defined()) {
    return;
  }
  std::lock_guard guard(g.lock);
  save->hooked = true;
  saves_by_counter.erase(*save);
  if (save->storage() && save->storage() == plain_storage(*data.unsafeGetTensorImpl())) {
    pin_storage(*save, *data.unsafeGetTensorImpl());
  } else {
    save->exempt = true;
  }
}

void on_release(SavedVariable& saved) {
  Save* save = save_of(saved);
  if (save == nullptr || save->released) {
    return;
  }
  const Pass* pass = this_thread().pass;
  std::lock_guard guard(g.lock);
  prefetch_save<2>(save->neighbour);
  retire_save(*save);
  save->released = true;
  if (pass != nullptr) {
    save->freed_by = hold(pass->call.site.get());
    save->freed_at = pass->call.time;
  }
}

}  // namespace vprof
