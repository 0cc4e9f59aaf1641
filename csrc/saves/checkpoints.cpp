#include "saves/checkpoints.h"

#include <deque>
#include <set>

#include "core/blind_spots.h"
#include "core/open_traces.h"

namespace vprof {
namespace {

constexpr size_t kMostGuards = 4096;

// Under g.lock.
auto& guards = *new std::deque<Save*>;
auto& replayed_storages = *new ReplayedStorages;
auto& waiting_serials = *new std::set<uint64_t>;

// Needs the lock, and lets go of it. Which guards to drop is decided in one hold of the lock, so that a guard
// which another thread adds for a new checkpoint is never among them.
void drop_guards_beyond(size_t count, std::unique_lock<SpinLock>& lock) {
  std::vector<Save*> dropped;
  // A guard serves only the checkpoints whose forward came before it.
  const uint64_t oldest = waiting_serials.empty() ? UINT64_MAX : *waiting_serials.begin();
  for (; !guards.empty() && (guards.size() > count || guards.front()->serial < oldest); guards.pop_front()) {
    guards.front()->name->lost_guard = guards.front()->serial;
    dropped.push_back(guards.front());
  }
  lock.unlock();
  for (Save* guard : dropped) {
    discard(*guard);
  }
}

void note_waiting_checkpoint(Save& save) {
  g.lock.check_held();
  save.counted_checkpoint = true;
  save.unusual = true;
  waiting_serials.insert(save.serial);
  checkpoints_wait = true;
}

}  // namespace

std::atomic<bool> checkpoints_wait{false};

std::shared_ptr<Save> make_waiting_save(Site* site) {
  const auto save = make_standalone_save(nullptr, site);
  {
    std::lock_guard lock(g.lock);
    note_waiting_checkpoint(*save);
  }
  return {save.get(), [save](Save* dead) { shielded([&] { checkpoint_ended(dead->serial); }); }};
}

void note_checkpoint_save(Save& save, const Save* recomputing) {
  g.lock.check_held();
  if (save.site && (save.site->flags & kReentrantCheckpoint)) {
    note_waiting_checkpoint(save);
  }
  if (recomputing != nullptr) {
    claim_guard(save, *recomputing);
  }
}

void claim_guard(Save& save, const Save& recomputing) {
  if (save.storage() == nullptr) {
    return;
  }
  if (save.name && save.name->lost_guard > recomputing.serial) {
    for (const auto& trace : recorded_traces) {
      add_blind_spot(*trace, BlindSpot::CopyBudget, recomputing.site);
    }
    return;
  }
  // The first guard since the checkpoint's forward has the values that it used.
  const Save* first = nullptr;
  for (auto guard = guards.rbegin(); guard != guards.rend() && (*guard)->serial > recomputing.serial;
       ++guard) {
    if ((*guard)->storage() == save.storage() && (*guard)->history &&
        overlaps((*guard)->layout, save.layout)) {
      first = *guard;
    }
  }
  if (first != nullptr) {
    const int64_t whole = first->layout.elements();
    SaveExtras& extras = extras_of(save);
    extras.guard_history = first->history;
    extras.checkpoint = recomputing.moment();
    extras.guarded_elements = whole == save.layout.elements() ? 0 : whole;
  }
}

void add_parameter_guard(const c10::TensorImpl& written, const TensorLayout& layout) {
  g.lock.check_held();
  const c10::StorageImpl* storage = plain_storage(written);
  NamedTensor* name = find_steady_name(storage, layout);
  if (name == nullptr || name->guarded_at > *waiting_serials.rbegin()) {
    return;
  }
  Save& guard = allocate_save();
  name->guarded_at = guard.serial;
  guard.is_guard = true;
  guard.name = NamedTensorPtr::reclaim_copy(name);
  guard.data = nullptr;
  guard.device_stream = {};
  guard.layout = name->layout;
  saves_by_storage.insert(guard, storage);
  pin_storage(guard, written);
  guards.push_back(&guard);
}

void checkpoint_ended(std::optional<uint64_t> serial) {
  std::unique_lock lock(g.lock);
  serial ? void(waiting_serials.erase(*serial)) : waiting_serials.clear();
  checkpoints_wait = !waiting_serials.empty();
  drop_guards_beyond(SIZE_MAX, lock);
}

void trim_parameter_guards() {
  std::unique_lock lock(g.lock);
  drop_guards_beyond(kMostGuards, lock);
}

void note_replayed(const Save& save) {
  g.lock.check_held();
  replayed_storages.try_emplace(save.storage(), save.pin);
}

bool was_replayed(const c10::StorageImpl* storage) {
  g.lock.check_held();
  return replayed_storages.contains(storage);
}

ReplayedStorages forget_replayed() {
  g.lock.check_held();
  return std::exchange(replayed_storages, {});
}

}  // namespace vprof
