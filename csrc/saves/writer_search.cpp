#include "saves/writer_search.h"

#include "core/python_calls.h"
#include "origins/sites.h"

namespace vprof {

// What is not const is under the search's mutex.
struct WatchedSave {
  const std::shared_ptr<Sample> sample;
  const WeakStorage storage;
  const uint64_t key;
  const uint64_t newest_thread;
  const int64_t wait;                // of one look, for a device, in nanoseconds
  bool changed = false;              // at the last line
  bool contested = false;            // more than one thread has run
  bool has_untraced_thread = false;  // one began after the search, and may be the writer
  SearchResult found = {};

  // Whether the values have newly changed. A change that is undone is not the one that backward will see.
  bool note_change(bool differs) {
    const bool before = std::exchange(changed, differs);
    if (changed != before) {
      found.writer.reset();
    }
    return changed && !before;
  }
};

namespace {

// One place is watched in so many steps, or for so many saves in a program that runs no backward.
constexpr int kMostSteps = 6;
constexpr int kMostSaves = 1024;
constexpr size_t kMostPlaces = 1024;
constexpr size_t kMostWatchedSaves = 32;
constexpr int64_t kChangesInASample = 64;

// The time, in nanoseconds, that all searches of a recording may take. It is the processor's time, which a
// loaded machine does not lengthen, and an estimate of each wait for a device.
struct Allowance {
  static constexpr int64_t kAtOnce = 150'000'000, kShareOfTime = 10, kMost = 10'000'000'000;

  const uint64_t began = now_ns();
  int64_t spent = 0;

