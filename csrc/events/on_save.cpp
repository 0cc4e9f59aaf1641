#include "events/events.h"

namespace vprof {
namespace {

// Returns the flags of the save's event.
uint8_t index_save(const Locked& lock, Save& save, const c10::TensorImpl& tensor,
                   const c10::StorageImpl* storage) {
  uint8_t flags = 0;
  if (storage != nullptr) [[likely]] {
    flags = tracker.saves().index_storage(lock, save, storage) ? kFirstOfStorage : 0;
  }
  if (save.hooked) [[unlikely]] {
    // PyTorch never checks the version of a hooked save.
    pin_storage(lock, save, tensor);
    flags |= kHooked;
  } else if (const void* counter = compat::counter_of(tensor)) [[likely]] {
    tracker.saves().index_counter(lock, save, counter);
  }
  return flags;
}

VPROF_RARE void before_first_save() {
  tracker.traces().open_files(true);
  if (python_calls::Gil gil; gil && recording()) {
    tracker.origins().models.search_for_parameters();
  }
}

// With create_graph=True, a batch norm node saves its statistics again for its own
// derivative.
VPROF_RARE void exempt_if_ignored(const Locked& lock, const ThreadState& thread, Save& save) {
  const auto& ignored = thread.ignored;
  if (thread.pass && ignored.pass == thread.pass->id && save.storage() && thread.unpacking == 0 &&
      std::ranges::count(ignored.storages, save.storage()) != 0) {
    save.exempt = extras_of(lock, save).ignored = true;
    tracker.saves().ignore_writes(lock, save);
  }
}

// A wrapper's values are followed by watching its inner tensors.
void follow_parts(Save& save, std::span<const at::Tensor> parts) {
  std::vector<std::shared_ptr<Save>> saves;
  for (const at::Tensor& part : parts) {
    Save& inner = *saves.emplace_back(tracker.values().watch(*part.unsafeGetTensorImpl(), save.site));
    const Locked lock;
    inner.hooked = save.hooked;
    inner.replay = save.replay;
    inner.version = save.version;
    if (const Save* recomputing = this_thread().checkpoint) {
      tracker.saves().checkpoints.claim_watch(lock, inner, *recomputing);
    }
  }
  const Locked lock;
  extras_of(lock, save).parts.swap(saves);
}

// What an operator returns without a gradient, and whatever a Function saves without one, may be a workspace.
bool is_meaningful(const at::Tensor& tensor, bool is_output) {
  return tensor.requires_grad() || !(is_output || python::holds_gil());
}

// For a save that is hooked, is no plain tensor, or may be audited.
[[gnu::noinline]] void finish_unusual_save(ThreadState& thread, const SavedVariable& saved, Save& save,
                                           const at::Tensor& tensor, bool is_output) {
  const auto role = compat::checkpoint_role(saved);
  if (role.recomputed && thread.recomputation != nullptr) {
    thread.recomputation->add(tensor, save.moment().site);
  }
  if (compat::is_tracing() || tensor._is_zerotensor()) {
    return;
  }
  if (tensor.is_meta()) {
    return tracker.values().audits.pass_over();
  }
  if (save.site != nullptr && !save.site->has_saved) {
    tracker.values().audits.note_path(*save.site);
  }
  bool is_whole = true;
  const auto parts = plain_parts(tensor, &is_whole);
  if (parts.empty() || !is_whole) {
    note_blind_spot(BlindSpot::OpaqueTensor, save.site);
  }
  if (parts.empty()) {
    if (repairing()) {
      watch_sparse_save(save, tensor);
    }
  } else if (save.storage() == nullptr) {
    follow_parts(save, parts);
  }
  auto save_of_part = [&](size_t index) -> Save& {
    return save.storage() ? save : *save.extras->parts[index];
  };
  tracker.values().writer_search.check(thread);
  // The recomputation's own saves are never read.
  for (size_t index = 0; index < parts.size() && !role.recomputed && !save.exempt && tracker.auditing;
       ++index) {
    tracker.values().audits.audit(save_of_part(index), *parts[index].unsafeGetTensorImpl());
  }
  if (const auto checkpoint = role.call ? checkpoint_of_call(role.call) : nullptr) {
    const SaveExtras* first = parts.empty() ? nullptr : save_of_part(0).extras.get();
    if (first && first->sample) {
      look_for_padding(*checkpoint, tensor);
    }
    auto entry = add_to_checkpoint(checkpoint, save.moment(), parts.empty() ? at::Tensor() : parts.front(),
                                   first ? first->sample : nullptr, is_meaningful(tensor, is_output));
    const Locked lock;
    extras_of(lock, save).checkpointed.swap(entry);
  }
}

}  // namespace

void on_save(SavedVariable& saved, const at::Tensor& variable, bool is_output) {
  const c10::TensorImpl& tensor = *variable.unsafeGetTensorImpl();
  ThreadState& thread = this_thread();
  if (thread.depth > 0) [[unlikely]] {
    return;
  }
  if (tracker.wants_file.load(std::memory_order_relaxed)) [[unlikely]] {
    before_first_save();
  }
  // Not every write is followed by a bump: the copy_ inside clone() is not. A later bump of what is saved
  // here must not be taken for that of a write which came before the save.
  thread.last_targets = 0;
  const CurrentStack stack(thread);
  const c10::StorageImpl* storage = plain_storage(tensor);
  const DeviceStream device_stream = device_stream_of(tensor, storage);
  const uint64_t time = thread.clock.now();
  Locked lock;
  Site* site = stack.site(lock);
  Trace* trace = tracker.event_trace(lock);
  if (trace == nullptr) [[unlikely]] {
    return;
  }
  Save& save = tracker.saves().allocate(lock);
  tracker.saves().attach_tag(lock, save, saved);
  save.site = hold(lock, site);
  save.time = time;
  tracker.saves().set_layout(lock, save, storage ? TensorLayout(tensor) : TensorLayout(), device_stream);
  save.thread = thread.number;
  save.version = compat::saved_version(saved);
  save.hooked = saved.has_hooks();
  save.replay = save.hooked && thread.unpacking > 0;
  save.data = compat::saved_data(saved).unsafeGetTensorImpl();
  const uint8_t flags = index_save(lock, save, tensor, storage);
  NamedTensor* name = tracker.origins().names.find(lock, storage, tensor);
  std::construct_at(&save.name, NamedTensorPtr::reclaim_copy(name));
  if (thread.checkpoint != nullptr || (site && (site->flags & kReentrantCheckpoint))) [[unlikely]] {
    tracker.saves().checkpoints.note_save(lock, save, thread.checkpoint);
  }
  if (thread.node != nullptr && thread.node == thread.ignored.node) [[unlikely]] {
    exempt_if_ignored(lock, thread, save);
  }
  trace->append({.time = time,
                 .value = storage ? storage->nbytes() : 0,
                 .site = trace->id_of(site),
                 .aux = thread.number,
                 .tensor = trace->id_of<TensorName>(name),
                 .storage = storage_id(storage),
                 .version = save.version,
                 .device_stream = trace->id_of(device_stream),
                 .kind = EventKind::Save,
                 .flags = flags});
  end_log(lock, trace);
  if (options().deep && storage != nullptr) [[unlikely]] {
    add_fingerprint(save, tensor);
  }
  if (save.hooked || storage == nullptr || tracker.auditing.load(std::memory_order_relaxed) ||
      (site && !site->has_saved.load(std::memory_order_relaxed))) [[unlikely]] {
    finish_unusual_save(thread, saved, save, variable, is_output);
  }
}

void on_refused_save(const at::Tensor& tensor) {
  if (ThreadState& thread = this_thread(); thread.depth == 0 && thread.recomputation != nullptr) {
    thread.recomputation->add(tensor, current_site(thread));
  }
}

void on_late_hooks(SavedVariable& saved) {
  Save* save = tracker.saves().save_of(saved);
  const at::Tensor& data = compat::saved_data(saved);
  if (save == nullptr || !data.defined()) {
    return;
  }
  const Locked lock;
  save->hooked = true;
  tracker.saves().ignore_bumps(lock, *save);
  if (save->storage() && save->storage() == plain_storage(*data.unsafeGetTensorImpl())) {
    pin_storage(lock, *save, *data.unsafeGetTensorImpl());
  } else {
    save->exempt = true;
  }
  if (save->extras) {
    std::ranges::for_each(save->extras->parts, [](const auto& part) { part->hooked = true; });
  }
}

}  // namespace vprof
