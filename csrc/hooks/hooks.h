// The recorder's ways into torch. They are installed once and stay: removing them under running threads
// crashes.
#pragma once

#include <Python.h>

#include "hooks/slots.h"

namespace vprof {

// Redirects autograd's own functions, in every library loaded so far. Throws if one of them cannot be found.
// Needs the GIL.
void hook_autograd();
// The engine's share of those.
std::vector<Redirect> engine_redirects();

// The same for autocast's cache and for inference_mode, where this torch allows it.
void hook_modes();

// Registers a kernel that runs before each operator that writes, also for those that are defined later. Needs
// the GIL.
void hook_dispatcher();

// Wraps the functions by which Python code reaches a tensor's memory without an operator. Call once, with the
// GIL.
void hook_addresses();
// Tells a watch of this thread's, if the object is a tensor. Needs the GIL.
void on_address_taken(PyObject* object);

}  // namespace vprof
