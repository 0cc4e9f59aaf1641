// The record of one live save.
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

struct SaveFlags {
  bool hooked = false;
  bool replay = false;  // made by a non-reentrant checkpoint's recomputation
  bool shadow = false;
  bool counted_checkpoint = false;
  bool released = false;
  bool has_forward_grad = false;
  bool crowded = false;           // under the lock; see storage_index.h
  bool exempt = false;            // under the lock; backward will not depend on the saved values being intact
  bool overwrite_logged = false;  // under the lock
};

struct SaveHead {
  alignas(8) std::byte tag[24];
  // In the pool, the next free save. In use, one made shortly before, which backward will want soon.
  Save* neighbour = nullptr;
  NamedPtr name;
  Site* site = nullptr;              // held
  std::atomic<uint32_t> read_by{0};  // the id of the last pass that read it
  // It has damage, extras or a pin, or is a reentrant checkpoint's. Set under the lock.
  std::atomic<bool> unusual{false};
  std::atomic<bool> damaged{false};
  std::atomic<bool> consumed{false};  // read by a pass that is about to free it
};

using ByStorage = Link<c10::StorageImpl>;
using ByCounter = Link<void>;

// Owned by its SavedVariable, and pooled. Ordered so that backward touches only two cache lines of a usual
// one.
struct alignas(128) Save : SaveHead, SaveFlags, ByStorage, ByCounter {
  Site* freed_by = nullptr;  // held; the backward call that released the save
  uint64_t freed_at = 0;

  const void* original = nullptr;  // identifies the TensorImpl, where autograd kept that very one
  uint64_t serial = 0;
  uint64_t time = 0;
  Place place;
  uint32_t version = 0;
  uint32_t thread = 0;
  TensorLayout layout;  // valid where storage() is not null

  std::shared_ptr<Damage> damage;      // under the lock
  std::unique_ptr<SaveExtras> extras;  // under the lock
  WeakStorage pin = no_storage();      // where the SavedVariable does not keep the storage alive
  std::shared_ptr<torch::autograd::ForwardGrad> forward_grad;

  // Only ever compared. Null where the elements are out of our reach.
  const c10::StorageImpl* storage() const { return ByStorage::key; }
  Moment moment() const { return {SitePtr::reclaim_copy(site), nullptr, version, place, thread, time}; }
  Moment freeing() const {
    return {.site = SitePtr::reclaim_copy(freed_by), .time = freed_by ? freed_at : 0};
  }
};
static_assert(sizeof(SaveHead) == 56 && sizeof(Save) == 384);

}  // namespace vprof
