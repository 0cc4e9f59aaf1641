// The parameters that one process group replicates for one model, and a check of them. See replicas.h.
#pragma once

#include <c10/util/ScopeExit.h>

#include "values/replicas.h"

namespace vprof {

inline constexpr char kSynchronised[] = "synchronised", kLocal[] = "local", kFinal[] = "final";

inline int frames_with(const Site* site, FrameFlag flag) {
  return site ? std::ranges::count_if(site->frames, [&](auto& frame) { return frame->flags & flag; }) : 0;
}

// Where a parameter's or a gradient's values lie. It holds no memory.
struct ReplicaPlace {
  ReplicaPlace() = default;
  // Nowhere, if the tensor's elements are out of reach or its device is not audited.
  explicit ReplicaPlace(const at::Tensor* tensor);

  WeakStorage storage;
  TensorLayout layout;
};

// The hashes of the parameters, followed by those of their gradients.
struct ReplicaSample {
  int writer;            // what was about to write: its number of an optimizer's frames, or -1 for nothing
  uint64_t collectives;  // at the end of the last pass
  std::vector<bool> unchanged;  // since the sample before, and so not hashed again
  std::shared_ptr<Hashes> hashes;
};

// The writes of one line, to the parameters or to their gradients.
struct ReplicaLine {
  SitePtr site;
  Op* op;
  bool gradient;
  bool unreduced;   // after a pass that was not synchronised
  SitePtr forward;  // that went around DDP before that pass
  bool in_optimizer;
  std::vector<uint32_t> counts = {};  // by parameter
  uint64_t rounds = 0;                // in which it has written
  uint64_t returns = 0;               // how often it has written after a pause
  uint64_t last_round = 0;
};

struct ReplicaCheck {
  TraceSteps steps;
  const char* phase;
  uint64_t collectives;
  uint64_t digest;
  uint64_t round;
  std::vector<ReplicaLine> lines;
  std::vector<ReplicaSample> samples = {};
  int64_t writes_left = 1 << 16;  // a program may never run another pass
};

struct ReplicaSet {
  struct Parameter {
    ReplicaPlace places[2];  // by whether it is the gradient's, as is `changed`
    bool changed[2] = {true, true};
    bool assigned = false;  // its `.data`, by a line that was counted
    std::optional<compat::WeakCounter> counter;
    uint64_t updated_after = UINT64_MAX;  // the pass

    const void* counter_address() const { return counter ? counter->_unsafe_get_target() : nullptr; }
  };

  // Runs `work` unless another thread is hashing this set.
  template <typename Work>
  void unless_busy(Work&& work) {
    if (!busy.exchange(true)) {
      const auto done = c10::make_scope_exit([&] { busy = false; });
      work();
    }
  }

  // Under the lock. Returns the phase of the check that is due, or null. `paths` are this pass's new sites.
  const char* end_pass(const std::vector<SitePtr>& paths, uint64_t longest_gap);

  int64_t handle;     // for recording/replicas.py
  const void* group;  // only to be compared
  py::object death;   // a weak reference to the model, under the GIL

  // Held while the set is hashed, with the GIL or without. So nobody waits for it: they skip their turn.
  std::atomic<bool> busy{false};

  // The rest is under the lock.
  std::string description;
  std::vector<std::string> modules;  // that own its parameters; the model's class stands for the root
  std::vector<Parameter> parameters;
  std::vector<ReplicaLine> lines;
  std::shared_ptr<ReplicaCheck> check;

  // The number of collectives: now; at the start and the end of the last pass; at the end of the last round,
  // and of the last that was synchronised.
  uint64_t collectives = 0, at_begin = 0, at_end = 0, at_round = 0, at_synchronised = 0;
  uint64_t in_round = 0;   // the collectives of the last round
  uint64_t exchanges = 0;  // local rounds with more of those than the round before
  uint64_t passes = 0;
  uint64_t round = 0;         // the passes that were synchronised or followed a write
  uint64_t local_rounds = 0;  // those of them that came second or later in a row without being synchronised
  uint64_t last_final = 0;    // the round
  // Digests of the writes: since the first round after the last collective, and since the last round.
  uint64_t updates = 0, rare_writes = 0;
  uint64_t digest = 0;     // of both, at the last round
  bool written = false;    // since the last round
  bool reached = false;    // by this pass
  bool reduced = true;     // the last pass that mattered was synchronised
  bool wanted = false;     // a check, at the next round
  bool was_local = false;  // the last round
  bool awaits_synchronised = false;
  bool is_late = false;  // found after a pass, whose collectives were not counted
  bool is_retired = false;
  SitePtr forward;
};

// Waits for the device, and adds the check to its traces. docs/format.md has the records.
void write_replica_check(const std::string& description, const ReplicaCheck& check);

}  // namespace vprof
