#include "values/saved_values.h"

namespace vprof {
namespace {

constexpr size_t kMostPaths = 1 << 16;
// A program that never runs backward never ends its step.
constexpr uint64_t kMostSavesInAStep = 1 << 16;

}  // namespace

bool Audits::publish(const Locked&) const {
  const bool is_due = (schedule_.step == schedule_.next || schedule_.step < schedule_.new_path_until) &&
                      schedule_.saves < kMostSavesInAStep;
  tracker.auditing = is_due || tracker.values().writer_search.is_wanted() || repairing();
  return is_due;
}

void Audits::reset() {
  const Locked lock;
  schedule_ = {};
  wanted_whole_.clear();
  publish(lock);
}

void Audits::set_longest_gap(uint64_t steps) {
  const Locked lock;
  longest_gap_ = std::max<uint64_t>(1, steps);
  publish(lock);
}

void Audits::end_step() {
  const Locked lock;
  for (const auto& trace : tracker.traces().all(lock)) {
    trace->counters().audited_steps += schedule_.sampled && !schedule_.passed_over;
  }
  if (std::exchange(schedule_.samples, 0) != 0) {
    schedule_.first_sample = std::exchange(schedule_.first_refused, std::nullopt).value_or(0);
  }
  if (schedule_.step == schedule_.next) {
    schedule_.next += std::min(schedule_.gap, longest_gap_);
    if (schedule_.gap < longest_gap_ && schedule_.step > 0) {
      schedule_.gap += std::exchange(schedule_.last_gap, schedule_.gap);
    }
  }
  ++schedule_.step;
  if (schedule_.is_asked && schedule_.step >= schedule_.new_path_until) {
    schedule_.is_asked = schedule_.saves == 0;
    schedule_.new_path_until += schedule_.is_asked;
  }
  schedule_.saves = 0;
  schedule_.sampled = schedule_.passed_over = false;
  publish(lock);
}

void Audits::note_path(Site& site, uint64_t tensors) {
  tracker.values().replicas.note_path(site);
  const Locked lock;
  site.has_saved = true;
  if (paths_.size() < kMostPaths && paths_.insert(site.key + tensors).second) {
    // The next step too, for what this one saved before it came here.
    schedule_.new_path_until = schedule_.step + 2;
    publish(lock);
  }
}

void Audits::ask_for_whole(const Site& site) {
  const Locked lock;
  if (wanted_whole_.size() < kMostPaths && wanted_whole_.insert(site.key).second) {
    schedule_.is_asked = true;
    schedule_.new_path_until = schedule_.step + 2;
    publish(lock);
  }
}

bool Audits::is_due() {
  const Locked lock;
  ++schedule_.saves;
  return publish(lock);
}

std::shared_ptr<Sample> Audits::sample(const c10::TensorImpl& tensor, const Site* site) {
  const c10::Device device = compat::storage_of(tensor).device();
  if (!(device.is_cpu() ? options().audit_cpu : options().audit_devices)) {
    note_blind_spot(compat::may_be_capturing(device) ? BlindSpot::GraphCapture : BlindSpot::NotAudited, site);
    pass_over();
    return nullptr;
  }
  Locked lock;
  const bool is_whole = site && wanted_whole_.count(site->key) != 0;
  const uint64_t number = schedule_.samples++;
  if (number < schedule_.first_sample && !is_whole && !repairing() &&
      !tracker.values().writer_search.is_wanted()) {
    note_blind_spot(lock, BlindSpot::AuditBudget, site);
    return nullptr;
  }
  lock.unlock();
  return is_whole ? Sample::take_whole(tensor, *site) : Sample::take(tensor, site);
}

void Audits::note_refusal() {
  const Locked lock;
  schedule_.first_refused = schedule_.first_refused.value_or(std::max<uint64_t>(1, schedule_.samples) - 1);
}

void Audits::pass_over() {
  const Locked lock;
  schedule_.passed_over = true;
}

void Audits::audit(Save& save, const c10::TensorImpl& tensor) {
  // On the CPU a comparison costs next to nothing, so the samples that a repair needs are audits too.
  const bool audited = is_due() || (repairing() && tensor.is_cpu() && options().audit_cpu);
  const int64_t to_search = tracker.values().writer_search.elements_wanted(save);
  const auto sample = audited || to_search ? this->sample(tensor, save.site) : nullptr;
  if (repairing() && !save.is_watched_tensor) {
    tracker.values().repairs.prepare_check(save, tensor, sample != nullptr);
  }
  if (!sample) {
    return;
  }
  const auto followed = to_search ? Sample::take(tensor, save.site, to_search) : nullptr;
  const auto searched = followed ? tracker.values().writer_search.add(save, followed, tensor) : nullptr;
  const Locked lock;
  schedule_.sampled |= audited;
  extras_of(lock, save).sample = sample;
  extras_of(lock, save).searched = searched;
}

}  // namespace vprof
