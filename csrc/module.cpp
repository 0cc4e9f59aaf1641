// The Python bindings. recording/native.py gives their types.
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include "core/open_traces.h"
#include "events/on_fork.h"
#include "events/on_repair.h"
#include "evidence/graph_errors.h"
#include "evidence/pending.h"
#include "evidence/refusals.h"
#include "evidence/unreported.h"
#include "hooks/hooks.h"
#include "origins/model_search.h"
#include "origins/protected_tensors.h"
#include "origins/sites.h"
#include "saves/audit.h"
#include "saves/checkpoints.h"
#include "saves/repair.h"

namespace vprof {
namespace {

void install(py::object callbacks, py::handle module_type, py::handle parameter_type, py::handle module_call,
             py::handle facts) {
  auto phrase = [&](const char* name) { return facts.attr(name).cast<std::string>(); };
  auto text_of = [](py::handle fact) { return fact.attr("text").cast<std::string>(); };
  error_phrases = {phrase("FREED_GRAPH_ERROR"),
                   phrase("REENTRANT_GRAD_ERROR"),
                   text_of(facts.attr("CHECKPOINT_ERROR")),
                   phrase("LEAF_WRITE_ERROR"),
                   phrase("LEAF_VIEW_WRITE_ERROR"),
                   phrase("VIEW_WRITE_ERROR"),
                   text_of(facts.attr("READY_TWICE_ERROR")),
                   {}};
  for (const py::handle fact : facts.attr("FREED_STORAGE_ERRORS")) {
    error_phrases.freed_storage.push_back(text_of(fact));
  }
  python_calls::connect(std::move(callbacks));
  set_model_types(module_type.ptr(), parameter_type.ptr());
  g.module_call = module_call.inc_ref().ptr();
  handle_forks();
  hook_autograd();
  hook_dispatcher();
  on_new_site = [] {
    hook_autograd();
    hook_dispatcher();
  };
}

std::shared_ptr<Trace> make_trace(uint64_t max_bytes) {
  renew_searches();
  if (!recording()) {
    copy_policy.renew();
    restart_audits();
    forget_repaired_sites();
    forget_swaps();
    checkpoint_ended(std::nullopt);  // graphs left over from another recording should cost this one no copies
  }
  return std::make_shared<Trace>(g.lock, max_bytes);
}

void record_to(std::vector<std::shared_ptr<Trace>> traces, py::handle options) {
  if (!traces.empty()) {
    hook_autograd();
    recording() ? void() : forget_protected();  // their addresses may have been reused unseen
    set_repairing(options.attr("repair").cast<bool>());
  }
  // Audits are on by default only where they have passed on real hardware.
  const auto audit = options.attr("audit").cast<std::optional<bool>>();
  g.options = {.nan = options.attr("nan").cast<bool>(),
               .deep = options.attr("deep").cast<bool>(),
               .audit_cpu = audit.value_or(true),
               .audit_devices = audit.value_or(false)};
  strict = options.attr("strict").cast<bool>();
  set_longest_audit_gap(options.attr("audit_interval").cast<uint64_t>());
  set_traces(std::move(traces));
}

}  // namespace
}  // namespace vprof

PYBIND11_MODULE(_vprof, module) {
  using namespace vprof;
  using WithoutGil = py::call_guard<py::gil_scoped_release>;

  py::class_<Trace, std::shared_ptr<Trace>>(module, "Trace", py::module_local())
      .def(py::init(&make_trace))
      .def("name_file", &Trace::name_file)
      .def("attach", &Trace::attach, WithoutGil())
      .def("identify", &Trace::identify, WithoutGil())
      .def(
          "flush", [](Trace& trace, double seconds) { return trace.flush(Urgency::High, seconds); },
          WithoutGil())
      .def("before_fork", &Trace::before_fork)
      .def("is_behind", &Trace::is_behind)
      .def("evidence",
           [](Trace& trace) {
             const auto [section, counts_marks] = trace.evidence();
             return py::make_tuple(py::bytes(section), counts_marks);
           })
      .def("finish", &Trace::finish, WithoutGil())
      .def("abandon", &Trace::abandon)
      .def("closed", &Trace::closed)
      .def("buffered_kinds", &Trace::buffered_kinds)
      .def("now", [](Trace& trace) { return trace.elapsed(this_thread().clock.now()); })
      .def("mute",
           [](Trace& trace, uint32_t record, double up_to) {
             std::lock_guard lock(g.lock);
             trace.mute(record, up_to);
           })
      .def("unmute_all",
           [](Trace& trace) {
             std::lock_guard lock(g.lock);
             trace.unmute_all();
           })
      .def("mark_step", [](Trace& trace) {
        std::lock_guard lock(g.lock);
        trace.mark_step();
      });

  module.def("install", &install);
  module.def("record_to", &record_to);
  module.def(
      "collect_comparisons", [](bool wait) { shielded([&] { collect_comparisons(wait); }); }, WithoutGil());
  module.def(
      "note_uncaught_error", [](const std::string& text) { shielded([&] { on_uncaught_error(text); }); },
      WithoutGil());
  module.def("give_up_comparisons", &give_up_comparisons);
  module.def("report_evidence", [](bool may_raise) { report_evidence(nullptr, may_raise); });
  module.def("set_copy_budget", [](int64_t bytes) { copy_policy.set_byte_budget(bytes); });
  module.def("set_repair_budget", [](int64_t bytes) { copy_policy.set_backup_budget(bytes); });
  module.def("set_may_become_rank", [](bool may) { g.may_become_rank = may; });
  module.def("without_collection", &python_calls::without_collection);
  module.def("disconnect", &python_calls::disconnect);
}
