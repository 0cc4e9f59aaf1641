#include "saves/live_saves.h"

namespace vprof {
namespace {

constexpr int kBitsOfFreedNodes = 13;

size_t index_of(const Node& node) {
  return mix(0, reinterpret_cast<uintptr_t>(&node)) >> (64 - kBitsOfFreedNodes);
}

}  // namespace

FreedNode& FreedNodes::slot_for(const Locked&, const Node& node) {
  if (nodes_.load(std::memory_order_relaxed) == nullptr) [[unlikely]] {
    nodes_ = new FreedNode[1 << kBitsOfFreedNodes];
  }
  return nodes_.load(std::memory_order_relaxed)[index_of(node)];
}

void FreedNodes::prefetch(const Node& node) const {
  if (const FreedNode* table = nodes_.load(std::memory_order_relaxed)) {
    __builtin_prefetch(&table[index_of(node)].node, 1);
    __builtin_prefetch(&table[index_of(node)].freed_at, 1);
  }
}

FreedNodes::ViewWrite& FreedNodes::view_write_for(const Locked&, uint64_t key) {
  view_writes_.resize(1024);
  return view_writes_[key % view_writes_.size()];
}

std::optional<FreedNode> FreedNodes::find(const Node& node) {
  const Locked lock;
  const FreedNode& freed = slot_for(lock, node);
  return freed.node == &node && freed.sequence_nr == node.sequence_nr() ? std::optional(freed) : std::nullopt;
}

void FreedNodes::note_destroyed(const Save& save) {
  const ThreadState& thread = this_thread();
  if (thread.node == nullptr || thread.pass == nullptr || thread.keep_graph) {
    return;
  }
  const Pass& pass = *thread.pass;
  // Any other save that dies while the node runs belongs to a graph that someone has dropped.
  if (save.serial > pass.older_saves || save.read_by != pass.id) {
    return;
  }
  const Locked lock;
  FreedNode& freed = slot_for(lock, *thread.node);
  // The first node that a pass frees is the first that the next pass will miss.
  if (freed.pass == pass.id &&
      (freed.node != thread.node || freed.sequence_nr == thread.node->sequence_nr())) {
    return;
  }
  // Steps repeat, so the sites are mostly those that the slot has, and their counts need not move.
  if (freed.saved.site.get() != save.site || freed.freed_by != pass.call.site) {
    freed.saved.site = SitePtr::reclaim_copy(save.site);
    freed.freed_by = pass.call.site;
  }
  freed = {thread.node,
           thread.node->sequence_nr(),
           pass.id,
           {std::move(freed.saved.site), nullptr, save.version, save.device_stream(), save.thread, save.time},
           std::move(freed.freed_by),
           pass.call.time};
}

void FreedNodes::note_view_write(const Moment& write) {
  const uint64_t key = mix(mix(0, at::RecordFunction::currentThreadId()), at::sequence_number::peek());
  const Locked lock;
  view_write_for(lock, key) = {key, {.site = write.site, .thread = write.thread, .time = write.time}};
}

void FreedNodes::note_view_write_freed(const ThreadState& thread) {
  const Node& node = *thread.node;
  const Pass& pass = *thread.pass;
  const uint64_t key = mix(mix(0, node.thread_id()), node.sequence_nr());
  const Locked lock;
  FreedNode& freed = slot_for(lock, node);
  if (freed.pass != pass.id) {
    const ViewWrite& write = view_write_for(lock, key);
    freed = {&node,          node.sequence_nr(), pass.id, write.key == key ? write.moment : Moment{},
             pass.call.site, pass.call.time};
  }
}

}  // namespace vprof
