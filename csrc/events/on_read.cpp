// The moment at which backward reads a save, where conflicts and silent changes are decided.
#include "events/events.h"
#include "events/on_repair.h"

namespace vprof {
namespace {

void note_read(const ThreadState& thread, Save& save) {
  // From here on the node may use its save as scratch memory.
  save.consumed.store(!thread.keep_graph, std::memory_order_relaxed);
  save.read_by.store(thread.pass ? thread.pass->id : 0, std::memory_order_relaxed);
}

// In training mode, batch norm saves its running statistics but uses the batch's own. If this pass builds a
// graph, the node is about to save them again, and events/on_save.cpp looks here to exempt those saves too.
void note_ignored(ThreadState& thread, const at::Tensor& statistics) {
  const uint32_t pass = thread.pass ? thread.pass->id : 0;
  if (thread.ignored.node != thread.node || thread.ignored.pass != pass) {
    thread.ignored = {thread.node, pass, {}};
  }
  auto& storages = thread.ignored.storages;
  storages = {statistics.defined() ? plain_storage(*statistics.unsafeGetTensorImpl()) : nullptr, storages[0]};
}

void check_parts(ThreadState& thread, const SavedVariable& saved, const Save& save,
                 const at::Tensor& result) {
  const auto& saves = save.extras->parts;
  const bool any = std::ranges::any_of(saves, [](const auto& part) { return may_have_changed(*part); });
  const auto parts = any ? plain_parts(result) : decltype(plain_parts(result))();
  for (size_t index = 0; index < saves.size(); ++index) {
    if (parts.size() == saves.size() && may_have_changed(*saves[index]) &&
        !tracker.checks().check_for_freed_storage(thread, saved, *saves[index], parts[index])) {
      check_for_silent_change(thread, &saved, *saves[index], parts[index], {},
                              {.unrepaired = repairing() ? unrepaired::kOpaqueTensor : nullptr});
    }
    note_read(thread, *saves[index]);
  }
}

std::optional<Repair> fetch_in_place(ThreadState& thread, const SavedVariable& saved, Save* save,
                                     const at::Tensor& tensor) {
  return thread.restoration && save ? thread.restoration->fetch(saved, *save, tensor) : std::nullopt;
}

void check_values(ThreadState& thread, const SavedVariable& saved, Save& save, at::Tensor& result) {
  const auto in_place = fetch_in_place(thread, saved, &save, result);
  // A recomputation's save of a weight that has its old values was judged when those were put back.
  if (in_place ? in_place->values.defined()
               : tracker.values().repairs.has_swaps() && save.extras && save.extras->checkpoint &&
                     tracker.values().repairs.is_swapped(*result.unsafeGetTensorImpl(), /*wholly=*/true)) {
    return;
  }
  const Repair repair = in_place      ? *in_place
                        : repairing() ? repair_silent_change(thread, save, result)
                                      : Repair();
  if (!repair.is_repeat) {
    check_for_silent_change(thread, &saved, save, result, {}, repair);
  }
  result = repair.values.defined() ? repair.values : result;
}

}  // namespace

bool note_plain_read(ThreadState& thread, const SavedVariable& saved, Save* save) {
  if (!fast_paths() || save == nullptr || thread.pass == nullptr || !compat::saved_data(saved).defined() ||
      is_stale(saved) || save->unusual.load(std::memory_order_relaxed) || options().nan) {
    return false;
  }
  if (save->name) {
    log_read(thread, *save);
  }
  note_read(thread, *save);
  return true;
}

at::Tensor before_read(ThreadState& thread, const SavedVariable& saved, Save* save,
                       const compat::NodePtr& saved_for) {
  if (is_stale(saved)) [[unlikely]] {
    const auto in_place = fetch_in_place(thread, saved, save, compat::saved_data(saved));
    const Repair repair = repairing() ? repair_conflict(thread, saved, save, saved_for, in_place) : Repair();
    const bool raises = !repair.values.defined();
    if (in_place && !raises) {
      return repair.values;
    }
    if (raises && thread.pass != nullptr) {
      thread.pass->outcome->conflicted = true;
      thread.pass->outcome->raised_at = &saved;
    }
    // A node may fetch a save twice, which is one occurrence.
    if (raises || thread.pass == nullptr || save->read_by != thread.pass->id) {
      record_conflict(thread, thread.reader(), saved, raises, repair);
    }
    return repair.values;
  }
  if (!compat::saved_data(saved).defined() && !saved.has_hooks() && thread.node != nullptr) [[unlikely]] {
    record_freed_graph(thread, &saved, save);
  } else if (save == nullptr && thread.pass != nullptr) {
    note_blind_spot(BlindSpot::SavedBeforeRecording, thread.pass->call.site.get());
  }
  return {};
}

void after_read(ThreadState& thread, const SavedVariable& saved, Save& save, at::Tensor& result,
                bool repaired) {
  if (thread.node == nullptr) {
    return;  // someone is inspecting the graph
  }
  tracker.values().writer_search.check(thread);
  if (!repaired && (save.overwritten.load(std::memory_order_acquire) || save.name)) {
    log_read(thread, save);
  }
  if (save.extras && save.extras->ignored) {
    note_ignored(thread, result);
  } else if (save.extras && !save.extras->parts.empty()) {
    check_parts(thread, saved, save, result);
  } else if (!repaired && may_have_changed(save) &&
             !tracker.checks().check_for_freed_storage(thread, saved, save, result)) {
    check_values(thread, saved, save, result);
    if (save.hooked && !save.replay && save.extras && !save.extras->checkpointed) {
      check_unpacked(thread, saved, save, result);
    }
  }
  if (save.extras && save.extras->checkpointed) {
    check_recomputed(thread, saved, save.extras->checkpointed, result);
  }
  if (thread.experiment != nullptr) {
    if (save.hooked || repaired) {
      thread.experiment->note_unpacked(saved, result);
    }
  }
  note_read(thread, save);
  if (save.counted_checkpoint) [[unlikely]] {
    thread.checkpoint = &save;
  }
  if (options().nan && thread.pass != nullptr && save.site != nullptr) {
    PassOutcome& outcome = *thread.pass->outcome;
    const Locked lock;
    outcome.last_saved = save.moment();
    outcome.last_reader = thread.node;
  }
}

}  // namespace vprof
