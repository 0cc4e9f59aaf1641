// Measures how values differ from their copy. The work runs on the tensor's own device, and needs an
// Unobserved.
#pragma once

#include <mutex>

#include "values/own_kernels.h"

namespace vprof {

// Each element of a copy has the number of the write that changed it, or 0 while it is as it was.
constexpr uint8_t kUnknownWriter = 255;

// For each element, by value, so that -0.0 equals 0.0; but a NaN that is still a NaN has not changed.
at::Tensor differs(const at::Tensor& now, const at::Tensor& copy);

// Gives the elements that have newly changed to `writer`, and clears those that are back as they were.
// Returns false where it is known, without waiting for a device, that none differs.
bool attribute_changes(const at::Tensor& now, const at::Tensor& copy, const at::Tensor& writers,
                       uint8_t writer);

// Whether two plain tensors of one shape differ in any element, as a tensor on their device.
at::Tensor any_differs(const at::Tensor& now, const at::Tensor& copy);

struct Difference {
  Values values;  // `changed` counts each place in memory once, and `elements` and `compared` are not set
  uint8_t first_writer = kUnknownWriter;
};

// Adds a difference up slice by slice, in tensors, so that the host never waits for a device.
class DifferenceSum {
 public:
  DifferenceSum(c10::Device device, at::ScalarType type);

  // Only elements that have a writer count as changed.
  void add(const at::Tensor& now, const at::Tensor& copy, const at::Tensor& writers);
  // Where every element counts, in tensors of any size.
  void add_all(const at::Tensor& now, const at::Tensor& copy);
  // For the saved values that no write came near, which count towards the norm.
  void add_unchanged(const at::Tensor& values);

 private:
  friend class PendingDifference;

  at::Tensor widened(const at::Tensor& values) const;
  at::Tensor add_to_norm(const at::Tensor& values);

  at::ScalarType real_;
  at::Tensor changed_, first_writer_, largest_, magnitude_, change_norm_, saved_norm_;
};

// A Difference that a device may still be computing.
class PendingDifference {
 public:
  explicit PendingDifference(const DifferenceSum& sum);
  // For a sample. Both come to the host, which takes two launches where a sum takes forty.
  PendingDifference(const at::Tensor& now, const at::Tensor& copy);
  bool ready() const { return last_.ready(); }
  Difference wait() const;

 private:
  std::optional<Download> counts_;
  Download last_;  // the sizes, which follow the counts in the stream, or else both sets of values
  mutable std::once_flag compared_;
  mutable Difference on_host_;
};

}  // namespace vprof
