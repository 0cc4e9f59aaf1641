// The Python bindings. recording/native.py gives their types.
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include "evidence/checks.h"
#include "hooks/hooks.h"

namespace vprof {
namespace {

void install(py::object callbacks, py::handle module_type, py::handle parameter_type, py::handle module_call,
             py::handle ddp_constructor, py::handle facts) {
  auto phrase = [&](const char* name) { return facts.attr(name).cast<std::string>(); };
  auto text_of = [](py::handle fact) { return fact.attr("text").cast<std::string>(); };
  using Reasons = decltype(ErrorPhrases::overlap);
  auto reasons = [&](const char* name) {
    Reasons found;
    for (const auto [fact, reason] : facts.attr(name).cast<py::dict>()) {
      found.emplace_back(reason.cast<std::string>(), text_of(fact));
    }
    return found;
  };
  tracker.checks().phrases = {phrase("FREED_GRAPH_ERROR"),
                              phrase("REENTRANT_GRAD_ERROR"),
                              text_of(facts.attr("CHECKPOINT_ERROR")),
                              phrase("LEAF_WRITE_ERROR"),
                              phrase("LEAF_VIEW_WRITE_ERROR"),
                              phrase("VIEW_WRITE_ERROR"),
                              phrase("VIEW_MODIFIED_ERROR"),
                              reasons("INFERENCE_ERRORS"),
                              reasons("OVERLAP_ERRORS"),
                              text_of(facts.attr("READY_TWICE_ERROR")),
                              {}};
  for (const py::handle fact : facts.attr("FREED_STORAGE_ERRORS")) {
    tracker.checks().phrases.freed_storage.push_back(text_of(fact));
  }
  python_calls::connect(std::move(callbacks));
  tracker.origins().models.set_types(module_type.ptr(), parameter_type.ptr());
  tracker.module_call = module_call.inc_ref().ptr();
  tracker.values().replicas.ddp_constructor = ddp_constructor.inc_ref().ptr();
  tracker.handle_forks();
  hook_autograd();
  hook_dispatcher();
  hook_addresses();
  hook_modes();
  tracker.origins().sites.on_new_site = [] {
    hook_autograd();
    hook_dispatcher();
  };
}

std::shared_ptr<Trace> make_trace(uint64_t max_bytes) {
  tracker.origins().models.renew_budget();
  if (!recording()) {
    tracker.reset();
  }
  return tracker.make_trace(max_bytes);
}

void record_to(std::vector<std::shared_ptr<Trace>> traces, py::handle options) {
  if (!traces.empty()) {
    hook_autograd();
    if (!recording()) {  // also where a trace is taken up again
      tracker.origins().reset(Locked());
    }
    tracker.values().repairs.set_on(options.attr("repair").cast<bool>());
  }
  // Audits are on by default only where they have passed on real hardware.
  const auto audit = options.attr("audit").cast<std::optional<bool>>();
  tracker.options = {.nan = options.attr("nan").cast<bool>(),
                     .deep = options.attr("deep").cast<bool>(),
                     .audit_cpu = audit.value_or(true),
                     .audit_devices = audit.value_or(false),
                     .strict = options.attr("strict").cast<bool>()};
  tracker.values().audits.set_longest_gap(options.attr("audit_interval").cast<uint64_t>());
  tracker.traces().set(std::move(traces));
}

}  // namespace
}  // namespace vprof

PYBIND11_MODULE(_vprof, module) {
  using namespace vprof;
  using WithoutGil = py::call_guard<py::gil_scoped_release>;
  using WithLock = py::call_guard<Locked>;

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
      .def("mute", &Trace::mute, WithLock())
      .def("unmute_all", &Trace::unmute_all, WithLock())
      .def("mark_step", &Trace::mark_step, WithLock());

  module.def("install", &install);
  module.def("record_to", &record_to);
  module.def(
      "collect_comparisons", [](bool wait) { shielded([&] { tracker.values().collect_results(wait); }); },
      WithoutGil());
  module.def(
      "note_uncaught_error",
      [](const std::string& text, const std::vector<int>& lines) {
        bool is_refusal = false;
        shielded([&] { is_refusal = tracker.checks().on_uncaught_error(text, lines); });
        return is_refusal;
      },
      WithoutGil());
  module.def(
      "end_replica_checks",
      [](bool check_again) { shielded([&] { tracker.values().replicas.end_checks(check_again); }); },
      WithoutGil());
  module.def("give_up_comparisons", [] { tracker.values().give_up_results(); });
  module.def("report_evidence", [](bool may_raise) { tracker.checks().report_evidence(nullptr, may_raise); });
  module.def("set_copy_budget", [](int64_t bytes) { tracker.values().budget.most_bytes = bytes; });
  module.def("set_repair_budget", [](int64_t bytes) { tracker.values().budget.most_backup_bytes = bytes; });
  module.def("set_may_become_rank", [](bool may) { tracker.may_become_rank = may; });
  module.def("without_collection", &python_calls::without_collection);
  module.def("disconnect", &python_calls::disconnect);
}
