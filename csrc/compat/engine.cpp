#include "compat/engine.h"

#include "compat/device.h"

#include <ATen/SequenceNumber.h>
#include <torch/csrc/autograd/functions/accumulate_grad.h>
#include <torch/csrc/autograd/python_function.h>
#include <torch/csrc/autograd/python_saved_variable_hooks.h>
#include <torch/csrc/autograd/python_variable.h>

#include <unordered_set>

#include "compat/python.h"

namespace vprof::compat {

using torch::autograd::AccumulateGrad;
using torch::autograd::PySavedVariableHooks;
using torch::autograd::ReadyQueue;

VPROF_EXPOSE(QueueMutex, &ReadyQueue::mutex_);
VPROF_EXPOSE(QueueHeap, &ReadyQueue::heap_);
VPROF_EXPOSE(DeviceQueues, &Engine::device_ready_queues_);
VPROF_EXPOSE(SavedHooks, &SavedVariable::hooks_);
VPROF_EXPOSE(PackHook, &PySavedVariableHooks::pack_hook_);
VPROF_EXPOSE(UnpackHook, &PySavedVariableHooks::unpack_hook_);

namespace {

template <typename Heap>
const auto& items_of(const Heap& heap) {
  struct Opened : Heap {
    static const auto& items(const Heap& closed) { return closed.*&Opened::c; }
  };
  return Opened::items(heap);
}

template <typename PyNode>
PyObject* context_in(PyNode& node) {
  if constexpr (requires { node.obj; }) {
    return node.obj;
  } else {
    return node.pyobj();
  }
}

// Later releases keep a hook in a SafePyObject.
template <typename Hook>
PyObject* function_in(const Hook& hook) {
  if constexpr (std::is_pointer_v<Hook>) {
    return hook;
  } else {
    return hook ? hook->ptr(&hook->pyinterpreter()) : nullptr;
  }
}

// The type information of torch's Python classes is not exported, so names are compared.
bool is_named(const std::type_info& type, std::string_view mangled) {
  return std::string_view(type.name()).ends_with(mangled);
}

// Searches the nearest nodes that `start` leads to, leaving out those with a sequence number below `first`.
template <typename Test>
bool leads_to(const Node* start, Test is_goal, uint64_t first = 0) {
  constexpr size_t kMostNodes = 256;
  std::vector<const Node*> found{start};
  for (size_t at = 0; at < found.size() && at < kMostNodes; ++at) {
    if (found[at] == nullptr || found[at]->sequence_nr() < first) {
      continue;
    }
    if (is_goal(found[at])) {
      return true;
    }
    for (const auto& edge : found[at]->next_edges()) {
      found.push_back(edge.function.get());
    }
  }
  return false;
}

}  // namespace

std::vector<WaitingGradient> gradients_waiting(Engine& engine, GraphTask& task, GradientTest is_wanted) {
  std::vector<WaitingGradient> found;
  auto look_at = [&](Node* receiver, const std::vector<at::Tensor>& gradients) {
    for (uint32_t input = 0; input < gradients.size(); ++input) {
      const at::Tensor& gradient = gradients[input];
      if (is_wanted(gradient)) {
        found.push_back({receiver ? receiver->getptr() : NodePtr(), input, gradient});
      }
    }
  };
  auto look_in = [&](ReadyQueue& queue) {
    std::lock_guard lock(queue.*member(QueueMutex{}));
    for (const auto& ready : items_of(queue.*member(QueueHeap{}))) {
      if (ready.fn_) {
        look_at(ready.fn_.get(), ready.inputs_.buffer);
      }
    }
  };
  // The engine takes these two locks in the same order, when it moves a node from here to a queue.
  std::lock_guard lock(task.mutex_);
  for (const auto& [receiver, inputs] : task.not_ready_) {
    look_at(receiver, inputs.buffer);
  }
  look_at(nullptr, task.captured_vars_);
  look_in(*task.cpu_ready_queue_);
  for (const auto& queue : engine.*member(DeviceQueues{})) {
    look_in(*queue);
  }
  return found;
}

std::vector<WaitingGradient> gradients_accumulated(GraphTask& task, GradientTest is_wanted) {
  std::vector<WaitingGradient> found;
  for (Node* node : task.nodes_in_graph_) {
    if (&typeid(*node) != &accumulator_type) {
      continue;
    }
    // Another device's thread may be replacing the gradient.
    const std::unique_lock lock(node->*member(NodeMutex{}), std::try_to_lock);
    const auto* leaf = torch::autograd::impl::get_autograd_meta(static_cast<AccumulateGrad*>(node)->variable);
    if (lock && leaf != nullptr && is_wanted(leaf->grad_)) {
      found.push_back({node->getptr(), 0, leaf->grad_, /*is_accumulated=*/true});
    }
  }
  return found;
}

uint64_t latest_node_number() {
  return std::max<uint64_t>(1, at::sequence_number::peek()) - 1;
}

bool is_made_from(const at::Tensor& tensor, std::string_view name, uint64_t first) {
  auto is_named = [&](const Node* node) { return node->name() == name; };
  return leads_to(torch::autograd::impl::grad_fn_unsafe(tensor), is_named, first);
}

Node* common_source(GraphTask& task, const Node* receiver, uint32_t input, const Node& other) {
  Node* source = nullptr;
  std::lock_guard lock(task.mutex_);
  for (Node* node : task.nodes_in_graph_) {
    const auto& edges = node->next_edges();
    const auto given = std::ranges::find_if(
        edges, [&](const auto& edge) { return edge.function.get() == receiver && edge.input_nr == input; });
    auto to_other = [&](const auto& edge) {
      return &edge != &*given &&
             leads_to(edge.function.get(), [&](const Node* each) { return each == &other; });
    };
    if (receiver != nullptr && given != edges.end() && std::ranges::any_of(edges, to_other) &&
        std::exchange(source, node) != nullptr) {
      return nullptr;
    }
  }
  return source;
}

PyObject* python_context(Node& node) {
  return is_named(typeid(node), "N5torch8autograd6PyNodeE")
             ? context_in(static_cast<torch::autograd::PyNode&>(node))
             : nullptr;
}

bool is_context(PyObject* object) {
  for (const PyTypeObject* type = Py_TYPE(object); type != nullptr; type = type->tp_base) {
    if (std::string_view(type->tp_name) == "torch._C._FunctionBase") {
      return true;
    }
  }
  return false;
}

bool is_compiled_graph(PyObject* context) {
  return std::string_view(Py_TYPE(context)->tp_name) == "CompiledFunctionBackward";
}

bool is_torchs_function(PyObject* context) {
  auto member = [](PyObject* type, const char* name) {
    return type && PyType_Check(type)
               ? PyDict_GetItemString(reinterpret_cast<PyTypeObject*>(type)->tp_dict, name)
               : nullptr;
  };
  PyObject* module =
      member(member(reinterpret_cast<PyObject*>(Py_TYPE(context)), "_forward_cls"), "__module__");
  const char* text = module && PyUnicode_Check(module) ? PyUnicode_AsUTF8(module) : nullptr;
  const std::string_view name = text ? text : "";
  return name.starts_with("torch.") &&
         !name.starts_with("torch._library.");  // that runs a custom operator's code
}

bool is_in_backward_of(const PyObject* context) {
  for (const python::RawFrame* frame = python::top_frame(PyThreadState_Get()); frame;
       frame = python::caller(frame)) {
    if (python::has_arguments(frame) && python::first_local(frame) == context) {
      return true;
    }
  }
  return false;
}

bool can_run_twice(Node& node) {
  const Node& inner = unwrapped(node);
  const std::string_view type = typeid(inner).name();
  return type.starts_with("N5torch8autograd9generated") && type.find("Rnn") == std::string_view::npos;
}

void wait_for_gradients(const InputBuffer& inputs) {
  // Older releases have waited already, when they added each gradient.
  [](const auto& buffer) {
    if constexpr (requires { buffer.ready_events; }) {
      for (const auto& event : buffer.ready_events) {
        if (event && event->was_marked_for_recording()) {
          const c10::Device device(event->device_type(), event->device_index());
          const DeviceScope scope(device);
          if (!may_be_capturing(device)) {
            event->block(current_stream(device));
          }
        }
      }
    }
  }(inputs);
}

std::pair<int64_t, int64_t> size_of_results(Node& node) {
  std::pair<int64_t, int64_t> size;
  for (size_t output = 0; output < node.num_outputs(); ++output) {
    if (!node.task_should_compute_output(output)) {
      continue;
    }
    const auto& edge = node.next_edge(output);
    const auto& input = edge.function->input_metadata(edge.input_nr);
    int64_t elements = 1;
    for (const c10::SymInt& each :
         input.is_cpp_nested_tensor() ? c10::SymIntArrayRef() : input.shape_as_dim_vector()) {
      elements *= each.maybe_as_int().value_or(1);
    }
    size.first += elements;
    size.second += elements * static_cast<int64_t>(input.dtype().itemsize());
  }
  return size;
}

std::vector<at::Tensor> run_node(Node& node, std::vector<at::Tensor> gradients) {
  struct Silence final : c10::WarningHandler {
    void process(const c10::Warning&) override {}
  } silence;
  const c10::WarningUtils::WarningHandlerGuard no_warnings(&silence);
  std::vector<at::Tensor> results = node(std::move(gradients));
  // This sums the gradient of an operand that was broadcast.
  torch::autograd::validate_outputs(node.next_edges(), results, [](const std::string& text) { return text; });
  for (size_t output = 0; output < results.size(); ++output) {
    if (!node.task_should_compute_output(output)) {
      results[output].reset();
    }
  }
  return results;
}

bool make_alike(const at::Tensor& from, const at::Tensor& to) {
  if (const py::dict attributes = object_of(from).attr("__dict__"); !attributes.empty()) {
    object_of(to).attr("__dict__") = attributes;
  }
  return THPVariable_CheckExact(object_of(from).ptr());
}

// torch calls the engine from one small function, whose first argument is those tensors.
std::vector<at::Tensor> roots_of_backward_call() {
  const python::RawFrame* frame = python::top_frame(PyThreadState_Get());
  PyObject* first = frame && python::has_arguments(frame) ? python::first_local(frame) : nullptr;
  std::vector<at::Tensor> roots;
  if (first != nullptr && (PyTuple_CheckExact(first) || PyList_CheckExact(first))) {
    for (py::handle item : py::handle(first)) {
      if (const at::Tensor* tensor = tensor_of(item.ptr())) {
        roots.push_back(*tensor);
      }
    }
  }
  return roots;
}

// torch/utils/checkpoint.py has two pairs of hooks. Those of the forward are closures over their call's
// record. The recomputation's unpack hook returns its argument, and is no closure.
CheckpointRole checkpoint_role(const SavedVariable& saved) {
  const auto* hooks = (saved.*member(SavedHooks{})).get();
  if (hooks == nullptr || !is_named(typeid(*hooks), "N5torch8autograd20PySavedVariableHooksE")) {
    return {};
  }
  const auto& pair = static_cast<const PySavedVariableHooks&>(*hooks);
  PyObject* unpack = function_in(pair.*member(UnpackHook{}));
  if (unpack == nullptr || !python::is_function_of_file(unpack, "torch/utils/checkpoint.py")) {
    return {};
  }
  return PyFunction_GET_CLOSURE(unpack) ? CheckpointRole{.call = function_in(pair.*member(PackHook{}))}
                                        : CheckpointRole{.recomputed = true};
}

}  // namespace vprof::compat
