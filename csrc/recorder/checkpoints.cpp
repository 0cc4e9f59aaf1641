#include "recorder/checkpoints.h"

#include <deque>
#include <set>

namespace vprof {
namespace {

constexpr size_t kMostShadows = 4096;

// Under g.lock.
auto& shadows = *new std::deque<Save*>;
auto& replayed_storages = *new std::unordered_map<const c10::StorageImpl*, WeakStorage>;
auto& waiting_serials = *new std::set<uint64_t>;

void drop_shadows_beyond(size_t count) {
  for (;;) {
    std::unique_lock guard(g.lock);
    if (shadows.size() <= count) {
      return;
    }
    Save* oldest = shadows.front();
    shadows.pop_front();
    guard.unlock();
    discard(*oldest);
  }
}

}  // namespace

std::atomic<bool> checkpoints_wait{false};

void note_checkpoint_save(Save& save, const Save* recomputing) {
  if (save.site && (save.site->flags & kReentrantCheckpoint)) {
    save.counted_checkpoint = true;
    save.unusual = true;
    waiting_serials.insert(save.serial);
    checkpoints_wait = true;
  }
  if (recomputing == nullptr || save.storage() == nullptr) {
    return;
  }
  // The first shadow since the checkpoint's forward has the values that it used.
  const Save* first = nullptr;
  for (auto shadow = shadows.rbegin(); shadow != shadows.rend() && (*shadow)->serial > recomputing->serial;
       ++shadow) {
    if ((*shadow)->storage() == save.storage() && (*shadow)->damage &&
        overlaps((*shadow)->layout, save.layout)) {
      first = *shadow;
    }
  }
  if (first != nullptr) {
    const int64_t whole = first->layout.elements();
    extras_of(save) = {{}, first->damage, recomputing->moment(), whole == save.layout.elements() ? 0 : whole};
  }
}

void add_shadow(const c10::TensorImpl& written, const TensorLayout& layout) {
  const c10::StorageImpl* storage = plain_storage(written);
  Named* name = find_steady_name(storage, layout);
  if (name == nullptr || name->shadowed_at > *waiting_serials.rbegin()) {
    return;
  }
  Save& shadow = allocate_save();
  name->shadowed_at = shadow.serial;
  shadow.shadow = true;
  shadow.layout = name->layout;
  saves_by_storage.insert(shadow, storage);
  pin_storage(shadow, written);
  shadows.push_back(&shadow);
}

void checkpoint_ended(std::optional<uint64_t> serial) {
  {
    std::lock_guard guard(g.lock);
    serial ? void(waiting_serials.erase(*serial)) : waiting_serials.clear();
    checkpoints_wait = !waiting_serials.empty();
  }
  if (!checkpoints_wait) {
    drop_shadows_beyond(0);
  }
}

void trim_shadows() {
  drop_shadows_beyond(kMostShadows);
}

void note_replayed(const Save& save) {
  replayed_storages.try_emplace(save.storage(), save.pin);
}

bool was_replayed(const c10::StorageImpl* storage) {
  return replayed_storages.contains(storage);
}

void forget_replayed() {
  if (!replayed_storages.empty()) {
    replayed_storages.clear();
  }
}

}  // namespace vprof
