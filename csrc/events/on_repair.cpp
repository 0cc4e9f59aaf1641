#include "events/on_repair.h"

#include "compat/unpacking.h"
#include "core/python_calls.h"
#include "evidence/conflicts.h"
#include "evidence/silent.h"
#include "origins/collectives.h"
#include "origins/compiled_graphs.h"
#include "origins/sites.h"
#include "saves/tag.h"

namespace vprof {
namespace {

// A compiled graph and torch's own checkpoint reach a save only by fetching it, so a copy serves them.
bool takes_a_copy(const Save& save) {
  return in_compiled_graph(save.site) || save.counted_checkpoint;
}

bool is_alone(const Pass& pass) {
  std::lock_guard lock(g.lock);
  return runs_alone(pass);
}

}  // namespace

Restoration::Restoration(ThreadState& thread, Checkpoint* checkpoint)
    : thread_(thread), outer_(std::exchange(thread.restoration, this)), checkpoint_(checkpoint) {
  watch_ = at::addThreadLocalCallback(at::RecordFunctionCallback(on_operator).needsInputs(true));
}

Restoration::~Restoration() {
  shielded([&] { end(); });
  thread_.restoration = outer_;
}

Restoration::Entry& Restoration::prepare(Save& save, const TensorLayout& layout,
                                         const c10::Storage& storage) {
  Entry& entry = entries_.emplace_back(Entry{save.serial, old_values_of(save)});
  const at::Tensor target = storage ? layout.view(storage) : at::Tensor();
  auto shares_it = [&](const auto& gradient) {
    return gradient.first == storage.unsafeGetStorageImpl() && overlaps(gradient.second, layout);
  };
  if (entry.repair.obstacle != nullptr) {
    return entry;
  }
  const char* obstacle = nullptr;
  if (!target.defined() || target.device() != entry.repair.values.device() ||
      !TensorLayout(*entry.repair.values.unsafeGetTensorImpl()).arranged_like(layout)) {
    obstacle = obstacle::kDisplaced;
  } else if (is_collective_output(storage.unsafeGetStorageImpl()) || compat::is_pinned(storage)) {
    obstacle = obstacle::kInFlight;
  } else if (is_foreign(storage) || !can_end_in_time_ || !is_alone(*thread_.pass) ||
             has_concurrent_writer(save) || std::ranges::any_of(gradients_, shares_it)) {
    obstacle = obstacle::kInUse;
  }
  if (obstacle != nullptr) {
    entry.repair = {.obstacle = obstacle};
  } else {
    entry.swap = std::make_shared<Swap>(entry.repair.values, target);
    entry.repair.held = std::make_shared<HeldEvidence>();
  }
  return entry;
}

void Restoration::begin(Entry& entry) {
  try {
    entry.swap ? entry.swap->begin() : void();
  } catch (const std::exception&) {
    entry.repair.obstacle = obstacle::kBudget;  // out of memory
  }
}

// Null where no write has reached the save's elements.
Restoration::Entry* Restoration::prepare_own(const SavedVariable& saved, Save& save,
                                             const at::Tensor& tensor) {
  if (!has_backup(save) || takes_a_copy(save)) {
    return nullptr;
  }
  const c10::TensorImpl* impl = tensor.defined() ? tensor.unsafeGetTensorImpl() : nullptr;
  const bool is_plain = impl != nullptr && plain_storage(*impl) != nullptr;
  const c10::Storage storage = is_plain ? tensor.storage() : impl ? c10::Storage() : save.pin.lock();
  const TensorLayout layout = is_plain ? TensorLayout(*impl) : save.layout;
  // After `p.data = new` the tensor lies in other memory, of which the node's other saves may need the
  // values.
  const bool has_moved = storage.unsafeGetStorageImpl() != save.storage();
  Entry& entry = prepare(
      save, layout,
      (has_moved ? !is_saved_otherwise(save, storage) : layout == save.layout) ? storage : c10::Storage());
  if (!entry.swap) {
    return &entry;
  }
  if (is_stale(saved)) {
    record_conflict(thread_, thread_.node, saved, /*raised=*/false, entry.repair);
  } else if (!entry.repair.is_repeat) {
    check_for_silent_change(thread_, &saved, save, entry.swap->target(), {}, entry.repair);
  }
  return &entry;
}

void Restoration::restore_saves(const std::vector<at::Tensor>& gradients, bool can_end_in_time) {
  serves_function_ = true;
  can_end_in_time_ = can_end_in_time;
  for (const at::Tensor& gradient : gradients) {
    if (const auto* storage = gradient.defined() ? plain_storage(*gradient.unsafeGetTensorImpl()) : nullptr) {
      gradients_.emplace_back(storage, TensorLayout(*gradient.unsafeGetTensorImpl()));
    }
  }
  if (python_calls::Gil gil; gil) {
    compat::for_each_save(*thread_.node, [&](const SavedVariable& saved) {
      // What another hook gives back is known only at the fetch, and may be a copy of its own.
      if (Save* save = save_of(saved);
          save && (!save->hooked || (save->extras && save->extras->checkpointed))) {
        prepare_own(saved, *save, compat::saved_data(saved));
      }
    });
  }
  std::ranges::for_each(entries_, [&](Entry& entry) { begin(entry); });
}

std::optional<Repair> Restoration::fetch(const SavedVariable& saved, Save& save, const at::Tensor& tensor) {
  if (!serves_function_ || thread_.reader() == nullptr || !tensor.defined() ||
      (save.hooked && plain_storage(*tensor.unsafeGetTensorImpl()) != save.storage())) {
    return std::nullopt;
  }
  const auto known = std::ranges::find(entries_, save.serial, &Entry::serial);
  Entry* entry = known != entries_.end() ? &*known : prepare_own(saved, save, tensor);
  if (entry == nullptr) {
    return std::nullopt;
  }
  known == entries_.end() ? begin(*entry) : void();
  if (!entry->swap || entry->repair.obstacle) {
    return Repair{.obstacle = entry->repair.obstacle};
  }
  if (!was_recomputed_right(save)) {
    entry->repair.obstacle = obstacle::kRecomputation;
  }
  // An activation is the node's to use up. A write to a leaf is meant to last.
  if (is_activation(saved, save)) {
    entry->swap->allow_scratch(tensor);
  }
  if (!std::exchange(entry->is_used, true) && is_stale(saved)) {
    try {
      saved.unpack(thread_.node->getptr());
    } catch (const std::exception&) {
      entry->refusal = std::current_exception();
    }
  }
  return Repair{.values = tensor};
}

std::unique_ptr<at::ObserverContext> Restoration::on_operator(const at::RecordFunction& call) {
  ThreadState& thread = this_thread();
  Restoration* self = thread.depth == 0 ? thread.restoration : nullptr;
  if (self != nullptr && (self->checkpoint_ != nullptr || thread.checkpoint != nullptr)) {
    shielded([&] {
      for (const c10::IValue& input : call.inputs()) {
        compat::for_each_tensor(input, [&](const at::Tensor& tensor) { self->use(tensor); });
      }
    });
  }
  return nullptr;
}

void Restoration::use(const at::Tensor& tensor) {
  const c10::TensorImpl& impl = *tensor.unsafeGetTensorImpl();
  const c10::StorageImpl* storage = plain_storage(impl);
  if (storage == nullptr) {
    return;
  }
  if (any_swaps && is_swapped(impl)) {
    return checkpoint_ ? checkpoint_->note_restored(storage) : void();
  }
  const uint64_t first = checkpoint_ ? checkpoint_->first_serial() : thread_.checkpoint->serial;
  const auto save = save_from_forward(impl, first, checkpoint_ ? checkpoint_->last_serial.load() : first);
  if (!save || std::ranges::count(entries_, save->extras->copy_of, &Entry::serial) != 0) {
    return;
  }
  Entry& entry = prepare(*save, save->layout, tensor.storage());
  entry.serial = save->extras->copy_of;
  entry.is_used = true;
  entry.may_be_written = !(save->name && save->name->parameter);
  // The checkpoint's own save of this tensor gives the finding when it is read.
  if (entry.swap && !(checkpoint_ && checkpoint_->has_save_in(storage))) {
    auto amend = [&, site = current_site(thread_)](Evidence& evidence) {
      evidence.saved.site = site;
      evidence.checkpoint = checkpoint_ ? std::nullopt : std::optional(thread_.checkpoint->moment());
      evidence.node.reset();
      evidence.needed.clear();
    };
    check_for_silent_change(thread_, nullptr, *save, entry.swap->target(), amend, entry.repair);
  }
  begin(entry);
  if (checkpoint_ && entry.swap && !entry.repair.obstacle) {
    checkpoint_->note_restored(storage);
  }
}

std::exception_ptr Restoration::end(std::span<at::Tensor> results) {
  if (watch_) {
    at::removeCallback(*std::exchange(watch_, std::nullopt));
  }
  std::list<Entry> entries = std::exchange(entries_, {});
  std::erase_if(entries, [](const Entry& entry) { return !entry.swap; });
  // Whatever fails here, the program must get its new values back.
  shielded([&] {
    for (at::Tensor& result : results) {
      if (result.defined() && any_swaps && is_swapped(*result.unsafeGetTensorImpl())) {
        result = result.clone();
      }
    }
    for (Entry& entry : entries) {
      if (entry.is_used && !entry.repair.obstacle &&
          (entry.swap->check(entry.repair), entry.repair.obstacle)) {
        entry.is_used = !entry.may_be_written;
        checkpoint_ ? checkpoint_->forget_restored() : void();
      }
    }
  });
  std::for_each(entries.rbegin(), entries.rend(), [](Entry& entry) { shielded([&] { entry.swap->end(); }); });
  std::exception_ptr refusal;
  for (const Entry& entry : entries) {
    const bool raises = entry.repair.obstacle && entry.refusal && !refusal;
    refusal = raises ? entry.refusal : refusal;
    release_evidence(*entry.repair.held, {entry.is_used, entry.repair.obstacle, raises, entry.repair.doubts});
  }
  return refusal;
}

}  // namespace vprof
