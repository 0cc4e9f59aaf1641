#include "saves/pool.h"

#include <algorithm>
#include <deque>

#include "origins/sites.h"
#include "saves/fingerprint.h"

namespace vprof {
namespace {

// Under g.lock.
struct alignas(64) Pool {
  Save* free = nullptr;
  std::array<Save*, 4> recent = {};  // by serial number

  Save*& newest() { return recent[g.last_serial.load(std::memory_order_relaxed) % recent.size()]; }
};
constinit Pool pool;

// In a checked build a freed save is filled with a pattern, so that a stale pointer to it reads wild
// addresses, and it waits here before it is used again, so that a write through such a pointer is noticed.
[[maybe_unused]] void quarantine(Save& save) {
  constexpr size_t kWaiting = 1024;
  constexpr unsigned char kPoison = 0xDD;
  static auto& waiting = *new std::deque<Save*>;
  auto bytes = [](Save* each) { return std::span(reinterpret_cast<unsigned char*>(each), sizeof(Save)); };
  std::destroy_at(&save);
  std::ranges::fill(bytes(&save), kPoison);
  waiting.push_back(&save);
  if (waiting.size() > kWaiting) {
    Save* oldest = waiting.front();
    waiting.pop_front();
    check(std::ranges::count(bytes(oldest), kPoison) == sizeof(Save),
          "a save was written after it was freed");
    std::construct_at(oldest)->neighbour = std::exchange(pool.free, oldest);
  }
}

// Records are allocated in slabs and never freed. Allocated one by one, they would lie between the
// short-lived blocks of a graph, keep those from merging, and slow malloc down for torch.
VPROF_RARE void grow_pool() {
  constexpr size_t kSlab = 1024;
  Save* slab = new Save[kSlab];
  for (size_t index = kSlab; index-- > 0;) {
    slab[index].neighbour = std::exchange(pool.free, &slab[index]);
  }
}

// Needs the lock, and lets go of it for a moment, because these parts free tensors and take the lock.
VPROF_RARE void drop_rare_parts(Save& save) {
  {
    const auto parts = std::tuple(std::move(save.history), save.extras.take(), std::move(save.pin));
    g.lock.unlock();
  }
  g.lock.lock();
}

}  // namespace

Save& newest_save() {
  g.lock.check_held();
  return *pool.newest();
}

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
  save.overwritten.store(false, std::memory_order_relaxed);
  save.consumed.store(false, std::memory_order_relaxed);
  save.read_by.store(0, std::memory_order_relaxed);
  return save;
}

void unlink(Save& save) {
  g.lock.check_held();
  saves_by_storage.erase(save);
  saves_by_counter.erase(save);
}

void retire_save(Save& save) {
  unlink(save);
  if (save.unusual.load(std::memory_order_relaxed)) [[unlikely]] {
    drop_rare_parts(save);
  }
}

std::shared_ptr<OverwriteHistory> history_of(const Save& save) {
  std::lock_guard lock(g.lock);
  return save.history;
}

void set_history(Save& save, std::shared_ptr<OverwriteHistory> history) {
  g.lock.check_held();
  ++history->saves;
  save.history = std::move(history);
  save.unusual.store(true, std::memory_order_relaxed);
  save.overwritten.store(true, std::memory_order_release);
}

SaveExtras& extras_of(Save& save) {
  g.lock.check_held();
  if (!save.extras) {
    save.extras.set(std::make_unique<SaveExtras>());
    save.unusual.store(true, std::memory_order_relaxed);
  }
  return *save.extras;
}

[[gnu::noinline]] void pin_storage(Save& save, const c10::TensorImpl& tensor) {
  g.lock.check_held();
  if (save.storage() != nullptr && save.pin.address() == nullptr) {
    save.pin = WeakStorage(tensor);
    save.unusual.store(true, std::memory_order_relaxed);
  }
}

std::shared_ptr<Save> make_standalone_save(const c10::TensorImpl* tensor, Site* site) {
  ThreadState& thread = this_thread();
  const c10::StorageImpl* storage = tensor ? plain_storage(*tensor) : nullptr;
  const DeviceStream device_stream = storage ? device_stream_of(*tensor, storage) : DeviceStream();
  const uint64_t time = thread.clock.now();
  std::unique_lock lock(g.lock);
  Save& save = allocate_save();
  save.site = hold(site);
  save.data = tensor;
  save.time = time;
  save.device_stream = device_stream;
  save.thread = thread.number;
  save.version = tensor ? compat::version_of(*tensor) : 0;
  save.standalone = save.overwrite_logged = true;
  if (storage != nullptr) {
    save.layout.assign(*tensor);
    saves_by_storage.insert(save, storage);
    pin_storage(save, *tensor);
    save.name = NamedTensorPtr::reclaim_copy(find_name(storage, *tensor));
  }
  lock.unlock();
  std::shared_ptr<Save> owned(&save, [](Save* dead) { shielded([&] { discard(*dead); }); });
  if (options().deep && storage != nullptr) {
    add_fingerprint(save, *tensor);
  }
  return owned;
}

void discard(Save& save) {
  save.check_live();
  std::lock_guard lock(g.lock);
  if (!save.released) {
    retire_save(save);
  }
  save.name.reset();
  let_go(save.site);
  let_go(save.freed_by);
  if constexpr (kChecked) {
    return quarantine(save);
  }
  prefetch_save<2>(std::exchange(save.neighbour, std::exchange(pool.free, &save)));
}

}  // namespace vprof
