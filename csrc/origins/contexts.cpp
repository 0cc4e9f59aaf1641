// Finds the tensors that a custom Function keeps on `ctx`, by the references that the garbage collector
// follows.
#include <unordered_set>

#include "compat/engine.h"
#include "origins/origins.h"

namespace vprof {
namespace {

constexpr size_t kMostTensors = 256;
// What lies deeper than an attribute's own items is often a whole trainer or optimizer. It is looked at while
// there is room, and is not missed otherwise.
constexpr int kNear = 1;

bool is_array(PyObject* object) {
  return std::string_view(Py_TYPE(object)->tp_name) == "numpy.ndarray";
}

// The part of a tensor that an array from `.numpy()` shows. Undefined for any other array.
at::Tensor tensor_under(py::handle array) {
  py::object base = array.attr("base");
  while (is_array(base.ptr())) {
    base = base.attr("base");
  }
  const at::Tensor* tensor = compat::tensor_of(base.ptr());
  if (tensor == nullptr || !plain_storage(*tensor->unsafeGetTensorImpl())) {
    return {};
  }
  const py::buffer_info buffer = py::reinterpret_borrow<py::buffer>(array).request();
  const int64_t item = tensor->element_size();
  TensorLayout layout;
  layout.dtype = tensor->dtype();
  layout.offset =
      (static_cast<const char*>(buffer.ptr) - static_cast<const char*>(tensor->storage().data())) / item;
  for (ssize_t dim = 0; dim < buffer.ndim; ++dim) {
    layout.dims.push_back({buffer.shape[dim], std::abs(buffer.strides[dim]) / item});
    layout.offset += std::min<int64_t>(0, buffer.strides[dim]) * (buffer.shape[dim] - 1) / item;
  }
  return buffer.itemsize == item ? layout.view(tensor->storage()) : *tensor;
}

// No Python code runs during the walk, so borrowed references stay good.
struct Walk {
  struct Item {
    PyObject *object, *attribute;
    int depth;
  };

  void add(PyObject* object) {
    const bool may_lead_on = object && object != context && (PyObject_IS_GC(object) || is_array(object));
    if (!may_lead_on || PyType_Check(object) || PyModule_Check(object)) {
      return;
    }
    // Most walks are short, and would spend their time in making a set.
    const bool is_new = items.size() < kShort
                            ? std::ranges::count(items, object, &Item::object) == 0
                            : !std::ranges::count(std::span(items).first(kShort), object, &Item::object) &&
                                  seen.insert(object).second;
    if (is_new) {
      items.push_back({object, attribute, depth});
    }
  }

  void add_referents(PyObject* object) {
    if (PyFunction_Check(object)) {  // not its globals
      add(PyFunction_GET_CLOSURE(object));
      add(PyFunction_GET_DEFAULTS(object));
      add(PyFunction_GET_KW_DEFAULTS(object));
    } else if (const traverseproc traverse = Py_TYPE(object)->tp_traverse) {
      visits_left = most * most / 16;  // numbers and strings are passed over quickly
      auto visit = [](PyObject* each, void* self) {
        static_cast<Walk*>(self)->add(each);
        Walk& walk = *static_cast<Walk*>(self);
        return static_cast<int>(--walk.visits_left == 0 || walk.items.size() > walk.most);
      };
      is_complete &= traverse(object, visit, this) == 0 || depth > kNear;
    }
  }

  static constexpr size_t kShort = 16;

  PyObject* const context;
  const size_t most;
  int depth = 0;
  PyObject* attribute = nullptr;
  c10::SmallVector<Item, kShort> items = {};
  std::unordered_set<PyObject*> seen = {};
  size_t visits_left = 0;
  bool is_complete = true;
};

}  // namespace

KeptOnContext walk_context(PyObject* context, size_t most) {
  const auto attributes = py::reinterpret_steal<py::object>(PyObject_GenericGetDict(context, nullptr));
  Walk walk{context, most};
  PyObject* value = nullptr;
  for (Py_ssize_t at = 0; attributes && PyDict_Next(attributes.ptr(), &at, &walk.attribute, &value);) {
    if (PyUnicode_Check(walk.attribute)) {
      walk.add(value);
    }
  }
  KeptOnContext kept;
  c10::SmallVector<std::pair<py::object, py::object>, 2> arrays;  // reading these may run a collection
  size_t next = 0;
  for (; next < std::min(walk.items.size(), most) && kept.tensors.size() < kMostTensors; ++next) {
    const auto [object, attribute, depth] = walk.items[next];
    walk.depth = depth + 1;
    walk.attribute = attribute;
    if (const at::Tensor* tensor = compat::tensor_of(object)) {
      kept.tensors.push_back({py::cast<std::string>(attribute), *tensor, false});
    } else if (is_array(object)) {
      arrays.emplace_back(py::reinterpret_borrow<py::object>(object),
                          py::reinterpret_borrow<py::object>(attribute));
    } else {
      kept.has_callable |= PyCallable_Check(object);
      const bool is_boundary = tracker.origins().models.is_module(object) || PyFrame_Check(object) ||
                               PyGen_Check(object) || compat::is_context(object);
      if (!is_boundary) {
        walk.add_referents(object);
      }
    }
  }
  kept.is_complete = walk.is_complete && (next == walk.items.size() || walk.items[next].depth > kNear);
  for (const auto& [array, attribute] : arrays) {
    if (at::Tensor values = tensor_under(array); values.defined()) {
      kept.tensors.push_back({attribute.cast<std::string>(), std::move(values), true});
    }
  }
  return kept;
}

}  // namespace vprof
