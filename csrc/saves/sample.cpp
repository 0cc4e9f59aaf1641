#include "saves/sample.h"

#include <ATen/ops/from_blob.h>
#include <ATen/ops/full.h>

#include "core/blind_spots.h"
#include "origins/collectives.h"

namespace vprof {
namespace {

std::atomic<int64_t> bytes_in_samples{0};

// What a sample costs besides its values: itself, its save's extras and the policy's entry.
constexpr int64_t kOverheadBytes = 640;
// An evicted sample belongs to a leaked graph, and lies between that graph's blocks. Freeing thousands of
// small ones leaves holes all over the heap, into which malloc then scatters the nodes of every later step.
// So those below this size stay until their save goes.
constexpr size_t kSmallestFreedBytes = 1024;

bool fits(const TensorLayout& layout, const c10::Storage& storage) {
  return storage.data() != nullptr && layout.bytes().end <= static_cast<int64_t>(storage.nbytes());
}

}  // namespace

int64_t Sample::bytes_held() {
  return bytes_in_samples;
}

std::shared_ptr<Sample> Sample::take(const c10::TensorImpl& tensor, const Site* site, int64_t most) {
  const c10::Storage& storage = compat::storage_of(tensor);
  const TensorLayout whole(tensor);
  const c10::Device device = storage.device();
  if (whole.elements() == 0 || !fits(whole, storage)) {
    return nullptr;
  }
  const bool compiled = site && (site->flags & kInCompiledGraph);
  if (compat::may_be_capturing(device)) {
    return note_blind_spot(BlindSpot::GraphCapture, site), nullptr;
  }
  if (compiled && !compat::is_on_default_stream(device)) {
    // It may be the warm-up of a CUDA graph, whose pool must hold nothing of ours.
    return note_blind_spot(BlindSpot::NotAudited, site), nullptr;
  }
  const auto grant = copy_policy.grant_sample(storage, whole, most);
  if (grant.elements == 0) {
    return note_blind_spot(BlindSpot::AuditBudget, site), nullptr;
  }
  TensorLayout part = whole.thinned(grant.elements, grant.turn);
  part.offset += whole.offset;
  try {
    auto sample = std::make_shared<Sample>(whole, std::move(part), storage);
    copy_policy.allow_eviction(sample);
    return sample;
  } catch (const UnreadableMemory&) {
    return note_blind_spot(BlindSpot::ForeignMemory, site), nullptr;
  } catch (const std::exception&) {
    return note_blind_spot(BlindSpot::AuditBudget, site), nullptr;  // out of memory
  }
}

Sample::Sample(const TensorLayout& whole, TensorLayout part, const c10::Storage& storage)
    : in_flight(is_collective_output(storage.unsafeGetStorageImpl()) || compat::is_pinned(storage)),
      whole_(whole),
      part_(std::move(part)),
      device_(storage.device()),
      bytes_(part_.elements() * part_.dtype.itemsize()),
      taken_(device_) {
  if (device_.is_cpu() && fast_paths()) {
    host_.resize(bytes_);
    gather(part_, storage, host_.data());
  } else {
    const Unobserved unobserved(device_);
    const at::Tensor now = readable(part_.view(storage));
    values_ = at::empty(now.sizes(), now.options()).copy_(now);
    taken_.record();
  }
  bytes_in_samples += bytes_ += kOverheadBytes;
}

Sample::~Sample() {
  bytes_in_samples -= bytes_;
}

void Sample::try_evict() {
  if (std::unique_lock lock(mutex_, std::try_to_lock); lock) {
    bytes_in_samples -= std::exchange(bytes_, 0);
    host_.clear();
    if (host_.capacity() >= kSmallestFreedBytes) {
      host_.shrink_to_fit();
    }
    values_.reset();
  }
}

bool Sample::can_read(const TensorLayout& part, const c10::Storage& storage) const {
  return bytes_ != 0 && storage.device() == device_ && fits(part, storage) &&
         !compat::may_be_capturing(device_);
}

bool Sample::same_bytes(const TensorLayout& part, const c10::Storage& storage) const {
  const std::unique_ptr<std::byte[]> now(new std::byte[host_.size()]);
  gather(part, storage, now.get());
  return std::memcmp(now.get(), host_.data(), host_.size()) == 0;
}

Comparison Sample::compare(const TensorLayout& layout, const c10::Storage& storage) {
  std::lock_guard lock(mutex_);
  TensorLayout part = part_;
  part.offset += layout.offset - whole_.offset;
  Comparison result;
  if (!layout.congruent(whole_) || !can_read(part, storage)) {
    return result;
  }
  try {
    if (host_.empty() || !same_bytes(part, storage)) {
      const Unobserved unobserved(device_);
      const at::Tensor now = readable(part.view(storage));
      at::Tensor before = values_;
      if (before.defined()) {
        taken_.block_current_stream();
        compat::use_on_current_stream(before.storage());
      } else {
        before = at::from_blob(host_.data(), now.sizes(), now.options());
        before._set_conj(part.conjugate);
        before._set_neg(part.negative);
      }
      DifferenceSum sum(device_, now.scalar_type());
      sum.add(now, before, at::full(now.sizes(), kUnknownWriter, now.options().dtype(at::kByte)));
      result.difference = std::make_shared<PendingDifference>(sum);
    }
  } catch (const UnreadableMemory&) {
    return result.unreadable = true, result;
  } catch (const std::exception&) {
    return result;  // out of memory, or a dtype that cannot be compared
  }
  result.state = result.difference ? Comparison::State::Measured : Comparison::State::Equal;
  result.repeats = whole_.elements() / whole_.arranged_like(whole_)->elements();
  result.compared = result.repeats * part.elements();
  return result;
}

bool Sample::differs(const c10::Storage& storage) try {
  if (std::lock_guard lock(mutex_); !host_.empty()) {
    return can_read(part_, storage) && !same_bytes(part_, storage);
  }
  const Comparison comparison = compare(whole_, storage);
  return comparison.difference && comparison.difference->wait().values.changed != 0;
} catch (const UnreadableMemory&) {
  return false;
}

}  // namespace vprof
