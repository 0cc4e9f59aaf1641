// Finds the line that writes to a save behind PyTorch's back.
//
// An audit shows that a save has changed, but not who changed it. The bug will come back, so the next saves
// from that place are watched: their samples are compared at each line of Python, through a trace function,
// and the line after which one differs is the writer. That works for any writer, with no hook for each
// library. It slows those few steps down and may wait for a device, so all searches of a recording share one
// allowance of time.
//
// A debugger or coverage may hold the trace function. So the samples are also compared at each save, read and
// backward call, which gives the two places between which the change was made.
//
// Another thread can write while this one is on an innocent line. All threads are therefore traced, a line is
// blamed only if no other thread began a line while it ran, and where others ran at all, two searches must
// agree.
#pragma once

#include "saves/save.h"
#include "values/copy.h"

namespace vprof {

// What a search has learnt of one save.
struct SearchResult {
  std::optional<Moment> writer;
  // The last event at which the values were intact, and the first at which they were not.
  std::optional<Moment> intact, noticed;
};

// The time, in nanoseconds, that all searches of a recording may take. It is the processor's time, which a
// loaded machine does not lengthen, and an estimate of each wait for a device.
struct Allowance {
  static constexpr int64_t kAtOnce = 150'000'000, kShareOfTime = 10, kMost = 10'000'000'000;

  uint64_t began = now_ns();
  int64_t spent = 0;

  bool has(int64_t cost) const {
    return spent + cost <= std::min(kMost, kAtOnce + static_cast<int64_t>(now_ns() - began) / kShareOfTime);
  }
};

class WriterSearch {
 public:
  // A save from this site has changed, and no writer was seen.
  void request(const Site& site, const TensorLayout& layout, const Values& change);
  bool is_wanted() const { return any_wanted_; }
  // How many of the save's elements a search wants to watch. 0 where none does.
  int64_t elements_wanted(const Save& save);
  // The search watches the save for as long as the result lives, or until it is concluded. Takes the GIL.
  std::shared_ptr<SearchedSave> add(const Save& save, std::shared_ptr<Sample> sample,
                                    const c10::TensorImpl& tensor);
  // At each event. May take the GIL.
  void check(ThreadState& thread) {
    if (tracker.searching.load(std::memory_order_relaxed)) [[unlikely]] {
      compare(thread);
    }
  }
  // At the read.
  SearchResult conclude(ThreadState& thread, const std::shared_ptr<SearchedSave>& watched);

  void end_step();
  void reset();

 private:
  // One place is watched in so many steps, or for so many saves in a program that runs no backward.
  static constexpr int kMostSteps = 6;
  static constexpr int kMostSaves = 1024;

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

  struct Look {
    std::shared_ptr<SearchedSave> watched;
    bool differs;
  };
  using Looks = c10::SmallVector<Look, 4>;

  VPROF_RARE void compare(ThreadState& thread);
  Looks look(Allowance& allowance);
  void publish_wanted();
  void note_running_line(const python::RawFrame* frame);
  void set_tracing(bool on);
  void follow_line(PyFrameObject* object, int event);
  static int trace_function(PyObject*, PyFrameObject* frame, int event, PyObject*);

  std::atomic<bool> any_wanted_{false};
  std::atomic<bool> tracing_{false};  // written with the GIL
  // Guards the rest. Values are never compared under it: that needs a reference to the storage, which may be
  // the last.
  Mutex mutex_;
  std::unordered_map<uint64_t, Place> places_;
  std::vector<std::weak_ptr<SearchedSave>> saves_;
  // Each has its own, so that busy threads cannot use up the time for the coarser answer too.
  Allowance for_lines_, for_events_;
  // The line that is running, as of the last call of the trace function.
  const PyThreadState* thread_ = nullptr;
  const python::RawFrame* frame_ = nullptr;
  int offset_ = 0;
};

}  // namespace vprof
