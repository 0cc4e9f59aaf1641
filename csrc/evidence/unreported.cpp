// Tells the program of its findings while it runs.
//
// An occurrence of an evidence record is to be reported, unless Python has muted that record. When a
// top-level pass ends with such evidence, Python judges those records, and mutes each that it need not hear
// of again. So a healthy step calls no Python, and neither does a fault that recurs, nor evidence that is no
// fault.
//
// It belongs to the pass that met it, since a strict recording must raise on that thread and no other. What
// arises outside any followed pass waits for the next pass of its own thread, or for the recording's end.
// What a device answers after the pass has ended goes to the next pass to end.
#include "evidence/checks.h"

namespace vprof {

Checks::Unreported Checks::take_unreported(const PassOutcome* own) {
  Unreported taken;
  const Locked lock;
  for (auto next = unreported_.begin(); next != unreported_.end();) {
    const auto item = next++;
    const auto& [owner, thread, trace, record] = *item;
    if (owner ? owner.get() == own || owner->has_reported
              : own == nullptr || thread == this_thread().number) {
      taken.insert(unreported_.extract(item));
    }
  }
  any_unreported_ = !unreported_.empty();
  return taken;
}

void Checks::report(const Unreported& records_due, bool may_raise) {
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

void Checks::add_unreported(const Locked&, const std::shared_ptr<Trace>& trace, uint32_t record,
                            const Pass* pass) {
  unreported_.emplace(pass ? pass->outcome : nullptr, pass ? 0 : this_thread().number, trace, record);
  any_unreported_ = true;
}

void Checks::report_evidence(const Pass* pass, bool may_raise) {
  if (pass && pass->outer) {
    return;
  }
  const bool is_due = any_unreported_.load(std::memory_order_relaxed) && (!pass || pass->is_step);
  const Unreported records_due =
      is_due ? take_unreported(pass ? pass->outcome.get() : nullptr) : Unreported();
  if (pass) {
    pass->outcome->has_reported.store(true, std::memory_order_relaxed);
  }
  if (!records_due.empty()) [[unlikely]] {
    report(records_due, may_raise);
  }
}

}  // namespace vprof
