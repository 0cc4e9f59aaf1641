// Preloaded, this counts the bytes that the code in one range of addresses asks of operator new.
#include <atomic>
#include <cstdint>
#include <cstdlib>

namespace {
std::atomic<uintptr_t> first, last, bytes;
}

void* operator new(size_t size) {
  const auto caller = reinterpret_cast<uintptr_t>(__builtin_return_address(0));
  if (first <= caller && caller < last) {
    bytes += size;
  }
  return malloc(size);
}

extern "C" void count_between(uintptr_t begin, uintptr_t end) {
  first = begin;
  last = end;
}

extern "C" uintptr_t take_count() {
  return bytes.exchange(0);
}
