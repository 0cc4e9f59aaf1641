// Reading memory that torch does not own, such as that of `from_numpy`, `frombuffer` or a mapping.
//
// Its owner can close it under a live save, and the program runs well if backward needs only the shape. So
// we read it through the kernel, which
// returns an error where a load would fault. There is no such call for a device's memory, which is not read.
#pragma once

#include "core/tensor_layout.h"

namespace vprof {

// A slice of another storage has that one's allocator, but no memory of its own.
inline bool is_foreign(const c10::Storage& storage) {
  return storage.allocator() == nullptr ||
         (!storage.resizable() && storage.data_ptr().get_context() != storage.data());
}

struct UnreadableMemory : std::runtime_error {
  UnreadableMemory() : std::runtime_error("memory that torch does not own cannot be read") {}
};

// Copies the bytes of these elements of a storage on the host, in the order of their indices. The layout has
// at least one dimension. Throws UnreadableMemory.
void gather(const TensorLayout& layout, const c10::Storage& storage, std::byte* to);

// The tensor itself, or a copy where its memory is foreign. Needs an Unobserved. Throws UnreadableMemory.
at::Tensor readable(const at::Tensor& tensor);

}  // namespace vprof
