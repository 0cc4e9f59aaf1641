// What is known of the program's Python objects. Holding an object would keep the program's memory alive, so
// we hold a weak reference, and forget what we knew when it dies and its address becomes free.
#pragma once

#include <unordered_map>

#include "core/python_calls.h"
#include "core/tensor_layout.h"
#include "core/tracker.h"

namespace vprof {

// What has been seen of a custom Function's class.
struct FunctionFacts {
  std::optional<bool> is_torchs;  // under the GIL
  std::atomic<bool> has_run_backward{false};
  std::atomic<bool> nests_passes{false};  // its backward has called the engine
  // What it differentiated there was once equal to what its forward had returned, so it is a reentrant
  // checkpoint. A reversible layer, an adjoint solver and a surrogate gradient differentiate something else.
  std::atomic<bool> repeats_forward{false};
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
  FunctionFacts function;  // of the class of a Function's `ctx`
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

// What a Function keeps on `ctx`, or in the containers, objects and closures that it keeps there. The walk
// runs none of the program's code, and stops at classes and at modules of either kind.
struct KeptOnContext {
  struct Tensor {
    std::string attribute;
    at::Tensor values;
    bool is_array;  // numpy has the memory, and reads it unseen
  };
  std::vector<Tensor> tensors;
  bool has_callable = false;
  bool is_complete = true;
};
// Needs the GIL. It looks at so many objects at most.
KeptOnContext walk_context(PyObject* context, size_t most);

// The plain tensors that hold this one's values: itself, or those inside a wrapper such as a DTensor, which
// has no memory of its own and names them in `__tensor_flatten__`. Empty where they are out of reach. May
// take the GIL. It clears `is_whole` where a wrapper has tensors that are not known to be parts.
c10::SmallVector<at::Tensor, 2> plain_parts(const at::Tensor& tensor, bool* is_whole = nullptr);

}  // namespace vprof
