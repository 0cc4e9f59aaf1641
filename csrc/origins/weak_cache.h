// What we have learnt about a code object, a module or a class. Holding the object would keep the program's
// memory alive, so we hold a weak reference, and forget what we knew when it dies and its address becomes
// free.
#pragma once

#include <unordered_map>

#include "core/python_calls.h"
#include "trace/symbols.h"

namespace vprof {

struct FunctionFacts;

struct ObjectInfo {
  std::atomic<bool> alive{true};
  // Under the GIL. Frames are by instruction offset, and null for our own.
  std::unordered_map<int, std::shared_ptr<const Frame>> frames;
  std::optional<ModuleLabel> label;
  bool has_run = false;                                   // as the outermost module
  std::optional<std::vector<std::string>> inner_tensors;  // of a tensor subclass; see wrappers.h
  bool has_other_tensors = false;
  std::shared_ptr<FunctionFacts> function;  // of the class of a Function's `ctx`
};

// Needs the GIL. The object's death will be counted in g.object_deaths.
std::shared_ptr<ObjectInfo> info_of(PyObject* object);

// Needs the GIL. For objects that live for one step only. `forget` is called with the GIL, before the
// object's address can be reused.
void when_dead(PyObject* object, void (*forget)(const PyObject*));

}  // namespace vprof
