#include "events/on_repair.h"
#include "compat/unpacking.h"

namespace vprof {
namespace {

// A compiled graph and torch's own checkpoint reach a save only by fetching it, so a copy serves them.
bool takes_a_copy(const Save& save) {
  return in_compiled_graph(save.site) || save.counted_checkpoint;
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
  Entry& entry = entries_.emplace_back(Entry{save.serial, save.place_key(), old_values_of(save)});
  const at::Tensor target = storage ? layout.view(storage) : at::Tensor();
  auto shares_it = [&](const auto& gradient) {
    return gradient.first == storage.unsafeGetStorageImpl() && overlaps(gradient.second, layout);
  };
  if (entry.repair.unrepaired != nullptr) {
    return entry;
  }
  auto is_shared = [&] {
    const Locked lock;
    return !tracker.traces().runs_alone(lock, *thread_.pass) ||
           tracker.values().repairs.was_interrupted(lock, entry.key);
  };
  const char* reason = nullptr;
  if (!target.defined() || target.device() != entry.repair.values.device() ||
      !TensorLayout(*entry.repair.values.unsafeGetTensorImpl()).arranged_like(layout)) {
    reason = unrepaired::kDisplaced;
  } else if (tracker.origins().collectives.is_writing(storage.unsafeGetStorageImpl()) ||
             compat::is_pinned(storage)) {
    reason = unrepaired::kInFlight;
  } else if (is_foreign(storage) || !can_end_in_time_ || is_shared() || has_concurrent_writer(save) ||
             std::ranges::any_of(gradients_, shares_it)) {
    reason = unrepaired::kInUse;
  }
  if (reason != nullptr) {
    entry.repair = {.unrepaired = reason};
  } else {
    entry.swap = std::make_shared<Swap>(entry.repair.values, target);
    entry.repair.held = std::make_shared<HeldEvidence>();
  }
  return entry;
}

void Restoration::begin(Entry& entry) {
  try {
    if (entry.swap) {
      entry.swap->begin();
    }
  } catch (const std::exception&) {
    entry.repair.unrepaired = unrepaired::kBudget;  // out of memory
  }
}

// Null where no write has reached the save's elements.
Restoration::Entry* Restoration::prepare_own(const SavedVariable& saved, Save& save,
                                             const at::Tensor& tensor) {
  if (!has_backup(save) || takes_a_copy(save) || (!is_stale(saved) && has_its_old_values(save, tensor))) {
    return nullptr;
  }
  const c10::TensorImpl* impl = tensor.defined() ? tensor.unsafeGetTensorImpl() : nullptr;
  const bool is_plain = impl != nullptr && plain_storage(*impl) != nullptr;
  const c10::Storage storage = is_plain ? tensor.storage() : impl ? c10::Storage() : save.pin.lock();
  const TensorLayout layout = is_plain ? TensorLayout(*impl) : save.layout();
  // After `p.data = new` the tensor lies in other memory, which nothing else may be using.
  const bool is_its_own = storage.unsafeGetStorageImpl() == save.storage() && layout == save.layout() &&
                          (!save.extras->has_moved() || storage.use_count() == 2);
  Entry& entry = prepare(save, layout, is_its_own ? storage : c10::Storage());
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
  python_calls::Gil gil;
  can_end_in_time_ &= static_cast<bool>(gil);
  if (gil) {
    compat::for_each_save(*thread_.node, [&](const SavedVariable& saved) {
      // What another hook gives back is known only at the fetch, and may be a copy of its own.
      if (Save* save = tracker.saves().save_of(saved);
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
  if (known == entries_.end()) {
    begin(*entry);
  }
  if (!entry->swap || entry->repair.unrepaired) {
    return Repair{.unrepaired = entry->repair.unrepaired};
  }
  if (!was_recomputed_right(save)) {
    entry->repair.unrepaired = unrepaired::kRecomputation;
  }
  // Where PyTorch would have raised, an activation is the node's to use up, as a clone would be. Any other
  // write lasts without a repair, and so must with one.
  if (is_stale(saved) && is_activation(saved, save)) {
    entry->swap->allow_scratch(tensor);
  }
  entry->is_used = true;
  if (!entry->refusal && is_stale(saved)) {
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
  if (self != nullptr) {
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
  for (Entry& entry : entries_) {
    entry.is_used |= entry.swap && entry.swap->overlaps(impl);
  }
  if (storage == nullptr || (checkpoint_ == nullptr && thread_.checkpoint == nullptr)) {
    return;
  }
  if (tracker.values().repairs.has_swaps() && tracker.values().repairs.is_swapped(impl, /*wholly=*/true)) {
    if (checkpoint_) {
      restored_.emplace_back(storage, TensorLayout(impl));
    }
    return;
  }
  const uint64_t first = checkpoint_ ? checkpoint_->first_serial() : thread_.checkpoint->serial;
  const auto save = save_from_forward(impl, first, checkpoint_ ? checkpoint_->last_serial.load() : first);
  if (!save || std::ranges::count(entries_, save->extras->copy_of, &Entry::serial) != 0) {
    return;
  }
  Entry& entry = prepare(*save, save->layout(), tensor.storage());
  entry.serial = save->extras->copy_of;
  entry.is_used = true;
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
  restored_.emplace_back(storage, save->layout());
}

std::exception_ptr Restoration::end(std::span<at::Tensor> results) {
  if (watch_) {
    at::removeCallback(*std::exchange(watch_, std::nullopt));
  }
  std::list<Entry> entries = std::exchange(entries_, {});
  bool is_sound = std::erase_if(entries, [](const Entry& entry) { return !entry.swap; }) == 0;
  // Whatever fails here, the program must get its new values back.
  shielded([&] {
    for (at::Tensor& result : results) {
      if (result.defined() && tracker.values().repairs.has_swaps() &&
          tracker.values().repairs.is_swapped(*result.unsafeGetTensorImpl(), /*wholly=*/false)) {
        result = result.clone();
      }
    }
    for (Entry& entry : entries) {
      if (entry.is_used && !entry.repair.unrepaired) {
        entry.swap->check(entry.repair);
        if (entry.repair.unrepaired) {
          tracker.values().repairs.note_interrupted(Locked(), entry.key);
        }
      }
      is_sound &= entry.repair.unrepaired == nullptr;
    }
  });
  // Most fetches find the checkpoint recomputed already.
  if (checkpoint_ != nullptr && thread_.recomputation->size() != 0) {
    std::lock_guard lock(checkpoint_->mutex);
    checkpoint_->restored = is_sound ? std::move(restored_) : Regions();
  }
  std::for_each(entries.rbegin(), entries.rend(), [](Entry& entry) { shielded([&] { entry.swap->end(); }); });
  std::exception_ptr refusal;
  for (const Entry& entry : entries) {
    const bool raises = entry.repair.unrepaired && entry.refusal && !refusal;
    refusal = raises ? entry.refusal : refusal;
    release_evidence(*entry.repair.held,
                     {entry.is_used, entry.repair.unrepaired, raises, entry.repair.doubt});
  }
  return refusal;
}

}  // namespace vprof
