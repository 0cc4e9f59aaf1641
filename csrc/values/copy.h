// Values as they once were. A Copy is the only thing that holds any: a Sample is one, a Backup has one, and a
// Snapshot has one for each run of rows.
#pragma once

#include "values/budget.h"
#include "values/difference.h"

namespace vprof {

// Counts its own bytes, orders its uses across streams, and can be evicted at any time. Thread-safe.
class Copy {
 public:
  // The elements `part` of the storage, which lie in the copy as `held` says, or else contiguously. These
  // need a grant from the Budget, and throw where memory runs out or cannot be read.
  Copy(Use use, const TensorLayout& part, const c10::Storage& storage, const TensorLayout* held = nullptr);
  explicit Copy(const at::Tensor& sparse);  // for a backup
  Copy(const Copy&) = delete;
  ~Copy() { set_bytes(0); }

  // Calls `work` with the values, under an Unobserved. A snapshot also has a byte for each element, which
  // `work` may write; see kUnknownWriter. Returns false where the copy has been evicted.
  bool read(c10::function_ref<void(const at::Tensor& values, const at::Tensor& writers)> work);
  int64_t bytes() const { return bytes_; }
  void try_evict();

  const Use use;
  const c10::Device device;

 protected:
  // Nothing where that cannot be told without running an operator.
  std::optional<bool> has_same_bytes(const TensorLayout& part, const c10::Storage& storage);

  const TensorLayout part_;

 private:
  void set_bytes(int64_t bytes);

  Mutex mutex_;
  std::atomic<int64_t> bytes_{0};
  std::vector<std::byte>
      host_;  // a sample's fast path on the CPU, which spares it a tensor and the dispatcher
  at::Tensor values_, writers_;
  compat::DeviceEvent written_;
};

// The elements that lie in `storage` as `from` says, in new memory as `to` says. Needs an Unobserved.
at::Tensor copy_elements(const TensorLayout& from, const c10::Storage& storage, const TensorLayout& to);

// What is known of a save's values when backward reads it. It holds no copy, so it may wait for a device.
struct Comparison {
  enum class State {
    Untouched,  // no write came near a saved element
    Unchecked,  // one did, and there was no copy to compare
    Compared,
  };

  State state = State::Untouched;
  bool all_seen = false;    // every write that might have changed elements was seen
  bool followed = false;    // changes were attributed to their writes up to the read
  bool covered = false;     // every element that a write came near was compared
  bool unreadable = false;  // see own_kernels.h
  int64_t elements = 0;
  // Places in memory, each of which stands for `repeats` elements of an expanded tensor.
  int64_t compared = 0;
  int64_t repeats = 1;
  Pending<Difference> difference;  // empty where it is known at once that there is none
  // For a conflict, one flag for each write by index or mask: whether it selected a saved element. Empty
  // where another write overlapped the save too.
  std::vector<Pending<bool>> selected;
  std::vector<Moment> writers;  // writer number n is at n - 1
  std::vector<Moment> writes;   // the first few, in order
  // For the first comparison of a history, whose result the budget learns from.
  std::optional<Budget::Claim> claim;
  bool was_harmless = false;  // the last one of its pair of lines

  bool ready() const { return difference.ready() && std::ranges::all_of(selected, &Pending<bool>::ready); }
  // These two wait for the device. The second is for a comparison that was made.
  bool has_changed() const { return difference.wait().has_changed(); }
  Values values() const;
};

// How to get a tensor's earlier values back.
struct Past {
  TensorLayout layout;  // of what was copied, which may be more than the tensor
  bool needs_strides = false;
  bool is_whole = false;  // every element that has changed is put back
  // Writes them over a copy of the present ones, under an Unobserved. Null where there are none. It throws
  // where they have been evicted.
  std::function<void(const at::Tensor&)> put_back = nullptr;
};

// A few thousand of a tensor's values. Its cost does not depend on the tensor's size. Values rather than a
// hash give the size of a change, and so tell a fault from rounding.
class Sample : public Copy {
 public:
  // Null where the budget refuses it or the values cannot be read now. A refusal is noted as a blind spot.
  static std::shared_ptr<Sample> take(const c10::TensorImpl& tensor, const Site* site,
                                      int64_t most = INT64_MAX);
  // The same with all the values, if the budget grants that as it does a snapshot.
  static std::shared_ptr<Sample> take_whole(const c10::TensorImpl& tensor, const Site& site);
  Sample(Use use, const TensorLayout& whole, const TensorLayout& part, const c10::Storage& storage,
         bool in_flight)
      : Copy(use, part, storage), in_flight(in_flight), whole_(whole) {}

  // With the same elements of a tensor that has this layout. The state is Untouched where that is impossible.
  Comparison compare(const TensorLayout& layout, const c10::Storage& storage);
  // Whether the bits have changed where they were taken from. This waits for a device.
  bool differs(const c10::Storage& storage);

  // For a tensor that compare() can compare.
  static Past past_of(const std::shared_ptr<Sample>& sample, const TensorLayout& layout);

  // A collective or a download may still have been filling the tensor, so the sample may hold what was there
  // before.
  const bool in_flight;

 private:
  static std::shared_ptr<Sample> take(Use use, const c10::TensorImpl& tensor, const Site* site,
                                      c10::function_ref<int64_t()> grant);
  bool can_read(const TensorLayout& part, const c10::Storage& storage) const;

  const TensorLayout whole_;
  std::optional<Budget::Claim> claim_;  // of a whole one
};

// A fingerprint is a hash of all the values, which shows any change that no hook saw. It is a tensor on their
// device. Where they cannot be read now, that is counted as unchecked or as a blind spot, and the save gets
// none or the answer is empty.
VPROF_RARE void add_fingerprint(Save& save, const c10::TensorImpl& tensor);
Pending<bool> differs_from_fingerprint(const at::Tensor& saved, const TensorLayout& layout,
                                       const c10::Storage& storage, const Site* site);

}  // namespace vprof
