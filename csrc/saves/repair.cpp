#include "saves/repair.h"

#include "compat/engine.h"
#include "compat/python.h"
#include "compat/unpacking.h"
#include "core/pass.h"
#include "core/python_calls.h"
#include "saves/fingerprint.h"
#include "saves/recomputation.h"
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
  // Of the write that the backup was made for.
  uint64_t older_saves = 0;
  uint32_t thread = 0;
  bool is_repeat = false;  // it was the end of a swap
};

namespace {

// The keys of the sites whose saves have had a backup. Under g.lock.
auto& repaired_sites = *new ska::flat_hash_set<uint64_t>;

// Needs the lock, which keeps the SavedVariable from letting go of its tensor. Null under hooks.
const c10::TensorImpl* tensor_of(const Save& save) {
  return save.hooked ? nullptr : static_cast<const c10::TensorImpl*>(save.data);
}

// What rules a repair out whatever is written. Needs the lock.
const char* standing_obstacle(const Save& save) {
  const SaveExtras* extras = save.extras.get();
  if (save.standalone && !(extras && extras->copy_of)) {
    return obstacle::kUnsupported;
  }
  if (save.serial < repairs_from.load(std::memory_order_relaxed)) {
    return obstacle::kSavedEarlier;
  }
  // All that was recomputed from a changed tensor is wrong too, so putting this save right would not do.
  if (save.replay || (extras && extras->checkpoint)) {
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

bool is_for_recomputation(const Save& save) {
  return save.is_guard || (save.extras && save.extras->checkpointed);
}

bool runs_in_checkpoint(const Site* site) {
  return site &&
         std::ranges::any_of(site->frames, [](const auto& frame) { return frame->flags & kInCheckpoint; });
}

// The backups that one write needs. They are chosen under the lock and filled after it.
class Backups {
 public:
  Backups(const c10::TensorImpl& target, const Moment& write)
      : storage_(compat::storage_of(target)),
        device_(compat::device_of(target).value_or(c10::kCPU)),
        write_(write),
        is_activation_(compat::recorded_edge(target).function != nullptr) {}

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
      record->older_saves = g.last_serial;
      record->thread = this_thread().number;
      record->is_repeat = write_.time == 0 && !is_sparse;
      repaired_sites.insert(save.site ? save.site->key : 0);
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
    if (storage_ && is_foreign(storage_) && !device_.is_cpu()) {
      return obstacle::kOpaqueTensor;
    }
    // A recomputation makes its activations anew, and repeats the writes that are part of its function.
    if (is_for_recomputation(save) && (is_activation_ || runs_in_checkpoint(write_.site.get()))) {
      return obstacle::kRecomputation;
    }
    // Healthy programs reset buffers that a forward only logs to, and step each parameter within backward.
    if (save.is_guard && (!save.name->parameter || this_thread().pass != nullptr)) {
      return obstacle::kRecomputation;
    }
    return warms_graph_up(write_, save.device_stream.stream) ? obstacle::kGraphCapture : obstacle_;
  }

  const c10::Storage& storage_;
  const c10::Device device_;
  const Moment& write_;
  const bool is_activation_;
  const char* obstacle_ = nullptr;
  ska::flat_hash_map<uint64_t, std::shared_ptr<Backup>> made_;
  std::vector<std::pair<std::shared_ptr<Backup>, at::Tensor>> chosen_;
};

// Checks the repair's values against what the save has kept of those that were saved.
void check_against_save(Repair& repair, const SaveExtras& extras, const Save& save) {
  const at::Tensor& values = repair.values;
  if (save.storage() == nullptr || save.is_guard || values.numel() == 0) {
    return;
  }
  const TensorLayout layout(*values.unsafeGetTensorImpl());
  const auto& sample = extras.sample ? extras.sample : extras.repair_sample;
  const Comparison comparison = sample ? sample->compare(layout, values.storage()) : Comparison();
  if (const auto difference = comparison.difference) {
    repair.add({obstacle::kUnseenWrite, values.device(), [=] { return difference->ready(); },
                [=] { return difference->wait().values.changed != 0; }});
  }
  const at::Tensor hash =
      extras.fingerprint.defined() ? fingerprint(layout, values.storage(), save.site) : at::Tensor();
  if (hash.defined()) {
    repair.add(Doubt::unless_equal(obstacle::kUnseenWrite, hash, extras.fingerprint));
  } else if (comparison.state == Comparison::State::Untouched && !extras.copy_of) {
    repair.obstacle = obstacle::kUnchecked;
  }
}

// One read of a save, with what was known of it at that moment.
class Reading {
 public:
  explicit Reading(Save& save) : save_(save) {
    std::lock_guard lock(g.lock);
    extras_ = save.extras ? *save.extras : SaveExtras();
    if (const RepairRecord* record = extras_.repair.get()) {
      is_only_reader = record->backup.use_count() == 1;
      backup = record->backup;
      version = record->version;
      is_repeat_ = record->is_repeat;
    }
    obstacle = standing_obstacle(save);
    if (obstacle == nullptr) {
      obstacle = extras_.repair ? extras_.repair->obstacle : obstacle::kUnseenWrite;
    }
  }

  bool is_ignored() const { return extras_.ignored; }
  Edge edge() const { return extras_.repair ? extras_.repair->edge : Edge(); }

  // `intact` serves where there is no backup. Without `may_share`, the values are not the backup's own.
  Repair checked_values(const at::Tensor& intact, bool may_share) const try {
    if (obstacle != nullptr) {
      return {.obstacle = obstacle};
    }
    if (backup && compat::may_be_capturing(backup->device())) {
      return {.obstacle = obstacle::kGraphCapture};
    }
    const at::Tensor values = backup ? backup->restore(may_share) : intact;
    if (!values.defined()) {
      return {.obstacle = obstacle::kBudget};
    }
    Repair repair{values, backup ? backup->bytes() : 0, nullptr, is_repeat_};
    // A node that fetches a save twice may have used it as scratch memory in between.
    save_.consumed ? void() : check_against_save(repair, extras_, save_);
    return repair.obstacle ? Repair{.obstacle = repair.obstacle} : repair;
  } catch (const std::exception&) {
    return {.obstacle = obstacle::kBudget};  // out of memory
  }

  std::shared_ptr<Backup> backup;
  std::optional<uint32_t> version;
  const char* obstacle;
  bool is_only_reader = false;

 private:
  Save& save_;
  SaveExtras extras_;
  bool is_repeat_ = false;
};

// What backward gets for `tensor`, which has the right values where there is no backup.
Repair hand_over(const Reading& reading, const ThreadState& thread, const at::Tensor& tensor, Edge edge) {
  const bool is_last_reader = reading.is_only_reader && thread.node != nullptr && !thread.keep_graph;
  Repair repair = reading.checked_values(tensor, is_last_reader);
  if (!repair.values.defined()) {
    return repair;
  }
  repair.values = compat::with_edge(repair.values, std::move(edge));
  // A checkpoint hands its inputs to the program's code, which may go by their class or their attributes.
  if (thread.node != nullptr && python::holds_gil()) {
    if (python_calls::Gil gil; gil && !compat::make_alike(tensor, repair.values)) {
      return {.obstacle = obstacle::kOpaqueTensor};
    }
  }
  return repair;
}

}  // namespace

Doubt Doubt::unless_equal(const char* obstacle, const at::Tensor& one, const at::Tensor& other) {
  const Unobserved unobserved(one.device());
  compat::use_on_current_stream(other.storage());
  const auto differs = std::make_shared<Download>(any_differs(one, other));
  return {obstacle, one.device(), [=] { return differs->ready(); }, [=] { return *differs->wait<bool>(); }};
}

void Repair::add(Doubt doubt) {
  if (!doubt.device.is_cpu()) {
    doubts.push_back(std::move(doubt));
  } else if (obstacle == nullptr && doubt.holds()) {
    obstacle = doubt.obstacle;
  }
}

void set_repairing(bool on) {
  std::lock_guard lock(g.lock);
  if (on != repairing()) {
    repairs_from = on ? g.last_serial + 1 : UINT64_MAX;
  }
}

void forget_repaired_sites() {
  std::lock_guard lock(g.lock);
  repaired_sites.clear();
}

void prepare_check_of_backup(Save& save, const c10::TensorImpl& tensor, bool has_sample) {
  auto sample = has_sample ? nullptr : Sample::take(tensor, save.site);
  std::unique_lock lock(g.lock);
  extras_of(save).repair_sample.swap(sample);
  const bool was_repaired = save.site && repaired_sites.count(save.site->key) != 0;
  lock.unlock();
  if (!options().deep && (was_repaired || !compat::storage_of(tensor).resizable())) {
    add_fingerprint(save, tensor);
  }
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

bool serves_recomputation(const Save& save) {
  const RepairRecord* record = save.extras ? save.extras->repair.get() : nullptr;
  return record && record->backup && record->backup->bytes() != 0 && is_for_recomputation(save);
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

void back_up_saves_of_old_values(const c10::TensorImpl& target, uint64_t after) {
  const TensorLayout layout(target);
  Backups(target, {}).make(nullptr, [&](const auto& add) {
    saves_by_storage.for_each_near(plain_storage(target), layout, [&](Save& save) {
      save.serial > after && !save.consumed && !save.is_guard && overlaps(save.layout, layout) ? add(save)
                                                                                               : void();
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
                       const compat::NodePtr& saved_for, const std::optional<Repair>& in_place) {
  if (save == nullptr) {
    return {.obstacle = obstacle::kSavedEarlier};
  }
  const at::Tensor& data = compat::saved_data(saved);
  if (in_place && in_place->obstacle) {
    return *in_place;
  }
  const Reading reading(*save);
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
  if (!edge) {
    return {.obstacle = obstacle::kUnsupported};
  }
  if (!in_place && reading.backup) {
    return hand_over(reading, thread, data, *edge);
  }
  // The tensor has the right values. It is given itself, unless a derivative needs its earlier history.
  Repair repair = in_place ? *in_place : reading.checked_values(data, true);
  const bool keeps_history = c10::GradMode::is_enabled() ? *edge == torch::autograd::impl::gradient_edge(data)
                                                         : edge->is_valid() == data.requires_grad();
  if (repair.values.defined() && !(compat::is_original(saved) && keeps_history)) {
    repair.values = compat::with_edge(data, *edge);
  }
  return repair;
}

Repair repair_silent_change(const ThreadState& thread, Save& save, const at::Tensor& result) try {
  const Reading reading(save);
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
  if (!was_recomputed_right(save)) {
    return {.obstacle = obstacle::kRecomputation};
  }
  // Backward keeps the very tensor where it can, with whatever the program has set on it.
  if (result.is_cpu() && reading.backup->equals(result)) {
    return {.obstacle = obstacle::kUnseenWrite};
  }
  const Edge edge = reading.edge();
  return hand_over(reading, thread, result,
                   edge.function ? edge : torch::autograd::impl::gradient_edge(result));
} catch (const UnreadableMemory&) {
  return {.obstacle = obstacle::kOpaqueTensor};
}

bool has_backup(const Save& save) {
  std::lock_guard lock(g.lock);
  return save.extras && save.extras->repair && save.extras->repair->backup;
}

bool has_its_old_values(Save& save, const at::Tensor& tensor) {
  const c10::TensorImpl* impl = tensor.defined() ? tensor.unsafeGetTensorImpl() : nullptr;
  return impl && plain_storage(*impl) && impl->is_cpu() && !is_foreign(tensor.storage()) &&
         TensorLayout(*impl).same_shape(save.layout) &&
         TensorLayout(*impl).view(tensor.storage()).defined() && Reading(save).backup->equals(tensor);
}

Repair old_values_of(Save& save) {
  return Reading(save).checked_values({}, /*may_share=*/true);
}

bool has_concurrent_writer(const Save& save) {
  const ThreadState& thread = this_thread();
  std::lock_guard lock(g.lock);
  const uint32_t writer = save.extras->repair->thread;
  return writer != thread.number && writer != thread.pass->call.thread;
}

bool is_activation(const SavedVariable& saved, const Save& save) {
  const bool views_leaf = compat::is_trained_leaf(*compat::saved_data(saved).unsafeGetTensorImpl());
  std::lock_guard lock(g.lock);
  return !compat::is_original(saved) || (save.extras->repair->edge.function && !save.name && !views_leaf);
}

bool was_recomputed_right(const Save& save) {
  const auto& checkpointed = save.extras->checkpointed;
  return !checkpointed || checkpointed->checkpoint->was_restored(save);
}

std::shared_ptr<Save> save_from_forward(const c10::TensorImpl& used, uint64_t first, uint64_t last) {
  const TensorLayout layout(used);
  SaveExtras found;
  TensorLayout whole;
  {
    std::lock_guard lock(g.lock);
    // A parameter's first guard since the forward has all of it, as has a save from the forward or before.
    const Save* best = nullptr;
    auto rank = [](const Save& save) { return std::pair(!save.is_guard, save.serial); };
    saves_by_storage.for_each_near(plain_storage(used), layout, [&](const Save& save) {
      const RepairRecord* record = save.extras && !save.standalone ? save.extras->repair.get() : nullptr;
      const bool fits = save.is_guard
                            ? save.name->parameter && save.serial > first && save.name->lost_guard <= first
                            : save.serial <= last && record && record->backup && record->older_saves >= last;
      best = fits && save.layout.covers(layout) && (!best || rank(save) < rank(*best)) ? &save : best;
    });
    if (best == nullptr || !best->extras || !best->extras->repair || !best->extras->repair->backup) {
      return nullptr;
    }
    found.repair = best->extras->repair;
    found.repair_sample = best->extras->sample ? best->extras->sample : best->extras->repair_sample;
    found.guard_history = best->history;
    found.copy_of = best->serial;
    whole = best->layout;
  }
  const at::Tensor view = whole.view(compat::storage_of(used));
  const auto save = view.defined() ? make_standalone_save(view.unsafeGetTensorImpl(), nullptr) : nullptr;
  if (save) {
    std::lock_guard lock(g.lock);
    saves_by_storage.erase(*save);
    std::swap(extras_of(*save), found);
  }
  return save;
}

}  // namespace vprof
