#include "compat/torch.h"

#include <c10/core/impl/TorchDispatchModeTLS.h>
#include <torch/csrc/autograd/functions/accumulate_grad.h>
#include <torch/csrc/autograd/functions/tensor.h>
#include <torch/csrc/autograd/python_cpp_function.h>
#include <torch/csrc/autograd/python_function.h>
#include <torch/csrc/autograd/python_variable.h>
#include <torch/csrc/dynamo/compiled_autograd.h>

#include <torch/csrc/distributed/c10d/ProcessGroup.hpp>

#include "compat/engine.h"

namespace vprof::compat {
namespace {

std::vector<const SavedVariable*> list_through_compiled_args(Node& node) {
  namespace dynamo = torch::dynamo::autograd;
  std::vector<const SavedVariable*> saves;
  dynamo::AutogradCompilerCall compiler(dynamo::SizeInput::STATIC);
  dynamo::NodeCall call(0, node.getptr());
  dynamo::CompiledNodeArgs args(compiler, call);
  listing = &saves;
  try {
    node.compiled_args(args);
  } catch (const std::exception&) {
    // Not every node implements it. What it listed before giving up is still right.
  }
  listing = nullptr;
  return saves;
}

}  // namespace

thread_local std::vector<const SavedVariable*>* listing = nullptr;

const std::type_info& copy_slices_type = typeid(torch::autograd::CopySlices);

const std::type_info& accumulator_type = typeid(torch::autograd::AccumulateGrad);

at::Tensor accumulated_leaf(Node& node) {
  const auto* accumulator = dynamic_cast<torch::autograd::AccumulateGrad*>(&node);
  return accumulator ? accumulator->variable : at::Tensor();
}

std::vector<std::pair<Node*, bool>> nodes_of(GraphTask& task) {
  std::vector<std::pair<Node*, bool>> nodes;
  std::lock_guard lock(task.mutex_);
  for (Node* node : task.nodes_in_graph_) {
    const auto info = task.exec_info_.find(node);
    if (task.exec_info_.empty() || (info != task.exec_info_.end() && info->second.needed_)) {
      nodes.emplace_back(node, task.dependencies_.contains(node));
    }
  }
  return nodes;
}

bool is_tracing() {
  return c10::impl::TorchDispatchModeTLS::get_mode(c10::impl::TorchDispatchModeKey::FAKE).has_value();
}

void for_each_submodule(PyObject* module, const std::function<void(const char*, PyObject*)>& visit) {
  const auto attributes = py::reinterpret_steal<py::object>(PyObject_GenericGetDict(module, nullptr));
  PyObject* members = attributes ? PyDict_GetItemString(attributes.ptr(), "_modules") : nullptr;
  PyObject *name = nullptr, *member = nullptr;
  for (Py_ssize_t at = 0; members && PyDict_Check(members) && PyDict_Next(members, &at, &name, &member);) {
    if (const char* text = PyUnicode_Check(name) ? PyUnicode_AsUTF8(name) : nullptr;
        text && member != Py_None) {
      visit(text, member);
    }
  }
}

bool has_members(PyObject* module) {
  const auto attributes = py::reinterpret_steal<py::object>(PyObject_GenericGetDict(module, nullptr));
  for (const char* kind : {"_modules", "_parameters", "_buffers"}) {
    PyObject* members = attributes ? PyDict_GetItemString(attributes.ptr(), kind) : nullptr;
    if (members != nullptr && !PyDict_Check(members)) {
      return true;  // TorchScript's wrappers
    }
    PyObject* member = nullptr;
    for (Py_ssize_t at = 0; members != nullptr && PyDict_Next(members, &at, nullptr, &member);) {
      if (member != Py_None) {
        return true;
      }
    }
  }
  return false;
}

Node& unwrapped(Node& node) {
  auto* slices = dynamic_cast<torch::autograd::CopySlices*>(&node);
  return slices && slices->fn ? *slices->fn : node;
}

void for_each_save(Node& outer, const std::function<void(const SavedVariable&)>& visit) {
  // A running node may want the GIL while it holds its mutex, so never wait for that.
  std::unique_lock running(outer.*member(NodeMutex{}), std::try_to_lock);
  if (!running || dynamic_cast<torch::autograd::AccumulateGrad*>(&outer)) {
    return;
  }
  Node& node = unwrapped(outer);
  if (PyObject* context = python_context(node)) {
    for (const SavedVariable& saved : reinterpret_cast<THPFunction*>(context)->saved_variables) {
      visit(saved);
    }
    return;
  }
  for (const SavedVariable* saved : list_through_compiled_args(node)) {
    visit(*saved);
  }
}

py::object python_object_of(Node& node) {
  PyObject* object = torch::autograd::functionToPyObject(node.getptr());
  PyErr_Clear();
  return object ? py::reinterpret_steal<py::object>(object) : py::none();
}

std::optional<size_t> index_of_save(Node& node, const SavedVariable& saved) {
  if (PyObject* context = python_context(unwrapped(node))) {
    const auto& saves = reinterpret_cast<THPFunction*>(context)->saved_variables;
    for (size_t index = 0; index < saves.size(); ++index) {
      if (&saves[index] == &saved) {
        return index;
      }
    }
  }
  return std::nullopt;
}

bool reads_its_saves(Node& node) {
  PyObject* context = python_context(unwrapped(node));
  if (context == nullptr) {
    return true;
  }
  auto attribute = [](py::handle object, const char* name) { return py::getattr(object, name, py::none()); };
  const py::object function_class = attribute(py::type::handle_of(context), "_forward_cls");
  if (py::hasattr(function_class, "_aot_id")) {
    return true;  // a compiled graph, which reads them in generated code
  }
  for (const char* method : {"backward", "vjp"}) {
    py::object function = attribute(function_class, method);
    for (int decorators = 0; !function.is_none() && decorators < 8; ++decorators) {
      const py::object names = attribute(attribute(function, "__code__"), "co_names");
      if (!names.is_none() && (names.contains("saved_tensors") || names.contains("saved_variables"))) {
        return true;
      }
      function = attribute(function, "__wrapped__");
    }
  }
  return false;
}

std::optional<std::string> role_of(Node& node, const SavedVariable& saved) {
  constexpr std::string_view kPrefix = "_raw_saved_";
  if (python_context(node)) {
    return std::nullopt;
  }
  const auto object = py::reinterpret_steal<py::object>(torch::autograd::functionToPyObject(node.getptr()));
  for (auto* field = object ? Py_TYPE(object.ptr())->tp_getset : nullptr; field && field->name; ++field) {
    if (std::string_view(field->name).starts_with(kPrefix)) {
      const py::object value = py::getattr(object, field->name, py::none());
      // A cast would need torch's table of types, which a pybind11 from another compiler does not share.
      if (std::string_view(Py_TYPE(value.ptr())->tp_name).ends_with("SavedTensor") &&
          reinterpret_cast<py::detail::instance*>(value.ptr())->simple_value_holder[0] == &saved) {
        return field->name + kPrefix.size();
      }
    }
  }
  return std::nullopt;
}

bool is_kept_only_by_torch(PyObject* tensor) {
  auto owns = [](auto& slot) {
    if constexpr (requires { slot.owns_pyobj(); }) {
      return slot.owns_pyobj();
    } else {
      return false;
    }
  };
  const at::Tensor* inner = tensor_of(tensor);
  return inner == nullptr || !inner->defined() || owns(*inner->unsafeGetTensorImpl()->pyobj_slot());
}

bool views_trained_leaf(const torch::autograd::AutogradMeta& meta) {
  const auto& view = static_cast<const torch::autograd::DifferentiableViewMeta&>(meta);
  return view.has_bw_view() && is_trained_leaf(*view.get_backward_view().base_.unsafeGetTensorImpl());
}

std::optional<bool> was_training(Node& node) {
  const auto object = py::reinterpret_steal<py::object>(torch::autograd::functionToPyObject(node.getptr()));
  for (const char* name : {"_saved_training", "_saved_train", "_saved_update"}) {
    if (const py::object value = py::getattr(object, name, py::none()); PyBool_Check(value.ptr())) {
      return value.ptr() == Py_True;
    }
  }
  return std::nullopt;
}

bool is_functions_leaf_gradient(Node& node, size_t output) {
  return python_context(node) &&
         dynamic_cast<torch::autograd::AccumulateGrad*>(node.next_edge(output).function.get());
}

std::vector<std::string> tensor_attributes_of_leaf(Node& node, size_t output) {
  const at::Tensor& leaf =
      static_cast<torch::autograd::AccumulateGrad&>(*node.next_edge(output).function).variable;
  const py::object object = object_of(leaf);
  const auto attributes =
      py::reinterpret_steal<py::object>(object ? PyObject_GenericGetDict(object.ptr(), nullptr) : nullptr);
  std::vector<std::string> names;
  PyObject *name = nullptr, *value = nullptr;
  for (Py_ssize_t at = 0; attributes && PyDict_Next(attributes.ptr(), &at, &name, &value);) {
    const at::Tensor* tensor = tensor_of(value);
    if (tensor && has_plain_sizes(*tensor->unsafeGetTensorImpl()) && tensor->numel() == leaf.numel()) {
      names.push_back(py::str(name));
    }
  }
  return names;
}

const void* group_address(const c10::IValue& group) {
  // toCustomClass would need symbols that a torch built without distributed lacks.
  return static_cast<const c10d::ProcessGroup*>(group.toObjectRef().getSlot(0).toCapsule().get());
}

const void* group_address(py::handle group) {
  const auto* instance = reinterpret_cast<const py::detail::instance*>(group.ptr());
  return instance->simple_layout ? instance->simple_value_holder[0]
                                 : instance->nonsimple.values_and_holders[0];
}

int group_rank(const c10::IValue& group) {
  return static_cast<const c10d::ProcessGroup*>(group_address(group))->getRank();
}

py::object object_of(const at::Tensor& tensor) {
  return py::reinterpret_steal<py::object>(THPVariable_Wrap(tensor));
}

const at::Tensor* tensor_of(PyObject* object) {
  const bool is_tensor = PyObject_TypeCheck(object, reinterpret_cast<PyTypeObject*>(THPVariableClass));
  return is_tensor ? &THPVariable_Unpack(object) : nullptr;
}

}  // namespace vprof::compat
