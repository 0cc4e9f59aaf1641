#include <c10/util/ScopeExit.h>

#include "values/saved_values.h"

namespace vprof {

bool Swap::overlaps(const c10::TensorImpl& tensor) const {
  return plain_storage(tensor) == plain_storage(*target_.unsafeGetTensorImpl()) &&
         vprof::overlaps(layout_, TensorLayout(tensor));
}

bool Swap::covers(const c10::TensorImpl& tensor) const {
  return overlaps(tensor) && layout_.covers(TensorLayout(tensor));
}

void Swap::begin() {
  std::lock_guard own(mutex_);
  {
    // First, so that another thread's write from now on waits for the mutex, and then ends the swap.
    const Locked lock;
    tracker.values().repairs.add_swap(lock, shared_from_this());
    older_saves_ = tracker.last_serial;
  }
  const Unobserved unobserved(target_.device());
  const at::Tensor memory = arranged(target_, layout_);
  newer_ = memory.clone();
  memory.copy_(arranged(old_, layout_));
}

void Swap::end() {
  const auto self = shared_from_this();
  const uint64_t since = [&] {
    const std::lock_guard own(mutex_);
    return newer_.defined() ? older_saves_ : UINT64_MAX;
  }();
  if (since < tracker.last_serial) {
    shielded([&] { back_up_for_write(*target_.unsafeGetTensorImpl(), {}, since); });
  }
  std::lock_guard own(mutex_);
  const at::Tensor newer = std::move(newer_);
  const auto unlist = c10::make_scope_exit([&] { tracker.values().repairs.remove_swap(self); });
  if (!newer.defined()) {
    return;
  }
  if (version_) {
    version_->first.set_version(version_->second);
  }
  const Unobserved unobserved(target_.device());
  if (const at::Tensor memory = arranged(target_, layout_); memory.defined()) {  // it may have been freed
    compat::use_on_current_stream(newer.storage());
    // The new values must come back even if there is no memory for these two.
    at::Tensor written, is_written;
    shielded([&] {
      is_written =
          scratch_thread_ ? at::Tensor() : differs(written = memory.clone(), arranged(old_, layout_));
    });
    memory.copy_(newer);
    if (is_written.defined()) {
      memory.copy_(written.where(is_written, newer));
    }
  }
}

void Swap::allow_scratch(const at::Tensor& tensor) {
  std::lock_guard own(mutex_);
  if (const c10::TensorImpl& impl = *tensor.unsafeGetTensorImpl(); !version_ && compat::counter_of(impl)) {
    version_.emplace(impl.version_counter(), compat::version_of(impl));
  }
  scratch_thread_ = this_thread().number;
}

void Swap::check(Repair& repair) const {
  if (interrupted_ || !layout_.view(target_.storage()).defined()) {
    repair.unrepaired = unrepaired::kInUse;
  } else if (scratch_thread_ == 0) {
    repair.rule_out_if(any_differs(target_, old_), unrepaired::kInUse);
  }
}

void Repairs::add_swap(const Locked&, std::shared_ptr<Swap> swap) {
  swaps_.push_back(std::move(swap));
  count_indexed(1);
  has_swaps_ = true;
}

void Repairs::remove_swap(const std::shared_ptr<Swap>& swap) {
  const Locked lock;
  count_indexed(-static_cast<ptrdiff_t>(std::erase(swaps_, swap)));
  has_swaps_ = !swaps_.empty();
}

bool Repairs::is_swapped(const c10::TensorImpl& tensor, bool wholly) {
  const Locked lock;
  return std::ranges::any_of(
      swaps_, [&](const auto& swap) { return wholly ? swap->covers(tensor) : swap->overlaps(tensor); });
}

bool Repairs::end_swaps_for_write(const c10::TensorImpl& written, bool may_be_scratch) {
  const auto all = under_lock([&] { return swaps_; });
  auto is_scratch = [&](const auto& swap) {
    return swap->scratch_thread_ == this_thread().number && swap->covers(written);
  };
  if (may_be_scratch && std::ranges::any_of(all, is_scratch)) {
    return true;
  }
  if (std::ranges::any_of(all, [&](const auto& swap) { return swap->overlaps(written); })) {
    for (auto swap = all.rbegin(); swap != all.rend(); ++swap) {
      if (plain_storage(*(*swap)->target_.unsafeGetTensorImpl()) == plain_storage(written)) {
        (*swap)->interrupted_ = true;
        (*swap)->end();
      }
    }
  }
  return false;
}

// The child has no thread to end them.
void Repairs::after_fork(const Locked&) {
  count_indexed(-std::ssize(swaps_));
  abandon(swaps_);
  has_swaps_ = false;
}

}  // namespace vprof
