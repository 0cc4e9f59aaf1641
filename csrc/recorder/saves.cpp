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

Save* newest_save = nullptr;  // under g.lock
Save* free_saves = nullptr;   // under g.lock
std::atomic<const void*> tag_vtable{nullptr};

// A SavedVariable is built as a temporary and moved, so its address identifies nothing. The tag is the
// deleter of its fw_grad_ pointer, whose value stays as it was: it follows moves, and it learns of
// destruction, the only release that Python Functions and dropped graphs give.
struct Tag {
  ForwardGradPtr forward_grad;

  void operator()(torch::autograd::ForwardGrad*) { forward_grad.reset(); }
};

// Puts the shared_ptr's control block inside the Save.
template <typename T>
struct TagAllocator {
  using value_type = T;

  explicit TagAllocator(Save* owner) : save(owner) {}
  template <typename U>
  TagAllocator(const TagAllocator<U>& other) : save(other.save) {}

  T* allocate(size_t) {
    static_assert(sizeof(T) <= sizeof(Save::tag));
    return reinterpret_cast<T*>(save->tag);
  }
  VPROF_HOT void deallocate(T*, size_t) {
    if (!save->released) {
      shielded([&] { note_destroyed(*save); });
    }
    discard(*save);
  }

  Save* save;
};

// Needs the lock. Returns the flags of the save's event.
uint8_t index_save(Save& save, const SavedVariable& saved, const c10::TensorImpl& tensor,
                   const c10::StorageImpl* storage) {
  save.version = compat::saved_version(saved);
  save.hooked = saved.has_hooks();
  save.original = compat::saved_data(saved).unsafeGetTensorImpl() == &tensor ? &tensor : nullptr;
  uint8_t flags = save.hooked ? kHooked : 0;
  if (storage != nullptr) {
    save.storage = storage;
    save.layout.assign(tensor);
    save.has_layout = true;
    if (save.hooked) {
      save.pin = weak_storage(tensor);
    }
    flags |= saves_by_storage.contains(storage) ? 0 : kFirstOfStorage;
    saves_by_storage.insert(save.by_storage, storage);
  }
  // PyTorch never checks the version of a hooked save.
  if (const void* counter = compat::counter_of(tensor); counter != nullptr && !save.hooked) {
    saves_by_counter.insert(save.by_counter, counter);
  }
  if (Named* name = find_name(storage, tensor)) {
    save.name = NamedPtr::reclaim_copy(name);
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
    slab[index].neighbour = std::exchange(free_saves, &slab[index]);
  }
}

VPROF_RARE void before_first_save() {
  open_files(true);
  if (host::Gil gil; gil && recording()) {
    search_for_parameters();
  }
}

// Takes the lock. What it drops frees tensors, which must happen outside it.
VPROF_RARE void drop_rare_parts(Save& save) {
  std::shared_ptr<Damage> damage;
  std::unique_ptr<SaveExtras> extras;
  WeakStorage pin = no_storage();
  std::lock_guard guard(g.lock);
  damage = std::move(save.damage);
  extras = std::move(save.extras);
  pin.swap(save.pin);
}

// Needs the lock, and may let go of it for a moment. Once unlinked, a save gains nothing more.
void retire_save(Save& save, std::unique_lock<SpinLock>& guard) {
  unlink(save);
  if (save.damage || save.extras || save.hooked || save.shadow) [[unlikely]] {
    guard.unlock();
    drop_rare_parts(save);
    guard.lock();
  }
  save.storage = nullptr;
}

VPROF_RARE void add_fingerprint(Save& save, const c10::Storage& storage) {
  const Unobserved unobserved;
  const at::Tensor values = save.layout.view(storage);
  if (values.defined() && !may_be_capturing(values.device())) {
    at::Tensor hash = fingerprint(values);
    std::lock_guard guard(g.lock);
    if (!save.extras) {
      save.extras = std::make_unique<SaveExtras>();
    }
    save.extras->fingerprint = std::move(hash);
  }
}

}  // namespace

SaveIndex& saves_by_storage = *new SaveIndex;
SaveIndex& saves_by_counter = *new SaveIndex;

Save& allocate_save() {
  if (free_saves == nullptr) [[unlikely]] {
    grow_pool();
  }
  Save& save = *std::exchange(free_saves, free_saves->neighbour);
  prefetch_save<5>(free_saves);
  save.neighbour = std::exchange(newest_save, &save);
  static_cast<SaveFlags&>(save) = {};
  save.site = save.freed_by = nullptr;
  save.storage = nullptr;
  save.serial = g.last_serial.load(std::memory_order_relaxed) + 1;
  g.last_serial.store(save.serial, std::memory_order_relaxed);
  save.damaged.store(false, std::memory_order_relaxed);
  save.consumed.store(false, std::memory_order_relaxed);
  save.read_by.store(0, std::memory_order_relaxed);
  return save;
}

