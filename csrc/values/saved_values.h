// The owner of all copies of values, of their budget, and of the results that a device has yet to deliver.
#pragma once

#include <list>

#include "values/audit.h"
#include "values/history.h"
#include "values/recomputation.h"
#include "values/replicas.h"
#include "values/swap.h"
#include "values/writer_search.h"

namespace vprof {

class SavedValues {
 public:
  Repairs repairs;
  Budget budget;
  Audits audits;
  WriterSearch writer_search;
  Replicas replicas;

  // LiveSaves::watch, with a fingerprint where deep=True asks for one.
  std::shared_ptr<Save> watch(const c10::TensorImpl& tensor, Site* site);

  // Waiting for a device would stall the step, and behind a collective whose peer has died it would hang. So
  // `conclude` runs once `ready` returns true, when a later pass ends or the recording stops; on the CPU, at
  // once. `traces` says who counts it as unchecked if it never does. A conflict gives none: it is recorded
  // already.
  void when_ready(c10::Device device, TraceSteps traces, std::function<bool()> ready,
                  std::function<void()> conclude);
  void collect_results(bool wait);
  // At exit. Counts those that are still pending as unchecked.
  void give_up_results();

  void reset();
  void after_fork(const Locked& lock);

 private:
  struct Waiting {
    c10::Device device;
    TraceSteps traces;
    std::function<bool()> ready;
    std::function<void()> conclude;
  };

  std::list<Waiting> pending_;
};

inline bool repairing() {
  return tracker.values().repairs.is_on();
}

}  // namespace vprof
