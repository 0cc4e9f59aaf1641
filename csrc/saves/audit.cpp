#include "saves/audit.h"

#include "core/blind_spots.h"
#include "core/open_traces.h"
#include "origins/sites.h"
#include "saves/pool.h"
#include "saves/repair.h"
#include "saves/writer_search.h"

namespace vprof {
namespace {

constexpr size_t kMostPaths = 1 << 16;
// A program that never runs backward never ends its step.
constexpr uint64_t kMostSavesInAStep = 1 << 16;

// Under g.lock.
struct Schedule {
  uint64_t step = 0;
  uint64_t next = 0;
  uint64_t gap = 1;
  uint64_t last_gap = 0;
  uint64_t new_path_until = 0;  // the first step that a new path does not have audited
  uint64_t saves = 0;           // in this step
  bool sampled = false;
  // Sites by their content. A model that is built anew at each step has new Site objects, but no new path.
  ska::flat_hash_set<uint64_t> paths;

  bool is_due() const { return (step == next || step < new_path_until) && saves < kMostSavesInAStep; }
};
auto& schedule = *new Schedule;
uint64_t longest_gap = 1021;

struct Update {
  Site* site = nullptr;  // held
  Op* op = nullptr;
  uint64_t time = 0;
} last_update;

void publish() {
  g.auditing = schedule.is_due() || wants_writer_search() || repairing();
}

}  // namespace

void restart_audits() {
  forget_writer_searches();
  std::lock_guard lock(g.lock);
  auto paths = std::move(schedule.paths);
  schedule = {};
  schedule.paths = std::move(paths);
  publish();
}

void set_longest_audit_gap(uint64_t steps) {
  std::lock_guard lock(g.lock);
  longest_gap = std::max<uint64_t>(1, steps);
  publish();
}

void end_audit_step() {
  end_search_step();
  std::lock_guard lock(g.lock);
  for (const auto& trace : recorded_traces) {
    trace->counters().audited_steps += schedule.sampled;
  }
  if (schedule.step == schedule.next) {
    schedule.next += std::min(schedule.gap, longest_gap);
    if (schedule.gap < longest_gap && schedule.step > 0) {
      schedule.gap += std::exchange(schedule.last_gap, schedule.gap);
    }
  }
  ++schedule.step;
  schedule.saves = 0;
  schedule.sampled = false;
  publish();
}

void note_path(Site& site) {
  std::lock_guard lock(g.lock);
  site.has_saved = true;
  if (schedule.paths.size() < kMostPaths && schedule.paths.insert(site.key).second) {
    // The next step too, for what this one saved before it came here.
    schedule.new_path_until = schedule.step + 2;
    publish();
  }
}

bool is_audited() {
  std::lock_guard lock(g.lock);
  ++schedule.saves;
  publish();
  return schedule.is_due();
}

std::shared_ptr<Sample> audit_sample(const c10::TensorImpl& tensor, const Site* site) {
  const c10::Device device = compat::storage_of(tensor).device();
  if (!(device.is_cpu() ? options().audit_cpu : options().audit_devices)) {
    note_blind_spot(compat::may_be_capturing(device) ? BlindSpot::GraphCapture : BlindSpot::NotAudited, site);
    return nullptr;
  }
  return Sample::take(tensor, site);
}

void audit_save(Save& save, const c10::TensorImpl& tensor) {
  // On the CPU a comparison costs next to nothing, so the samples that a repair needs are audits too.
  const bool audited = is_audited() || (repairing() && tensor.is_cpu() && options().audit_cpu);
  const int64_t to_watch = elements_to_watch(save);
  const auto sample = audited || to_watch ? audit_sample(tensor, save.site) : nullptr;
  if (repairing() && !save.standalone) {
    prepare_check_of_backup(save, tensor, sample != nullptr);
  }
  if (!sample) {
    return;
  }
  const auto followed = to_watch ? Sample::take(tensor, save.site, to_watch) : nullptr;
  const auto watched = followed ? watch_for_writer(save, followed, tensor) : nullptr;
  std::lock_guard lock(g.lock);
  schedule.sampled |= audited;
  extras_of(save).sample = sample;
  extras_of(save).watched = watched;
}

void note_update(Site* site, Op* op, uint64_t time) {
  let_go(last_update.site);
  last_update = {hold(site), op, time};
}

std::optional<Moment> update_since(uint64_t time) {
  g.lock.check_held();
  if (last_update.time <= time) {
    return std::nullopt;
  }
  return Moment{
      .site = SitePtr::reclaim_copy(last_update.site), .op = last_update.op, .time = last_update.time};
}

}  // namespace vprof
