#pragma once

#include <signal.h>

#include "recorder/host.h"

namespace vprof {

// While this lives, Python code of ours can run on the only thread of a process without the program noticing.
// Needs the GIL.
class Sheltered {
 public:
  Sheltered();
  Sheltered(const Sheltered&) = delete;
  ~Sheltered();

 private:
  sigset_t signals_;
  int recursion_limit_;
  py::object dynamo_callback_;
};

}  // namespace vprof
