// Conflicts: saves whose version has moved, at which PyTorch raises.
#include <pybind11/stl.h>

#include "evidence/checks.h"

namespace vprof {
namespace {

Values values_of(const Comparison& comparison) {
  const Values values = comparison.values();
  if (values.state == ValuesState::Changed) {
    return values;
  }
  if (!comparison.all_seen || !comparison.covered) {
    return {};
  }
  const bool missed =
      !comparison.selected.empty() && std::ranges::none_of(comparison.selected, &Pending<bool>::wait);
  return missed ? Values{.state = ValuesState::Disjoint} : values;
}

// Records the conflict, and what its writes did to the saved values. On a device the values follow later.
void record_with_values(Evidence& evidence, OverwriteHistory& history, const c10::TensorImpl& data,
                        const Save& save) {
  const TensorLayout layout(data);
  const c10::Device device = data.device();
  const Comparison comparison =
      history.compare(compat::storage_of(data), &layout, evidence.pass ? evidence.pass->id : 0);
  const bool compared = comparison.state == Comparison::State::Compared;
  if (compared) {
    evidence.values = device.is_cpu() ? values_of(comparison) : Values{.state = ValuesState::Pending};
  } else if (comparison.state == Comparison::State::Unchecked) {
    history.note(Budget::Outcome::Read);  // so that the next such conflict gets a copy
  } else if (const Op* op = evidence.write.op;
             op && !op->metadata_only && comparison.all_seen && !save.consumed) {
    evidence.values.state = ValuesState::Disjoint;
  }
  const uint64_t key = record_evidence(evidence);
  if (compared && !device.is_cpu()) {
    tracker.values().when_ready(device, /*traces=*/{}, all_ready(comparison), [=, steps = evidence.steps] {
      const Values values = values_of(comparison);
      const Locked lock;
      for (const auto& [trace, step] : steps) {
        trace->add_values(key, values);
      }
    });
  }
}

}  // namespace

void record_conflict(ThreadState& thread, Node* node, const SavedVariable& saved, bool raised,
                     const Repair& repair) {
  if (dynamo_may_recover(thread)) {
    return;
  }
  Save* save = tracker.saves().save_of(saved);
  const at::Tensor& data = compat::saved_data(saved);
  Evidence evidence("conflict", thread);
  evidence.raised = raised;
  evidence.set_repair(repair);
  evidence.set_tensor(save, data);
  evidence.saved.version = compat::saved_version(saved);
  if (node != nullptr) {
    evidence.set_node(*node, &saved);
  }
  std::shared_ptr<OverwriteHistory> history;
  if (save != nullptr) {
    log_read(thread, *save);
    history = history_of(*save);
  }
  if (history) {
    evidence.set_write(history->first_bump(), history->writes());
  }
  const c10::TensorImpl& impl = *data.unsafeGetTensorImpl();
  if (!evidence.write.version) {
    evidence.write.version = compat::version_of(impl);
  }
  if (history && !save->exempt && plain_storage(impl) && save->storage()) {
    record_with_values(evidence, *history, impl, *save);
  } else {
    record_evidence(evidence);
  }
}

// The checkpoint raises in Python, so its traceback is all that tells of the operator and of its result.
void explain_mutated_cache(ThreadState& thread, const Save& save) {
  Evidence evidence("conflict", thread);
  const SitePtr site = current_site(thread);
  {
    const python_calls::Gil gil;
    const py::object found = gil && site && gil.traceback()
                                 ? python_calls::call("find_cached_result", py::make_tuple(gil.traceback()))
                                 : py::object();
    if (!found || found.is_none()) {
      return;
    }
    const auto [result, version, op, frames] =
        found.cast<std::tuple<py::object, uint32_t, std::string, std::vector<std::string>>>();
    const at::Tensor& tensor = *compat::tensor_of(result.ptr());
    evidence.set_tensor(nullptr, tensor);
    evidence.saved = {.site = extend_site(*site, frames, std::nullopt), .version = version};
    evidence.write = tracker.origins().last_writes.last_bump(*tensor.unsafeGetTensorImpl());
    evidence.add_text("cached", op);
  }
  evidence.raised = true;
  evidence.add_moment("twin", save.moment());
  record_evidence(evidence);
}

void record_waiting_conflicts(ThreadState& thread, GraphTask& task) {
  auto nodes = compat::nodes_of(task);
  std::erase_if(nodes, [&](const auto& entry) { return entry.first == thread.node; });
  nodes.emplace_back(thread.node, true);
  std::ranges::sort(nodes, std::greater(), [](const auto& entry) { return entry.first->sequence_nr(); });
  python_calls::Gil gil;
  if (!gil) {
    return;
  }
  for (const auto& [node, waiting] : nodes) {
    compat::for_each_save(*node, [&, node = node, waiting = waiting](const SavedVariable& saved) {
      const Save* save = tracker.saves().save_of(saved);
      const bool unread = save ? save->read_by != thread.pass->id : waiting;
      if (unread && is_stale(saved) && &saved != thread.pass->outcome->raised_at &&
          compat::reads_its_saves(*node)) {
        record_conflict(thread, node, saved, false,
                        {.unrepaired = repairing() ? unrepaired::kNotReached : nullptr});
      }
    });
  }
}

}  // namespace vprof
