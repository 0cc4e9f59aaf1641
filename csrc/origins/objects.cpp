#include <pybind11/stl.h>

#include "origins/origins.h"

namespace vprof {
namespace {

// A weak reference to the object, whose callback is `method` with the object's address for its `self`.
py::weakref weak_reference_to(PyObject* object, PyMethodDef& method) {
  const py::int_ address(reinterpret_cast<uintptr_t>(object));
  return py::weakref(object, py::reinterpret_steal<py::object>(PyCFunction_New(&method, address.ptr())));
}

PyObject* detach_dead(PyObject* address, PyObject* weak_reference) {
  shielded([&] { tracker.origins().objects.detach(static_cast<PyObject*>(PyLong_AsVoidPtr(address))); });
  Py_DECREF(weak_reference);
  Py_RETURN_NONE;
}

constexpr int kDeepestNesting = 4;

bool is_subclass(const at::Tensor& tensor) {
  return tensor.key_set().has(c10::DispatchKey::Python);
}

// The names are asked for once for each class, so that no Python code runs at a save.
void add_parts(const at::Tensor& tensor, int depth, c10::SmallVector<at::Tensor, 2>& parts, bool* is_whole) {
  if (plain_storage(*tensor.unsafeGetTensorImpl())) {
    return parts.push_back(tensor);
  }
  const py::object wrapper =
      is_subclass(tensor) && depth < kDeepestNesting ? compat::object_of(tensor) : py::object();
  if (!wrapper) {
    return;
  }
  const auto info = tracker.origins().objects.info_of(reinterpret_cast<PyObject*>(Py_TYPE(wrapper.ptr())));
  if (!info->inner_tensors) {
    auto [names, are_all] = python_calls::call("name_inner_tensors", py::make_tuple(wrapper))
                                .cast<std::pair<std::vector<std::string>, bool>>();
    info->has_other_tensors = !are_all;
    if (!info->inner_tensors) {  // another thread may have been here meanwhile
      info->inner_tensors = std::move(names);
    }
  }
  if (is_whole != nullptr && info->has_other_tensors) {
    *is_whole = false;
  }
  for (const std::string& name : *info->inner_tensors) {
    const auto value =
        py::reinterpret_steal<py::object>(python::stored_attribute(wrapper.ptr(), py::str(name).ptr()));
    if (const at::Tensor* inner = value ? compat::tensor_of(value.ptr()) : nullptr;
        inner && inner->defined()) {
      add_parts(*inner, depth + 1, parts, is_whole);
    }
  }
}

}  // namespace

PyObject* Objects::forget(PyObject* address, PyObject*) {
  if (auto entry = tracker.origins().objects.known_.extract(PyLong_AsVoidPtr(address))) {
    entry.mapped().info->alive = false;
    ++tracker.object_deaths;
  }
  Py_RETURN_NONE;
}

std::shared_ptr<ObjectInfo> Objects::info_of(PyObject* object) {
  static PyMethodDef method = {"forget", forget, METH_O, nullptr};
  if (auto known = known_.find(object); known != known_.end()) {
    return known->second.info;
  }
  Known known{std::make_shared<ObjectInfo>(), weak_reference_to(object, method)};
  return known_.emplace(object, std::move(known)).first->second.info;
}

void Objects::detach_when_dead(PyObject* object) {
  static PyMethodDef method = {"detach", detach_dead, METH_O, nullptr};
  weak_reference_to(object, method).release();  // the callback lets go of it
}

void Objects::detach(const PyObject* object) {
  Locked lock;
  const auto dead = records_.extract(object);
  lock.unlock();  // the record's death takes the lock
}

c10::SmallVector<at::Tensor, 2> plain_parts(const at::Tensor& tensor, bool* is_whole) {
  c10::SmallVector<at::Tensor, 2> parts;
  if (tensor.defined() && plain_storage(*tensor.unsafeGetTensorImpl())) {
    parts.push_back(tensor);
  } else if (tensor.defined() && is_subclass(tensor)) {
    if (python_calls::Gil gil; gil) {
      add_parts(tensor, 0, parts, is_whole);
    }
  }
  return parts;
}

}  // namespace vprof
