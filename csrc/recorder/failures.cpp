#include "recorder/failures.h"

#include <algorithm>

#include "recorder/evidence.h"
#include "recorder/host.h"
#include "recorder/reads.h"

namespace vprof {
namespace {

struct Tombstone {
  const Node* node = nullptr;
  uint64_t sequence_nr = 0;  // tells the node from a later one at its address
  uint64_t pass = 0;
  Moment saved;
  SitePtr freed_by;
  uint64_t freed_at = 0;
};

constexpr int kTombstoneBits = 13;
auto& tombstones = *new std::vector<Tombstone>;  // under g.lock

Tombstone& tombstone_for(const Node& node) {
  tombstones.resize(1 << kTombstoneBits);
  return tombstones[mix(0, reinterpret_cast<uintptr_t>(&node)) >> (64 - kTombstoneBits)];
}

// An in-place operation on a view, by the sequence number that its CopySlices node is about to get.
struct ViewWrite {
  uint64_t key = 0;
  Moment moment;
};

auto& view_writes = *new std::vector<ViewWrite>;  // under g.lock

ViewWrite& view_write_for(uint64_t key) {
  view_writes.resize(1024);
  return view_writes[key % view_writes.size()];
}

bool claim_explanation(const ThreadState& thread) {
  return thread.pass == nullptr || !thread.pass->outcome->explained.exchange(true);
}

void keep_freed(Evidence& evidence) {
  evidence.raised = true;
  evidence.updated = evidence.saved.time != 0 && g.last_parameter_write > evidence.saved.time;
  keep(evidence);
}

void keep_freed_node(ThreadState& thread) {
  Evidence evidence("freed_graph", thread);
  evidence.set_node(*thread.node, nullptr);
  {
    std::lock_guard guard(g.lock);
    const Tombstone& tombstone = tombstone_for(*thread.node);
    if (tombstone.node == thread.node && tombstone.sequence_nr == thread.node->sequence_nr()) {
      evidence.saved = tombstone.saved;
      evidence.write = {.site = tombstone.freed_by, .time = tombstone.freed_at};
    }
  }
  keep_freed(evidence);
}

void keep_reentrant_checkpoint(ThreadState& thread) {
  Evidence evidence("reentrant_checkpoint", thread);
  evidence.raised = true;
  evidence.set_node(*thread.node, nullptr);
  evidence.write = evidence.read;
  if (host::Gil gil; gil) {
    evidence.saved = first_save_of(*thread.node).value_or(Moment{});
  }
  keep(evidence);
}

// PyTorch stops at the first conflict. These are the ones that it would have met next.
void keep_waiting_conflicts(ThreadState& thread, GraphTask& task) {
  std::vector<std::pair<Node*, bool>> nodes{{thread.node, true}};  // and whether it has surely not finished
  {
    std::lock_guard guard(task.mutex_);
    for (Node* node : task.nodes_in_graph_) {
      const auto info = task.exec_info_.find(node);
      const bool runs = task.exec_info_.empty() || (info != task.exec_info_.end() && info->second.needed_);
      if (runs && node != thread.node) {
        nodes.emplace_back(node, task.dependencies_.contains(node));
      }
    }
  }
  std::ranges::sort(nodes, std::greater(), [](const auto& entry) { return entry.first->sequence_nr(); });
  host::Gil gil;
  if (!gil) {
    return;
  }
  for (const auto& [node, waiting] : nodes) {
    compat::for_each_save(*node, [&, node = node, waiting = waiting](const SavedVariable& saved) {
      const Save* save = save_of(saved);
      const bool unread = save ? save->read_by != thread.pass->id : waiting;
      if (unread && is_stale(saved) && &saved != thread.pass->outcome->raised_at &&
          compat::reads_its_saves(*node)) {
        keep_conflict(thread, node, saved, false);
      }
    });
  }
}

}  // namespace

void on_node_error(ThreadState& thread, GraphTask& task, const std::exception& error) {
  const std::string_view message = error.what();
  auto says = [&](std::string_view words) { return message.find(words) != std::string_view::npos; };
  // Without a pass, the same error could not be told apart as it leaves each enclosing node.
  if (thread.pass == nullptr) {
    return;
  }
  if (thread.pass->outcome->conflicted) {
    keep_waiting_conflicts(thread, task);
  } else if (says("backward through the graph a second time") && claim_explanation(thread)) {
    keep_freed_node(thread);
  } else if (says("compatible with .grad()") && claim_explanation(thread)) {
    keep_reentrant_checkpoint(thread);
  }
}

void keep_freed_save(ThreadState& thread, const SavedVariable& saved, const Save* save) {
  if (!claim_explanation(thread)) {
    return;
  }
  Evidence evidence("freed_graph", thread);
  evidence.set_node(*thread.node, &saved);
  if (save != nullptr) {
    evidence.set_tensor(save, {});
    evidence.write = save->freeing();
  }
  keep_freed(evidence);
}

void note_destroyed(const Save& save) {
  const ThreadState& thread = this_thread();
  if (thread.node == nullptr || thread.pass == nullptr || thread.keep_graph) {
    return;
  }
  const Pass& pass = *thread.pass;
  // Any other save that dies while the node runs belongs to a graph that someone has dropped.
  if (save.serial > pass.older_saves || save.read_by != pass.id) {
    return;
  }
  std::lock_guard guard(g.lock);
  Tombstone& tombstone = tombstone_for(*thread.node);
  // The first node that a pass frees is the first that the next pass will miss.
  if (tombstone.pass != pass.id || tombstone.node == thread.node) {
    tombstone = {thread.node,   thread.node->sequence_nr(), pass.id, save.moment(), pass.call.site,
                 pass.call.time};
  }
}

void note_view_write(const Moment& write) {
  const uint64_t key = mix(mix(0, at::RecordFunction::currentThreadId()), at::sequence_number::peek());
  std::lock_guard guard(g.lock);
  view_write_for(key) = {key, {.site = write.site, .thread = write.thread, .time = write.time}};
}

void note_view_write_freed(const ThreadState& thread) {
  const Node& node = *thread.node;
  const Pass& pass = *thread.pass;
  const uint64_t key = mix(mix(0, node.thread_id()), node.sequence_nr());
  std::lock_guard guard(g.lock);
  Tombstone& tombstone = tombstone_for(node);
  if (tombstone.pass != pass.id) {
    const ViewWrite& write = view_write_for(key);
    tombstone = {&node,          node.sequence_nr(), pass.id, write.key == key ? write.moment : Moment{},
                 pass.call.site, pass.call.time};
  }
}

std::optional<Moment> first_save_of(Node& node) {
  std::optional<Moment> first;
  compat::for_each_save(node, [&](const SavedVariable& saved) {
    if (const Save* save = save_of(saved); save != nullptr && !first) {
      first = save->moment();
    }
  });
  return first;
}

}  // namespace vprof
