#include "events/on_bump.h"

#include <algorithm>

#include "core/open_traces.h"
#include "events/on_graph_write.h"
#include "origins/compiled_graphs.h"
#include "origins/sites.h"
#include "saves/event_log.h"
#include "saves/freed_nodes.h"
#include "saves/repair.h"
#include "saves/swap.h"

namespace vprof {
namespace {

bool makes_node(const c10::TensorImpl& tensor) {
  return compat::is_differentiable_view(tensor) && c10::GradMode::is_enabled();
}

bool has_saves(const void* counter) {
  std::lock_guard lock(g.lock);
  return saves_by_counter.contains(counter);
}

// The fast path, for the bump that follows a plain write to a tensor that nothing has saved. Where it returns
// false it has done nothing.
bool log_plain_bump(ThreadState& thread, const c10::TensorImpl& tensor, const void* counter) {
  const c10::StorageImpl* storage = plain_storage(tensor);
  if (thread.last_counters[0] != counter || thread.last_targets != 1 || thread.last_write_time != 0 ||
      storage == nullptr || !recording() || makes_node(tensor)) [[unlikely]] {
    return false;
  }
  Op* op = thread.last_op;
  const CurrentStack stack(thread);
  const DeviceStream device_stream = device_stream_of(tensor, storage);
  const uint64_t time = thread.clock.now();
  std::unique_lock lock(g.lock);
  Site* site = stack.site();
  Trace* trace = g.event_trace;
  if (trace == nullptr || site == nullptr || (site->flags & kCallsWait) ||
      (g.indexed.load(std::memory_order_relaxed) != 0 && saves_by_counter.contains(counter))) [[unlikely]] {
    return false;
  }
  thread.last_counters[0] = nullptr;
  log_write(*trace, {site, op, device_stream, thread.number, time, compat::version_of(tensor), true}, tensor,
            storage, find_name(storage, tensor));
  end_log(lock, trace);
  return true;
}

[[gnu::noinline]] void record_any_bump(ThreadState& thread, const c10::TensorImpl& tensor,
                                       uint32_t version_before) {
  // An operator's bump follows its kernel. Any other comes from mark_dirty, a custom operator or a compiled
  // graph.
  const auto written = std::span(thread.last_counters).first(thread.last_targets);
  const auto known = std::ranges::find(written, compat::counter_of(tensor));
  const bool seen = known != written.end();
  if (seen) {
    *known = nullptr;
  }
  // A wrapper, such as a DTensor or torch.func's, is bumped after a kernel has written the tensor inside it.
  // Under torch.func that one has had its own bump by now.
  const bool is_subclass = tensor.key_set().has(c10::DispatchKey::Python);
  const bool wrapped = !seen && compat::wraps_another(tensor) &&
                       (is_subclass ? std::ranges::any_of(written, std::identity()) : !written.empty());
  const uint64_t time = seen && thread.last_write_time ? thread.last_write_time : thread.clock.now();
  Op* op = seen || wrapped ? thread.last_op : nullptr;
  Moment write = write_moment(thread, site_if_recording(thread), op, tensor, time);
  if (makes_node(tensor)) {
    note_view_write(write);
  }
  if (!seen && in_compiled_graph(write.site.get())) {
    on_graph_write(write, tensor);
  }
  record_bump(std::move(write), tensor, version_before, op != nullptr);
}

}  // namespace

void record_bump(Moment write, const c10::TensorImpl& tensor, uint32_t version_before, bool seen) {
  // A bump of its own may announce a kernel's write.
  if (any_swaps.load(std::memory_order_relaxed) && end_swaps_for_write(tensor)) [[unlikely]] {
    return;
  }
  write.version = compat::version_of(tensor);
  if (in_compiled_graph(write.site.get()) && has_saves(compat::counter_of(tensor))) [[unlikely]] {
    add_line_of_write(write, tensor, /*by_version=*/true);
  }
  if (repairing()) [[unlikely]] {
    account_for_bump(tensor, write, version_before, seen);
  }
  HitHistories hits;
  with_log([&](Trace* trace) {
    if (trace != nullptr) {
      log_write(*trace, write, tensor, false);
    }
    saves_by_counter.for_each(compat::counter_of(tensor), [&](Save& save) { hits.add(trace, save, write); });
  });
  for (const auto& history : hits.all) {
    history->bumped(write, version_before, seen && plain_storage(tensor));
  }
}

void on_bump(const c10::TensorImpl& tensor, uint32_t version_before) {
  ThreadState& thread = this_thread();
  const void* counter = compat::counter_of(tensor);
  if (thread.depth == 0 && counter != nullptr && !(fast_paths() && log_plain_bump(thread, tensor, counter)))
      [[unlikely]] {
    record_any_bump(thread, tensor, version_before);
  }
}

}  // namespace vprof
