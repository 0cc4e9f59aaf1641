// Where the program is: interned stacks with their module.
#pragma once

#include "recorder/state.h"

namespace vprof {

// The code object of Module.__call__, whose first local is the running module.
void set_module_call(PyObject* code);

// Called with the GIL at each new site, which is when a library may have been loaded.
extern void (*on_new_site)();

// This thread's present stack. Make one without the lock. Its site is null on a thread with no Python frames,
// outside backward.
class Here {
 public:
  explicit Here(ThreadState& thread);

  // Needs the lock. Null for a stack that is new.
  Site* known() const;
  // Takes the lock, and for a new stack the GIL.
  [[gnu::noinline]] SitePtr site() const;

 private:
  Site* prefix_ = nullptr;
  StackHasher* hasher_ = nullptr;
  uint64_t hash_ = 0;
};

inline SitePtr current_site(ThreadState& thread) {
  return Here(thread).site();
}

// These need the lock. A site lives while it has holders.
inline Site* hold(Site* site) {
  if (site != nullptr) {
    ++site->holders;
  }
  return site;
}

inline void let_go(Site* site) {
  if (site != nullptr) {
    --site->holders;
  }
}

}  // namespace vprof
