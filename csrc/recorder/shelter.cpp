#include "recorder/shelter.h"

#include "compat/python.h"
#include "recorder/state.h"

namespace vprof {
namespace {

constexpr int kExtraRecursion = 200;

// An exception from a signal handler, which belongs to the program and is raised when that runs again.
PyObject* postponed[3] = {};
bool sheltering = false;

int raise_postponed(void*) {
  if (sheltering || postponed[0] == nullptr) {
    return 0;
  }
  PyErr_Restore(postponed[0], postponed[1], postponed[2]);
  postponed[0] = postponed[1] = postponed[2] = nullptr;
  return -1;
}

}  // namespace

Sheltered::Sheltered()
    : recursion_limit_(Py_GetRecursionLimit()), dynamo_callback_(compat::swap_dynamo_callback(py::none())) {
  sheltering = true;
  Py_SetRecursionLimit(std::max(recursion_limit_, std::min(recursion_limit_, 1 << 30) + kExtraRecursion));
  // Handlers of signals that have arrived run now, outside our code and with the program's own mask. One that
  // arrives in the instant before the mask is set is caught by the second look.
  auto run_handlers = [] {
    while (PyErr_CheckSignals() != 0) {
      for (PyObject* superseded : postponed) {
        Py_XDECREF(superseded);
      }
      PyErr_Fetch(&postponed[0], &postponed[1], &postponed[2]);
    }
  };
  run_handlers();
  sigset_t all;
  sigfillset(&all);
  pthread_sigmask(SIG_BLOCK, &all, &signals_);
  run_handlers();
  python::pause_tracing(true);
}

Sheltered::~Sheltered() {
  python::pause_tracing(false);
  Py_SetRecursionLimit(recursion_limit_);
  try {
    compat::swap_dynamo_callback(dynamo_callback_);
  } catch (const std::exception& error) {
    report_internal_error(error);
  }
  sheltering = false;
  if (postponed[0] != nullptr) {
    Py_AddPendingCall(raise_postponed, nullptr);
  }
  pthread_sigmask(SIG_SETMASK, &signals_, nullptr);
}

}  // namespace vprof
