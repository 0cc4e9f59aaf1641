#include "saves/repair.h"

#include "compat/engine.h"
#include "compat/python.h"
#include "compat/unpacking.h"
#include "core/pass.h"
#include "core/python_calls.h"
#include "origins/functions.h"
#include "saves/fingerprint.h"
#include "saves/sample.h"

namespace vprof {

using torch::autograd::Edge;

// Of a save that a write or a bump has reached. Under g.lock. Once it has a backup or an obstacle, it is
// settled.
struct RepairRecord {
  Edge edge;         // from before the first write, where autograd keeps the tensor itself
  uint32_t version;  // up to which every bump is accounted for
  std::shared_ptr<Backup> backup = nullptr;
  const char* obstacle = nullptr;
};

namespace {

// The keys of the sites whose saves a raw writer has changed before their backup. Under g.lock.
auto& spoiled_sites = *new ska::flat_hash_set<uint64_t>;

// Needs the lock, which keeps the SavedVariable from letting go of its tensor. Null under hooks.
const c10::TensorImpl* tensor_of(const Save& save) {
  return save.hooked ? nullptr : static_cast<const c10::TensorImpl*>(save.data);
}

// What rules a repair out whatever is written. Needs the lock.
const char* standing_obstacle(const Save& save) {
  const SaveExtras* extras = save.extras.get();
  if (save.standalone || save.is_guard) {
    return obstacle::kUnsupported;
  }
  if (save.serial < repairs_from.load(std::memory_order_relaxed)) {
    return obstacle::kSavedEarlier;
  }
  // All that was recomputed from a changed tensor is wrong too, so putting one save right would not do.
  if (save.replay || (extras && (extras->checkpointed || extras->guard_history))) {
    return obstacle::kRecomputation;
  }
  if (save.exempt) {
    return extras && extras->displaced != Displaced::No ? obstacle::kDisplaced : obstacle::kUnsupported;
  }
  const bool is_sparse = save.ByStorage::previous != nullptr || (extras && extras->repair);
  return (save.storage() == nullptr && !is_sparse) || save.has_forward_grad ? obstacle::kOpaqueTensor
                                                                            : nullptr;
}

// Needs the lock. Null where the save cannot be repaired.
RepairRecord* record_of(Save& save) {
  if (standing_obstacle(save) != nullptr) {
    return nullptr;
  }
  auto& record = extras_of(save).repair;
  if (!record) {
    const c10::TensorImpl* tensor = tensor_of(save);
    record = std::make_shared<RepairRecord>(
        RepairRecord{tensor ? compat::recorded_edge(*tensor) : Edge(), save.version});
    record->obstacle = tensor && compat::has_tangent(*tensor) ? obstacle::kOpaqueTensor : nullptr;
  }
  return record->obstacle ? nullptr : record.get();
}

// Versions are put back by DDP and FSDP2.
bool is_accounted(const Save& save, const RepairRecord& record, uint32_t version) {
  return version == record.version || version == save.version;
}

// After `p.data = new` or `set_`, a view from before shares p's version counter but none of its memory. Two
// storages can lie over the same memory, as those of `from_numpy` do. Needs the lock.
bool lies_elsewhere(const Save& save, const c10::StorageImpl* written) {
  const c10::TensorImpl* tensor = tensor_of(save);
  const c10::StorageImpl* own = tensor ? plain_storage(*tensor) : nullptr;
  if (written == nullptr || own == nullptr || own == written || own != save.storage()) {
    return false;
  }
  const auto first = reinterpret_cast<uintptr_t>(own->data());
  const auto second = reinterpret_cast<uintptr_t>(written->data());
  return first + own->nbytes() <= second || second + written->nbytes() <= first;
}

// The backups that one write needs. They are chosen under the lock and filled after it.
class Backups {
 public:
  Backups(const c10::TensorImpl& target, const Moment& write)
      : storage_(compat::storage_of(target)),
        device_(compat::device_of(target).value_or(c10::kCPU)),
        write_(write) {}

