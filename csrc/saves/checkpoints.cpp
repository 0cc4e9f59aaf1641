
#include "saves/live_saves.h"

namespace vprof {
namespace {

constexpr size_t kMostWatches = 4096;

}  // namespace

// Lets go of the lock. Which watches to drop is decided in one hold of the lock, so that a watch
// which another thread adds for a new checkpoint is never among them.
void Checkpoints::drop_watches_beyond(Locked& lock, size_t count) {
  std::vector<Save*> dropped;
  // A watch serves only the checkpoints whose forward came before it.
  const uint64_t oldest = waiting_.empty() ? UINT64_MAX : *waiting_.begin();
  for (; !watches_.empty() && (watches_.size() > count || watches_.front()->serial < oldest);
       watches_.pop_front()) {
    watches_.front()->name->lost_watch = watches_.front()->serial;
    dropped.push_back(watches_.front());
  }
  lock.unlock();
  for (Save* watch : dropped) {
    tracker.saves().discard(*watch);
  }
}

void Checkpoints::note_waiting(const Locked&, Save& save) {
  save.counted_checkpoint = true;
  save.unusual = true;
  waiting_.insert(save.serial);
}

std::shared_ptr<Save> Checkpoints::make_waiting_save(Site* site) {
  const auto save = tracker.saves().watch(nullptr, site);
  note_waiting(Locked(), *save);
  return {save.get(), [this, save](Save* dead) { shielded([&] { end(dead->serial); }); }};
}

void Checkpoints::note_save(const Locked& lock, Save& save, const Save* recomputing) {
  if (save.site && (save.site->flags & kReentrantCheckpoint)) {
    note_waiting(lock, save);
  }
  if (recomputing != nullptr) {
    claim_watch(lock, save, *recomputing);
  }
}

void Checkpoints::claim_watch(const Locked& lock, Save& save, const Save& recomputing) {
  if (save.storage() == nullptr) {
    return;
  }
  if (save.name && save.name->lost_watch > recomputing.serial) {
    return note_blind_spot(lock, BlindSpot::CopyBudget, recomputing.site);
  }
  // The first watch since the checkpoint's forward has the values that it used.
  const Save* first = nullptr;
  for (auto watch = watches_.rbegin(); watch != watches_.rend() && (*watch)->serial > recomputing.serial;
       ++watch) {
    if ((*watch)->storage() == save.storage() && (*watch)->history &&
        overlaps((*watch)->layout(), save.layout())) {
      first = *watch;
    }
  }
  if (first != nullptr) {
    const int64_t whole = first->layout().elements();
    SaveExtras& extras = extras_of(lock, save);
    extras.watch_history = first->history;
    extras.checkpoint = recomputing.moment();
    extras.watched_elements = whole == save.layout().elements() ? 0 : whole;
  }
}

void Checkpoints::watch_parameter(const Locked& lock, const c10::TensorImpl& written,
                                  const TensorLayout& layout) {
  const c10::StorageImpl* storage = plain_storage(written);
  NamedTensor* name = tracker.origins().names.find_steady(lock, storage, layout);
  if (name == nullptr || name->watched_at > *waiting_.rbegin()) {
    return;
  }
  Save& watch = tracker.saves().allocate(lock);
  name->watched_at = watch.serial;
  watch.is_parameter_watch = true;
  watch.name = NamedTensorPtr::reclaim_copy(name);
  watch.data = nullptr;
  tracker.saves().set_layout(lock, watch, name->layout, {});
  tracker.saves().index_storage(lock, watch, storage);
  pin_storage(lock, watch, written);
  watches_.push_back(&watch);
}

void Checkpoints::end(std::optional<uint64_t> serial) {
  Locked lock;
  if (serial) {
    waiting_.erase(*serial);
  } else {
    waiting_.clear();
  }
  drop_watches_beyond(lock, SIZE_MAX);
}

void Checkpoints::trim_watches() {
  Locked lock;
  drop_watches_beyond(lock, kMostWatches);
}

}  // namespace vprof