void unlink(Save& save) {
  saves_by_storage.erase(save.by_storage);
  saves_by_counter.erase(save.by_counter);
}

const std::shared_ptr<Damage>& damage_of(Save& save) {
  if (!save.damage) {
    using Kind = Damage::Kind;
    const Kind kind = save.shadow ? Kind::Shadow : save.hooked ? Kind::Hooked : Kind::Checked;
    save.damage = std::make_shared<Damage>(kind, save.has_storage() ? save.layout : TensorLayout(),
                                           save.version, save.site ? save.site->stack_key : 0);
    save.damaged.store(true, std::memory_order_release);
  }
  return save.damage;
}

void discard(Save& save) {
  const uint64_t checkpoint = save.counted_checkpoint ? save.serial : 0;
  {
    std::unique_lock guard(g.lock);
    if (!save.released) {
      retire_save(save, guard);
    }
    save.name.reset();
    let_go(save.site);
    let_go(save.freed_by);
    prefetch_save<2>(std::exchange(save.neighbour, std::exchange(free_saves, &save)));
  }
  if (checkpoint) [[unlikely]] {
    checkpoint_ended(checkpoint);
  }
}

Save* save_of(const SavedVariable& saved) {
  // std::get_deleter would do, at the price of a virtual call. A tag's control block is the start of its
  // Save.
  void* block = compat::control_block(compat::forward_grad(saved));
  return block && *static_cast<const void* const*>(block) == tag_vtable.load(std::memory_order_relaxed)
             ? static_cast<Save*>(static_cast<SaveHead*>(block))
             : nullptr;
}

void on_save(SavedVariable& saved, const at::Tensor& tensor) {
  ThreadState& thread = this_thread();
  if (thread.depth > 0 || !tensor.defined()) {
    return;
  }
  if (g.wants_file.load(std::memory_order_relaxed)) [[unlikely]] {
    before_first_save();
  }
  const c10::TensorImpl& impl = *tensor.unsafeGetTensorImpl();
  const c10::StorageImpl* storage = plain_storage(impl);
  const Place place = place_of(impl, storage);
  const Here here(thread);
  const uint64_t time = thread.clock.now();
  SitePtr interned;
  std::unique_lock guard(g.lock);
  Site* site = here.known();
  if (site == nullptr) [[unlikely]] {
    guard.unlock();
    interned = here.site();
    site = interned.get();
    guard.lock();
  }
  Trace* trace = g.sink;
  if (trace == nullptr) {
    return;
  }
  Save& save = allocate_save();
  ForwardGradPtr& slot = compat::forward_grad(saved);
  auto* forward_grad = slot.get();
  slot = ForwardGradPtr(forward_grad, Tag{std::move(slot)}, TagAllocator<Save>(&save));
  tag_vtable.store(*reinterpret_cast<const void* const*>(save.tag), std::memory_order_relaxed);
  save.site = hold(site);
  save.time = time;
  save.place = place;
  save.thread = thread.number;
  save.replay = saved.has_hooks() && thread.unpacking > 0;
  const uint8_t flags = index_save(save, saved, impl, storage);
  if (thread.checkpoint != nullptr || (site && (site->flags & kReentrantCheckpoint))) [[unlikely]] {
    note_checkpoint_save(save, thread.checkpoint);
  }
  Event& event = trace->append(EventKind::Save, time, flags);
  event.value = storage ? storage->nbytes() : 0;
  event.site = trace->id_of(site);
  event.aux = thread.number;
  event.tensor = trace->id_of<TensorName>(save.name.get());
  event.storage = storage_id(storage);
  event.version = save.version;
  event.place = trace->id_of(place);
  end_log(guard);
  if (g.deep.load(std::memory_order_relaxed) && storage != nullptr) [[unlikely]] {
    add_fingerprint(save, compat::storage_of(impl));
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
  saves_by_counter.erase(save->by_counter);
  if (save->has_storage() && save->storage == plain_storage(*data.unsafeGetTensorImpl())) {
    save->pin = weak_storage(*data.unsafeGetTensorImpl());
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
  std::unique_lock guard(g.lock);
  if (const Save* next = save->neighbour) {
    prefetch_save<4>(next->neighbour);  // saves are never freed, so a stale neighbour is safe to follow
  }
  retire_save(*save, guard);
  save->released = true;
  if (pass != nullptr) {
    save->freed_by = hold(pass->call.site.get());
    save->freed_at = pass->call.time;
  }
}

}  // namespace vprof