  // `choose` calls its argument with each save that is to be copied.
  template <typename Choose>
  void make(const char* obstacle, Choose&& choose) {
    std::unique_lock lock(g.lock);
    bool any = false;
    choose([&](Save& save) { any = any || standing_obstacle(save) == nullptr; });
    if (!any) {
      return;
    }
    lock.unlock();
    obstacle_ = compat::may_be_capturing(device_) ? obstacle::kGraphCapture : obstacle;
    lock.lock();
    choose([&](Save& save) { add(save); });
    lock.unlock();
    for (const auto& [backup, sparse] : chosen_) {
      sparse.defined() ? backup->fill_sparse(sparse) : backup->fill(storage_);
    }
  }

 private:
  void add(Save& save) {
    RepairRecord* record = record_of(save);
    if (record == nullptr || (!record->backup && (record->obstacle = obstacle_for(save, *record)))) {
      return;
    }
    const bool is_sparse = save.storage() == nullptr;
    if (!record->backup) {
      auto& alike = made_[is_sparse ? save.serial : save.layout.hash()];
      alike = alike ? alike : std::make_shared<Backup>(is_sparse ? TensorLayout() : save.layout, device_);
      record->backup = alike;
    }
    chosen_.emplace_back(record->backup, is_sparse ? compat::shared(*tensor_of(save)) : at::Tensor());
  }

  const char* obstacle_for(const Save& save, const RepairRecord& record) const {
    const c10::TensorImpl* tensor = tensor_of(save);
    if (tensor != nullptr && !is_accounted(save, record, compat::version_of(*tensor))) {
      return obstacle::kUnseenWrite;
    }
    if (save.storage() != nullptr && save.storage() != storage_.unsafeGetStorageImpl()) {
      return obstacle::kDisplaced;
    }
    return warms_graph_up(write_, save.device_stream.stream) ? obstacle::kGraphCapture : obstacle_;
  }

  const c10::Storage& storage_;
  const c10::Device device_;
  const Moment& write_;
  const char* obstacle_ = nullptr;
  ska::flat_hash_map<uint64_t, std::shared_ptr<Backup>> made_;
  std::vector<std::pair<std::shared_ptr<Backup>, at::Tensor>> chosen_;
};

// Whether the values differ from what an audit or deep=True kept of the save. This waits for a device.
bool is_contradicted(const SaveExtras& extras, const Save& save, const at::Tensor& values) {
  if (save.storage() == nullptr) {
    return false;
  }
  const TensorLayout layout(*values.unsafeGetTensorImpl());
  const auto difference =
      extras.sample ? extras.sample->compare(layout, values.storage()).difference : nullptr;
  if (difference && difference->wait().values.changed != 0) {
    return true;
  }
  const at::Tensor hash =
      extras.fingerprint.defined() ? fingerprint(layout, values.storage(), save.site) : at::Tensor();
  const Unobserved unobserved(values.device());
  return hash.defined() && !hash.equal(extras.fingerprint);
}

// One read of a save, with what was known of it at that moment.
class Reading {
 public:
  Reading(const ThreadState& thread, Save& save) : save_(save) {
    std::lock_guard lock(g.lock);
    extras_ = save.extras ? *save.extras : SaveExtras();
    if (const RepairRecord* record = extras_.repair.get()) {
      is_last_ = record->backup.use_count() == 1 && thread.node != nullptr && !thread.keep_graph;
      backup = record->backup;
      version = record->version;
    }
    obstacle = standing_obstacle(save);
    if (obstacle == nullptr) {
      const bool is_spoiled = save.site && spoiled_sites.count(save.site->key) != 0;
      obstacle = !extras_.repair || is_spoiled ? obstacle::kUnseenWrite : extras_.repair->obstacle;
    }
  }

  bool is_ignored() const { return extras_.ignored; }
  Edge edge() const { return extras_.repair ? extras_.repair->edge : Edge(); }

