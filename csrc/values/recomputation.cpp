#include "values/saved_values.h"

namespace vprof {
namespace {

// Kernels that add atomically differ from run to run in the last bit. Each later rounding to a coarser format
// can widen that, up to a few units of its last place. A device may multiply float32 in a format of 10 bits.
double rounding_of(const at::Tensor& values) {
  if (!values.is_floating_point() && !values.is_complex()) {
    return 0;
  }
  switch (c10::toRealValueType(values.scalar_type())) {
    case at::kDouble:
      return 1e-10;
    case at::kFloat:
      return values.is_cpu() ? 1e-4 : 2e-3;
    case at::kHalf:
      return 4e-3;
    default:
      return 3e-2;
  }
}

void describe(SaveOfRun& description, const at::Tensor& values) {
  if (values.defined()) {
    const c10::TensorImpl& tensor = *values.unsafeGetTensorImpl();
    description.layout.emplace(tensor);
    description.storage = WeakStorage(tensor);
    const Locked lock;
    description.name =
        NamedTensorPtr::reclaim_copy(tracker.origins().names.find(lock, plain_storage(tensor), tensor));
  }
}

}  // namespace

std::vector<std::shared_ptr<CheckpointedSave>> Checkpoint::live_saves() {
  std::vector<std::shared_ptr<CheckpointedSave>> live;
  std::lock_guard lock(mutex);
  std::ranges::transform(saves, std::back_inserter(live), [](const auto& weak) { return weak.lock(); });
  return live;
}

bool Checkpoint::was_restored(const Save& save) {
  std::lock_guard lock(mutex);
  return std::ranges::any_of(restored, [&](const auto& each) {
    return each.first == save.storage() && each.second.covers(save.layout());
  });
}

bool Checkpoint::has_save_in(const c10::StorageImpl* storage) {
  return std::ranges::any_of(live_saves(),
                             [&](const auto& save) { return save && save->storage.address() == storage; });
}

std::shared_ptr<Checkpoint> checkpoint_of_call(PyObject* call) {
  Objects& objects = tracker.origins().objects;
  if (auto known = objects.attached<Checkpoint>(call)) {
    return known;
  }
  python_calls::Gil gil;
  if (!gil) {
    return nullptr;
  }
  const auto checkpoint = std::make_shared<Checkpoint>();
  checkpoint->waiting = repairing() ? tracker.saves().checkpoints.make_waiting_save(nullptr) : nullptr;
  return objects.attach(call, checkpoint);
}

void look_for_padding(Checkpoint& checkpoint, const at::Tensor& tensor) {
  // A mixture of experts pads its tokens, and the grouped product skips the rows past its last group.
  if (compat::is_made_from(tensor, "GroupedMmBackward0", checkpoint.first_node)) {
    std::lock_guard lock(checkpoint.mutex);
    checkpoint.has_padding = true;
  }
}

std::shared_ptr<CheckpointedSave> add_to_checkpoint(const std::shared_ptr<Checkpoint>& checkpoint,
                                                    Moment saved, const at::Tensor& values,
                                                    std::shared_ptr<Sample> sample, bool meaningful) {
  auto save = std::make_shared<CheckpointedSave>();
  save->checkpoint = checkpoint;
  save->saved = std::move(saved);
  save->sample = std::move(sample);
  describe(*save, values);
  std::lock_guard lock(checkpoint->mutex);
  save->meaningful = meaningful && !checkpoint->has_padding;
  checkpoint->saves.push_back(save);
  checkpoint->device = values.defined() && !values.is_cpu() ? values.device() : checkpoint->device;
  checkpoint->last_serial.store(tracker.last_serial.load(std::memory_order_relaxed),
                                std::memory_order_relaxed);
  checkpoint->rounding = std::max(checkpoint->rounding, values.defined() ? rounding_of(values) : 0);
  return save;
}

void Recomputation::add(const at::Tensor& tensor, SitePtr site) {
  const auto parts = plain_parts(tensor);
  CheckpointedSave::Recomputed recomputed;
  recomputed.saved = {.site = std::move(site), .thread = thread_.number, .time = thread_.clock.now()};
  describe(recomputed, parts.empty() ? at::Tensor() : parts.front());

  const auto all = size_ == 0 ? checkpoint_->live_saves() : decltype(checkpoint_->live_saves())();
  std::vector<std::optional<CheckpointedSave::Recomputed>> replaced;
  std::shared_ptr<CheckpointedSave> save;
  std::lock_guard lock(checkpoint_->mutex);
  checkpoint_->reported &= size_ != 0;
  for (const auto& each : all) {
    if (each && each->recomputed) {
      replaced.push_back(std::exchange(each->recomputed, std::nullopt));
    }
  }
  save = size_ < checkpoint_->saves.size() ? checkpoint_->saves[size_].lock() : nullptr;
  ++size_;
  if (!save) {
    return;
  }
  // A weight or an input is the same memory both times. If that has changed, it is a silent finding.
  const bool is_new_memory = recomputed.layout && recomputed.storage.address() != save->storage.address();
  if (is_new_memory && !save->is_filled_later && save->sample && !save->sample->in_flight) {
    const c10::Storage& storage = parts.front().storage();
    if (!tracker.origins().collectives.is_writing(storage.unsafeGetStorageImpl())) {
      recomputed.comparison = save->sample->compare(*recomputed.layout, storage);
    }
  }
  // A raw write to a weight shows in its sample. A device would answer too late, and then both are findings.
  if (recomputed.layout && !is_new_memory && save->sample && parts.front().is_cpu() &&
      save->sample->differs(parts.front().storage())) {
    save->is_overwritten = true;
  }
  if (save->recomputed) {
    replaced.push_back(std::exchange(save->recomputed, std::nullopt));
  }
  save->recomputed = std::move(recomputed);
}

}  // namespace vprof
