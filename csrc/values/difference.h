// Measures how values differ from their copy. The work runs on the tensor's own device, and needs an
// Unobserved.
#pragma once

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

// Whether two plain tensors of one shape differ in any element. It brings its own Unobserved.
Pending<bool> any_differs(const at::Tensor& now, const at::Tensor& copy);

struct Difference {
  Values values;  // `changed` counts each place in memory once, and `elements` and `compared` are not set
  uint8_t first_writer = kUnknownWriter;

  bool has_changed() const { return values.state == ValuesState::Changed; }
};

// Of tensors of any size, in which every element counts.
Pending<Difference> difference_of(const at::Tensor& now, const at::Tensor& copy);
// The same for a sample. Both come to the host, which takes two launches where a sum takes forty.
Pending<Difference> difference_on_host(const at::Tensor& now, const at::Tensor& copy);

// Adds a difference up slice by slice, in tensors, so that the host never waits for a device.
class DifferenceSum {
 public:
  DifferenceSum(c10::Device device, at::ScalarType type);

  // Only elements that have a writer count as changed.
  void add(const at::Tensor& now, const at::Tensor& copy, const at::Tensor& writers);
  // Where every element counts, in tensors of any size.
  void add_all(const at::Tensor& now, const at::Tensor& copy);
  // By itself, for the saved values that no write came near. Returns their absolute values.
  at::Tensor add_to_norm(const at::Tensor& values);
  Pending<Difference> result() const;

 private:
  at::Tensor widened(const at::Tensor& values) const;

  at::ScalarType real_;
  at::Tensor changed_, first_writer_, largest_, magnitude_, change_norm_, saved_norm_;
};

}  // namespace vprof