  // `intact` serves where there is no backup.
  Repair hand_over(const at::Tensor& intact, Edge edge) const try {
    if (backup && compat::may_be_capturing(save_.device_stream.device)) {
      return {.obstacle = obstacle::kGraphCapture};
    }
    const at::Tensor values = backup ? backup->restore(is_last_) : intact;
    if (!values.defined()) {
      return {.obstacle = obstacle::kBudget};
    }
    // A node that fetches a save twice may have used it as scratch memory in between.
    if (!save_.consumed && is_contradicted(extras_, save_, values)) {
      std::lock_guard lock(g.lock);
      spoiled_sites.insert(save_.site ? save_.site->key : 0);
      return {.obstacle = obstacle::kUnseenWrite};
    }
    return {compat::with_edge(values, std::move(edge)), backup ? backup->bytes() : 0};
  } catch (const std::exception&) {
    return {.obstacle = obstacle::kBudget};  // out of memory
  }

  std::shared_ptr<Backup> backup;
  std::optional<uint32_t> version;
  const char* obstacle;

 private:
  Save& save_;
  SaveExtras extras_;
  bool is_last_ = false;
};

// A Function's backward may use more of a saved tensor than its values: Megatron's adds to
// `weight.main_grad`. A copy can share such attributes, but not the `.grad` of a leaf.
Repair standing_in_for(const at::Tensor& tensor, const ThreadState& thread, Repair repair) {
  const bool is_fetched_by_python = repair.values.defined() && thread.node != nullptr && python::holds_gil();
  PyObject* context = is_fetched_by_python ? compat::python_context(*thread.node) : nullptr;
  if (context == nullptr) {
    return repair;
  }
  if (python_calls::Gil gil; gil) {
    const auto facts = facts_of_function(context, /*learn=*/true);
    if (facts->sets_gradient && tensor.requires_grad() && !torch::autograd::impl::grad_fn_unsafe(tensor)) {
      return {.obstacle = obstacle::kUnsupported};
    }
    compat::share_attributes(tensor, repair.values);
  }
  return repair;
}

}  // namespace

void set_repairing(bool on) {
  std::lock_guard lock(g.lock);
  if (on != repairing()) {
    repairs_from = on ? g.last_serial + 1 : UINT64_MAX;
  }
}

void forget_spoiled_sites() {
  std::lock_guard lock(g.lock);
  spoiled_sites.clear();
}

void watch_sparse_save(Save& save, const at::Tensor& tensor) {
  if (!save.hooked && !compat::sparse_parts(tensor).empty()) {
    std::lock_guard lock(g.lock);
    saves_by_storage.insert(save, nullptr);
  }
}

bool awaits_backup(const Save& save) {
  const RepairRecord* record = save.extras ? save.extras->repair.get() : nullptr;
  return record && !record->backup && !record->obstacle && standing_obstacle(save) == nullptr;
}

void back_up_for_write(const c10::TensorImpl& target, const Op* op, const Moment& write) {
  const c10::StorageImpl* storage = plain_storage(target);
  const TensorLayout layout = storage ? TensorLayout(target) : TensorLayout();
  // A collective that began before the save is landing, so the save never held settled values.
  const bool is_landing = op && !op->collective && write.op && write.op->collective;
  Backups(target, write).make(is_landing ? obstacle::kInFlight : nullptr, [&](const auto& add) {
    if (storage == nullptr) {
      return saves_by_counter.for_each(compat::counter_of(target),
                                       [&](Save& save) { save.storage() ? void() : add(save); });
    }
    saves_by_storage.for_each_near(storage, layout, [&](Save& save) {
      !save.consumed&& overlaps(save.layout, layout) ? add(save) : void();
    });
  });
}

void back_up_for_assignment(const c10::TensorImpl& target, const Moment& write) {
  Backups(target, write).make(nullptr, [&](const auto& add) {
    saves_by_storage.for_each_near(plain_storage(target), TensorLayout(target), [&](Save& save) {
      !save.consumed&& save.data == &target ? add(save) : void();
    });
  });
}

void account_for_bump(const c10::TensorImpl& tensor, const Moment& write, uint32_t version_before,
                      bool seen) {
  const bool announces = write.site && (write.site->flags & kAnnouncesWrite);
  const bool reshapes = seen && write.op && write.op->metadata_only;
  const c10::StorageImpl* storage = plain_storage(tensor);
  const TensorLayout layout = storage ? TensorLayout(tensor) : TensorLayout();
  const void* counter = compat::counter_of(tensor);
  const uint32_t version = compat::version_of(tensor);
  std::unique_lock lock(g.lock);
  saves_by_counter.for_each(counter, [&](Save& save) {
    RepairRecord* record = record_of(save);
    if (record == nullptr || record->backup) {
      return;
    }
    const bool same_storage = storage && storage == save.storage();
    const bool lay_beside =
        seen && (same_storage ? !overlaps(save.layout, layout) : lies_elsewhere(save, storage));
    const bool follows = is_accounted(save, *record, version_before) || version == record->version;
    const bool is_foreseen =
        reshapes || (announces && (same_storage || !save.storage() || lies_elsewhere(save, storage)));
    record->obstacle = follows && (lay_beside || is_foreseen) ? nullptr : obstacle::kUnseenWrite;
    record->version = version;
  });
  lock.unlock();
  if (announces) {
    back_up_for_write(tensor, nullptr, write);
  }
  // The elements are still as they were. But the saved tensor may no longer show them, and a write with
  // `out=` can grow it over them again.
  if (reshapes) {
    Backups(tensor, write).make(storage ? nullptr : obstacle::kOpaqueTensor, [&](const auto& add) {
      saves_by_counter.for_each(counter,
                                [&](Save& save) { lies_elsewhere(save, storage) ? void() : add(save); });
    });
  }
}

Repair repair_conflict(const ThreadState& thread, const SavedVariable& saved, Save* save,
                       const compat::NodePtr& saved_for) {
  if (save == nullptr) {
    return {.obstacle = obstacle::kSavedEarlier};
  }
  const at::Tensor& data = compat::saved_data(saved);
  const Reading reading(thread, *save);
  if (reading.is_ignored()) {
    return {data};
  }
  if (reading.obstacle != nullptr) {
    return {.obstacle = reading.obstacle};
  }
  const c10::TensorImpl& tensor = *data.unsafeGetTensorImpl();
  if (!reading.backup && (reading.version != compat::version_of(tensor) || !save->storage() ||
                          plain_storage(tensor) != save->storage() || TensorLayout(tensor) != save->layout)) {
    return {.obstacle = obstacle::kUnseenWrite};
  }
  const auto edge = compat::edge_when_saved(saved, saved_for, reading.edge());
  return edge ? standing_in_for(data, thread, reading.hand_over(data, *edge))
              : Repair{.obstacle = obstacle::kUnsupported};
}

Repair repair_silent_change(const ThreadState& thread, Save& save, const at::Tensor& result) try {
  const Reading reading(thread, save);
  if (reading.obstacle != nullptr || !reading.backup) {
    return {.obstacle = reading.obstacle ? reading.obstacle : obstacle::kUnseenWrite};
  }
  if (!result.defined() || !plain_storage(*result.unsafeGetTensorImpl())) {
    return {.obstacle = obstacle::kOpaqueTensor};
  }
  // An unpack hook may return a copy of its own, which no write has touched, or another view of the save.
  const TensorLayout layout(*result.unsafeGetTensorImpl());
  if (save.hooked && (result.storage().unsafeGetStorageImpl() != save.storage() || layout != save.layout)) {
    return {.obstacle = obstacle::kUnsupported};
  }
  // A save whose history is no longer followed has left the index, and so does not learn of these.
  if (!layout.same_shape(save.layout) || result.device() != save.device_stream.device ||
      !layout.view(result.storage()).defined()) {
    return {.obstacle = obstacle::kDisplaced};
  }
  // Backward keeps the very tensor where it can, with whatever the program has set on it.
  if (result.is_cpu() && reading.backup->equals(result)) {
    return {.obstacle = obstacle::kUnseenWrite};
  }
  const Edge edge = reading.edge();
  return standing_in_for(
      result, thread,
      reading.hand_over({}, edge.function ? edge : torch::autograd::impl::gradient_edge(result)));
} catch (const UnreadableMemory&) {
  return {.obstacle = obstacle::kOpaqueTensor};
}

}  // namespace vprof
