// Silent changes: saves that pass PyTorch's version check although their values have changed.
#include "evidence/checks.h"

namespace vprof {
namespace {

using Outcome = Budget::Outcome;
using State = Comparison::State;

// A reversible layer frees its input and refills it from its output, with the rounding of all later layers.
constexpr double kErrorOfInverse = 1e-2;

// A read whose values may have changed. There are three ways to know: the snapshot from before a write that
// was seen, an audit's sample, and the fingerprint of deep=True.
struct Suspect {
  Comparison comparison;
  Comparison sample;
  std::shared_ptr<Download> fingerprint_differs;
  SitePtr site;
  TensorLayout layout;
  int64_t watched_elements = 0;  // where more than the save was compared, that many
  bool in_flight = false;        // see Sample
  double tolerance = 0;
  bool can_be_watched = false;
  std::optional<Moment> refill;
  SearchResult found;

  bool compared() const { return comparison.state >= State::Equal; }
  bool waits() const { return comparison.difference || sample.difference || fingerprint_differs; }
  bool ready() const {
    return comparison.is_ready() && sample.is_ready() &&
           (!fingerprint_differs || fingerprint_differs->ready());
  }
};

struct Change : Difference {
  bool sampled = false;
};

std::optional<Change> change_in_sample(const Suspect& suspect, const TraceSteps& traces) {
  Difference difference = suspect.sample.difference ? suspect.sample.result() : Difference{};
  if (difference.values.state != ValuesState::Changed) {
    return std::nullopt;
  }
  if (suspect.in_flight) {
    note_blind_spot(BlindSpot::TransferInFlight, suspect.site.get(), traces);
    return std::nullopt;
  }
  if (difference.values.relative >= 0 && difference.values.relative < suspect.tolerance) {
    note_blind_spot(BlindSpot::RefilledStorage, suspect.site.get(), traces);
    return std::nullopt;
  }
  difference.values.elements = suspect.layout.elements();
  return Change{difference, true};
}

// Waits for the device. Returns the change, if there was one, and counts a save that could not be cleared.
std::optional<Change> conclude(const Suspect& suspect, const TraceSteps& traces) {
  const Comparison& comparison = suspect.comparison;
  const int64_t elements = suspect.layout.elements();
  Difference difference = suspect.compared() ? comparison.result() : Difference{};
  Values& values = difference.values;
  const bool changed = values.state == ValuesState::Changed;
  if (comparison.claim) {
    tracker.values().budget.note(*comparison.claim, changed                         ? Outcome::Changed
                                                    : comparison.writers.size() > 1 ? Outcome::Restored
                                                                                    : Outcome::Harmless);
  }
  // A fingerprint dates from the save itself and covers every element, so where there is one it decides.
  if (suspect.fingerprint_differs && !*suspect.fingerprint_differs->wait<bool>()) {
    return std::nullopt;
  }
  // Where the save is a part of what was compared, a change is surely in that part only if all has changed.
  if (changed && (suspect.watched_elements == 0 || values.changed == suspect.watched_elements)) {
    values = suspect.watched_elements == 0
                 ? values
                 : Values{.state = ValuesState::Changed, .changed = elements, .compared = elements};
    values.elements = elements;
    return Change{difference};
  }
  if (const auto change = change_in_sample(suspect, traces)) {
    return change;
  }
  if (suspect.fingerprint_differs && !changed) {
    return Change{{{.state = ValuesState::Changed}}};
  }
  if (changed || (comparison.state != State::Untouched && !comparison.covered)) {
    note_blind_spot(BlindSpot::CopyBudget, suspect.site.get(), traces);
  }
  return std::nullopt;
}

void blame_unseen_writer(Evidence& evidence, const Suspect& suspect) {
  const Comparison& comparison = suspect.comparison;
  const SearchResult& found = suspect.found;
  if (suspect.refill) {
    evidence.write = *suspect.refill;
  } else if (comparison.state != State::Untouched && !(comparison.followed && comparison.covered)) {
    // An operator wrote without a copy being made, so that may have been it.
    evidence.add_json("followed", "false");
    evidence.set_write({}, comparison.writes);
  } else if (found.writer) {
    evidence.write = *found.writer;
    evidence.add_flag("traced");
  } else if (found.noticed) {
    evidence.add_moment("intact", *found.intact);
    evidence.add_moment("noticed", *found.noticed);
  } else if (suspect.can_be_watched) {
    tracker.values().writer_search.request(*suspect.site, suspect.layout, evidence.values);
  }
}

void record_change(Evidence& evidence, const Suspect& suspect, const Change& change) {
  const Comparison& comparison = suspect.comparison;
  evidence.values = change.values;
  evidence.add_flag("sampled", change.sampled);
  if (change.first_writer <= comparison.writers.size()) {
    evidence.set_write(comparison.writers[change.first_writer - 1], comparison.writes);
    comparison.followed ? void() : evidence.add_json("followed", "false");
    if (evidence.write.site && !evidence.write.version && !evidence.facts.contains("hooked")) {
      evidence.write.version = evidence.saved.version;
    }
  } else {
    blame_unseen_writer(evidence, suspect);
  }
  record_evidence(evidence);
}

void compare_snapshot(Suspect& suspect, OverwriteHistory& history, const at::Tensor& result, bool in_place,
                      bool may_have_moved, bool replayed, uint32_t pass) {
  if (in_place) {
    const TensorLayout layout(*result.unsafeGetTensorImpl());
    suspect.comparison = history.compare(result.storage(), may_have_moved ? &layout : nullptr, pass);
  } else if (replayed) {
    suspect.comparison = history.compare_recomputed(*result.unsafeGetTensorImpl());
  } else {
    history.note(Outcome::Unused);
  }
  if (suspect.comparison.state == State::Unchecked) {
    history.note(Outcome::Unchecked);
    suspect.comparison.writes = history.writes();
  }
}

void compare_fingerprint(Suspect& suspect, const SaveExtras& extras, const c10::Storage& storage) {
  // A fingerprint depends on the order of the elements in memory, so it says nothing of a save that has
  // moved.
  if (suspect.layout.hash() != extras.fingerprinted_layout) {
    return;
  }
  if (const at::Tensor now = fingerprint(suspect.layout, storage, suspect.site.get()); now.defined()) {
    const Unobserved unobserved(now.device());
    compat::use_on_current_stream(extras.fingerprint.storage());
    suspect.fingerprint_differs = std::make_shared<Download>(now.ne(extras.fingerprint));
  }
}

}  // namespace

void check_for_silent_change(ThreadState& thread, const SavedVariable* saved, Save& save,
                             const at::Tensor& result, const std::function<void(Evidence&)>& amend,
                             const Repair& repair) {
  const c10::StorageImpl* storage = result.defined() ? plain_storage(*result.unsafeGetTensorImpl()) : nullptr;
  const uint32_t pass = thread.pass ? thread.pass->id : 0;
  Locked lock;
  const SaveExtras extras = save.extras ? *save.extras : SaveExtras();
  const bool displaced = extras.displaced != Displaced::No;
  if ((save.exempt && !displaced) || save.storage() == nullptr || save.consumed) {
    return;
  }
  const auto history = displaced ? nullptr : extras.watch_history ? extras.watch_history : save.history;
  const bool replayed = tracker.saves().checkpoints.was_replayed(lock, storage);
  const auto update = displaced ? tracker.values().audits.update_since(lock, save.time) : std::nullopt;
  lock.unlock();

  // Without hooks, what backward gets is the saved tensor itself, wherever `p.data = new` may have put it.
  const bool same_storage = storage == save.storage();
  const bool in_place = storage != nullptr && (same_storage || !save.hooked);
  Suspect suspect;
  suspect.site = save.moment().site;
  suspect.layout = save.layout;
  suspect.watched_elements = extras.watched_elements;
  suspect.refill = extras.refill;
  suspect.tolerance = displaced && !update && !(save.name && save.name->parameter) ? kErrorOfInverse : 0;
  suspect.can_be_watched = suspect.site && same_storage && !displaced;
  if (history) {
    compare_snapshot(suspect, *history, result, in_place, !save.hooked && !extras.watch_history, replayed,
                     pass);
  }
  // A node that fetches a save twice may have used it as scratch memory in between.
  if (extras.sample && in_place && (pass == 0 || save.read_by != pass)) {
    const TensorLayout layout = save.hooked ? save.layout : TensorLayout(*result.unsafeGetTensorImpl());
    suspect.sample = extras.sample->compare(layout, result.storage());
    suspect.in_flight = extras.sample->in_flight && !displaced;
  }
  if (extras.searched) {
    suspect.found = tracker.values().writer_search.conclude(thread, extras.searched);
  }
  if (extras.fingerprint.defined() && !extras.watch_history && same_storage && !displaced) {
    compare_fingerprint(suspect, extras, result.storage());
  }
  // Each repair is a finding, also where the budget had no time for a snapshot.
  if (repair.values.defined() && !suspect.comparison.covered && !suspect.fingerprint_differs) {
    const Unobserved unobserved(result.device());
    suspect.fingerprint_differs = std::make_shared<Download>(any_differs(result, repair.values));
  }
  if (suspect.sample.unreadable || suspect.comparison.unreadable) {
    return note_blind_spot(BlindSpot::ForeignMemory, save.site);
  }
  if (displaced && in_place && suspect.sample.state == State::Untouched) {
    note_blind_spot(
        extras.displaced == Displaced::Freed ? BlindSpot::RefilledStorage : BlindSpot::DataReplaced,
        save.site);
  }
  if (suspect.comparison.state == State::Untouched && !suspect.waits()) {
    return;
  }

  // Where the answer is at hand and says that all is well, the evidence need not even be gathered.
  const c10::Device device = result.device();
  const bool at_hand = device.is_cpu() || !suspect.waits();
  const auto change = at_hand ? conclude(suspect, tracker.traces().current_steps(thread)) : std::nullopt;
  if (at_hand && !change) {
    return;
  }
  Evidence evidence("silent", thread);
  evidence.set_tensor(&save, result);
  if (Node* node = thread.reader()) {
    evidence.set_node(*node, saved);
  }
  evidence.checkpoint = extras.checkpoint;
  evidence.add_flag("recomputed", !in_place);
  evidence.add_flag("reread", save.read_by != 0);
  evidence.add_flag("pinned", compat::is_pinned(result.storage()));
  evidence.add_flag("refilled", displaced);
  update ? evidence.add_moment("update", *update) : void();
  evidence.set_repair(repair);
  if (amend) {
    amend(evidence);
  }
  if (at_hand) {
    return record_change(evidence, suspect, *change);
  }
  // The model may have died by the time of the answer, so the name is looked up now. A search is too slow to
  // spend on what is probably healthy: a save that no write has touched, or one whose like has been found
  // equal.
  const auto& claim = suspect.comparison.claim;
  name_subject(evidence, !evidence.subject->name && claim && !claim->was_harmless);
  tracker.values().when_ready(
      device, evidence.steps, [=] { return suspect.ready(); },
      [=]() mutable {
        if (const auto late = conclude(suspect, evidence.steps)) {
          record_change(evidence, suspect, *late);
        }
      });
}

void judge_earlier_comparison(ThreadState& thread, Save& save, const Comparison& comparison) {
  Suspect suspect;
  suspect.comparison = comparison;
  suspect.site = save.moment().site;
  suspect.layout = save.layout;
  if (comparison.state == State::Unchecked) {
    history_of(save)->note(Outcome::Unchecked);
  }
  Evidence evidence("silent", thread);
  evidence.set_tensor(&save, {});
  evidence.set_node(*thread.node, nullptr);
  auto judge = [=]() mutable {
    if (const auto change = conclude(suspect, evidence.steps)) {
      record_change(evidence, suspect, *change);
    }
  };
  suspect.ready() ? judge()
                  : tracker.values().when_ready(
                        save.device_stream.device, evidence.steps, [=] { return suspect.ready(); }, judge);
}

}  // namespace vprof
