// The lock for what takes long: work on values, which runs torch's kernels.
#pragma once

#include <mutex>

#include "compat/attributes.h"
#include "compat/checks.h"
#include "compat/python.h"

namespace vprof {

// We never ask for the GIL under a lock, but a kernel may: an allocator can record Python stacks, and a
// library can replace an operator with Python code. So a thread that has the GIL lets go of it while it waits
// here, and whatever else the GIL guards may have changed by the time that it has this lock.
class Mutex {
 public:
  void lock() {
    while (!try_lock()) {
      wait_until_free();
    }
  }
  bool try_lock() {
    const bool taken = mutex_.try_lock();
    count_locks(taken);
    return taken;
  }
  void unlock() {
    count_locks(-1);
    mutex_.unlock();
  }

 private:
  VPROF_RARE void wait_until_free() {
    PyThreadState* python = Py_IsInitialized() && python::holds_gil() ? PyEval_SaveThread() : nullptr;
    mutex_.lock();
    mutex_.unlock();
    if (python != nullptr) {
      python::never_unwinding([&] { PyEval_RestoreThread(python); });
    }
  }

  std::mutex mutex_;
};

}  // namespace vprof
