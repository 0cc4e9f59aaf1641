// The writes of a compiled graph to its inputs. Inductor's kernels bypass the dispatcher, so all that shows
// of such a write is a bump, which the graph makes for each of these inputs before it runs.
//
// A graph makes its saves after it has run. Where one of its operations saves an input and a later one writes
// to that through `.data`, backward gets the new values, as it would without compiling, but no save is ever
// overwritten. So for such a graph the input is watched, from the bump to the end of
// the graph. A change is reported if the graph's backward runs.

#include "events/on_write.h"

namespace vprof {
namespace {

struct FollowedInput {
  std::shared_ptr<Save> save;
  c10::Storage storage;
};

// For the graph that this thread is running, by the graph and the index among its hidden writes.
thread_local std::map<std::pair<uintptr_t, size_t>, FollowedInput> followed_inputs;

void follow_if_saved(const Site* site, const c10::TensorImpl& input) {
  const HiddenWrites hidden = tracker.origins().graphs.hidden_writes_of(site);
  for (size_t index = 0; index < hidden.all.size(); ++index) {
    const auto& each = hidden.all[index];
    if (each.saved && tracker.origins().graphs.is_running_input(site, each.input, input)) {
      followed_inputs[{hidden.graph, index}] = {tracker.values().watch(input, each.saved.get()),
                                                compat::storage_of(input)};
    }
  }
}

}  // namespace

void on_graph_write(const Moment& bump, const c10::TensorImpl& input) {
  if (plain_storage(input) == nullptr) {
    return;
  }
  follow_if_saved(bump.site.get(), input);
  auto is_hit = [&](const Save& save) {
    const bool goes_stale = !save.hooked && save.ByCounter::key == compat::counter_of(input);
    return !goes_stale && !save.exempt && !save.replay;
  };
  overwrite_saves(input, nullptr, nullptr, is_hit, [&] {
    Moment write = bump;
    tracker.origins().graphs.add_line_of_write(write, input, /*by_version=*/false);
    return write;
  });
}

std::vector<OverwrittenInput> on_graph_end(const Site* site) {
  const HiddenWrites hidden = tracker.origins().graphs.hidden_writes_of(site);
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
    tracker.saves().ignore_writes(Locked(), *save);
  }
  return inputs;
}

}  // namespace vprof
