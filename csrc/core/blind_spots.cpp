#include "core/blind_spots.h"

#include "core/open_traces.h"

namespace vprof {
namespace {

constexpr const char* kReasons[] = {
    "copy_budget",      "not_audited",     "audit_budget",     "graph_capture",
    "opaque_tensor",    "data_replaced",   "refilled_storage", "transfer_in_flight",
    "recomputation",    "nested_backward", "context_tensor",   "saved_before_recording",
    "compiled_graph",   "freed_storage",   "caught_error",     "foreign_memory",
    "crowded_gradient",
};
static_assert(std::size(kReasons) == static_cast<size_t>(BlindSpot::CrowdedGradient) + 1);

}  // namespace

void add_blind_spot(Trace& trace, BlindSpot reason, const Site* site) {
  const char* name = kReasons[static_cast<size_t>(reason)];
  trace.counters().unchecked += reason == BlindSpot::CopyBudget;
  auto describe = [name, site](const auto& stack_id) {
    const std::string place = Json().number("stack", site ? stack_id(*site) : 0).str();
    return Json().text("kind", "blind_spot").text("reason", name).raw("saved", place).str();
  };
  trace.add_evidence(mix(0, std::string_view(name)), /*raised=*/false, trace.step(), 0, {}, describe);
}

void withdraw_blind_spot(Trace& trace, BlindSpot reason) {
  trace.withdraw_evidence(mix(0, std::string_view(kReasons[static_cast<size_t>(reason)])));
}

void note_blind_spot(BlindSpot reason, const Site* site) {
  std::lock_guard lock(g.lock);
  for (const auto& trace : recorded_traces) {
    add_blind_spot(*trace, reason, site);
  }
}

void note_blind_spot(BlindSpot reason, const Site* site, const TraceSteps& traces) {
  std::lock_guard lock(g.lock);
  for (const auto& [trace, step] : traces) {
    add_blind_spot(*trace, reason, site);
  }
}

}  // namespace vprof
