// The recorder's way into Python, for what is rare: a new frame, a new model, a file to open.
#pragma once

#include <pybind11/pybind11.h>

#include <functional>

namespace py = pybind11;

namespace vprof::host {

// `callbacks` is recording/host.py's Host.
void connect(py::object callbacks);

// Refuses further entries and waits for those under way, since a thread that asks for the GIL during
// finalization is killed. Needs the GIL.
void disconnect();
void reset_after_fork();

// Holds the GIL and keeps the recorder's hooks off for this thread. False after disconnect().
class Gil {
 public:
  Gil();
  Gil(const Gil&) = delete;
  ~Gil();
  explicit operator bool() const { return held_; }

 private:
  bool held_;
  PyGILState_STATE state_{};
  PyObject* error_[3] = {};
};

// Needs a Gil. Run plainly on the program's thread, Python code could be compiled by dynamo, be traced by a
// debugger, swallow a signal's exception or exceed the recursion limit. So it gets a thread of its own while
// this one waits; but a process's first extra thread slows every malloc and mutex in it for good, so in a
// process without one it runs here, with each of those hazards switched off.
void run(const std::function<void()>& task);

// Runs a method of the callbacks in that way.
py::object call(const char* method, const py::tuple& arguments);

}  // namespace vprof::host
