// DDP takes each parameter's gradient once for each forward, from a hook on the node that accumulates it. Its
// error for a second arrival names neither, so the arrivals since the last forward are remembered here.
#include "evidence/checks.h"

namespace vprof {
namespace {

constexpr size_t kMostArrivals = 1 << 16;

const Pass& top_level(const Pass& pass) {
  return pass.outer ? top_level(*pass.outer) : pass;
}

}  // namespace

// Saves that were made between two backward calls show that there has been a forward.
void Checks::forget_earlier_step(const Locked&, const Pass& pass) {
  if (top_level(pass).older_saves > saves_at_last_arrival_ || ready_nodes_.size() >= kMostArrivals) {
    arrivals_.clear();
    ready_nodes_.clear();
  }
}

Checks::Arrival Checks::arrival_of(const Pass& pass) const {
  return {pass.id, ready_nodes_.size(), pass.checkpoint.value_or(pass.call), pass.checkpoint.has_value()};
}

void Checks::note_gradient_ready(const ThreadState& thread) {
  if (tracker.has_replicas.load(std::memory_order_relaxed)) {
    tracker.values().replicas.note_gradient(compat::accumulated_leaf(*thread.node));
  }
  const Locked lock;
  forget_earlier_step(lock, *thread.pass);
  if (arrivals_.empty() || arrivals_.back().pass != thread.pass->id) {
    arrivals_.push_back(arrival_of(*thread.pass));
  }
  ready_nodes_.push_back(thread.node);
  saves_at_last_arrival_ = tracker.last_serial.load(std::memory_order_relaxed);
}

void Checks::record_ready_twice(const ThreadState& thread) {
  Locked lock;
  forget_earlier_step(lock, *thread.pass);
  const Arrival second = arrival_of(*thread.pass);
  Arrival first{};
  if (const auto node = std::find(ready_nodes_.rbegin(), ready_nodes_.rend(), thread.node);
      node != ready_nodes_.rend()) {
    const size_t position = ready_nodes_.rend() - node - 1;
    first = std::ranges::upper_bound(arrivals_, position, {}, &Arrival::first)[-1];
  }
  lock.unlock();
  Evidence evidence(first.is_checkpoint || second.is_checkpoint ? "reentrant_checkpoint" : "ready_twice",
                    thread);
  evidence.raised = true;
  evidence.set_tensor(nullptr, compat::accumulated_leaf(*thread.node));
  evidence.read.site = top_level(*thread.pass).call.site;
  evidence.write = evidence.read;
  const bool shows_second = second.is_checkpoint && !first.is_checkpoint;
  evidence.saved = shows_second ? second.call : first.call;
  evidence.add_moment("twin", shows_second ? first.call : second.call);
  evidence.add_text("refused",
                    first.is_checkpoint && second.is_checkpoint ? "two_checkpoints" : "ready_twice");
  record_evidence(evidence);
}

}  // namespace vprof
