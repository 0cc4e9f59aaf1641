// All that depends on CPython's version. A thread may read its own frames without the GIL: they cannot
// change while it is here.
#pragma once

#include <Python.h>

#if PY_VERSION_HEX < 0x030A0000 || PY_VERSION_HEX >= 0x030F0000 || defined(Py_GIL_DISABLED)
#error "torch_vprof records on CPython 3.10 to 3.14 with the GIL"
#endif

#define Py_BUILD_CORE
#if PY_VERSION_HEX >= 0x030E0000
#include <internal/pycore_interpframe_structs.h>
#elif PY_VERSION_HEX >= 0x030B0000
#include <internal/pycore_frame.h>
#else
#include <frameobject.h>
#endif
#undef Py_BUILD_CORE

#include <bit>
#include <cstdint>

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
  return reinterpret_cast<uintptr_t>(frame->f_code) ^ std::rotl(static_cast<uintptr_t>(frame->f_lasti), 47);
}
inline RawFrame* caller(const RawFrame* frame) {
  return frame->f_back;
}
inline PyObject* first_local(const RawFrame* frame) {
  return frame->f_localsplus[0];
}
inline int instruction_offset(const RawFrame* frame) {
  return frame->f_lasti < 0 ? -1 : 2 * frame->f_lasti;
}

#endif

// Pauses sys.settrace and sys.setprofile for this thread. Needs the GIL.
inline void pause_tracing(bool paused) {
  PyThreadState* thread = PyThreadState_Get();
#if PY_VERSION_HEX >= 0x030B0000
  (paused ? PyThreadState_EnterTracing : PyThreadState_LeaveTracing)(thread);
#else
  thread->tracing += paused ? 1 : -1;
  thread->cframe->use_tracing = !thread->tracing && (thread->c_tracefunc || thread->c_profilefunc);
#endif
}

}  // namespace vprof::python
