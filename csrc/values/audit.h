// Audits see by value what no hook sees.
//
// numpy, a Triton kernel and FSDP's refill change a save without an operator on its storage, and a checkpoint
// can recompute something else without any write at all. Such bugs come back at every step, so it is enough
// to look on some steps: the first few, then ever more rarely, and again whenever a new line saves something.
// On those steps each save keeps a Sample, which is compared when backward reads it. The gaps between audits
// are Fibonacci numbers, up to a prime. Powers of two would meet the same phase of a GAN or of gradient
// accumulation every time.
//
// A step here lasts from the end of one top-level backward pass to the end of the next.
#pragma once

#include "saves/save.h"
#include "values/copy.h"

namespace vprof {

class Audits {
 public:
  void set_longest_gap(uint64_t steps);
  uint64_t longest_gap() const { return longest_gap_; }
  void end_step();
  void reset();

  // The site saves something for the first time, or a Function keeps this many tensors on `ctx` there. If no
  // site like it ever has, this step and the next are audited.
  VPROF_RARE void note_path(Site& site, uint64_t tensors = 0);
  // A save from this site has changed, and its effect is not known. So the next step is audited, and from
  // then on the site's samples are whole.
  void ask_for_whole(const Site& site);
  // A sample of a plain tensor on an audited step. Null where there is to be none, which is then noted as a
  // blind spot.
  std::shared_ptr<Sample> sample(const c10::TensorImpl& tensor, const Site* site);
  // A tensor without memory, such as a meta tensor, is saved. Its step does not count as audited.
  void pass_over();
  // The budget has refused the latest sample.
  void note_refusal();
  // Whether this step is audited. It is not unless tracker.auditing is set.
  bool is_due();
  // Gives the save its sample, if the step is audited or the save's writer is searched for. May take the GIL.
  VPROF_RARE void audit(Save& save, const c10::TensorImpl& tensor);

  // The last write to a parameter outside backward, which is kept on audited steps only.
  void note_update(const Locked&, Moment write) { last_update_ = std::move(write); }
  std::optional<Moment> update_since(const Locked&, uint64_t time) const {
    return last_update_.time > time ? std::optional(last_update_) : std::nullopt;
  }

 private:
  struct Schedule {
    uint64_t step = 0;
    uint64_t next = 0;
    uint64_t gap = 1;
    uint64_t last_gap = 0;
    uint64_t new_path_until = 0;  // the first step that a new path does not have audited
    uint64_t saves = 0;           // in this step
    bool is_asked = false;        // by ask_for_whole(), and no step with saves has served that yet
    bool sampled = false;
    bool passed_over = false;  // a save on a device where audits are off
    // Where the budget ends within a step, the next audit goes on from there. These count a step's samples.
    uint64_t samples = 0;
    uint64_t first_sample = 0;
    std::optional<uint64_t> first_refused;
  };

  // Sets tracker.auditing, and returns whether this step is audited.
  bool publish(const Locked& lock) const;

  Schedule schedule_;
  uint64_t longest_gap_ = 1021;
  // Sites by their content. A model that is built anew at each step has new Site objects, but no new path.
  ska::flat_hash_set<uint64_t> paths_;
  ska::flat_hash_set<uint64_t> wanted_whole_;  // by the site's key
  Moment last_update_;
};

}  // namespace vprof
