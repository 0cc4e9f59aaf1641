#include "events/on_graph_write.h"

#include <map>

#include "core/blind_spots.h"
#include "core/open_traces.h"
#include "origins/compiled_graphs.h"
#include "saves/event_log.h"

namespace vprof {
namespace {

struct FollowedInput {
  std::shared_ptr<Save> save;
  c10::Storage storage;
};

// For the graph that this thread is running, by the graph and the index among its hidden writes.
thread_local std::map<std::pair<uintptr_t, size_t>, FollowedInput> followed_inputs;

void follow_if_saved(const Site* site, const c10::TensorImpl& input) {
  const HiddenWrites hidden = hidden_writes_of(site);
  for (size_t index = 0; index < hidden.all.size(); ++index) {
    const auto& each = hidden.all[index];
    if (each.saved && is_running_input(site, each.input, input)) {
      followed_inputs[{hidden.graph, index}] = {make_standalone_save(&input, each.saved.get()),
                                                compat::storage_of(input)};
    }
  }
}

}  // namespace

void on_graph_write(const Moment& bump, const c10::TensorImpl& input) {
  const c10::StorageImpl* storage = plain_storage(input);
  if (storage == nullptr) {
    return;
  }
  follow_if_saved(bump.site.get(), input);
  const TensorLayout layout(input);
  auto for_each_hit = [&](auto visit) {
    saves_by_storage.for_each_near(storage, layout, [&](Save& save) {
      const bool goes_stale = !save.hooked && save.ByCounter::key == compat::counter_of(input);
      if (!goes_stale && !save.exempt && !save.replay && !save.consumed && overlaps(save.layout, layout)) {
        visit(save);
      }
    });
  };
  bool hit = false;
  if (std::lock_guard lock(g.lock); saves_by_storage.contains(storage)) {
    for_each_hit([&](const Save&) { hit = true; });
  }
  if (!hit) [[likely]] {
    return;
  }
  // The line needs the GIL, so it is found between two looks at the index.
  Moment write = bump;
  add_line_of_write(write, input, /*by_version=*/false);
  HitHistories histories;
  with_log([&](Trace* trace) { for_each_hit([&](Save& save) { histories.add(trace, save, write); }); });
  for (const auto& history : histories.all) {
    history->before_write({write, input, layout, nullptr});
  }
}

std::vector<OverwrittenInput> on_graph_end(const Site* site) {
  const HiddenWrites hidden = hidden_writes_of(site);
  std::vector<OverwrittenInput> inputs;
  for (size_t index = 0; index < hidden.all.size(); ++index) {
    const auto followed = followed_inputs.extract({hidden.graph, index});
    const auto history = followed ? history_of(*followed.mapped().save) : nullptr;
    if (!history) {
      const SitePtr& written = hidden.all[index].written;
      note_blind_spot(BlindSpot::CompiledGraph, written ? written.get() : site);
      continue;
    }
    const auto& [save, storage] = followed.mapped();
    inputs.push_back({save, history->compare(storage, nullptr, 0)});
    std::lock_guard lock(g.lock);
    saves_by_storage.erase(*save);
  }
  return inputs;
}

}  // namespace vprof
