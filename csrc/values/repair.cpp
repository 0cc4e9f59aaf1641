#include "compat/engine.h"
#include "compat/unpacking.h"
#include "values/saved_values.h"

namespace vprof {

using torch::autograd::Edge;

namespace {

// Checks the repair's values against what the save has kept of those that were saved.
void check_against_save(Repair& repair, const SaveExtras& extras, const Save& save) {
  const at::Tensor& values = repair.values;
  if (save.storage() == nullptr || save.is_parameter_watch || values.numel() == 0) {
    return;
  }
  const TensorLayout layout(*values.unsafeGetTensorImpl());
  const auto& sample = extras.sample ? extras.sample : extras.repair_sample;
  const Comparison comparison = sample ? sample->compare(layout, values.storage()) : Comparison();
  if (comparison.difference) {
    repair.rule_out_if({all_ready(comparison), [=] { return comparison.has_changed(); }},
                       unrepaired::kUnseenWrite);
  }
  if (const auto differs =
          differs_from_fingerprint(extras.fingerprint, layout, values.storage(), save.site)) {
    repair.rule_out_if(differs, unrepaired::kUnseenWrite);
  } else if (comparison.state == Comparison::State::Untouched && !extras.copy_of) {
    repair.unrepaired = unrepaired::kUnchecked;
  }
}

// One read of a save, with what was known of it at that moment.
struct Reading : RepairRecord {
  explicit Reading(Save& save) : RepairRecord{Edge(), 0, nullptr, unrepaired::kUnseenWrite}, save(save) {
    const Locked lock;
    extras = save.extras ? *save.extras : SaveExtras();
    if (extras.repair) {
      is_only_reader = extras.repair->backup.use_count() == 1;
      RepairRecord::operator=(*extras.repair);
    }
    if (const char* reason = tracker.values().repairs.standing_reason(lock, save)) {
      unrepaired = reason;
    }
  }

  // `intact` serves where there is no backup. Without `may_share`, the values are not the backup's own.
  Repair checked_values(const at::Tensor& intact, bool may_share) const try {
    if (unrepaired != nullptr) {
      return {.unrepaired = unrepaired};
    }
    if (backup && compat::may_be_capturing(backup->device)) {
      return {.unrepaired = unrepaired::kGraphCapture};
    }
    const at::Tensor values = backup ? backup->restore(may_share) : intact;
    if (!values.defined()) {
      return {.unrepaired = backup && backup->failure() ? backup->failure() : unrepaired::kBudget};
    }
    Repair repair{values, backup ? backup->bytes() : 0, nullptr, is_repeat};
    // A node that fetches a save twice may have used it as scratch memory in between.
    if (!save.consumed) {
      check_against_save(repair, extras, save);
    }
    return repair.unrepaired ? Repair{.unrepaired = repair.unrepaired} : repair;
  } catch (const std::exception&) {
    return {.unrepaired = unrepaired::kBudget};  // out of memory
  }

  Save& save;
  SaveExtras extras;
  bool is_only_reader = false;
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
      return {.unrepaired = unrepaired::kOpaqueTensor};
    }
  }
  return repair;
}

}  // namespace

void Repair::rule_out_if(const Pending<bool>& answer, const char* reason) {
  if (!values.is_cpu()) {
    auto first_reason = [=, earlier = doubt] {
      return earlier.wait() ? earlier.wait() : answer.wait() ? reason : nullptr;
    };
    doubt = {all_ready(doubt, answer), first_reason};
  } else if (unrepaired == nullptr && answer.wait()) {
    unrepaired = reason;
  }
}

