
#include "saves/live_saves.h"

namespace vprof {
namespace {

template <size_t Lines>
void prefetch_save(const Save* save) {
#pragma GCC unroll 8
  for (size_t line = 0; line < Lines; ++line) {
    __builtin_prefetch(reinterpret_cast<const void*>(reinterpret_cast<uintptr_t>(save) + 64 * line), 1);
  }
}

// These parts free tensors and take the lock, so they die without it.
VPROF_RARE void drop_rare_parts(Locked& lock, Save& save) {
  if (save.extras) {
    for (SharedLayout* former : save.extras->former_layouts) {
      Layouts::let_go(lock, former);
    }
  }
  {
    const auto parts = std::tuple(std::move(save.history), save.extras.take(), std::move(save.pin));
    lock.unlock();
  }
  lock.lock();
}

}  // namespace

// In a checked build a freed save is filled with a pattern, so that a stale pointer to it reads wild
// addresses, and it waits here before it is used again, so that a write through such a pointer is noticed.
void LiveSaves::quarantine(const Locked& lock, Save& save) {
  constexpr size_t kWaiting = 1024;
  constexpr unsigned char kPoison = 0xDD;
  auto bytes = [](Save* each) { return std::span(reinterpret_cast<unsigned char*>(each), sizeof(Save)); };
  Layouts::let_go(lock, save.shared_layout);
  std::destroy_at(&save);
  std::ranges::fill(bytes(&save), kPoison);
  quarantined_.push_back(&save);
  if (quarantined_.size() > kWaiting) {
    Save* oldest = quarantined_.front();
    quarantined_.pop_front();
    check(std::ranges::count(bytes(oldest), kPoison) == sizeof(Save),
          "a save was written after it was freed");
    std::construct_at(oldest)->neighbour = std::exchange(free_, oldest);
  }
}

// Records are allocated in slabs and never freed. Allocated one by one, they would lie between the
// short-lived blocks of a graph, keep those from merging, and slow malloc down for torch.
void LiveSaves::grow_pool() {
  constexpr size_t kSlab = 1024;
  Save* slab = new Save[kSlab];
  for (size_t index = kSlab; index-- > 0;) {
    slab[index].neighbour = std::exchange(free_, &slab[index]);
  }
}

Save& LiveSaves::allocate(const Locked& lock) {
  lock.check_held();
  if (free_ == nullptr) [[unlikely]] {
    grow_pool();
  }
  Save& save = *std::exchange(free_, free_->neighbour);
  prefetch_save<3>(free_);
  static_cast<SaveFlags&>(save) = {};
  save.site = save.freed_by = nullptr;
  save.ByStorage::key = nullptr;
  save.serial = tracker.last_serial.load(std::memory_order_relaxed) + 1;
  tracker.last_serial.store(save.serial, std::memory_order_relaxed);
  save.neighbour = std::exchange(newest(), &save);
  save.unusual.store(false, std::memory_order_relaxed);
  save.overwritten.store(false, std::memory_order_relaxed);
  save.consumed.store(false, std::memory_order_relaxed);
  save.read_by.store(0, std::memory_order_relaxed);
  return save;
}

void LiveSaves::note_move(const Locked& lock, Save& save, const TensorLayout& layout) {
  SaveExtras& extras = extras_of(lock, save);
  if (std::ranges::count(extras.former_layouts, save.shared_layout) == 0) {
    ++extras.former_layouts.emplace_back(save.shared_layout)->holders;
  }
  set_layout(lock, save, layout, save.device_stream());
}

void LiveSaves::retire(Locked& lock, Save& save) {
  by_storage_.erase(save);
  by_counter_.erase(save);
  if (save.unusual.load(std::memory_order_relaxed)) [[unlikely]] {
    drop_rare_parts(lock, save);
  }
}

void LiveSaves::release(Save& save, const Pass* pass) {
  Locked lock;
  // Backward meets saves in about the reverse of the order in which they were made. The record that was
  // prefetched last time has arrived by now, so it can tell what else its read will need.
  if (const Save* next = std::exchange(arriving_, save.neighbour)) {
    __builtin_prefetch(next->ByCounter::key);
    __builtin_prefetch(next->ByStorage::key);
    __builtin_prefetch(next->data);
  }
  prefetch_save<2>(save.neighbour);
  retire(lock, save);
  save.released = true;
  if (pass != nullptr) {
    save.freed_by = hold(lock, pass->call.site.get());
    save.freed_at = pass->call.time;
  }
}

void LiveSaves::for_each_overlapping(const Locked& lock, const c10::StorageImpl* storage,
                                     const TensorLayout& layout, const StorageIndex::Visit& visit) {
  lock.check_held();
  by_storage_.for_each_near(storage, layout, [&](Save& save) {
    if (overlaps(save.shared_layout->layout, layout)) {
      visit(save);
    }
  });
}

void LiveSaves::after_fork(const Locked&) {
  by_storage_.clear();
  by_counter_.clear();
}

VPROF_HOT void log_read(ThreadState& thread, Save& save) {
  const uint64_t time = thread.clock.now();
  with_log([&](const Locked&, Trace* trace) {
    save.overwrite_logged = false;
    if (trace != nullptr) {
      trace->append({.time = time,
                     .value = save.serial,
                     .site = trace->id_of(save.site),
                     .aux = thread.number,
                     .tensor = trace->id_of<TensorName>(save.name.get()),
                     .storage = storage_id(save.storage()),
                     .version = save.version,
                     .device_stream = trace->id_of(save.device_stream()),
                     .kind = EventKind::Read});
    }
  });
}

std::shared_ptr<OverwriteHistory> history_of(const Save& save) {
  const Locked lock;
  return save.history;
}

SaveExtras& extras_of(const Locked& lock, Save& save) {
  lock.check_held();
  if (!save.extras) {
    save.extras.set(std::make_unique<SaveExtras>());
    save.unusual.store(true, std::memory_order_relaxed);
  }
  return *save.extras;
}

void pin_storage(const Locked&, Save& save, const c10::TensorImpl& tensor) {
  if (save.storage() != nullptr && save.pin.address() == nullptr) {
    save.pin = WeakStorage(tensor);
    save.unusual.store(true, std::memory_order_relaxed);
  }
}

std::shared_ptr<Save> LiveSaves::watch(const c10::TensorImpl* tensor, Site* site) {
  ThreadState& thread = this_thread();
  const c10::StorageImpl* storage = tensor ? plain_storage(*tensor) : nullptr;
  const DeviceStream device_stream = storage ? device_stream_of(*tensor, storage) : DeviceStream();
  const uint64_t time = thread.clock.now();
  Locked lock;
  Save& save = allocate(lock);
  save.site = hold(lock, site);
  save.data = tensor;
  save.time = time;
  set_layout(lock, save, storage ? TensorLayout(*tensor) : TensorLayout(), device_stream);
  save.thread = thread.number;
  save.version = tensor ? compat::version_of(*tensor) : 0;
  save.is_watched_tensor = save.overwrite_logged = true;
  if (storage != nullptr) {
    by_storage_.insert(save, storage);
    pin_storage(lock, save, *tensor);
    save.name = NamedTensorPtr::reclaim_copy(tracker.origins().names.find(lock, storage, *tensor));
  }
  lock.unlock();
  return {&save, [this](Save* dead) { shielded([&] { discard(*dead); }); }};
}

void LiveSaves::discard(Save& save) {
  save.check_live();
  Locked lock;
  if (!save.released) {
    retire(lock, save);
  }
  save.name.reset();
  let_go(lock, save.site);
  let_go(lock, save.freed_by);
  if constexpr (kChecked) {
    return quarantine(lock, save);
  }
  prefetch_save<2>(std::exchange(save.neighbour, std::exchange(free_, &save)));
}

}  // namespace vprof
