// The live saves: one record for each SavedVariable made while recording.
#pragma once

#include "recorder/damage.h"
#include "recorder/names.h"
#include "recorder/save_index.h"

namespace vprof {

// What few saves have.
struct SaveExtras {
  at::Tensor fingerprint;            // deep mode
  std::shared_ptr<Damage> shadow;    // writes made before a reentrant checkpoint recomputed this save
  std::optional<Moment> checkpoint;  // and that checkpoint's call
  int64_t shadow_elements = 0;       // where the save is only a part of the shadow
};

// Ordered so that a read touches two cache lines.
struct SaveHead {
  alignas(16) std::byte tag[48];
  std::atomic<uint64_t> read_by{0};  // the id of the last pass that read it
  std::atomic<bool> damaged{false};
  std::atomic<bool> consumed{false};  // read by a pass that is about to free it
  NamedPtr name;
  std::unique_ptr<SaveExtras> extras;  // under the lock
  // In the pool, the next free save. In use, the one made before, which backward will want next.
  Save* neighbour = nullptr;
};

struct SaveFlags {
  bool hooked = false;
  bool has_layout = false;
  bool replay = false;  // made by a non-reentrant checkpoint's recomputation
  bool shadow = false;
  bool counted_checkpoint = false;
  bool released = false;
  bool exempt = false;            // under the lock; backward will not depend on the saved values being intact
  bool overwrite_logged = false;  // under the lock
};

struct SaveFacts : SaveFlags {
  Site* site = nullptr;      // held
  Site* freed_by = nullptr;  // held; the backward call that released the save
  uint64_t freed_at = 0;
  const c10::StorageImpl* storage = nullptr;  // only compared; null where the elements are out of our reach
  const void* original = nullptr;             // identifies the TensorImpl, where autograd kept that very one
  uint64_t serial = 0;
  uint64_t time = 0;
  Place place;
  uint32_t version = 0;
  uint32_t thread = 0;
};

// Owned by its SavedVariable, and pooled.
struct alignas(64) Save : SaveHead, SaveFacts {
  std::shared_ptr<Damage> damage;  // under the lock
  Link by_storage{.save = this};
  Link by_counter{.save = this};
  TensorLayout layout;
  WeakStorage pin = no_storage();  // where the SavedVariable does not keep the storage alive

  bool has_storage() const { return storage != nullptr; }
  Moment moment() const { return {SitePtr::reclaim_copy(site), nullptr, version, place, thread, time}; }
  Moment freeing() const {
    return {.site = SitePtr::reclaim_copy(freed_by), .time = freed_by ? freed_at : 0};
  }
};

// Under the lock. `.data` shares a storage but no counter, and `p.data = new` the reverse.
extern SaveIndex& saves_by_storage;
extern SaveIndex& saves_by_counter;

// These need the lock.
Save& allocate_save();
void unlink(Save& save);
const std::shared_ptr<Damage>& damage_of(Save& save);

// Returns a save to the pool. Takes the lock.
void discard(Save& save);

// Null for a save that was made while not recording.
Save* save_of(const SavedVariable& saved);

// Call before the SavedVariable is constructed.
inline void prefetch_for_save(const c10::TensorImpl& tensor) {
  saves_by_storage.prefetch(compat::storage_of(tensor).unsafeGetStorageImpl());
  saves_by_counter.prefetch(compat::counter_of(tensor));
  prefetch_name(tensor);
}

void on_save(SavedVariable& saved, const at::Tensor& tensor);
// Hooks are about to be registered on an existing save, which may then let go of its tensor.
void on_late_hooks(SavedVariable& saved);
void on_release(SavedVariable& saved);

}  // namespace vprof
