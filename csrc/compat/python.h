// All that depends on CPython's version. A thread may read its own frames without the GIL: they cannot
// change while it is here.
#pragma once

#include <Python.h>

#if PY_VERSION_HEX < 0x030A0000 || PY_VERSION_HEX >= 0x030F0000 || defined(Py_GIL_DISABLED)
#error "torch_vprof records on CPython 3.10 to 3.14 with the GIL"
#endif

#define Py_BUILD_CORE
#if PY_VERSION_HEX >= 0x030E0000
#include <internal/pycore_frame.h>
#include <internal/pycore_interpframe_structs.h>
#elif PY_VERSION_HEX >= 0x030B0000
#include <internal/pycore_frame.h>
#else
#include <frameobject.h>
#endif
#undef Py_BUILD_CORE

#include <unistd.h>

#include <cstdint>
#include <string_view>
#include <utility>

namespace vprof::python {

#if PY_VERSION_HEX >= 0x030B0000

using RawFrame = _PyInterpreterFrame;

#if PY_VERSION_HEX >= 0x030E0000
inline PyObject* object_of(_PyStackRef reference) {
  return reinterpret_cast<PyObject*>(reference.bits & ~uintptr_t{3});
}
#else
inline PyObject* object_of(void* object) {
  return static_cast<PyObject*>(object);
}
#endif

#if PY_VERSION_HEX >= 0x030D0000
inline RawFrame* top_frame(PyThreadState* thread) {
  return thread->current_frame;
}
inline uintptr_t position(const RawFrame* frame) {
  return reinterpret_cast<uintptr_t>(frame->instr_ptr);
}
inline PyObject* executable(const RawFrame* frame) {
  return object_of(frame->f_executable);
}
#else
inline RawFrame* top_frame(PyThreadState* thread) {
  return thread->cframe ? thread->cframe->current_frame : nullptr;
}
inline uintptr_t position(const RawFrame* frame) {
  return reinterpret_cast<uintptr_t>(frame->prev_instr);
}
inline PyObject* executable(const RawFrame* frame) {
  return object_of(frame->f_code);
}
#endif

inline RawFrame* caller(const RawFrame* frame) {
  return frame->previous;
}

inline PyObject* first_local(const RawFrame* frame) {
  return object_of(frame->localsplus[0]);
}

// Null until someone asks for it. The frames that stand for an entry from C leave the field uninitialised.
inline PyFrameObject* frame_object(const RawFrame* frame) {
  return frame->owner == FRAME_OWNED_BY_THREAD ? frame->frame_obj : nullptr;
}

inline RawFrame* raw_frame(PyFrameObject* object) {
  return object->f_frame;
}

inline bool is_resumable(const RawFrame* frame) {
  return frame->owner != FRAME_OWNED_BY_THREAD;
}

// The byte offset of the running instruction, or -1 for a frame that tracebacks leave out.
inline int instruction_offset(const RawFrame* frame) {
  if (frame->owner > FRAME_OWNED_BY_FRAME_OBJECT || !PyCode_Check(executable(frame))) {
    return -1;
  }
  const auto* code = reinterpret_cast<PyCodeObject*>(executable(frame));
  const auto offset = static_cast<int>(position(frame) - reinterpret_cast<uintptr_t>(code->co_code_adaptive));
  const bool begun = frame->owner == FRAME_OWNED_BY_GENERATOR || offset >= 2 * code->_co_firsttraceable;
  return begun ? offset : -1;
}

#else

using RawFrame = PyFrameObject;

inline RawFrame* top_frame(PyThreadState* thread) {
  return thread->frame;
}
inline PyObject* executable(const RawFrame* frame) {
  return reinterpret_cast<PyObject*>(frame->f_code);
}
inline uintptr_t position(const RawFrame* frame) {
  // Stacks are hashed by a linear sum, so the offset has to reach the low bits too.
  return reinterpret_cast<uintptr_t>(frame->f_code) +
         static_cast<uintptr_t>(frame->f_lasti) * 0x9E3779B97F4A7C15ull;
}
inline RawFrame* caller(const RawFrame* frame) {
  return frame->f_back;
}
inline PyObject* first_local(const RawFrame* frame) {
  return frame->f_localsplus[0];
}
inline const PyFrameObject* frame_object(const RawFrame* frame) {
  return frame;
}
inline RawFrame* raw_frame(PyFrameObject* object) {
  return object;
}
inline bool is_resumable(const RawFrame* frame) {
  return frame->f_gen != nullptr;
}
inline int instruction_offset(const RawFrame* frame) {
  return frame->f_lasti < 0 ? -1 : 2 * frame->f_lasti;
}

#endif

inline bool has_arguments(const RawFrame* frame) {
  return instruction_offset(frame) >= 0 &&
         reinterpret_cast<PyCodeObject*>(executable(frame))->co_argcount > 0;
}

// Whether the object is a Python function from a file with this ending. For an object that the caller keeps
// alive, that needs no GIL: a function's code and a code's file name stay as they are.
inline bool is_function_of_file(PyObject* object, std::string_view ending) {
  if (!PyFunction_Check(object)) {
    return false;
  }
  PyObject* file = reinterpret_cast<PyCodeObject*>(PyFunction_GET_CODE(object))->co_filename;
  Py_ssize_t at = PyUnicode_GET_LENGTH(file) - static_cast<Py_ssize_t>(ending.size());
  for (const char letter : ending) {
    if (at < 0 || PyUnicode_READ_CHAR(file, at) != static_cast<Py_UCS4>(letter)) {
      return false;
    }
    ++at;
  }
  return true;
}

// An attribute that lies in the object's dictionary or in a slot, as a new reference. Null for any other,
// such as a property, since getting that would run the program's code. Needs the GIL.
inline PyObject* stored_attribute(PyObject* object, PyObject* name) {
  PyObject* in_class = _PyType_Lookup(Py_TYPE(object), name);
  if (in_class && Py_TYPE(in_class)->tp_descr_get && !Py_IS_TYPE(in_class, &PyMemberDescr_Type)) {
    // A method gives way to the object's own attribute, as `Tensor.inner` does to a wrapper's `inner`.
    PyObject* own = Py_TYPE(in_class)->tp_descr_set ? nullptr : PyObject_GenericGetDict(object, nullptr);
    PyObject* value = own ? Py_XNewRef(PyDict_GetItem(own, name)) : nullptr;
    Py_XDECREF(own);
    PyErr_Clear();
    return value;
  }
  PyObject* value = PyObject_GenericGetAttr(object, name);
  PyErr_Clear();
  return value;
}

// Null without the GIL. Before Python 3.12, that of whichever thread has the GIL.
inline PyThreadState* current_thread() {
#if PY_VERSION_HEX >= 0x030D0000
  return PyThreadState_GetUnchecked();
#else
  return _PyThreadState_UncheckedGet();
#endif
}

// In a save, this tells a Function's from an operator's: torch lets go of the GIL around each operator.
inline bool holds_gil() {
  // PyGILState_Check always says yes once there has been a subinterpreter.
  return current_thread() != nullptr && current_thread() == PyGILState_GetThisThreadState();
}

// For work that takes the GIL. At exit, Python ends a daemon thread there by unwinding its stack. Our
// destructors and torch's would then ask for the GIL and abort the process, so the thread waits here instead,
// as it does from Python 3.14 on.
template <typename Work>
void never_unwinding(Work&& work) {
  try {
    work();
  } catch (...) {
    while (true) {
      pause();
    }
  }
}

// These two need the GIL. Threads have rising ids.
inline uint64_t newest_thread() {
  return PyInterpreterState_ThreadHead(PyInterpreterState_Get())->id;
}

// Makes `ours` the trace function of every thread, or removes it from all: from Python 3.12 on, all code is
// slow while even an idle thread has one. Where a debugger or the like has set its own, this does nothing.
inline void trace_all_threads(Py_tracefunc ours, bool on) {
  const Py_tracefunc function = on ? ours : nullptr;
  PyThreadState* first = PyInterpreterState_ThreadHead(PyInterpreterState_Get());
  for (PyThreadState* thread = first; thread != nullptr; thread = PyThreadState_Next(thread)) {
    if (thread->c_tracefunc != nullptr && thread->c_tracefunc != ours) {
      return;
    }
  }
#if PY_VERSION_HEX >= 0x030C0000
  PyEval_SetTraceAllThreads(function, nullptr);
#else
  // Each call may run audit hooks and so let a thread end, which is why the list is searched anew each time.
  for (uint64_t below = UINT64_MAX;;) {
    PyThreadState* thread = PyInterpreterState_ThreadHead(PyInterpreterState_Get());
    while (thread != nullptr && thread->id >= below) {
      thread = PyThreadState_Next(thread);
    }
    if (thread == nullptr) {
      break;
    }
    below = thread->id;
    if (_PyEval_SetTrace(thread, function, nullptr) < 0) {
      PyErr_Clear();
    }
  }
#endif
}

// A label tells one call of a function from a later call whose frame has the same address; core/stack_hash.h
// says why that is needed. It is kept in f_trace_lines, a byte that CPython sets to 1 when a call starts and
// afterwards only compares with zero. A debugger that assigns to it erases the label, which is harmless.
constexpr size_t kFirstLabel = 2;

// A huge number where the call has no label.
inline size_t label_of_call(const RawFrame* frame) {
  const PyFrameObject* object = frame_object(frame);
  return object != nullptr ? static_cast<unsigned char>(object->f_trace_lines) - kFirstLabel : SIZE_MAX;
}

// Labels the first frame from `depth` outwards that is not a generator's, since a generator has other callers
// each time that it is resumed. Null unless there is such a frame and it has a caller. Needs the GIL.
inline const RawFrame* label_call(size_t depth, size_t label) {
  // Frame objects are allocated on demand, and a collection would run the program's finalizers. The GIL is
  // held throughout, so no other thread can notice that the collector was off.
  const bool was_collecting = PyGC_Disable();
  PyFrameObject* object = PyThreadState_GetFrame(PyThreadState_Get());
  for (size_t at = 0; object && (at < depth || is_resumable(raw_frame(object)) || !object->f_trace_lines);
       ++at) {
    Py_DECREF(std::exchange(object, PyFrame_GetBack(object)));
  }
  const RawFrame* frame = object && caller(raw_frame(object)) ? raw_frame(object) : nullptr;
  if (frame != nullptr) {
    object->f_trace_lines = static_cast<char>(kFirstLabel + label);
  }
  Py_XDECREF(object);
  if (was_collecting) {
    PyGC_Enable();
  }
  return frame;
}

}  // namespace vprof::python