  bool has(int64_t cost) const {
    return spent + cost <= std::min(kMost, kAtOnce + static_cast<int64_t>(now_ns() - began) / kShareOfTime);
  }
};
constexpr int64_t kCostOfALine = 1000;
constexpr int64_t kWaitForDevice = 200'000;
constexpr int64_t kCostOfTracing = 2'000'000;  // from Python 3.12 on, all running code is rewritten for it

// The saves of one stack. A loop over layers has a site for each, and to watch one of them is enough.
struct Place {
  uint64_t site_key;
  int64_t elements;  // of a sample
  int steps_left = kMostSteps;
  int saves_left = kMostSaves;
  bool wanted = true;
  bool joined = false;   // in this step
  uint64_t suspect = 0;  // the stack that a contested search has blamed
};

// Values are never compared under this mutex. That needs a reference to the storage, which may be the last.
struct WriterSearch {
  Mutex mutex;
  std::unordered_map<uint64_t, Place> places;
  std::vector<std::weak_ptr<WatchedSave>> watched_saves;
  // Each has its own, so that busy threads cannot use up the time for the coarser answer too.
  std::optional<Allowance> for_lines{std::in_place}, for_events{std::in_place};
  // The line that is running, as of the last call of the trace function.
  const PyThreadState* thread = nullptr;
  const python::RawFrame* frame = nullptr;
  int offset = 0;
};
WriterSearch* search = new WriterSearch;
std::atomic<bool> any_wanted{false};
std::atomic<bool> tracing{false};  // written with the GIL

uint64_t place_key(const Site& site, const TensorLayout& layout) {
  return mix(mix(site.stack_key, layout.dims.size()),
             static_cast<uint64_t>(c10::typeMetaToScalarType(layout.dtype)));
}

struct Look {
  std::shared_ptr<WatchedSave> watched;
  bool differs;
};
using Looks = c10::SmallVector<Look, 4>;

// Compares each watched save, unless the allowance is spent. Takes the mutex, under which the result must not
// die.
Looks look_at_watched_saves(std::optional<Allowance> WriterSearch::* allowance) {
  Looks looks;
  int64_t cost = kCostOfALine;
  std::unique_lock lock(search->mutex);
  std::erase_if(search->watched_saves, [&](const auto& weak) {
    auto watched = weak.lock();
    return watched ? (cost += watched->wait, looks.push_back({std::move(watched), false}), false) : true;
  });
  g.searching = !looks.empty();
  const bool granted = (search->*allowance)->has(cost);
  (search->*allowance)->spent += granted ? cost : 0;
  lock.unlock();
  if (!granted) {
    return {};
  }
  const uint64_t began = now_ns(CLOCK_THREAD_CPUTIME_ID);
  for (auto& [watched, differs] : looks) {
    const c10::Storage alive = watched->storage.lock();
    differs = alive && watched->sample->differs(alive);
  }
  const uint64_t took = now_ns(CLOCK_THREAD_CPUTIME_ID) - began;
  std::lock_guard again(search->mutex);
  (search->*allowance)->spent += took;
  return looks;
}

// These two need the mutex.
void publish_wanted() {
  any_wanted = std::ranges::any_of(search->places, [](const auto& entry) { return entry.second.wanted; });
}

void note_running_line(const python::RawFrame* frame) {
  search->thread = PyThreadState_Get();
  search->frame = frame;
  search->offset = frame ? python::instruction_offset(frame) : -1;
}

int trace_function(PyObject*, PyFrameObject* frame, int event, PyObject*);

// Needs the GIL.
void set_tracing(bool on) {
  tracing = on;
  python::trace_all_threads(trace_function, on);
}

// CPython calls this before each line and around each call, so a change was made by the line that ran until
// now.
void follow_line(PyFrameObject* object, int event) {
  const Looks looks = recording() && tracing ? look_at_watched_saves(&WriterSearch::for_lines) : Looks();
  if (looks.empty()) {
    PyEval_SetTrace(nullptr, nullptr);  // the others stay where a debugger has come since
    return set_tracing(false);
  }
  const auto outer = py::reinterpret_steal<py::object>(reinterpret_cast<PyObject*>(
      event == PyTrace_CALL || event == PyTrace_RETURN ? PyFrame_GetBack(object) : nullptr));
  const python::RawFrame* frame = python::raw_frame(object);
  const python::RawFrame* caller =
      outer ? python::raw_frame(reinterpret_cast<PyFrameObject*>(outer.ptr())) : nullptr;
  const python::RawFrame* ran = event == PyTrace_CALL ? caller : frame;

  std::unique_lock lock(search->mutex);
  const bool same_thread = search->thread == PyThreadState_Get();
  const int offset = same_thread && ran == search->frame ? search->offset : -1;
  note_running_line(event == PyTrace_RETURN ? caller : frame);
  std::vector<WatchedSave*> written;
  for (const auto& [watched, differs] : looks) {
    watched->contested |= !same_thread;
    watched->has_untraced_thread |= python::newest_thread() > watched->newest_thread;
    if (watched->note_change(differs) && offset >= 0 && !watched->has_untraced_thread) {
      written.push_back(watched.get());
    }
  }
  lock.unlock();
  if (!written.empty()) {
    ThreadState& thread = this_thread();
    const Moment line{.site = site_at(ran, offset), .thread = thread.number, .time = thread.clock.now()};
    lock.lock();
    for (WatchedSave* watched : written) {
      watched->found.writer = line;
    }
  }
}

int trace_function(PyObject*, PyFrameObject* frame, int event, PyObject*) {
  shielded([&] { follow_line(frame, event); });
  return 0;
}

}  // namespace

void request_writer_search(const Site& site, const TensorLayout& layout, const Values& change) {
  // The more of the values change, the fewer need be compared at each line.
  const int64_t elements =
      change.changed > 0 ? kChangesInASample * change.compared / change.changed : INT64_MAX;
  std::lock_guard lock(search->mutex);
  if (search->places.size() < kMostPlaces) {
    search->places.try_emplace(place_key(site, layout), Place{site.key, elements});
    publish_wanted();
  }
}

bool wants_writer_search() {
  return any_wanted;
}

int64_t elements_to_watch(const Save& save) {
  if (!any_wanted || save.site == nullptr) {
    return 0;
  }
  std::lock_guard lock(search->mutex);
  const auto place = search->places.find(place_key(*save.site, save.layout));
  const bool is_watched =
      place != search->places.end() && place->second.wanted && place->second.site_key == save.site->key;
  return is_watched ? place->second.elements : 0;
}

std::shared_ptr<WatchedSave> watch_for_writer(const Save& save, std::shared_ptr<Sample> sample,
                                              const c10::TensorImpl& tensor) {
  python_calls::Gil gil;
  if (!gil) {
    return nullptr;
  }
  const std::shared_ptr<WatchedSave> watched(
      new WatchedSave{std::move(sample), WeakStorage(tensor), place_key(*save.site, save.layout),
                      python::newest_thread(), tensor.is_cpu() ? 0 : kWaitForDevice});
  watched->found.intact = save.moment();
  const Looks others = look_at_watched_saves(&WriterSearch::for_lines);
  std::unique_lock lock(search->mutex);
  if (const auto place = search->places.find(watched->key); place != search->places.end()) {
    place->second.joined = true;
    place->second.wanted &= --place->second.saves_left > 0;
    publish_wanted();
  }
  // Tracing may have been off, so no line can be blamed for what has changed up to now.
  note_running_line(python::top_frame(PyThreadState_Get()));
  for (const auto& [other, differs] : others) {
    other->note_change(differs);
  }
  const bool traces = others.size() == search->watched_saves.size() && search->for_lines->has(kCostOfTracing);
  search->for_lines->spent += traces && !tracing ? kCostOfTracing : 0;
  if (search->watched_saves.size() >= kMostWatchedSaves) {
    search->watched_saves.erase(search->watched_saves.begin() +
                                kMostWatchedSaves / 2);  // the oldest and the newest stay
  }
  search->watched_saves.push_back(watched);
  g.searching = true;
  lock.unlock();
  if (traces) {
    set_tracing(true);
  }
  return watched;
}

void compare_watched_saves(ThreadState& thread) {
  const Moment here{.site = current_site(thread), .thread = thread.number, .time = thread.clock.now()};
  const Looks looks = look_at_watched_saves(&WriterSearch::for_events);
  std::lock_guard lock(search->mutex);
  for (const auto& [watched, differs] : looks) {
    SearchResult& found = watched->found;
    if (!differs) {
      found.intact = here;
      found.noticed.reset();
    } else if (!found.noticed) {
      found.noticed = here;
    }
  }
}

SearchResult conclude_writer_search(ThreadState& thread, const std::shared_ptr<WatchedSave>& watched) {
  check_watched_saves(thread);
  std::lock_guard lock(search->mutex);
  std::erase_if(search->watched_saves,
                [&](const auto& weak) { return !weak.owner_before(watched) && !watched.owner_before(weak); });
  SearchResult found = std::exchange(watched->found, {});
  const auto place = search->places.find(watched->key);
  if (place != search->places.end() && found.writer && found.writer->site) {
    const uint64_t line = found.writer->site->stack_key;
    if (std::exchange(place->second.suspect, line) == line || !watched->contested) {
      place->second.steps_left = 1;
      return found;
    }
  }
  found.writer.reset();
  return found;
}

void end_search_step() {
  if (!any_wanted && !g.searching && !tracing) {
    return;
  }
  std::unique_lock lock(search->mutex);
  for (auto& [key, place] : search->places) {
    place.steps_left -= std::exchange(place.joined, false);
    place.wanted &= place.steps_left > 0;
  }
  publish_wanted();
  std::erase_if(search->watched_saves, [](const auto& weak) { return !any_wanted || weak.expired(); });
  g.searching = !search->watched_saves.empty();
  lock.unlock();
  // This thread may be newer than the search, and all that are traced may be idle.
  if (!g.searching && tracing) {
    if (python_calls::Gil gil; gil) {
      set_tracing(false);
    }
  }
}

void forget_writer_searches() {
  std::lock_guard lock(search->mutex);
  search->places.clear();
  search->watched_saves.clear();
  search->for_lines.emplace();
  search->for_events.emplace();
  any_wanted = g.searching = false;
}

void abandon_writer_searches() {
  search = new WriterSearch;
  any_wanted = g.searching = false;
}

}  // namespace vprof
