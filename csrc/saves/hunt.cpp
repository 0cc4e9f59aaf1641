#include "saves/hunt.h"

#include "core/python_calls.h"
#include "origins/sites.h"

namespace vprof {

// A hunted save. What is not const is under the hunt's mutex.
struct Quarry {
  const std::shared_ptr<Sample> sample;
  const WeakStorage storage;
  const uint64_t key;
  const uint64_t newest_thread;
  const int64_t wait;                // of one look, for a device, in nanoseconds
  bool changed = false;              // at the last line
  bool contested = false;            // more than one thread has run
  bool has_untraced_thread = false;  // one began after the hunt, and may be the writer
  Clues clues = {};

  // Whether the values have newly changed. A change that is undone is not the one that backward will see.
  bool note_change(bool differs) {
    const bool before = std::exchange(changed, differs);
    if (changed != before) {
      clues.writer.reset();
    }
    return changed && !before;
  }
};

namespace {

// One place is hunted in so many steps, or for so many saves in a program that runs no backward.
constexpr int kMostSteps = 6;
constexpr int kMostSaves = 1024;
constexpr size_t kMostPlaces = 1024;
constexpr size_t kMostQuarries = 32;
constexpr int64_t kChangesInASample = 64;

// The time, in nanoseconds, that all hunts of a recording may take. It is the processor's time, which a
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

// The saves of one stack. A loop over layers has a site for each, and to hunt one of them is enough.
struct Place {
  uint64_t site_key;
  int64_t elements;  // of a sample
  int steps_left = kMostSteps;
  int saves_left = kMostSaves;
  bool wanted = true;
  bool joined = false;   // in this step
  uint64_t suspect = 0;  // the stack that a contested hunt has blamed
};

// Values are never compared under this mutex. That needs a reference to the storage, which may be the last.
struct Hunt {
  Mutex mutex;
  std::unordered_map<uint64_t, Place> places;
  std::vector<std::weak_ptr<Quarry>> quarries;
  // Each has its own, so that busy threads cannot use up the time for the coarser answer too.
  std::optional<Allowance> for_lines{std::in_place}, for_events{std::in_place};
  // The line that is running, as of the last call of the trace function.
  const PyThreadState* thread = nullptr;
  const python::RawFrame* frame = nullptr;
  int offset = 0;
};
Hunt* hunt = new Hunt;
std::atomic<bool> any_wanted{false};
std::atomic<bool> tracing{false};  // written with the GIL

uint64_t place_key(const Site& site, const TensorLayout& layout) {
  return mix(mix(site.stack_key, layout.dims.size()),
             static_cast<uint64_t>(c10::typeMetaToScalarType(layout.dtype)));
}

struct Look {
  std::shared_ptr<Quarry> quarry;
  bool differs;
};
using Looks = c10::SmallVector<Look, 4>;

// Compares each quarry, unless the allowance is spent. Takes the mutex, under which the result must not die.
Looks look_at_quarries(std::optional<Allowance> Hunt::* allowance) {
  Looks looks;
  int64_t cost = kCostOfALine;
  std::unique_lock lock(hunt->mutex);
  std::erase_if(hunt->quarries, [&](const auto& weak) {
    auto quarry = weak.lock();
    return quarry ? (cost += quarry->wait, looks.push_back({std::move(quarry), false}), false) : true;
  });
  g.hunting = !looks.empty();
  const bool granted = (hunt->*allowance)->has(cost);
  (hunt->*allowance)->spent += granted ? cost : 0;
  lock.unlock();
  if (!granted) {
    return {};
  }
  const uint64_t began = now_ns(CLOCK_THREAD_CPUTIME_ID);
  for (auto& [quarry, differs] : looks) {
    const c10::Storage alive = quarry->storage.lock();
    differs = alive && quarry->sample->differs(alive);
  }
  const uint64_t took = now_ns(CLOCK_THREAD_CPUTIME_ID) - began;
  std::lock_guard again(hunt->mutex);
  (hunt->*allowance)->spent += took;
  return looks;
}

// These two need the mutex.
void publish_wanted() {
  any_wanted = std::ranges::any_of(hunt->places, [](const auto& entry) { return entry.second.wanted; });
}

void note_running_line(const python::RawFrame* frame) {
  hunt->thread = PyThreadState_Get();
  hunt->frame = frame;
  hunt->offset = frame ? python::instruction_offset(frame) : -1;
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
  const Looks looks = recording() && tracing ? look_at_quarries(&Hunt::for_lines) : Looks();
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

  std::unique_lock lock(hunt->mutex);
  const bool same_thread = hunt->thread == PyThreadState_Get();
  const int offset = same_thread && ran == hunt->frame ? hunt->offset : -1;
  note_running_line(event == PyTrace_RETURN ? caller : frame);
  std::vector<Quarry*> written;
  for (const auto& [quarry, differs] : looks) {
    quarry->contested |= !same_thread;
    quarry->has_untraced_thread |= python::newest_thread() > quarry->newest_thread;
    if (quarry->note_change(differs) && offset >= 0 && !quarry->has_untraced_thread) {
      written.push_back(quarry.get());
    }
  }
  lock.unlock();
  if (!written.empty()) {
    ThreadState& thread = this_thread();
    const Moment line{.site = site_at(ran, offset), .thread = thread.number, .time = thread.clock.now()};
    lock.lock();
    for (Quarry* quarry : written) {
      quarry->clues.writer = line;
    }
  }
}

int trace_function(PyObject*, PyFrameObject* frame, int event, PyObject*) {
  shielded([&] { follow_line(frame, event); });
  return 0;
}

}  // namespace

void request_hunt(const Site& site, const TensorLayout& layout, const Values& change) {
  // The more of the values change, the fewer need be compared at each line.
  const int64_t elements =
      change.changed > 0 ? kChangesInASample * change.compared / change.changed : INT64_MAX;
  std::lock_guard lock(hunt->mutex);
  if (hunt->places.size() < kMostPlaces) {
    hunt->places.try_emplace(place_key(site, layout), Place{site.key, elements});
    publish_wanted();
  }
}

bool wants_hunt() {
  return any_wanted;
}

int64_t hunted_elements(const Save& save) {
  if (!any_wanted || save.site == nullptr) {
    return 0;
  }
  std::lock_guard lock(hunt->mutex);
  const auto place = hunt->places.find(place_key(*save.site, save.layout));
  const bool is_hunted =
      place != hunt->places.end() && place->second.wanted && place->second.site_key == save.site->key;
  return is_hunted ? place->second.elements : 0;
}

std::shared_ptr<Quarry> join_hunt(const Save& save, std::shared_ptr<Sample> sample,
                                  const c10::TensorImpl& tensor) {
  python_calls::Gil gil;
  if (!gil) {
    return nullptr;
  }
  const std::shared_ptr<Quarry> quarry(new Quarry{std::move(sample), WeakStorage(tensor),
                                                  place_key(*save.site, save.layout), python::newest_thread(),
                                                  tensor.is_cpu() ? 0 : kWaitForDevice});
  quarry->clues.intact = save.moment();
  const Looks others = look_at_quarries(&Hunt::for_lines);
  std::unique_lock lock(hunt->mutex);
  if (const auto place = hunt->places.find(quarry->key); place != hunt->places.end()) {
    place->second.joined = true;
    place->second.wanted &= --place->second.saves_left > 0;
    publish_wanted();
  }
  // Tracing may have been off, so no line can be blamed for what has changed up to now.
  note_running_line(python::top_frame(PyThreadState_Get()));
  for (const auto& [other, differs] : others) {
    other->note_change(differs);
  }
  const bool traces = others.size() == hunt->quarries.size() && hunt->for_lines->has(kCostOfTracing);
  hunt->for_lines->spent += traces && !tracing ? kCostOfTracing : 0;
  if (hunt->quarries.size() >= kMostQuarries) {
    hunt->quarries.erase(hunt->quarries.begin() + kMostQuarries / 2);  // the oldest and the newest stay
  }
  hunt->quarries.push_back(quarry);
  g.hunting = true;
  lock.unlock();
  if (traces) {
    set_tracing(true);
  }
  return quarry;
}

void check_quarries(ThreadState& thread) {
  const Moment here{.site = current_site(thread), .thread = thread.number, .time = thread.clock.now()};
  const Looks looks = look_at_quarries(&Hunt::for_events);
  std::lock_guard lock(hunt->mutex);
  for (const auto& [quarry, differs] : looks) {
    Clues& clues = quarry->clues;
    if (!differs) {
      clues.intact = here;
      clues.noticed.reset();
    } else if (!clues.noticed) {
      clues.noticed = here;
    }
  }
}

Clues conclude_hunt(ThreadState& thread, const std::shared_ptr<Quarry>& quarry) {
  hunt_here(thread);
  std::lock_guard lock(hunt->mutex);
  std::erase_if(hunt->quarries,
                [&](const auto& weak) { return !weak.owner_before(quarry) && !quarry.owner_before(weak); });
  Clues clues = std::exchange(quarry->clues, {});
  const auto place = hunt->places.find(quarry->key);
  if (place != hunt->places.end() && clues.writer && clues.writer->site) {
    const uint64_t line = clues.writer->site->stack_key;
    if (std::exchange(place->second.suspect, line) == line || !quarry->contested) {
      place->second.steps_left = 1;
      return clues;
    }
  }
  clues.writer.reset();
  return clues;
}

void end_hunting_step() {
  if (!any_wanted && !g.hunting && !tracing) {
    return;
  }
  std::unique_lock lock(hunt->mutex);
  for (auto& [key, place] : hunt->places) {
    place.steps_left -= std::exchange(place.joined, false);
    place.wanted &= place.steps_left > 0;
  }
  publish_wanted();
  std::erase_if(hunt->quarries, [](const auto& weak) { return !any_wanted || weak.expired(); });
  g.hunting = !hunt->quarries.empty();
  lock.unlock();
  // This thread may be newer than the hunt, and all that are traced may be idle.
  if (!g.hunting && tracing) {
    if (python_calls::Gil gil; gil) {
      set_tracing(false);
    }
  }
}

void forget_hunts() {
  std::lock_guard lock(hunt->mutex);
  hunt->places.clear();
  hunt->quarries.clear();
  hunt->for_lines.emplace();
  hunt->for_events.emplace();
  any_wanted = g.hunting = false;
}

void abandon_hunts() {
  hunt = new Hunt;
  any_wanted = g.hunting = false;
}

}  // namespace vprof
