#include "core/python_calls.h"

#include <condition_variable>
#include <thread>

#include "core/tracker.h"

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
      Py_AddPendingCall(
          [](void*) {
            shielded(restore);
            return 0;
          },
          nullptr);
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

// After that, the recorder calls no more Python, and new lines have no name.
constexpr int kMostTimesBlocked = 2;
int times_blocked = 0;  // under the GIL

// One call. Its thread may outlive the caller, and Python may end that thread at any time, so nothing here
// needs the GIL to be destroyed.
struct Task {
  PyObject *function, *arguments, *result = nullptr;
  std::string failure;
  std::mutex mutex;
  std::condition_variable finished;
  std::atomic<bool> is_done{false};

  void run() {
    ScopedCount inside(this_thread().depth);
    const PyGILState_STATE state = PyGILState_Ensure();
    if ((result = PyObject_Call(function, arguments, nullptr)) == nullptr) {
      failure = py::error_already_set().what();
    }
    PyGILState_Release(state);
    std::lock_guard lock(mutex);
    is_done = true;
    finished.notify_all();
  }

  // A thread that waits for the GIL or for a file wakes often, so one that uses no time at all is blocked.
  bool wait_while_it_works(std::thread& thread) {
    constexpr int kIdleRounds = 12;
    clockid_t clock = CLOCK_MONOTONIC;
    pthread_getcpuclockid(thread.native_handle(), &clock);
    std::unique_lock lock(mutex);
    uint64_t used = 0;
    for (int idle = 0; idle < kIdleRounds;) {
      if (finished.wait_for(lock, std::chrono::milliseconds(250), [&] { return is_done.load(); })) {
        return true;
      }
      const uint64_t now = now_ns(clock);
      idle = std::exchange(used, now) == now ? idle + 1 : 0;
    }
    return false;
  }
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
  --this_thread().depth;
  --own_entries;
  --entries;
  PyObject* result = nullptr;
  python::never_unwinding([&] { result = PyObject_CallNoArgs(function.ptr()); });
  ++this_thread().depth;
  ++own_entries;
  ++entries;
  if (result == nullptr) {
    throw py::error_already_set();
  }
  Py_DECREF(result);
}

py::object call(const char* method, const py::tuple& arguments) {
  return call(py::handle(callbacks).attr(method), arguments);
}

py::object without_collection(const py::object& function) {
  const PostponedCollection postponed;
  return function();
}

py::object call(const py::object& function, const py::tuple& arguments) {
  const auto task = std::make_shared<Task>();
  task->function = function.inc_ref().ptr();
  task->arguments = arguments.inc_ref().ptr();
  {
    const PostponedCollection postponed;
    py::gil_scoped_release released;
    std::thread thread([task] { task->run(); });
    if (task->wait_while_it_works(thread)) {
      thread.join();
    } else {
      thread.detach();
    }
  }
  if (!task->is_done) {  // its references are leaked
    connected = connected && ++times_blocked < kMostTimesBlocked;
    throw std::runtime_error("the recorder's Python is blocked, perhaps in an audit hook that takes a lock");
  }
  Py_DECREF(task->function);
  Py_DECREF(task->arguments);
  if (task->result == nullptr) {
    throw std::runtime_error(task->failure);
  }
  return py::reinterpret_steal<py::object>(task->result);
}

}  // namespace vprof::python_calls
