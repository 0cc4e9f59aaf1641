// The recorder's way into Python, for what is rare: a new frame, a new model, a file to open.
#pragma once

#include <pybind11/pybind11.h>

#include <functional>

namespace py = pybind11;

namespace vprof::python_calls {

// `callbacks` is recording/callbacks.py's Callbacks.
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
  // Calls the program's own code, which is recorded, and which disconnect() does not wait for.
  void call_program(py::handle function) const;
  // The name of the class of the Python exception that this thread was raising, if any.
  std::string_view raising() const {
    return error_[0] ? reinterpret_cast<PyTypeObject*>(error_[0])->tp_name : "";
  }

  // Its traceback so far, or null.
  py::handle traceback() const { return error_[2]; }

 private:
  bool held_;
  PyGILState_STATE state_{};
  PyObject* error_[3] = {};
};

// Needs a Gil. Calls the function on a new thread, while this one waits. We are in the middle of one of the
// program's operators, and on its thread our Python code could be compiled by dynamo, be traced by a
// debugger, exceed the recursion limit, or run the program's signal handlers and swallow their exceptions.
// The program's audit hooks do run on that thread, so this gives up and throws if it stays blocked.
py::object call(const py::object& function, const py::tuple& arguments);
// The same for a method of the callbacks.
py::object call(const char* method, const py::tuple& arguments);

// Needs the GIL. Calls the function, while no thread collects garbage by itself.
py::object without_collection(const py::object& function);

}  // namespace vprof::python_calls
