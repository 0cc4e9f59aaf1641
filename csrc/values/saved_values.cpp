
#include "values/saved_values.h"

namespace vprof {

std::shared_ptr<Save> SavedValues::watch(const c10::TensorImpl& tensor, Site* site) {
  const auto save = tracker.saves().watch(&tensor, site);
  if (options().deep && save->storage() != nullptr) {
    add_fingerprint(*save, tensor);
  }
  return save;
}

void SavedValues::when_ready(c10::Device device, TraceSteps traces, std::function<bool()> ready,
                             std::function<void()> conclude) {
  if (device.is_cpu()) {
    return conclude();
  }
  const Locked lock;
  pending_.push_back({device, std::move(traces), std::move(ready), std::move(conclude)});
}

void SavedValues::collect_results(bool wait) {
  std::list<Waiting> items = under_lock([&] { return std::exchange(pending_, {}); });
  std::erase_if(items, [&](Waiting& item) {
    bool done = true, failed = true;  // one that throws must not cost the others their turn
    shielded([&] {
      done = !compat::may_be_capturing(item.device) && (wait || item.ready());
      if (done) {
        item.conclude();
      }
      failed = false;
    });
    if (failed) {
      note_blind_spot(BlindSpot::CopyBudget, nullptr, item.traces);
    }
    return done;
  });
  const Locked lock;
  pending_.splice(pending_.begin(), items);
}

void SavedValues::give_up_results() {
  // Leaked, because freeing what a stalled device still uses might wait for it.
  const auto* items = new auto(under_lock([&] { return std::exchange(pending_, {}); }));
  for (const Waiting& item : *items) {
    note_blind_spot(BlindSpot::CopyBudget, nullptr, item.traces);
  }
}

void SavedValues::reset() {
  budget.reset();
  repairs.reset();
  writer_search.reset();
  audits.reset();
}

void SavedValues::after_fork(const Locked& lock) {
  abandon(pending_);
  abandon(writer_search);
  tracker.searching = false;
  repairs.after_fork(lock);
  replicas.after_fork(lock);
}

}  // namespace vprof
