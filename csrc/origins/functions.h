// What the source of a custom Function tells about it. recording/functions.py reads that, once for each
// class.
#pragma once

#include "origins/weak_cache.h"

namespace vprof {

struct FunctionFacts {
  // Its backward calls again what its forward returned the result of, as a reentrant checkpoint does.
  bool repeats_forward = false;
  // An attribute of `ctx` whose values backward uses, provided that these inputs need a gradient.
  struct Read {
    std::string attribute;
    std::vector<size_t> needed_inputs;
  };
  std::vector<Read> values_read;
  std::vector<std::string> maybe_read;
  std::atomic<bool> nests_passes{false};  // its backward has been seen to call the engine
};

// Needs the GIL. Null for a class that is new, unless asked to `learn` about it.
std::shared_ptr<FunctionFacts> facts_of_function(PyObject* context, bool learn);

}  // namespace vprof
