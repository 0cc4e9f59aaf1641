#include "events/on_save.h"

#include "compat/engine.h"
#include "core/blind_spots.h"
#include "core/open_traces.h"
#include "core/pass.h"
#include "origins/model_search.h"
#include "origins/sites.h"
#include "origins/wrappers.h"
#include "saves/audit.h"
#include "saves/checkpoints.h"
#include "saves/fingerprint.h"
#include "saves/recomputation.h"
#include "saves/repair.h"
#include "saves/tag.h"
#include "saves/writer_search.h"

namespace vprof {
namespace {

// Needs the lock. Returns the flags of the save's event.
uint8_t index_save(Save& save, const c10::TensorImpl& tensor, const c10::StorageImpl* storage) {
  uint8_t flags = 0;
  if (storage != nullptr) [[likely]] {
    save.layout.assign(tensor);
    flags = saves_by_storage.insert(save, storage) ? kFirstOfStorage : 0;
  }
  if (save.hooked) [[unlikely]] {
    // PyTorch never checks the version of a hooked save.
    pin_storage(save, tensor);
    flags |= kHooked;
  } else if (const void* counter = compat::counter_of(tensor)) [[likely]] {
    saves_by_counter.insert(save, counter);
  }
  return flags;
}

VPROF_RARE void before_first_save() {
  open_files(true);
  if (python_calls::Gil gil; gil && recording()) {
    search_for_parameters();
  }
}

// Needs the lock. With create_graph=True, a batch norm node saves its statistics again for its own
// derivative.
VPROF_RARE void exempt_if_ignored(const ThreadState& thread, Save& save) {
  const auto& ignored = thread.ignored;
  if (thread.pass && ignored.pass == thread.pass->id && save.storage() && thread.unpacking == 0 &&
      std::ranges::count(ignored.storages, save.storage()) != 0) {
    save.exempt = extras_of(save).ignored = true;
    saves_by_storage.erase(save);
  }
}

// A wrapper's values are followed in standalone saves of its inner tensors.
void follow_parts(Save& save, std::span<const at::Tensor> parts) {
  std::vector<std::shared_ptr<Save>> saves;
  for (const at::Tensor& part : parts) {
    Save& inner = *saves.emplace_back(make_standalone_save(part.unsafeGetTensorImpl(), save.site));
    std::lock_guard lock(g.lock);
    inner.hooked = save.hooked;
    inner.replay = save.replay;
    inner.version = save.version;
    if (const Save* recomputing = this_thread().checkpoint) {
      claim_guard(inner, *recomputing);
    }
  }
  std::lock_guard lock(g.lock);
  extras_of(save).parts.swap(saves);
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
  if (compat::is_tracing() || tensor.is_meta() || tensor._is_zerotensor()) {
    return;
  }
  if (save.site != nullptr && !save.site->has_saved) {
    note_path(*save.site);
  }
  bool is_whole = true;
  const auto parts = plain_parts(tensor, &is_whole);
  if (parts.empty() || !is_whole) {
    note_blind_spot(BlindSpot::OpaqueTensor, save.site);
  }
  if (parts.empty()) {
    repairing() ? watch_sparse_save(save, tensor) : void();
  } else if (save.storage() == nullptr) {
    follow_parts(save, parts);
  }
  auto save_of_part = [&](size_t index) -> Save& {
    return save.storage() ? save : *save.extras->parts[index];
  };
  check_watched_saves(thread);
  // The recomputation's own saves are never read.
  for (size_t index = 0; index < parts.size() && !role.recomputed && !save.exempt && g.auditing; ++index) {
    audit_save(save_of_part(index), *parts[index].unsafeGetTensorImpl());
  }
  if (const auto checkpoint = role.call ? checkpoint_of_call(role.call) : nullptr) {
    const SaveExtras* first = parts.empty() ? nullptr : save_of_part(0).extras.get();
    if (first && first->sample) {
      look_for_padding(*checkpoint, tensor);
    }
    auto entry = add_to_checkpoint(checkpoint, save.moment(), parts.empty() ? at::Tensor() : parts.front(),
                                   first ? first->sample : nullptr, is_meaningful(tensor, is_output));
    std::lock_guard lock(g.lock);
    extras_of(save).checkpointed.swap(entry);
  }
}

}  // namespace

void on_save(SavedVariable& saved, const at::Tensor& variable, bool is_output) {
  const c10::TensorImpl& tensor = *variable.unsafeGetTensorImpl();
  ThreadState& thread = this_thread();
  if (thread.depth > 0) [[unlikely]] {
    return;
  }
  if (g.wants_file.load(std::memory_order_relaxed)) [[unlikely]] {
    before_first_save();
  }
  // Not every write is followed by a bump: the copy_ inside clone() is not. A later bump of what is saved
  // here must not be taken for that of a write which came before the save.
  thread.last_targets = 0;
  const CurrentStack stack(thread);
  const c10::StorageImpl* storage = plain_storage(tensor);
  const DeviceStream device_stream = device_stream_of(tensor, storage);
  const uint64_t time = thread.clock.now();
  std::unique_lock lock(g.lock);
  Site* site = stack.site();
  Trace* trace = g.event_trace;
  if (trace == nullptr) [[unlikely]] {
    return;
  }
  Save& save = allocate_save();
  attach_tag(save, saved);
  save.site = hold(site);
  save.time = time;
  save.device_stream = device_stream;
  save.thread = thread.number;
  save.version = compat::saved_version(saved);
  save.hooked = saved.has_hooks();
  save.replay = save.hooked && thread.unpacking > 0;
  save.data = compat::saved_data(saved).unsafeGetTensorImpl();
  const uint8_t flags = index_save(save, tensor, storage);
  NamedTensor* name = find_name(storage, tensor);
  std::construct_at(&save.name, NamedTensorPtr::reclaim_copy(name));
  if (thread.checkpoint != nullptr || (site && (site->flags & kReentrantCheckpoint))) [[unlikely]] {
    note_checkpoint_save(save, thread.checkpoint);
  }
  if (thread.node != nullptr && thread.node == thread.ignored.node) [[unlikely]] {
    exempt_if_ignored(thread, save);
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
  if (save.hooked || storage == nullptr || g.auditing.load(std::memory_order_relaxed) ||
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
  Save* save = save_of(saved);
  const at::Tensor& data = compat::saved_data(saved);
  if (save == nullptr || !data.defined()) {
    return;
  }
  std::lock_guard lock(g.lock);
  save->hooked = true;
  saves_by_counter.erase(*save);
  if (save->storage() && save->storage() == plain_storage(*data.unsafeGetTensorImpl())) {
    pin_storage(*save, *data.unsafeGetTensorImpl());
  } else {
    save->exempt = true;
  }
  if (save->extras) {
    std::ranges::for_each(save->extras->parts, [](const auto& part) { part->hooked = true; });
  }
}

void on_release(SavedVariable& saved) {
  Save* save = save_of(saved);
  if (save == nullptr || save->released) {
    return;
  }
  const Pass* pass = this_thread().pass;
  std::lock_guard lock(g.lock);
  // Backward meets saves in about the reverse of the order in which they were made. The record that was
  // prefetched last time has arrived by now, so it can tell what else its read will need.
  static constinit const Save* arriving = nullptr;
  if (const Save* next = std::exchange(arriving, save->neighbour)) {
    __builtin_prefetch(next->ByCounter::key);
    __builtin_prefetch(next->ByStorage::key);
    __builtin_prefetch(next->data);
  }
  prefetch_save<2>(save->neighbour);
  retire_save(*save);
  save->released = true;
  if (pass != nullptr) {
    save->freed_by = hold(pass->call.site.get());
    save->freed_at = pass->call.time;
  }
}

}  // namespace vprof
