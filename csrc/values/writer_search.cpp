#include "values/saved_values.h"

namespace vprof {

// What is not const is under the search's mutex.
struct SearchedSave {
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

constexpr size_t kMostPlaces = 1024;
constexpr size_t kMostWatchedSaves = 32;
constexpr int64_t kChangesInASample = 64;

constexpr int64_t kCostOfALine = 1000;
constexpr int64_t kWaitForDevice = 200'000;
constexpr int64_t kCostOfTracing = 2'000'000;  // from Python 3.12 on, all running code is rewritten for it

uint64_t place_key(const Site& site, const TensorLayout& layout) {
  return mix(mix(site.stack_key, layout.dims.size()),
             static_cast<uint64_t>(c10::typeMetaToScalarType(layout.dtype)));
}

}  // namespace

// Compares each watched save, unless the allowance is spent. Takes the mutex, under which the result must not
// die.
WriterSearch::Looks WriterSearch::look(Allowance& allowance) {
  Looks looks;
  int64_t cost = kCostOfALine;
  std::unique_lock lock(mutex_);
  std::erase_if(saves_, [&](const auto& weak) {
    auto watched = weak.lock();
    if (!watched) {
      return true;
    }
    cost += watched->wait;
    looks.push_back({std::move(watched), false});
    return false;
  });
  tracker.searching = !looks.empty();
  const bool granted = allowance.has(cost);
  allowance.spent += granted ? cost : 0;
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
  std::lock_guard again(mutex_);
  allowance.spent += took;
  return looks;
}

// These two need the mutex.
void WriterSearch::publish_wanted() {
  any_wanted_ = std::ranges::any_of(places_, [](const auto& entry) { return entry.second.wanted; });
}

void WriterSearch::note_running_line(const python::RawFrame* frame) {
  thread_ = PyThreadState_Get();
  frame_ = frame;
  offset_ = frame ? python::instruction_offset(frame) : -1;
}

// Needs the GIL.
void WriterSearch::set_tracing(bool on) {
  tracing_ = on;
  python::trace_all_threads(trace_function, on);
}

// CPython calls this before each line and around each call, so a change was made by the line that ran until
// now.
void WriterSearch::follow_line(PyFrameObject* object, int event) {
  const Looks looks = recording() && tracing_ ? look(for_lines_) : Looks();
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

  std::unique_lock lock(mutex_);
  const bool same_thread = thread_ == PyThreadState_Get();
  const int offset = same_thread && ran == frame_ ? offset_ : -1;
  note_running_line(event == PyTrace_RETURN ? caller : frame);
  std::vector<SearchedSave*> written;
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
    const Moment line{.site = tracker.origins().sites.site_at(ran, offset),
                      .thread = thread.number,
                      .time = thread.clock.now(),
                      .in_backward = thread.node != nullptr};
    lock.lock();
    for (SearchedSave* watched : written) {
      watched->found.writer = line;
    }
  }
}

int WriterSearch::trace_function(PyObject*, PyFrameObject* frame, int event, PyObject*) {
  shielded([&] { tracker.values().writer_search.follow_line(frame, event); });
  return 0;
}

void WriterSearch::request(const Site& site, const TensorLayout& layout, const Values& change) {
  // The more of the values change, the fewer need be compared at each line.
  const int64_t elements =
      change.changed > 0 ? kChangesInASample * change.compared / change.changed : INT64_MAX;
  std::lock_guard lock(mutex_);
  if (places_.size() < kMostPlaces) {
    places_.try_emplace(place_key(site, layout), Place{site.key, elements});
    publish_wanted();
  }
}

int64_t WriterSearch::elements_wanted(const Save& save) {
  if (!any_wanted_ || save.site == nullptr) {
    return 0;
  }
  std::lock_guard lock(mutex_);
  const auto place = places_.find(place_key(*save.site, save.layout()));
  const bool is_watched =
      place != places_.end() && place->second.wanted && place->second.site_key == save.site->key;
  return is_watched ? place->second.elements : 0;
}

std::shared_ptr<SearchedSave> WriterSearch::add(const Save& save, std::shared_ptr<Sample> sample,
                                                const c10::TensorImpl& tensor) {
  python_calls::Gil gil;
  if (!gil) {
    return nullptr;
  }
  const std::shared_ptr<SearchedSave> watched(
      new SearchedSave{std::move(sample), WeakStorage(tensor), place_key(*save.site, save.layout()),
                       python::newest_thread(), tensor.is_cpu() ? 0 : kWaitForDevice});
  watched->found.intact = save.moment();
  const Looks others = look(for_lines_);
  std::unique_lock lock(mutex_);
  if (const auto place = places_.find(watched->key); place != places_.end()) {
    place->second.joined = true;
    place->second.wanted &= --place->second.saves_left > 0;
    publish_wanted();
  }
  // Tracing may have been off, so no line can be blamed for what has changed up to now.
  note_running_line(python::top_frame(PyThreadState_Get()));
  for (const auto& [other, differs] : others) {
    other->note_change(differs);
  }
  const bool traces = others.size() == saves_.size() && for_lines_.has(kCostOfTracing);
  for_lines_.spent += traces && !tracing_ ? kCostOfTracing : 0;
  if (saves_.size() >= kMostWatchedSaves) {
    saves_.erase(saves_.begin() + kMostWatchedSaves / 2);  // the oldest and the newest stay
  }
  saves_.push_back(watched);
  tracker.searching = true;
  lock.unlock();
  if (traces) {
    set_tracing(true);
  }
  return watched;
}

void WriterSearch::compare(ThreadState& thread) {
  const Moment here{.site = current_site(thread), .thread = thread.number, .time = thread.clock.now()};
  const Looks looks = look(for_events_);
  std::lock_guard lock(mutex_);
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

SearchResult WriterSearch::conclude(ThreadState& thread, const std::shared_ptr<SearchedSave>& watched) {
  check(thread);
  std::lock_guard lock(mutex_);
  std::erase_if(saves_,
                [&](const auto& weak) { return !weak.owner_before(watched) && !watched.owner_before(weak); });
  SearchResult found = std::exchange(watched->found, {});
  const auto place = places_.find(watched->key);
  if (place != places_.end() && found.writer && found.writer->site) {
    const uint64_t line = found.writer->site->stack_key;
    if (std::exchange(place->second.suspect, line) == line || !watched->contested) {
      place->second.steps_left = 1;
      return found;
    }
  }
  found.writer.reset();
  return found;
}

void WriterSearch::end_step() {
  if (!any_wanted_ && !tracker.searching && !tracing_) {
    return;
  }
  std::unique_lock lock(mutex_);
  for (auto& [key, place] : places_) {
    place.steps_left -= std::exchange(place.joined, false);
    place.wanted &= place.steps_left > 0;
  }
  publish_wanted();
  std::erase_if(saves_, [&](const auto& weak) { return !any_wanted_ || weak.expired(); });
  tracker.searching = !saves_.empty();
  lock.unlock();
  // This thread may be newer than the search, and all that are traced may be idle.
  if (!tracker.searching && tracing_) {
    if (python_calls::Gil gil; gil) {
      set_tracing(false);
    }
  }
}

void WriterSearch::reset() {
  std::lock_guard lock(mutex_);
  places_.clear();
  saves_.clear();
  for_lines_ = for_events_ = Allowance();
  any_wanted_ = tracker.searching = false;
}

}  // namespace vprof
