#include "compat/unpacking.h"
#include "values/saved_values.h"

namespace vprof {
namespace {

using torch::autograd::Edge;

// The lock keeps the SavedVariable from letting go of its tensor. Null under hooks.
const c10::TensorImpl* tensor_of(const Locked&, const Save& save) {
  return save.hooked ? nullptr : static_cast<const c10::TensorImpl*>(save.data);
}

// Null where the save cannot be repaired.
RepairRecord* record_of(const Locked& lock, Save& save) {
  if (tracker.values().repairs.standing_reason(lock, save) != nullptr) {
    return nullptr;
  }
  auto& record = extras_of(lock, save).repair;
  if (!record) {
    const c10::TensorImpl* tensor = tensor_of(lock, save);
    record = std::make_shared<RepairRecord>(
        RepairRecord{tensor ? compat::recorded_edge(*tensor) : Edge(), save.version});
    record->unrepaired = tensor && compat::has_tangent(*tensor) ? unrepaired::kOpaqueTensor : nullptr;
  }
  return record->unrepaired ? nullptr : record.get();
}

// Versions are put back by DDP and FSDP2.
bool is_accounted(const Save& save, const RepairRecord& record, uint32_t version) {
  return version == record.version || version == save.version;
}

// After `p.data = new` or `set_`, a view from before shares p's version counter but none of its memory. Two
// storages can lie over the same memory, as those of `from_numpy` do.
bool lies_elsewhere(const Locked& lock, const Save& save, const c10::StorageImpl* written) {
  const c10::TensorImpl* tensor = tensor_of(lock, save);
  const c10::StorageImpl* own = tensor ? plain_storage(*tensor) : nullptr;
  if (written == nullptr || own == nullptr || own == written || own != save.storage()) {
    return false;
  }
  const auto first = reinterpret_cast<uintptr_t>(own->data());
  const auto second = reinterpret_cast<uintptr_t>(written->data());
  return first + own->nbytes() <= second || second + written->nbytes() <= first;
}

bool is_for_recomputation(const Save& save) {
  return save.is_parameter_watch || (save.extras && save.extras->checkpointed);
}

}  // namespace

void Backup::fill(const c10::Storage& storage, const at::Tensor& sparse) {
  std::lock_guard lock(mutex_);
  if (is_settled_) {
    return;
  }
  Budget& budget = tracker.values().budget;
  const TensorLayout held = saved_.packed();
  const int64_t bytes = sparse.defined() ? compat::sparse_bytes(sparse) : held.bytes().end;
  try {
    was_capturing_ = compat::may_be_capturing(device);
    if (!was_capturing_ && budget.grant_backup(device, bytes)) {
      copy_ = sparse.defined() ? std::make_shared<Copy>(sparse)
                               : std::make_shared<Copy>(Use::Backup, saved_, storage, &held);
      budget.add(copy_, Priority::Spare);
      tracker.traces().count(&StatusSlot::copies);
      tracker.traces().count(&StatusSlot::copied_bytes, bytes);
    }
  } catch (const std::exception&) {
    // Out of memory, or a dtype that cannot be copied.
  }
  is_settled_ = true;
}

const char* Backup::failure() const {
  return !is_settled_ || bytes() != 0 ? nullptr
         : was_capturing_             ? unrepaired::kGraphCapture
                                      : unrepaired::kBudget;
}

bool Backup::equals(const at::Tensor& now) {
  std::lock_guard lock(mutex_);
  bool differs = true;
  return copy_ && copy_->read([&](const at::Tensor& values, const at::Tensor&) {
    differs = any_differs(now, values).wait();
  }) && !differs;
}

at::Tensor Backup::restore(bool is_last_reader) {
  at::Tensor restored;
  auto hand_out = [&](const at::Tensor& values, const at::Tensor&) {
    const TensorLayout held = saved_.packed(), wanted = saved_.at_start();
    restored = values.layout() != at::kStrided    ? values.clone()
               : is_last_reader && held == wanted ? held.view(values.storage())
                                                  : copy_elements(held, values.storage(), wanted);
  };
  std::lock_guard lock(mutex_);
  return copy_ && copy_->read(hand_out) ? restored : at::Tensor();
}

Backups::Backups(const c10::TensorImpl& target, const Moment& write, const char* reason)
    : storage_(compat::storage_of(target)),
      device_(compat::device_of(target).value_or(c10::kCPU)),
      write_(write),
      is_activation_(compat::recorded_edge(target).function != nullptr),
      reason_(reason) {}

void Backups::fill() {
  for (const auto& [backup, sparse] : chosen_) {
    backup->fill(storage_, sparse);
  }
}

void Backups::add(const Locked& lock, Save& save) {
  RepairRecord* record = record_of(lock, save);
  if (record == nullptr || (!record->backup && (record->unrepaired = reason_for(lock, save, *record)))) {
    return;
  }
  const bool is_sparse = save.storage() == nullptr;
  if (!record->backup) {
    auto& alike = made_[is_sparse ? save.serial : save.layout().hash()];
    alike = alike ? alike : std::make_shared<Backup>(is_sparse ? TensorLayout() : save.layout(), device_);
    record->backup = alike;
    record->older_saves = tracker.last_serial;
    record->thread = this_thread().number;
    record->is_repeat = write_.time == 0 && !is_sparse;
    tracker.values().repairs.note_backup(lock, save);
  }
  chosen_.emplace_back(record->backup, is_sparse ? compat::shared(*tensor_of(lock, save)) : at::Tensor());
}

const char* Backups::reason_for(const Locked& lock, const Save& save, const RepairRecord& record) const {
  const c10::TensorImpl* tensor = tensor_of(lock, save);
  if (tensor != nullptr && !is_accounted(save, record, compat::version_of(*tensor))) {
    return unrepaired::kUnseenWrite;
  }
  if (save.storage() != nullptr && save.storage() != storage_.unsafeGetStorageImpl()) {
    return unrepaired::kDisplaced;
  }
  if (storage_ && is_foreign(storage_) && !device_.is_cpu()) {
    return unrepaired::kOpaqueTensor;
  }
  // A recomputation makes its activations anew, and repeats the writes that are part of its function.
  if (is_for_recomputation(save) && (is_activation_ || passes_through(write_.site.get(), kInCheckpoint))) {
    return unrepaired::kRecomputation;
  }
  // Healthy programs reset buffers that a forward only logs to, and step each parameter within backward.
  if (save.is_parameter_watch && (!save.name->parameter || this_thread().pass != nullptr)) {
    return unrepaired::kRecomputation;
  }
  return warms_graph_up(write_, save.device_stream().stream) ? unrepaired::kGraphCapture : reason_;
}

const char* Repairs::standing_reason(const Locked&, const Save& save) const {
  const SaveExtras* extras = save.extras.get();
  if (save.is_watched_tensor && !(extras && extras->copy_of)) {
    return unrepaired::kUnsupported;
  }
  if (save.serial < from_.load(std::memory_order_relaxed)) {
    return unrepaired::kSavedEarlier;
  }
  // All that was recomputed from a changed tensor is wrong too, so putting this save right would not do.
  if (save.replay || (extras && extras->checkpoint)) {
    return unrepaired::kRecomputation;
  }
  if (save.exempt) {
    return extras && extras->displaced != Displaced::No ? unrepaired::kDisplaced : unrepaired::kUnsupported;
  }
  const bool is_sparse = save.ByStorage::previous != nullptr || (extras && extras->repair);
  return (save.storage() == nullptr && !is_sparse) || save.has_forward_grad ? unrepaired::kOpaqueTensor
                                                                            : nullptr;
}

void Repairs::set_on(bool on) {
  const Locked lock;
  if (on != is_on()) {
    from_ = on ? tracker.last_serial + 1 : UINT64_MAX;
  }
}

void Repairs::reset() {
  const Locked lock;
  backed_up_sites_.clear();
  interrupted_.clear();
}

void Repairs::prepare_check(Save& save, const c10::TensorImpl& tensor, bool has_sample) {
  auto sample = has_sample ? nullptr : Sample::take(tensor, save.site);
  Locked lock;
  extras_of(lock, save).repair_sample.swap(sample);
  const bool was_repaired = save.site && backed_up_sites_.count(save.site->key) != 0;
  lock.unlock();
  if (!options().deep && (was_repaired || !compat::storage_of(tensor).resizable())) {
    add_fingerprint(save, tensor);
  }
}

void watch_sparse_save(Save& save, const at::Tensor& tensor) {
  if (!save.hooked && !compat::sparse_parts(tensor).empty()) {
    tracker.saves().index_storage(Locked(), save, nullptr);
  }
}

bool awaits_backup(const Locked& lock, const Save& save) {
  const RepairRecord* record = save.extras ? save.extras->repair.get() : nullptr;
  return record && !record->backup && !record->unrepaired &&
         tracker.values().repairs.standing_reason(lock, save) == nullptr;
}

bool serves_recomputation(const Locked&, const Save& save) {
  const RepairRecord* record = save.extras ? save.extras->repair.get() : nullptr;
  return record && record->backup && !record->backup->failure() && is_for_recomputation(save);
}

void back_up_for_write(const c10::TensorImpl& target, const Moment& write, std::optional<uint64_t> after) {
  Backups backups(target, write);
  Locked lock;
  if (const c10::StorageImpl* storage = plain_storage(target)) {
    tracker.saves().for_each_overlapping(lock, storage, TensorLayout(target), [&](Save& save) {
      const bool is_wanted = !after || (save.serial > *after && !save.is_parameter_watch);
      if (is_wanted && !save.consumed) {
        backups.add(lock, save);
      }
    });
  } else {
    tracker.saves().for_each_sharing(lock, compat::counter_of(target), [&](Save& save) {
      if (!save.storage()) {
        backups.add(lock, save);
      }
    });
  }
  lock.unlock();
  backups.fill();
}

void account_for_bump(const c10::TensorImpl& tensor, const Moment& write, uint32_t version_before,
                      bool seen) {
  const bool announces = write.site && (write.site->flags & kAnnouncesWrite);
  const bool reshapes = seen && write.op && write.op->metadata_only;
  const c10::StorageImpl* storage = plain_storage(tensor);
  const TensorLayout layout = storage ? TensorLayout(tensor) : TensorLayout();
  const void* counter = compat::counter_of(tensor);
  const uint32_t version = compat::version_of(tensor);
  Backups backups(tensor, write, storage ? nullptr : unrepaired::kOpaqueTensor);
  Locked lock;
  tracker.saves().for_each_sharing(lock, counter, [&](Save& save) {
    RepairRecord* record = record_of(lock, save);
    if (record == nullptr || record->backup) {
      return;
    }
    const bool same_storage = storage && storage == save.storage();
    const bool lay_beside =
        seen && (same_storage ? !overlaps(save.layout(), layout) : lies_elsewhere(lock, save, storage));
    const bool follows = is_accounted(save, *record, version_before) || version == record->version;
    const bool is_foreseen =
        reshapes || (announces && (same_storage || !save.storage() || lies_elsewhere(lock, save, storage)));
    record->unrepaired = follows && (lay_beside || is_foreseen) ? nullptr : unrepaired::kUnseenWrite;
    record->version = version;
  });
  // The elements are still as they were. But the saved tensor may no longer show them, and a write with
  // `out=` can grow it over them again.
  if (reshapes) {
    tracker.saves().for_each_sharing(lock, counter, [&](Save& save) {
      if (!lies_elsewhere(lock, save, storage)) {
        backups.add(lock, save);
      }
    });
  }
  lock.unlock();
  backups.fill();
  if (announces) {
    back_up_for_write(tensor, write);
  }
}

}  // namespace vprof
