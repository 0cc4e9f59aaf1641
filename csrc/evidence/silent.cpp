// Silent changes: saves that pass PyTorch's version check although their values have changed.
#include "evidence/checks.h"

namespace vprof {
namespace {

using State = Comparison::State;

// A reversible layer frees its input and refills it from its output, with the rounding of all later layers.
constexpr double kErrorOfInverse = 1e-2;

// A read whose values may have changed. There are three ways to know: the snapshot from before a write that
// was seen, an audit's sample, and the fingerprint of deep=True.
struct Suspect {
  Comparison comparison;
  Comparison sample;
  Pending<bool> fingerprint_differs;
  SitePtr site;
  TensorLayout layout;
  int64_t watched_elements = 0;  // where more than the save was compared, that many
  bool in_flight = false;        // see Sample
  double tolerance = 0;
  bool can_be_watched = false;
  std::optional<Moment> refill;
  SearchResult found;
  bool is_on_context = false;
  // A checkpoint's other saves were recomputed from the changed values too, and so a node that does not use
  // these may still be wrong, and one that does be further off than its replay.
  bool is_recomputed_from = false;
  BlindSpot if_unchecked = BlindSpot::CopyBudget;

  bool waits() const { return comparison.difference || sample.difference || fingerprint_differs; }
  // Waits for the device.
  bool has_changed() const {
    return comparison.has_changed() || sample.has_changed() || fingerprint_differs.wait();
  }
  bool is_unchecked() const { return comparison.state != State::Untouched && !comparison.covered; }
  bool ready() const { return comparison.ready() && sample.ready() && fingerprint_differs.ready(); }
};

struct Change : Difference {
  bool sampled = false;
};

// Waits for the device. Returns the change, if there was one, and counts a save that could not be cleared.
std::optional<Change> conclude(const Suspect& suspect, const TraceSteps& traces) {
  // A fingerprint dates from the save itself and covers every element, so where there is one it decides.
  if (suspect.fingerprint_differs && !suspect.fingerprint_differs.wait()) {
    return std::nullopt;
  }
  const int64_t elements = suspect.layout.elements();
  const bool changed = suspect.comparison.has_changed();
  Values values = suspect.comparison.values();
  // Where the save is a part of what was compared, a change is surely in that part only if all has changed.
  if (changed && (suspect.watched_elements == 0 || values.changed == suspect.watched_elements)) {
    values = suspect.watched_elements == 0
                 ? values
                 : Values{.state = ValuesState::Changed, .changed = elements, .compared = elements};
    values.elements = elements;
    return Change{{values, suspect.comparison.difference.wait().first_writer}};
  }
  if (const Values sampled = suspect.sample.values(); sampled.state == ValuesState::Changed) {
    if (suspect.in_flight) {
      note_blind_spot(BlindSpot::TransferInFlight, suspect.site.get(), traces);
    } else if (sampled.relative >= 0 && sampled.relative < suspect.tolerance) {
      note_blind_spot(BlindSpot::RefilledStorage, suspect.site.get(), traces);
    } else {
      return Change{{sampled}, true};
    }
  }
  if (suspect.fingerprint_differs && !changed) {
    return Change{{{.state = ValuesState::Changed}}};
  }
  if (changed || suspect.is_unchecked()) {
    note_blind_spot(suspect.if_unchecked, suspect.site.get(), traces);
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

void blame(Evidence& evidence, const Suspect& suspect, const Change& change) {
  const Comparison& comparison = suspect.comparison;
  evidence.values = change.values;
  evidence.add_flag("sampled", change.sampled);
  if (change.first_writer <= comparison.writers.size()) {
    evidence.set_write(comparison.writers[change.first_writer - 1], comparison.writes);
    if (!comparison.followed) {
      evidence.add_json("followed", "false");
    }
    if (evidence.write.site && !evidence.write.version && !evidence.facts.contains("hooked")) {
      evidence.write.version = evidence.saved.version;
    }
  } else {
    blame_unseen_writer(evidence, suspect);
  }
}

// Tells the budget what its copies were good for.
void report_to_budget(const Suspect& suspect, bool is_harmless) {
  for (const Comparison* each : {&suspect.comparison, &suspect.sample}) {
    if (each->claim) {
      const bool changed = each->has_changed();
      tracker.values().budget.note(*each->claim, changed && !is_harmless ? Budget::Outcome::Changed
                                                 : !changed && each->writers.size() > 1
                                                     ? Budget::Outcome::Restored
                                                     : Budget::Outcome::Harmless);
    }
  }
}

// Waits for the device.
void judge(Evidence& evidence, const Suspect& suspect, Outcome outcome) {
  if (suspect.is_recomputed_from) {
    outcome.verdict = outcome.verdict == Verdict::Harmless ? Verdict::Undecided : outcome.verdict;
    outcome.effect = -1;
  }
  bool is_harmless = outcome.verdict == Verdict::Harmless;
  // What a node has not read needs no copy to clear it.
  const auto change =
      is_harmless && !suspect.has_changed() ? std::nullopt : conclude(suspect, evidence.steps);
  if (change && !is_harmless) {
    blame(evidence, suspect, *change);
  }
  // Functions keep one tensor on `ctx` to pass something on from one backward to the next, or as the state of
  // a raw kernel.
  const Moment& write = evidence.write;
  // Without a copy, any of the operators that wrote may have made the change.
  const auto& operators = suspect.comparison.writes;
  const bool is_unfollowed = !write.site && evidence.facts.contains("followed") && !operators.empty();
  const bool is_from_backward =
      is_unfollowed ? std::ranges::all_of(operators, &Moment::in_backward) : write.in_backward;
  const bool is_unseen = (!write.site && !is_unfollowed) ||
                         (evidence.facts.contains("traced") &&
                          (write.in_backward || passes_through(write.site.get(), kAppliesFunction)));
  const bool is_passed_on =
      is_from_backward && !(evidence.subject->name && evidence.subject->name->parameter);
  if (change && suspect.is_on_context && !is_harmless && (is_unseen || is_passed_on)) {
    note_blind_spot(BlindSpot::ContextTensor, suspect.site.get(), evidence.steps, write.site.get());
    is_harmless = !is_unseen;
  } else if (change) {
    tracker.checks().record_change(evidence, outcome);
  }
  report_to_budget(suspect, is_harmless);
}

void judge_when_ready(Evidence evidence, const Suspect& suspect, c10::Device device,
                      const Pending<Outcome>& outcome) {
  if (!suspect.waits()) {
    return judge(evidence, suspect, outcome.wait());
  }
  tracker.values().when_ready(device, evidence.steps, all_ready(suspect, outcome),
                              [=]() mutable { judge(evidence, suspect, outcome.wait()); });
}

Past compare_snapshot(Suspect& suspect, const std::shared_ptr<OverwriteHistory>& history,
                      const at::Tensor& result, bool in_place, bool may_have_moved, bool replayed,
                      uint32_t pass) {
  if (!in_place && !replayed) {
    history->note(Budget::Outcome::Unused);
    return Past();
  }
  const TensorLayout layout(*result.unsafeGetTensorImpl());
  const TensorLayout* where = may_have_moved || !in_place ? &layout : nullptr;
  Comparison& comparison = suspect.comparison;
  comparison = in_place ? history->compare(result.storage(), where, pass)
                        : history->compare_recomputed(*result.unsafeGetTensorImpl());
  if (comparison.state == State::Unchecked) {
    history->note(Budget::Outcome::Unchecked);
    comparison.writes = history->writes();
  }
  return comparison.difference ? OverwriteHistory::past_of(history, where, comparison.covered) : Past();
}

}  // namespace

void check_for_silent_change(ThreadState& thread, const SavedVariable* saved, Save& save,
                             const at::Tensor& result, const std::function<void(Evidence&)>& amend,
                             const Repair& repair, OnContext on_context) {
  const c10::StorageImpl* storage = result.defined() ? plain_storage(*result.unsafeGetTensorImpl()) : nullptr;
  const uint32_t pass = thread.pass ? thread.pass->id : 0;
  Locked lock;
  // Each save of a checkpoint has extras, and between audits they hold nothing to compare.
  if (const SaveExtras* own = save.extras.get();
      own && !save.history && !own->watch_history && !own->sample && !own->searched &&
      !own->fingerprint.defined() && own->displaced == Displaced::No && !repair.values.defined()) {
    return;
  }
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
  suspect.layout = save.layout();
  suspect.watched_elements = extras.watched_elements;
  suspect.refill = extras.refill;
  suspect.tolerance = displaced && !update && !(save.name && save.name->parameter) ? kErrorOfInverse : 0;
  suspect.can_be_watched = suspect.site && same_storage && !displaced;
  suspect.is_on_context = on_context != OnContext::No;
  suspect.is_recomputed_from = in_place && (extras.checkpointed || extras.watch_history);
  // The copy of an expanded tensor has no place for each element of the full one that has replaced it.
  if (extras.has_moved() && !suspect.layout.arranged_like(extras.former_layouts.front()->layout)) {
    suspect.if_unchecked = BlindSpot::DataReplaced;
  }
  Past past = history ? compare_snapshot(suspect, history, result, in_place,
                                         !save.hooked && !extras.watch_history, replayed, pass)
                      : Past();
  // A node that fetches a save twice may have used it as scratch memory in between.
  if (extras.sample && in_place && (pass == 0 || save.read_by != pass)) {
    const TensorLayout layout = save.hooked ? save.layout() : TensorLayout(*result.unsafeGetTensorImpl());
    suspect.sample = extras.sample->compare(layout, result.storage());
    suspect.in_flight = extras.sample->in_flight && !displaced;
    if (suspect.sample.difference && !past.is_whole) {
      const Past sampled = Sample::past_of(extras.sample, layout);
      past = sampled.is_whole || !past.put_back ? sampled : past;
    }
  }
  if (extras.searched) {
    suspect.found = tracker.values().writer_search.conclude(thread, extras.searched);
  }
  // A fingerprint depends on the order of the elements in memory, so it says nothing of a save that has
  // moved.
  if (extras.fingerprint.defined() && !extras.watch_history && same_storage && !displaced &&
      suspect.layout.hash() == extras.fingerprinted_layout) {
    suspect.fingerprint_differs =
        differs_from_fingerprint(extras.fingerprint, suspect.layout, result.storage(), save.site);
  }
  // Each repair is a finding, also where the budget had no time for a snapshot.
  if (repair.values.defined() && !suspect.comparison.covered && !suspect.fingerprint_differs) {
    suspect.fingerprint_differs = any_differs(result, repair.values);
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
  const bool is_certain = device.is_cpu() && suspect.has_changed();
  const bool is_watched = thread.experiment && thread.experiment->watches();
  // A node cannot be given a part of a wrapper in its place.
  const bool is_whole_save = saved && (!save.is_watched_tensor || is_watched);
  const bool has_experiment = (is_whole_save || suspect.is_on_context) && !repair.held;
  const bool may_be_unread = suspect.is_unchecked() && has_experiment && is_watched;
  if ((device.is_cpu() || !suspect.waits()) && !is_certain && !may_be_unread) {
    conclude(suspect, tracker.traces().current_steps(thread));
    return report_to_budget(suspect, false);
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
  if (update) {
    evidence.add_moment("update", *update);
  }
  evidence.set_repair(repair);
  if (amend) {
    amend(evidence);
  }
  // The model may have died by the time of a device's answer, so the name is looked up now. A search is too
  // slow to spend on what is probably healthy: a save that no write has touched, or one whose like was
  // harmless.
  const bool is_likely = suspect.comparison.difference && !suspect.comparison.was_harmless;
  if (!device.is_cpu()) {
    name_subject(evidence, !evidence.subject->name && is_likely && suspect.comparison.claim);
  }
  auto conclude = [=](const Pending<Outcome>& outcome) {
    judge_when_ready(evidence, suspect, device, outcome);
  };
  if (repair.values.defined()) {
    auto put_back = [old = repair.values](const at::Tensor& copy) {
      const TensorLayout to(*copy.unsafeGetTensorImpl());
      arranged(copy, to).copy_(arranged(old, to));
    };
    past = {TensorLayout(*result.unsafeGetTensorImpl()), false, true, put_back};
  }
  if (!has_experiment || (repair.values.defined() && is_watched)) {
    return conclude({});
  }
  investigate(thread, {saved, result, save.site, past, is_certain, is_likely, on_context == OnContext::Array,
                       conclude});
}

void check_kept_tensor(ThreadState& thread, Save& save, const std::string& attribute, bool is_array) {
  const auto [pin, layout] = under_lock([&] { return std::pair(save.pin, save.layout()); });
  const c10::Storage storage = pin.lock();
  auto amend = [&](Evidence& evidence) {
    evidence.add_flag("stashed");
    evidence.add_text("attribute", attribute);
  };
  if (const at::Tensor values = storage ? layout.view(storage) : at::Tensor(); values.defined()) {
    check_for_silent_change(thread, nullptr, save, values, amend, {},
                            is_array ? OnContext::Array : OnContext::Tensor);
  }
}

void judge_earlier_comparison(ThreadState& thread, Save& save, const Comparison& comparison) {
  Suspect suspect;
  suspect.comparison = comparison;
  suspect.site = save.moment().site;
  suspect.layout = save.layout();
  if (comparison.state == State::Unchecked) {
    history_of(save)->note(Budget::Outcome::Unchecked);
  }
  Evidence evidence("silent", thread);
  evidence.set_tensor(&save, {});
  evidence.set_node(*thread.node, nullptr);
  judge_when_ready(evidence, suspect, save.device_stream().device, {});
}

}  // namespace vprof
