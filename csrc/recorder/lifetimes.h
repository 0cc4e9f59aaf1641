// What is known of a code object or a module, forgotten when it dies. Addresses are reused, and pinning the
// objects would leak them.
#pragma once

#include <unordered_map>

#include "recorder/host.h"
#include "trace/symbols.h"

namespace vprof {

struct Watched {
  std::atomic<bool> alive{true};
  // Under the GIL. Frames are by instruction offset, and null for our own.
  std::unordered_map<int, std::shared_ptr<const Frame>> frames;
  std::optional<ModuleLabel> label;
  bool has_run = false;  // as the outermost module
};

// Needs the GIL. The object's death will be counted in g.watched_deaths.
std::shared_ptr<Watched> watch(PyObject* object);

}  // namespace vprof
