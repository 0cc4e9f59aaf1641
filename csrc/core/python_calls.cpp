#include "core/python_calls.h"

#include <thread>

#include "core/state.h"

namespace vprof::python_calls {
namespace {

PyObject* callbacks = nullptr;
std::atomic<bool> connected{false};
std::atomic<int> entries{0};
thread_local int own_entries = 0;

// Keeps automatic garbage collection off our thread, where a finalizer could wait for a lock that the waiting
// thread of the program holds. Other threads run meanwhile, so we cannot switch the collector off and on
// again: that would undo their gc.disable(). Instead its threshold is set to a number that no program would
// choose, and is put back only if it still has that value. Needs the GIL.
class PostponedCollection {
 public:
  static inline py::handle gc;

  PostponedCollection() {
    if (const int now = threshold(); now != kNever) {
      programs_threshold_ = now;
      gc.attr("set_threshold")(kNever);
    }
    ++holders_;
  }
  PostponedCollection(const PostponedCollection&) = delete;
  ~PostponedCollection() {
    if (--holders_ == 0) {
      shielded(restore);
    }
  }

  // The threads that held it are gone. Python cannot be called yet, so the threshold is put back once it can.
  static void reset_after_fork() {
    if (std::exchange(holders_, 0) != 0) {
      Py_AddPendingCall([](void*) { return shielded(restore), 0; }, nullptr);
    }
  }

 private:
  static constexpr int kNever = INT_MAX - 1234;

  static int threshold() { return py::tuple(gc.attr("get_threshold")())[0].cast<int>(); }
  static void restore() {
    if (threshold() == kNever) {
      gc.attr("set_threshold")(programs_threshold_);
    }
  }

  static inline int holders_ = 0;
  static inline int programs_threshold_ = 0;
};

}  // namespace

void connect(py::object object) {
  callbacks = object.release().ptr();
  PostponedCollection::gc = py::module_::import("gc").release();
  connected = true;
}

void disconnect() {
  connected = false;
  py::gil_scoped_release released;
  for (int waited_ms = 0; entries > own_entries && waited_ms < 5000; ++waited_ms) {
    usleep(1000);
  }
}

void reset_after_fork() {
  entries = own_entries;
  PostponedCollection::reset_after_fork();
}

Gil::Gil() {
  check_no_lock("the GIL was asked for under a lock");
  ++entries;
  ++own_entries;
  ++this_thread().depth;
  held_ = connected;
  if (held_) {
    state_ = PyGILState_Ensure();
    PyErr_Fetch(&error_[0], &error_[1], &error_[2]);
  }
}

Gil::~Gil() {
  if (held_) {
    PyErr_Restore(error_[0], error_[1], error_[2]);
    PyGILState_Release(state_);
  }
  --this_thread().depth;
  --own_entries;
  --entries;
}

void Gil::call_program(py::handle function) const {
  --this_thread().depth, --own_entries, --entries;
  PyObject* result = nullptr;
  python::never_unwinding([&] { result = PyObject_CallNoArgs(function.ptr()); });
  ++this_thread().depth, ++own_entries, ++entries;
  if (result == nullptr) {
    throw py::error_already_set();
  }
  Py_DECREF(result);
}

py::object call(const char* method, const py::tuple& arguments) {
  py::object result;
  run([&] { result = py::handle(callbacks).attr(method)(*arguments); });
  return result;
}

py::object without_collection(const py::object& function) {
  const PostponedCollection postponed;
  return function();
}

void run(const std::function<void()>& task) {
  std::optional<std::string> failure;
  {
    const PostponedCollection postponed;
    py::gil_scoped_release released;
    std::thread([&] {
      ScopedCount inside(this_thread().depth);
      const PyGILState_STATE state = PyGILState_Ensure();
      try {
        task();
      } catch (const std::exception& error) {
        failure = error.what();
      }
      PyGILState_Release(state);
    }).join();
  }
  if (failure) {
    throw std::runtime_error(*failure);
  }
}

}  // namespace vprof::python_calls
