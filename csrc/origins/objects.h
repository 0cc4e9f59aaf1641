// What is known of the program's Python objects. Holding an object would keep the program's memory alive, so
// we hold a weak reference, and forget what we knew when it dies and its address becomes free.
#pragma once

#include <unordered_map>

#include "core/python_calls.h"
#include "core/tensor_layout.h"
#include "core/tracker.h"

namespace vprof {

// What the source of a custom Function tells about it. recording/functions.py reads that, once for each
// class.
struct FunctionFacts {
  // Its backward calls again what its forward returned the result of, as a reentrant checkpoint does.
  bool repeats_forward = false;
  // An attribute of `ctx` whose values backward uses, provided that these inputs need a gradient.
  struct Read {
    std::string attribute;
    std::vector<size_t> needed_inputs;
  };
  std::vector<Read> values_read;
  std::vector<std::string> maybe_read;
  std::atomic<bool> nests_passes{false};  // its backward has been seen to call the engine
};

// Of a code object, a module or a class.
struct ObjectInfo {
  std::atomic<bool> alive{true};
  // Under the GIL. Frames are by instruction offset, and null for our own.
  std::unordered_map<int, std::shared_ptr<const Frame>> frames;
  std::optional<ModuleLabel> label;
  bool has_run = false;                                   // as the outermost module
  std::optional<std::vector<std::string>> inner_tensors;  // of a tensor subclass; see plain_parts
  bool has_other_tensors = false;
  std::shared_ptr<FunctionFacts> function;  // of the class of a Function's `ctx`
};

class Objects {
 public:
  // Needs the GIL. The object's death will be counted in tracker.object_deaths.
  std::shared_ptr<ObjectInfo> info_of(PyObject* object);

  // For objects that live for one step only: a Function's `ctx`, and the call of a checkpoint. Each can have
  // one record, which is dropped with the GIL before the object's address can be reused. attach() needs the
  // GIL, and returns the record that the object then has.
  template <typename Record>
  std::shared_ptr<Record> attach(PyObject* object, const std::shared_ptr<Record>& record) {
    detach_when_dead(object);
    const Locked lock;
    return std::static_pointer_cast<Record>(records_.try_emplace(object, record).first->second);
  }
  template <typename Record>
  std::shared_ptr<Record> attached(const PyObject* object) {
    const Locked lock;
    const auto known = records_.find(object);
    return known != records_.end() ? std::static_pointer_cast<Record>(known->second) : nullptr;
  }
  void detach(const PyObject* object);

 private:
  struct Known {
    std::shared_ptr<ObjectInfo> info;
    py::object weak_reference;
  };

  static void detach_when_dead(PyObject* object);
  static PyObject* forget(PyObject* address, PyObject*);

  std::unordered_map<void*, Known> known_;  // under the GIL
  std::unordered_map<const PyObject*, std::shared_ptr<void>> records_;
};

// Needs the GIL. Null for a class that is new, unless asked to `learn` about it.
std::shared_ptr<FunctionFacts> facts_of_function(PyObject* context, bool learn);

// The plain tensors that hold this one's values: itself, or those inside a wrapper such as a DTensor, which
// has no memory of its own and names them in `__tensor_flatten__`. Empty where they are out of reach. May
// take the GIL. It clears `is_whole` where a wrapper has tensors that are not known to be parts.
c10::SmallVector<at::Tensor, 2> plain_parts(const at::Tensor& tensor, bool* is_whole = nullptr);

}  // namespace vprof
