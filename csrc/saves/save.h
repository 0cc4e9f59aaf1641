// The record of one save: a tensor that autograd keeps for backward in a SavedVariable.
#pragma once

#include "origins/origins.h"
#include "saves/layouts.h"
#include "saves/save_index.h"

namespace vprof {

class OverwriteHistory;
class Sample;
struct CheckpointedSave;
struct SearchedSave;
struct RepairRecord;

// How a save's memory was taken from it. FSDP frees and refills a weight's storage, and ZeRO-3 replaces its
// data.
enum class Displaced : uint8_t { No, Freed, Replaced };

// The parts that few saves have, kept apart so that the record stays small.
struct SaveExtras {
  uint64_t fingerprinted_layout = 0;
  at::Tensor fingerprint;  // with deep=True
  // Batch norm's statistics in training mode, which neither backward nor its derivative uses.
  bool ignored = false;
  // For a save that a reentrant checkpoint's recomputation made, of a parameter that is watched: the writes
  // that the watch saw, the checkpoint's call, and the watch's size if the save is only a part of it.
  std::shared_ptr<OverwriteHistory> watch_history;
  std::optional<Moment> checkpoint;
  int64_t watched_elements = 0;

  std::shared_ptr<Sample> sample;          // on an audited step
  std::shared_ptr<SearchedSave> searched;  // while its writer is searched for
  Displaced displaced = Displaced::No;
  // Those that it had before `p.data = new` moved it, with its tensor, into other memory. They are held until
  // it is retired, since another thread may be reading one without the lock.
  std::vector<SharedLayout*> former_layouts;
  std::optional<Moment> refill;              // the last write since the storage was freed
  std::vector<std::shared_ptr<Save>> parts;  // of a wrapper subclass, in the order of plain_parts()
  std::shared_ptr<CheckpointedSave> checkpointed;
  // See values/repair.h.
  std::shared_ptr<RepairRecord> repair;
  std::shared_ptr<Sample> repair_sample;  // where there is no other; only a backup is compared with it
  uint64_t copy_of = 0;                   // the serial number of the save that this one stands for

  bool has_moved() const { return !former_layouts.empty(); }
};

// A write on another thread can give a save its extras while backward looks for them. So the pointer is set
// under the lock and may be read without it. So may `ignored`, `parts` and `checkpointed`, which the forward
// sets before any backward can reach the save. The other fields need the lock.
class ExtrasPointer {
 public:
  ~ExtrasPointer() { take(); }

  SaveExtras* get() const { return pointer_.load(std::memory_order_acquire); }
  SaveExtras* operator->() const { return get(); }
  SaveExtras& operator*() const { return *get(); }
  explicit operator bool() const { return get() != nullptr; }

  void set(std::unique_ptr<SaveExtras> extras) {
    pointer_.store(extras.release(), std::memory_order_release);
  }
  std::unique_ptr<SaveExtras> take() {
    std::unique_ptr<SaveExtras> taken(get());
    set(nullptr);
    return taken;
  }

 private:
  std::atomic<SaveExtras*> pointer_{nullptr};
};

struct SaveFlags {
  bool hooked = false;  // under saved-tensor hooks
  bool replay = false;  // made by a non-reentrant checkpoint's recomputation

  bool counted_checkpoint = false;  // an input of a reentrant checkpoint

  bool released = false;

  bool sorted = false;            // under the lock; see storage_index.h
  bool exempt = false;            // under the lock; backward will not depend on the saved values being intact
  bool overwrite_logged = false;  // under the lock
  // These share a byte, so they are set only before another thread can reach the save.
  bool is_parameter_watch : 1 = false;  // see checkpoints.h
  bool is_watched_tensor : 1 = false;   // see LiveSaves::watch
  bool has_forward_grad : 1 = false;
};

struct SaveHead {
  alignas(8) std::byte tag[24];  // see tag.cpp
  // In the pool, the next free save. In use, one made shortly before, which backward will want soon after
  // this one and which is therefore prefetched.
  Save* neighbour = nullptr;
  NamedTensorPtr name;
  Site* site = nullptr;              // held
  std::atomic<uint32_t> read_by{0};  // the id of the last pass that read it
  // It has a history, extras or a pin, or is a reentrant checkpoint's, so no fast path may handle it. Set
  // under the lock.
  std::atomic<bool> unusual{false};
  std::atomic<bool> overwritten{false};  // it has a history
  std::atomic<bool> consumed{false};     // read by a pass that is about to free it
};

using ByStorage = Link<c10::StorageImpl>;
using ByCounter = Link<void>;

// Owned by its SavedVariable, and pooled. Ordered so that backward touches only two cache lines of a usual
// one.
struct alignas(64) Save : SaveHead, SaveFlags, ByStorage, ByCounter {
  union {
    // Until it is released: the TensorImpl that autograd keeps, never dereferenced.
    const void* data = nullptr;
    uint64_t freed_at;
  };
  Site* freed_by = nullptr;  // held; the backward call that released the save

  uint64_t serial = 0;
  uint64_t time = 0;
  SharedLayout* shared_layout = nullptr;  // held
  uint32_t version = 0;
  uint32_t thread = 0;

  std::shared_ptr<OverwriteHistory> history;  // under the lock
  ExtrasPointer extras;
  WeakStorage pin;  // where the SavedVariable does not keep the storage alive

  void check_live() const {
    check(!kChecked || serial <= tracker.last_serial, "a save was used after it was freed");
  }

  // Only ever compared. Null where the elements are out of our reach.
  const c10::StorageImpl* storage() const {
    check_live();
    return ByStorage::key;
  }
  // Valid where storage() is not null.
  TensorLayout layout() const { return shared_layout->layout; }
  DeviceStream device_stream() const { return shared_layout->device_stream; }
  // Equal for the saves that one site makes of one parameter, step after step.
  uint64_t place_key() const { return mix(site ? site->key : 0, name ? name->name : ""); }
  Moment moment() const {
    check_live();
    return {SitePtr::reclaim_copy(site), nullptr, version, device_stream(), thread, time};
  }
  // The backward call that released the save.
  Moment freeing() const {
    return {.site = SitePtr::reclaim_copy(freed_by), .time = freed_by ? freed_at : 0};
  }
};
static_assert(sizeof(Save) == 192);

}  // namespace vprof
