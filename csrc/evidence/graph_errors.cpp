// Explains a backward pass that is failing.
#include "evidence/checks.h"

namespace vprof {
namespace {

bool claim_explanation(const ThreadState& thread) {
  return thread.pass == nullptr || !thread.pass->outcome->explained.exchange(true);
}

void record_reentrant_checkpoint(ThreadState& thread) {
  Evidence evidence("reentrant_checkpoint", thread);
  evidence.raised = true;
  evidence.set_node(*thread.node, nullptr);
  evidence.write = evidence.read;
  evidence.saved = first_line_of(*thread.node);
  record_evidence(evidence);
}

}  // namespace

void on_node_error(ThreadState& thread, GraphTask& task, const std::exception& error) {
  const std::string_view message = error.what();
  auto says = [&](std::string_view words) { return message.find(words) != std::string_view::npos; };
  if (thread.read_freed) {
    tracker.checks().conclude_freed_reads(thread,
                                          std::ranges::any_of(tracker.checks().phrases.freed_storage, says));
  }
  // Without a pass, the same error could not be told apart as it leaves each enclosing node.
  if (thread.pass == nullptr) {
    return;
  }
  if (thread.pass->outcome->conflicted) {
    record_waiting_conflicts(thread, task);
  } else if (says(tracker.checks().phrases.freed_graph)) {
    record_freed_graph(thread, nullptr, nullptr);
  } else if (says(tracker.checks().phrases.reentrant_checkpoint) && claim_explanation(thread)) {
    record_reentrant_checkpoint(thread);
  } else if (says(tracker.checks().phrases.ready_twice) && claim_explanation(thread)) {
    tracker.checks().record_ready_twice(thread);
  }
}

void record_freed_graph(ThreadState& thread, const SavedVariable* saved, const Save* save) {
  if (!claim_explanation(thread)) {
    return;
  }
  Evidence evidence("freed_graph", thread);
  if (save != nullptr) {
    evidence.set_tensor(save, {});
    evidence.write = save->freeing();
  } else if (const auto freed = saved ? std::nullopt : tracker.saves().freed_nodes.find(*thread.node)) {
    evidence.saved = freed->saved;
    evidence.write = {.site = freed->freed_by, .time = freed->freed_at};
  }
  evidence.set_node(*thread.node, saved);
  evidence.raised = true;
  evidence.is_keyed_by_read = true;
  evidence.add_flag("updated",
                    evidence.saved.time != 0 && tracker.last_parameter_write > evidence.saved.time);
  record_evidence(evidence);
}

}  // namespace vprof
