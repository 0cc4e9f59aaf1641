// The owner of all that tells where something came from: stacks, names, and the lines that made a tensor.
#pragma once

#include "core/traces.h"
#include "origins/compiled_graphs.h"
#include "origins/names.h"
#include "origins/sites.h"

namespace vprof {

// gloo finishes a collective on a thread of its own, or in Work.wait(). Those writes belong to the call.
class Collectives {
 public:
  // `is_awaited` says that the caller waits for it at once.
  void note(const c10::TensorImpl& output, const Moment& call, bool is_awaited);
  // Whether a collective may still be writing to this storage. We hold no Work, which would keep its tensors
  // alive, so one that was not awaited is taken to have finished once a whole backward pass has run since.
  bool is_writing(const c10::StorageImpl* storage);
  void note_pass(const Locked&, uint64_t began) { last_pass_began_ = std::max(last_pass_began_, began); }
  // On a thread without a stack or in a call of wait(), gives `write` the site and operator of the collective
  // that has this output.
  VPROF_RARE void attribute(const c10::StorageImpl* storage, Moment& write);

 private:
  struct Collective {
    WeakStorage output;
    SitePtr site;
    Op* op = nullptr;
    uint64_t time = 0;  // 0 if it was awaited
  };

  Swept<ska::flat_hash_map<const c10::StorageImpl*, Collective>> by_output_;
  uint64_t last_pass_began_ = 0;  // of those that have ended
};

struct Origin {
  Moment made;                      // without a site where it was not seen
  std::optional<std::string> node;  // of a view
  bool approximate = false;         // the latest of several lines that made such views of the same base
};

// Where the tensors were made that autograd will not let be written in place: leaves that require grad, and
// views from `split`, from a Function or from under `no_grad`.
//
// A table has the site of each by the address of its autograd record. It is not told of their deaths, since
// an address that is used again for such a tensor gets a new entry, and other tensors are never looked up.
class ProtectedTensors {
 public:
  // These two may take the GIL.
  [[gnu::noinline]] void note(const c10::TensorImpl& tensor);
  // A Function has returned this tensor, which may be a view. It has no node where it needs no gradient.
  void note_function_output(const c10::TensorImpl& tensor, const Node* node, const SitePtr& site);
  void clear(const Locked&) { tensors_ = {}; }

  Origin origin_of_leaf(const c10::TensorImpl& leaf);
  // A view of a protected view is protected too, so this looks for the first of them. `write` is the site
  // that is writing, which may have made a view of its own, as `x[0] = y` does.
  Origin origin_of_view(const compat::ViewMeta& view, const Site* write);

 private:
  using CreationMeta = torch::autograd::CreationMeta;
  static constexpr uint64_t kNoNode = UINT64_MAX - 1;  // the largest is that of every leaf's node

  struct Protected {
    const void* owner = nullptr;  // the leaf itself, or the base of the view; only ever compared
    CreationMeta creation = CreationMeta::DEFAULT;  // which is that of a leaf
    bool inherited = false;                         // it is known to be protected only because its parent is
    uint64_t sequence_nr = kNoNode;                 // of the view's node
    SitePtr site;
    uint64_t time = 0;
    uint32_t thread = 0;

    Moment moment() const { return {.site = site, .thread = thread, .time = time}; }
  };

  void keep(const Locked& lock, const void* meta, Protected entry);

  Swept<ska::flat_hash_map<const void*, Protected>> tensors_;
};

// Which entry into inference_mode each inference tensor was made under. Finding the very line would slow
// every operator in the mode, so a new tensor only leaves its entry's number in a slot, by its storage's
// address.
class InferenceTensors {
 public:
  // The thread has entered the mode. Needs the GIL.
  void note_entry(ThreadState& thread);
  void note_tensor(const c10::TensorImpl& tensor, uint16_t entry) {
    const auto storage = reinterpret_cast<uint64_t>(compat::storage_of(tensor).unsafeGetStorageImpl());
    slot_of(storage).store(storage << 16 | entry, std::memory_order_relaxed);
  }
  // Without a site where that was not seen, or another storage has taken the slot.
  Moment entry_of(const c10::TensorImpl& tensor);

 private:
  static constexpr int kSlotBits = 17;

  std::atomic<uint64_t>& slot_of(uint64_t storage) { return slots_[(storage >> 5) % (1 << kSlotBits)]; }

  std::vector<SitePtr> entries_;                    // number n is at n - 1
  ska::flat_hash_map<uint64_t, uint16_t> numbers_;  // by the site's key
  // Its pages take no memory until they are used.
  static inline std::array<std::atomic<uint64_t>, 1 << kSlotBits> slots_;
};

// The last write to tensors that are not saved, but of which something else holds a view or a copy: by
// version counter for those that share theirs and on audited steps, and by storage for weights while autocast
// has casts. It is not told of deaths. An address that is used again shows by its version or by its time.
class LastWrites {
 public:
  // One that is only for an audit is not needed once its step has ended.
  void note(const Locked& lock, const void* key, Moment write, bool is_for_audit = false);
  void end_step(const Locked&) { ++step_; }
  void note_weight(const Locked& lock, const c10::StorageImpl* storage, Moment write) {
    note(lock, storage, std::move(write));
    has_written_a_weight_.store(true, std::memory_order_relaxed);
  }
  // The write that gave the tensor its version. It has no time where that was not seen.
  Moment last_bump(const c10::TensorImpl& tensor);
  // One since autocast's cache was last empty.
  std::optional<Moment> write_to_weight(const c10::StorageImpl* storage);
  void forget(const void* key);

  bool has_casts() const { return casts_began_.load(std::memory_order_relaxed) != 0; }
  bool has_written_a_weight() const { return has_written_a_weight_.load(std::memory_order_relaxed); }
  void begin_casts(uint64_t time) { casts_began_ = time; }
  void end_casts() {
    casts_began_.store(0, std::memory_order_relaxed);
    has_written_a_weight_.store(false, std::memory_order_relaxed);
  }
  void clear(const Locked&) { writes_ = {}; }

 private:
  std::atomic<uint64_t> casts_began_{0};
  std::atomic<bool> has_written_a_weight_{false};
  struct Entry : Moment {
    uint64_t last_step = UINT64_MAX;
  };

  uint64_t step_ = 0;
  Swept<ska::flat_hash_map<const void*, Entry>> writes_;
};

struct Origins {
  Objects objects;
  Sites sites;
  TensorNames names;
  ModelSearch models;
  CompiledGraphs graphs;
  Collectives collectives;
  ProtectedTensors protected_tensors;
  InferenceTensors inference;
  LastWrites last_writes;

  // Whenever recording begins or goes on after a pause, in which addresses may have been reused unseen.
  void reset(const Locked& lock) {
    protected_tensors.clear(lock);
    last_writes.clear(lock);
  }
};

}  // namespace vprof
