#include "recorder/reads.h"

#include "recorder/checkpoints.h"
#include "recorder/device.h"
#include "recorder/evidence.h"
#include "recorder/failures.h"

namespace vprof {
namespace {

// Inside an unpack hook, a read belongs to the hook: a checkpoint is fetching its inputs.
Node* reader(const ThreadState& thread) {
  return thread.unpacking > 0 ? nullptr : thread.node;
}

[[gnu::noinline]] VPROF_HOT void log_read(ThreadState& thread, Save& save) {
  const uint64_t time = thread.clock.now();
  with_log([&](Trace* trace) {
    save.overwrite_logged = false;
    if (trace != nullptr) {
      trace->append({.time = time,
                     .value = save.serial,
                     .site = trace->id_of(save.site),
                     .aux = thread.number,
                     .tensor = trace->id_of<TensorName>(save.name.get()),
                     .storage = storage_id(save.storage()),
                     .version = save.version,
                     .place = trace->id_of(save.place),
                     .kind = EventKind::Read});
    }
  });
}

void mark_read(const ThreadState& thread, Save& save) {
  // From here on the node may use its save as scratch memory.
  save.consumed.store(!thread.keep_graph, std::memory_order_relaxed);
  save.read_by.store(thread.pass ? thread.pass->id : 0, std::memory_order_relaxed);
}

// PyTorch is raising anyway, so here it costs nothing to wait for a device.
void describe_values(Evidence& evidence, Damage& damage, const c10::TensorImpl& data, const Save& save) {
  const bool in_place = plain_storage(data) && plain_storage(data) == save.storage();
  if (!in_place || save.exempt) {
    return;
  }
  const auto comparison = damage.compare(compat::storage_of(data), {});
  if (comparison.summary.defined()) {
    const Unobserved unobserved;
    const Difference difference = PendingDifference(comparison.summary).wait();
    if (difference.changed != 0 || comparison.all_seen) {
      evidence.set_difference(difference);
    }
  } else if (!comparison.overlapped && comparison.all_seen && !save.consumed) {
    const Op* op = evidence.write.op;
    evidence.values = op && !op->metadata_only ? "disjoint" : "unknown";
  }
}

// An RNN's backward kernel uses its saved workspace as scratch memory.
bool rewrites_its_saves(const Node* node) {
  return node != nullptr && node->name().find("Rnn") != std::string::npos;
}

VPROF_RARE void check_values(ThreadState& thread, const SavedVariable& saved, Save& save,
                             const at::Tensor& result) {
  const c10::StorageImpl* storage = result.defined() ? plain_storage(*result.unsafeGetTensorImpl()) : nullptr;
  std::shared_ptr<Damage> damage;
  SaveExtras extras;
  bool replayed = false;
  {
    std::lock_guard guard(g.lock);
    if (save.exempt || save.storage() == nullptr || save.consumed) {
      return;
    }
    extras = save.extras ? *save.extras : SaveExtras();
    damage = extras.shadow ? extras.shadow : save.damage;
    replayed = was_replayed(storage);
  }
  if (extras.fingerprint.defined() && (extras.shadow || (save.read_by && rewrites_its_saves(thread.node)))) {
    extras.fingerprint.reset();
  }
  const bool in_place = storage == save.storage();
  Damage::Comparison comparison;
  if (in_place && (damage || extras.fingerprint.defined())) {
    if (!damage) {
      damage = std::make_shared<Damage>(Damage::Kind::Checked, save.layout, save.version, 0);
    }
    comparison = damage->compare(result.storage(), extras.fingerprint);
  } else if (damage && replayed) {
    comparison = damage->compare_recomputed(result);
  } else if (damage) {
    damage->proved_harmless();
  }
  if (!comparison.summary.defined()) {
    if (comparison.overlapped) {
      count_in_traces(&Status::unchecked);
    }
    return;
  }
  if (comparison.summary.is_cpu() && comparison.summary.const_data_ptr<double>()[0] == 0) {
    return;
  }
  Evidence evidence("silent", thread);
  evidence.set_tensor(&save, result);
  if (Node* node = reader(thread)) {
    evidence.set_node(*node, &saved);
  }
  evidence.recomputed = !in_place;
  evidence.checkpoint = extras.checkpoint;
  evidence.part_of = extras.shadow_elements;
  keep_if_changed(std::move(evidence), comparison, damage);
}

}  // namespace

void keep_conflict(ThreadState& thread, Node* node, const SavedVariable& saved, bool raised) {
  Save* save = save_of(saved);
  const at::Tensor& data = compat::saved_data(saved);
  Evidence evidence("conflict", thread);
  evidence.raised = raised;
  evidence.set_tensor(save, data);
  evidence.saved.version = compat::saved_version(saved);
  if (node != nullptr) {
    evidence.set_node(*node, &saved);
  }
  std::shared_ptr<Damage> damage;
  if (save != nullptr) {
    log_read(thread, *save);
    std::lock_guard guard(g.lock);
    damage = save->damage;
  }
  if (damage) {
    evidence.write = damage->first_bump();
    evidence.later = damage->writes_after(evidence.write.time);
    describe_values(evidence, *damage, *data.unsafeGetTensorImpl(), *save);
  }
  if (!evidence.write.version) {
    evidence.write.version = compat::version_of(*data.unsafeGetTensorImpl());
  }
  keep(evidence);
}

bool note_plain_read(ThreadState& thread, const SavedVariable& saved, Save* save) {
  if (save == nullptr || thread.pass == nullptr || !compat::saved_data(saved).defined() || is_stale(saved) ||
      save->unusual.load(std::memory_order_relaxed) || g.nan.load(std::memory_order_relaxed)) {
    return false;
  }
  if (save->name) {
    log_read(thread, *save);
  }
  mark_read(thread, *save);
  return true;
}

void before_read(ThreadState& thread, const SavedVariable& saved, Save* save) {
  if (is_stale(saved)) [[unlikely]] {
    if (thread.pass != nullptr) {
      thread.pass->outcome->conflicted = true;
      thread.pass->outcome->raised_at = &saved;
    }
    keep_conflict(thread, reader(thread), saved, true);
  } else if (!compat::saved_data(saved).defined() && !saved.has_hooks() && thread.node != nullptr)
      [[unlikely]] {
    keep_freed_save(thread, saved, save);
  }
}

void after_read(ThreadState& thread, const SavedVariable& saved, Save& save, const at::Tensor& result) {
  if (thread.node == nullptr) {
    return;  // someone is inspecting the graph
  }
  const bool damaged = save.damaged.load(std::memory_order_acquire);
  if (damaged || save.name) {
    log_read(thread, save);
  }
  if (damaged || save.extras) [[unlikely]] {
    check_values(thread, saved, save, result);
  }
  mark_read(thread, save);
  if (save.counted_checkpoint) [[unlikely]] {
    thread.checkpoint = &save;
  }
  if (g.nan.load(std::memory_order_relaxed) && thread.pass != nullptr && save.site != nullptr) {
    PassOutcome& outcome = *thread.pass->outcome;
    outcome.scaled = outcome.scaled || (save.site->flags & kGradScaler);
    std::lock_guard guard(g.lock);
    outcome.last_saved = save.moment();
    outcome.last_reader = thread.node;
  }
}

}  // namespace vprof