Repair repair_conflict(const ThreadState& thread, const SavedVariable& saved, Save* save,
                       const compat::NodePtr& saved_for, const std::optional<Repair>& in_place) {
  if (save == nullptr) {
    return {.unrepaired = unrepaired::kSavedEarlier};
  }
  const at::Tensor& data = compat::saved_data(saved);
  if (in_place && in_place->unrepaired) {
    return *in_place;
  }
  const Reading reading(*save);
  if (reading.extras.ignored) {
    return {data};
  }
  if (reading.unrepaired != nullptr) {
    return {.unrepaired = reading.unrepaired};
  }
  const c10::TensorImpl& tensor = *data.unsafeGetTensorImpl();
  if (!reading.backup &&
      (reading.version != compat::version_of(tensor) || !save->storage() ||
       plain_storage(tensor) != save->storage() || TensorLayout(tensor) != save->layout())) {
    return {.unrepaired = unrepaired::kUnseenWrite};
  }
  const auto edge = compat::edge_when_saved(saved, saved_for, reading.edge);
  if (!edge) {
    return {.unrepaired = unrepaired::kUnsupported};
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
  if (reading.unrepaired != nullptr || !reading.backup) {
    return {.unrepaired = reading.unrepaired ? reading.unrepaired : unrepaired::kUnseenWrite};
  }
  if (!result.defined() || !plain_storage(*result.unsafeGetTensorImpl())) {
    return {.unrepaired = unrepaired::kOpaqueTensor};
  }
  // An unpack hook may return a copy of its own, which no write has touched, or another view of the save.
  const TensorLayout layout(*result.unsafeGetTensorImpl());
  if (save.hooked && (result.storage().unsafeGetStorageImpl() != save.storage() || layout != save.layout())) {
    return {.unrepaired = unrepaired::kUnsupported};
  }
  // A save whose history is no longer followed has left the index, and so does not learn of these.
  if (!layout.same_shape(save.layout()) || result.device() != save.device_stream().device ||
      !layout.view(result.storage()).defined()) {
    return {.unrepaired = unrepaired::kDisplaced};
  }
  if (!was_recomputed_right(save)) {
    return {.unrepaired = unrepaired::kRecomputation};
  }
  // Backward keeps the very tensor where it can, with whatever the program has set on it.
  if (result.is_cpu() && reading.backup->equals(result)) {
    return {.unrepaired = unrepaired::kUnseenWrite};
  }
  const Edge edge = reading.edge;
  return hand_over(reading, thread, result,
                   edge.function ? edge : torch::autograd::impl::gradient_edge(result));
} catch (const UnreadableMemory&) {
  return {.unrepaired = unrepaired::kOpaqueTensor};
}

bool has_backup(const Save& save) {
  const Locked lock;
  return save.extras && save.extras->repair && save.extras->repair->backup;
}

bool has_its_old_values(Save& save, const at::Tensor& tensor) {
  const c10::TensorImpl* impl = tensor.defined() ? tensor.unsafeGetTensorImpl() : nullptr;
  return impl && plain_storage(*impl) && impl->is_cpu() && !is_foreign(tensor.storage()) &&
         TensorLayout(*impl).same_shape(save.layout()) &&
         TensorLayout(*impl).view(tensor.storage()).defined() && Reading(save).backup->equals(tensor);
}

Repair old_values_of(Save& save) {
  return Reading(save).checked_values({}, /*may_share=*/true);
}

bool has_concurrent_writer(const Save& save) {
  const ThreadState& thread = this_thread();
  const Locked lock;
  const uint32_t writer = save.extras->repair->thread;
  return writer != thread.number && writer != thread.pass->call.thread;
}

bool is_activation(const SavedVariable& saved, const Save& save) {
  const bool views_leaf = compat::is_trained_leaf(*compat::saved_data(saved).unsafeGetTensorImpl());
  const Locked lock;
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
    const Locked lock;
    // A parameter's first watch since the forward has all of it, as has a save from the forward or before.
    const Save* best = nullptr;
    auto rank = [](const Save& save) { return std::pair(!save.is_parameter_watch, save.serial); };
    tracker.saves().for_each_overlapping(lock, plain_storage(used), layout, [&](const Save& save) {
      const RepairRecord* record =
          save.extras && !save.is_watched_tensor ? save.extras->repair.get() : nullptr;
      const bool fits = save.is_parameter_watch
                            ? save.name->parameter && save.serial > first && save.name->lost_watch <= first
                            : save.serial <= last && record && record->backup && record->older_saves >= last;
      best = fits && save.layout().covers(layout) && (!best || rank(save) < rank(*best)) ? &save : best;
    });
    if (best == nullptr || !best->extras || !best->extras->repair || !best->extras->repair->backup) {
      return nullptr;
    }
    found.repair = best->extras->repair;
    found.repair_sample = best->extras->sample ? best->extras->sample : best->extras->repair_sample;
    found.watch_history = best->history;
    found.copy_of = best->serial;
    whole = best->layout();
  }
  const at::Tensor view = whole.view(compat::storage_of(used));
  const auto save = view.defined() ? tracker.saves().watch(view.unsafeGetTensorImpl(), nullptr) : nullptr;
  if (save) {
    const Locked lock;
    tracker.saves().ignore_writes(lock, *save);
    std::swap(extras_of(lock, *save), found);
  }
  return save;
}

}  // namespace vprof
