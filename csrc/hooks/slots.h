// Redirects calls between shared libraries by rewriting their ELF relocation slots.
#pragma once

#include <cstdint>
#include <set>
#include <string>
#include <string_view>
#include <vector>

namespace vprof {

struct Redirect {
  // The start of the mangled name. The parameter types that follow vary between torch's releases. A name that
  // ends in `$` is whole.
  std::string_view prefix;
  void* replacement;
  void** original;
  bool required;
  std::string symbol = {};       // the whole name, once seen
  std::string_view caller = {};  // a part of the path of the only library whose calls are redirected
};

struct Redirects {
  // Patches the libraries that were loaded since the last call. Slots are never restored, because another
  // thread may be inside a replacement. Throws where a slot cannot be written. Call with the GIL.
  void patch_new_libraries();

  std::vector<Redirect> all;
  unsigned long long scanned_at = 0;
  std::set<std::pair<uintptr_t, std::string>> scanned = {};
};

// A replacement of a method is a free function whose first parameter is `this`, which the Itanium ABI passes
// alike.
template <auto Replacement>
decltype(Replacement) original = nullptr;

template <auto Replacement>
Redirect redirect(std::string_view prefix, bool required = true, std::string_view caller = {}) {
  return {prefix,
          reinterpret_cast<void*>(Replacement),
          reinterpret_cast<void**>(&original<Replacement>),
          required,
          {},
          caller};
}

}  // namespace vprof
