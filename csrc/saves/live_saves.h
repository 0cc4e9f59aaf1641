// The owner of the live saves: a pooled record for each SavedVariable made while recording, and two indexes
// of them. It never reads a tensor's values.
#pragma once

#include "saves/checkpoints.h"
#include "saves/storage_index.h"

namespace vprof {

struct alignas(128) FreedNode {
  const Node* node = nullptr;
  uint64_t sequence_nr = 0;  // tells the node from a later one at its address
  uint64_t pass = 0;
  Moment saved;
  SitePtr freed_by;
  uint64_t freed_at = 0;
};

// Remembers who freed the nodes whose saves leave no trace.
//
// Most nodes release a save but keep its SavedVariable, whose record then says which backward call freed it.
// Python Functions, compiled graphs and saved lists destroy theirs instead, and a second backward raises
// there without reading any. To name the lines all the same, such nodes are entered in a table of fixed size.
class FreedNodes {
 public:
  std::optional<FreedNode> find(const Node& node);
  // Before the node runs. Needs no lock.
  void prefetch(const Node& node) const;
  // A save is being destroyed without having been released.
  [[gnu::noinline]] void note_destroyed(const Save& save);

  // The node of an in-place operation on a view cannot run twice either, even if it saved nothing. The write
  // then stands for its forward line.
  VPROF_RARE void note_view_write(const Moment& write);
  VPROF_RARE void note_view_write_freed(const ThreadState& thread);

 private:
  struct ViewWrite {
    uint64_t key = 0;  // of the sequence number that its CopySlices node is about to get
    Moment moment;
  };

  FreedNode& slot_for(const Locked&, const Node& node);
  ViewWrite& view_write_for(const Locked&, uint64_t key);

  std::atomic<FreedNode*> nodes_{nullptr};  // made at first use, and never freed
  std::vector<ViewWrite> view_writes_;
};

class alignas(64) LiveSaves {
 public:
  Save& allocate(const Locked& lock);
  // A save that belongs to no SavedVariable, for values that backward will use all the same: the tensors
  // inside a wrapper, those kept on a Function's `ctx`, and a shared gradient. Writes are followed as for any
  // save, but no version is checked and no event is logged. The tensor may be null. Its death takes the lock.
  std::shared_ptr<Save> watch(const c10::TensorImpl* tensor, Site* site);
  // Backward is done with the save, whose record stays to tell who freed it. `pass` may be null.
  void release(Save& save, const Pass* pass);
  // Returns a save to the pool.
  void discard(Save& save);

  // Every save needs this once.
  void set_layout(const Locked& lock, Save& save, const TensorLayout& layout, DeviceStream device_stream) {
    layouts_.assign(lock, save.shared_layout, layout, device_stream);
  }
  // After `p.data = new`. The save must have left the indexes.
  void note_move(const Locked& lock, Save& save, const TensorLayout& layout);

  // Both indexes are needed: `p.data` shares p's storage but not its version counter, and after
  // `p.data = new`, p has its old counter and another storage. The first returns whether no other live save
  // holds this storage.
  bool index_storage(const Locked&, Save& save, const c10::StorageImpl* storage) {
    return by_storage_.insert(save, storage);
  }
  void index_counter(const Locked&, Save& save, const void* counter) { by_counter_.insert(save, counter); }
  void ignore_writes(const Locked&, Save& save) { by_storage_.erase(save); }
  void ignore_bumps(const Locked&, Save& save) { by_counter_.erase(save); }
  void set_aside(const Locked&, Save& save) { by_counter_.set_aside(save); }  // see SaveIndex

  bool has_storage(const Locked&, const c10::StorageImpl* storage) { return by_storage_.contains(storage); }
  bool has_counter(const Locked&, const void* counter) { return by_counter_.contains(counter); }
  // A visitor may take the save that it is given out of the indexes.
  void for_each_in(const Locked&, const c10::StorageImpl* storage, const StorageIndex::Visit& visit) {
    by_storage_.for_each(storage, visit);
  }
  void for_each_sharing(const Locked&, const void* counter, const StorageIndex::Visit& visit) {
    by_counter_.for_each(counter, visit);
  }
  // Those whose elements share a byte with `layout`.
  void for_each_overlapping(const Locked& lock, const c10::StorageImpl* storage, const TensorLayout& layout,
                            const StorageIndex::Visit& visit);

  // Call before a SavedVariable of the tensor is constructed.
  void prefetch(const c10::TensorImpl& tensor) const {
    by_storage_.prefetch(compat::storage_of(tensor).unsafeGetStorageImpl());
    by_counter_.prefetch(compat::counter_of(tensor));
  }

  // See tag.cpp. The lock must have been held since the save was allocated.
  void attach_tag(const Locked& lock, Save& save, SavedVariable& saved);
  // Null for a save that was made while not recording.
  Save* save_of(const SavedVariable& saved) const;

  // Graphs left over from another recording should cost this one no copies.
  void reset() { checkpoints.end(std::nullopt); }
  void after_fork(const Locked& lock);

 private:
  template <typename T>
  friend struct TagAllocator;

  Save*& newest() { return recent_[tracker.last_serial.load(std::memory_order_relaxed) % recent_.size()]; }
  VPROF_RARE void grow_pool();
  void retire(Locked& lock, Save& save);
  void quarantine(const Locked& lock, Save& save);
  VPROF_RARE void forget_rare_facts(Save& save);

  Save* free_ = nullptr;
  std::array<Save*, 4> recent_ = {};  // by serial number
  const Save* arriving_ = nullptr;    // see release()
  std::atomic<const void*> tag_type_{nullptr};
  SaveIndex<void> by_counter_;
  Layouts layouts_;
  StorageIndex by_storage_;
  std::deque<Save*> quarantined_;
  std::unordered_map<const Save*, std::shared_ptr<torch::autograd::ForwardGrad>>
      forward_grads_;  // see tag.cpp

 public:
  Checkpoints checkpoints;
  FreedNodes freed_nodes;
};

SaveExtras& extras_of(const Locked& lock, Save& save);
[[gnu::noinline]] void pin_storage(const Locked& lock, Save& save, const c10::TensorImpl& tensor);
std::shared_ptr<OverwriteHistory> history_of(const Save& save);
[[gnu::noinline]] void log_read(ThreadState& thread, Save& save);

// The first save of a node that was made while recording. Needs the GIL.
std::optional<Moment> first_save_of(Node& node);

// Whether PyTorch's version check will refuse this save.
inline bool is_stale(const SavedVariable& saved) {
  const at::Tensor& data = compat::saved_data(saved);
  return data.defined() && !saved.has_hooks() &&
         compat::version_of(*data.unsafeGetTensorImpl()) != compat::saved_version(saved);
}

}  // namespace vprof
