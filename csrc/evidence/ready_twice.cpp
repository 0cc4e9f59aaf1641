#include "evidence/ready_twice.h"

#include "evidence/evidence.h"

namespace vprof {
namespace {

constexpr size_t kMostArrivals = 1 << 16;

// A pass that has accumulated gradients. Its nodes begin at `first` in `ready_nodes`.
struct Arrival {
  uint32_t pass;
  size_t first;
  Moment call;  // of the checkpoint if it is one's, or else of backward
  bool is_checkpoint;
};

// Under g.lock.
auto& arrivals = *new std::vector<Arrival>;
auto& ready_nodes = *new std::vector<const Node*>;  // only ever compared
uint64_t saves_at_last_arrival = 0;

const Pass& top_level(const Pass& pass) {
  return pass.outer ? top_level(*pass.outer) : pass;
}

Arrival arrival_of(const Pass& pass) {
  return {pass.id, ready_nodes.size(), pass.checkpoint.value_or(pass.call), pass.checkpoint.has_value()};
}

// Needs the lock. Saves that were made between two backward calls show that there has been a forward.
void forget_earlier_step(const Pass& pass) {
  if (top_level(pass).older_saves > saves_at_last_arrival || ready_nodes.size() >= kMostArrivals) {
    arrivals.clear();
    ready_nodes.clear();
  }
}

}  // namespace

void note_gradient_ready(const ThreadState& thread) {
  std::lock_guard lock(g.lock);
  forget_earlier_step(*thread.pass);
  if (arrivals.empty() || arrivals.back().pass != thread.pass->id) {
    arrivals.push_back(arrival_of(*thread.pass));
  }
  ready_nodes.push_back(thread.node);
  saves_at_last_arrival = g.last_serial.load(std::memory_order_relaxed);
}

void record_ready_twice(const ThreadState& thread) {
  std::unique_lock lock(g.lock);
  forget_earlier_step(*thread.pass);
  const Arrival second = arrival_of(*thread.pass);
  Arrival first{};
  if (const auto node = std::find(ready_nodes.rbegin(), ready_nodes.rend(), thread.node);
      node != ready_nodes.rend()) {
    const size_t position = ready_nodes.rend() - node - 1;
    first = std::ranges::upper_bound(arrivals, position, {}, &Arrival::first)[-1];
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
  evidence.other = shows_second ? first.call : second.call;
  evidence.refused = first.is_checkpoint && second.is_checkpoint ? "two_checkpoints" : "ready_twice";
  record_evidence(evidence);
}

}  // namespace vprof
