
#include "events/on_write.h"

namespace vprof {
namespace {

bool makes_node(const c10::TensorImpl& tensor) {
  return compat::is_differentiable_view(tensor) && c10::GradMode::is_enabled();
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
  Locked lock;
  Site* site = stack.site(lock);
  Trace* trace = tracker.event_trace(lock);
  if (trace == nullptr || site == nullptr || (site->flags & kCallsWait) ||
      (tracker.indexed.load(std::memory_order_relaxed) != 0 && tracker.saves().has_counter(lock, counter)))
      [[unlikely]] {
    return false;
  }
  thread.last_counters[0] = nullptr;
  log_write(lock, *trace, {site, op, device_stream, thread.number, time, compat::version_of(tensor), true},
            tensor, storage, tracker.origins().names.find(lock, storage, tensor));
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
    tracker.saves().freed_nodes.note_view_write(write);
  }
  if (!seen && in_compiled_graph(write.site.get())) {
    on_graph_write(write, tensor);
  }
  record_bump(std::move(write), tensor, version_before, op != nullptr);
}

}  // namespace

void record_bump(Moment write, const c10::TensorImpl& tensor, uint32_t version_before, bool seen) {
  // A bump of its own may announce a kernel's write.
  if (tracker.values().repairs.has_swaps() && tracker.values().repairs.end_swaps_for_write(tensor))
      [[unlikely]] {
    return;
  }
  write.version = compat::version_of(tensor);
  if (in_compiled_graph(write.site.get()) &&
      tracker.saves().has_counter(Locked(), compat::counter_of(tensor))) [[unlikely]] {
    tracker.origins().graphs.add_line_of_write(write, tensor, /*by_version=*/true);
  }
  if (repairing()) [[unlikely]] {
    account_for_bump(tensor, write, version_before, seen);
  }
  HitHistories hits;
  with_log([&](const Locked& lock, Trace* trace) {
    if (trace != nullptr) {
      log_write(lock, *trace, write, tensor, false);
    }
    tracker.saves().for_each_sharing(lock, compat::counter_of(tensor),
                                     [&](Save& save) { hits.add(lock, save, write); });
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
