// Where the program is: interned stacks with their module.
#pragma once

#include "recorder/state.h"

namespace vprof {

// The code object of Module.__call__, whose first local is the running module.
void set_module_call(PyObject* code);

// Called with the GIL at each new site, which is when a library may have been loaded.
extern void (*on_new_site)();

// Null on a thread with no Python frames, outside backward. Takes the GIL only for a stack that is new.
SitePtr current_site(ThreadState& thread);

}  // namespace vprof
