#include "evidence/unreported.h"

#include "core/python_calls.h"

namespace vprof {
namespace {

// Who met it: a pass, or else a thread. Then the trace, and its record.
using Unreported =
    std::set<std::tuple<std::shared_ptr<PassOutcome>, uint32_t, std::shared_ptr<Trace>, uint32_t>>;

Unreported* unreported = new Unreported;  // under g.lock
std::atomic<bool> any_unreported{false};

Unreported take_unreported(const PassOutcome* own) {
  Unreported taken;
  std::lock_guard lock(g.lock);
  for (auto next = unreported->begin(); next != unreported->end();) {
    const auto item = next++;
    const auto& [owner, thread, trace, record] = *item;
    if (owner ? owner.get() == own || owner->has_reported
              : own == nullptr || thread == this_thread().number) {
      taken.insert(unreported->extract(item));
    }
  }
  any_unreported = !unreported->empty();
  return taken;
}

VPROF_RARE void report(const Unreported& records_due, bool may_raise) {
  python_calls::Gil gil;
  if (!gil) {
    return;
  }
  py::object announce = py::none();
  shielded([&] {
    py::list records;
    for (const auto& [owner, thread, trace, record] : records_due) {
      records.append(py::make_tuple(trace, record));
    }
    announce = python_calls::call("judge_unreported", py::make_tuple(records, may_raise));
  });
  if (!announce.is_none()) {
    gil.call_program(announce);
  }
}

}  // namespace

void add_unreported(const std::shared_ptr<Trace>& trace, uint32_t record, const Pass* pass) {
  g.lock.check_held();
  unreported->emplace(pass ? pass->outcome : nullptr, pass ? 0 : this_thread().number, trace, record);
  any_unreported = true;
}

void report_evidence(const Pass* pass, bool may_raise) {
  if (pass && pass->outer) {
    return;
  }
  const bool is_due = any_unreported.load(std::memory_order_relaxed) && (!pass || pass->is_step);
  const Unreported records_due =
      is_due ? take_unreported(pass ? pass->outcome.get() : nullptr) : Unreported();
  if (pass) {
    pass->outcome->has_reported.store(true, std::memory_order_relaxed);
  }
  if (!records_due.empty()) [[unlikely]] {
    report(records_due, may_raise);
  }
}

void abandon_unreported() {
  unreported = new Unreported;
}

}  // namespace vprof
