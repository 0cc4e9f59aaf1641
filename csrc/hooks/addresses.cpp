// numpy, Triton and Inductor's kernels read a tensor through its address, which no operator shows. These
// wrappers tell a watch (evidence/experiment.h) that it has been taken. Each is put into the function object
// itself, which keeps its identity, its name and its documentation.
#include "evidence/checks.h"
#include "hooks/hooks.h"

namespace vprof {
namespace {

struct Function {
  const char *module, *owner,
      *name;  // a method of `owner`, or else a function whose first argument is the tensor
};

// Some are missing from some releases.
constexpr Function kFunctions[] = {
    {"torch._C", "TensorBase", "data_ptr"},
    {"torch._C", "TensorBase", "const_data_ptr"},
    {"torch._C", "TensorBase", "untyped_storage"},
    {"torch._C", "TensorBase", "numpy"},
    {"torch._C", "TensorBase", "tolist"},
    {"torch._C", nullptr, "_to_dlpack"},
    {"torch._C", nullptr, "_to_dlpack_versioned"},
    {"torch._C._dynamo.guards", nullptr, "assert_size_stride"},  // Inductor's code begins with this
};

// Each calling convention of CPython's passes at most four words, and these are passed on untouched.
using Call = PyObject* (*)(PyObject*, void*, void*, void*);

template <size_t Index>
struct Wrapper {
  static inline PyMethodDef definition;
  static inline Call original;

  static PyObject* call(PyObject* self, void* second, void* third, void* fourth) {
    if (tracker.experiments.load(std::memory_order_relaxed) != 0) [[unlikely]] {
      on_address_taken(kFunctions[Index].owner ? self : first_argument(second, third));
    }
    return original(self, second, third, fourth);
  }

  static PyObject* first_argument(void* second, void* third) {
    if (definition.ml_flags & METH_FASTCALL) {
      return third != nullptr ? *static_cast<PyObject**>(second) : nullptr;
    }
    auto* given = static_cast<PyObject*>(second);
    return !(definition.ml_flags & METH_VARARGS) ? given
           : PyTuple_GET_SIZE(given) != 0        ? PyTuple_GET_ITEM(given, 0)
                                                 : nullptr;
  }

  static void install() {
    const auto [module, owner, name] = kFunctions[Index];
    py::object holder = py::module_::import("sys").attr("modules").attr("get")(module);
    holder = owner ? py::getattr(holder, owner, py::none()) : holder;
    PyObject* function = py::getattr(holder, name, py::none()).ptr();  // the holder keeps it
    PyMethodDef** slot = Py_IS_TYPE(function, &PyMethodDescr_Type)
                             ? &reinterpret_cast<PyMethodDescrObject*>(function)->d_method
                         : PyCFunction_CheckExact(function)
                             ? &reinterpret_cast<PyCFunctionObject*>(function)->m_ml
                             : nullptr;
    if (slot != nullptr) {
      definition = **slot;
      original = reinterpret_cast<Call>(reinterpret_cast<void*>(definition.ml_meth));
      definition.ml_meth = reinterpret_cast<PyCFunction>(reinterpret_cast<void*>(call));
      *slot = &definition;
    }
  }
};

}  // namespace

void on_address_taken(PyObject* object) {
  ThreadState& thread = this_thread();
  const at::Tensor* tensor =
      object && thread.experiment && thread.depth == 0 ? compat::tensor_of(object) : nullptr;
  if (tensor != nullptr) {
    shielded([&] { thread.experiment->note_address(*tensor); });
  }
}

void hook_addresses() {
  []<size_t... Index>(std::index_sequence<Index...>) {
    (Wrapper<Index>::install(), ...);
  }(std::make_index_sequence<std::size(kFunctions)>());
}

}  // namespace vprof
