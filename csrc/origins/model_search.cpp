
#include "origins/origins.h"

namespace vprof {
namespace {

std::shared_ptr<ObjectInfo> info_of(PyObject* object) {
  return tracker.origins().objects.info_of(object);
}

void adopt_names(const py::list& modules, const py::list& parameters, bool replace) {
  const py::tuple found = python_calls::call("name_models", py::make_tuple(modules, parameters));
  for (py::handle entry : found[0]) {
    auto [module, name, type] = entry.cast<std::tuple<py::object, std::string, std::string>>();
    // Part of a model gives shorter names than the whole has already given.
    if (const auto info = info_of(module.ptr()); replace || !info->label) {
      info->label = ModuleLabel{name, type};
    }
  }
  for (py::handle entry : found[1]) {
    auto [object, name, model, parameter] =
        entry.cast<std::tuple<py::object, std::string, std::string, bool>>();
    if (const at::Tensor* tensor = compat::tensor_of(object.ptr()); tensor && tensor->defined()) {
      const TensorName label{{}, parameter, name, model};
      tracker.origins().names.add(*tensor->unsafeGetTensorImpl(), label, replace);
      for (const at::Tensor& part : plain_parts(*tensor)) {
        if (!part.is_same(*tensor)) {
          tracker.origins().names.add(*part.unsafeGetTensorImpl(), label, replace);
        }
      }
    }
  }
  tracker.origins().names.publish();
  if (found[2].cast<bool>()) {
    tracker.origins().models.has_new_model = true;
  }
}

// For a program that makes a new model at every step. This calls no Python, and leaves the model's tensors to
// be named if one has a finding.
void label_tree(PyObject* root) {
  std::vector<std::pair<py::object, std::string>> waiting{{py::reinterpret_borrow<py::object>(root), ""}};
  while (!waiting.empty()) {
    const auto [module, name] = std::move(waiting.back());
    waiting.pop_back();
    if (const auto info = info_of(module.ptr()); !info->label) {
      info->label = ModuleLabel{name, Py_TYPE(module.ptr())->tp_name};
      compat::for_each_submodule(module.ptr(), [&, &name = name](const char* attribute, PyObject* child) {
        waiting.emplace_back(py::reinterpret_borrow<py::object>(child),
                             name.empty() ? attribute : name + "." + attribute);
      });
    }
  }
}

}  // namespace

void ModelSearch::set_types(PyObject* module_type, PyObject* parameter_type) {
  module_class_ = reinterpret_cast<PyTypeObject*>(py::handle(module_type).inc_ref().ptr());
  parameter_class_ = reinterpret_cast<PyTypeObject*>(py::handle(parameter_type).inc_ref().ptr());
  get_objects_ = py::module_::import("gc").attr("get_objects");
}

void ModelSearch::renew_budget() {
  for_sites_.used = for_running_models_.used = for_parameters_.used = for_findings_.used = 0;
}

void ModelSearch::collect_from_heap(py::list modules, py::list parameters) const {
  // This list holds other threads' half-built objects, so it must be gone before the GIL is let go.
  const py::list objects = get_objects_();
  for (py::handle object : objects) {
    if (PyObject_TypeCheck(object.ptr(), module_class_)) {
      modules.append(object);
    } else if (PyObject_TypeCheck(object.ptr(), parameter_class_) &&
               !compat::is_kept_only_by_torch(object.ptr())) {
      parameters.append(object);
    }
  }
}

bool ModelSearch::search(SearchBudget& budget, std::span<PyObject* const> running, bool in_heap,
                         bool replace) {
  const uint64_t began = now_ns();
  if (budget.used >= budget.free_searches && began < budget.next_at) {
    return false;
  }
  py::list modules, parameters;
  for (PyObject* module : running) {
    modules.append(module);  // gc.freeze() hides objects from the search
  }
  if (in_heap) {
    // Even this call may run Python code: the process's audit hooks.
    python_calls::call(py::cpp_function([this](py::list one, py::list two) { collect_from_heap(one, two); }),
                       py::make_tuple(modules, parameters));
  }
  adopt_names(modules, parameters, replace);
  ++budget.used;
  budget.next_at = now_ns() + (now_ns() - began) * budget.rest_factor;
  return true;
}

std::optional<ModuleLabel> ModelSearch::label_innermost(std::span<PyObject* const> running) {
  // A loss or an activation that is made anew at each step has no members, and is not worth a search.
  const bool is_new = std::ranges::any_of(
      running, [](PyObject* module) { return !info_of(module)->label && compat::has_members(module); });
  // An earlier search may have met this model half built, when each of its parts looked like a model.
  const auto outermost = running.empty() ? nullptr : info_of(running.front());
  const bool doubtful = outermost && !std::exchange(outermost->has_run, true) && outermost->label &&
                        outermost->label->name.empty() && compat::has_members(running.front());
  const bool has_searched =
      (is_new || doubtful) && (search(for_sites_, running) ||
                               search(for_running_models_, running, /*in_heap=*/false, /*replace=*/doubtful));
  if (is_new && !has_searched) {
    std::ranges::for_each(running, label_tree);
  }
  for (auto module = running.rbegin(); module != running.rend(); ++module) {
    if (const auto info = info_of(*module); info->label) {
      return info->label;
    }
  }
  if (running.empty()) {
    return std::nullopt;
  }
  return ModuleLabel{"", Py_TYPE(running.back())->tp_name};
}

}  // namespace vprof
