// Streams and graph capture, without linking to CUDA.
#pragma once

#include <c10/core/Stream.h>

#include "recorder/tensor_layout.h"
#include "trace/trace.h"

namespace vprof {

[[gnu::noinline]] c10::Stream current_stream(c10::Device device);

// Asks for the stream only where the tensor is real: a fake one's device may not exist.
inline Place place_of(const c10::TensorImpl& tensor, const c10::StorageImpl* plain) {
  if (plain == nullptr) [[unlikely]] {
    return {compat::device_of(tensor).value_or(c10::kCPU), 0};
  }
  if (const c10::Device device = plain->device(); !device.is_cpu()) [[unlikely]] {
    return {device, current_stream(device).id()};
  }
  return {};
}

// Whether work put on the device's current stream would become part of a CUDA graph. True where that cannot
// be told.
bool may_be_capturing(c10::Device device);

}  // namespace vprof
