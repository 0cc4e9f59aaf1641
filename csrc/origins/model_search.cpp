#include "origins/model_search.h"

#include <algorithm>

#include "origins/tensor_names.h"
#include "origins/weak_cache.h"
#include "origins/wrappers.h"

namespace vprof {
namespace {

// Allows some searches outright, and then as many as take a fixed share of the time.
struct SearchBudget {
  int free_searches;
  uint64_t rest_factor;
  int used = 0;
  uint64_t next_at = 0;

  bool allows() const { return used < free_searches || now_ns() >= next_at; }
  void spend_since(uint64_t began) {
    ++used;
    next_at = now_ns() + (now_ns() - began) * rest_factor;
  }
};

PyTypeObject* module_class = nullptr;
PyTypeObject* parameter_class = nullptr;
PyObject* get_objects = nullptr;
SearchBudget for_sites{4, 1000};
SearchBudget for_running_models{64, 100};
SearchBudget for_parameters{2, 1000};
SearchBudget for_findings{32, 50};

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
      name_tensor(*tensor->unsafeGetTensorImpl(), label, replace);
      for (const at::Tensor& part : plain_parts(*tensor)) {
        if (!part.is_same(*tensor)) {
          name_tensor(*part.unsafeGetTensorImpl(), label, replace);
        }
      }
    }
  }
  publish_names();
}

void collect_from_heap(py::list modules, py::list parameters) {
  // This list holds other threads' half-built objects, so it must be gone before the GIL is let go.
  const py::list objects = py::handle(get_objects)();
  for (py::handle object : objects) {
    if (PyObject_TypeCheck(object.ptr(), module_class)) {
      modules.append(object);
    } else if (PyObject_TypeCheck(object.ptr(), parameter_class) &&
               !compat::is_kept_only_by_torch(object.ptr())) {
      parameters.append(object);
    }
  }
}

void search_heap(SearchBudget& budget, std::span<PyObject* const> running) {
  const uint64_t began = now_ns();
  py::list modules, parameters;
  for (PyObject* module : running) {
    modules.append(module);  // gc.freeze() hides objects from the search
  }
  // Even this call may run Python code: the process's audit hooks.
  python_calls::call(py::cpp_function(collect_from_heap), py::make_tuple(modules, parameters));
  adopt_names(modules, parameters, true);
  budget.spend_since(began);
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

void set_model_types(PyObject* module_type, PyObject* parameter_type) {
  module_class = reinterpret_cast<PyTypeObject*>(py::handle(module_type).inc_ref().ptr());
  parameter_class = reinterpret_cast<PyTypeObject*>(py::handle(parameter_type).inc_ref().ptr());
  get_objects = py::object(py::module_::import("gc").attr("get_objects")).release().ptr();
}

void renew_searches() {
  for_sites.used = for_running_models.used = for_parameters.used = for_findings.used = 0;
}

void search_for_parameters() {
  if (for_parameters.allows()) {
    search_heap(for_parameters, {});
  }
}

void search_for_finding() {
  if (for_findings.allows()) {
    search_heap(for_findings, {});
  }
}

std::optional<ModuleLabel> label_innermost(std::span<PyObject* const> running) {
  // A loss or an activation that is made anew at each step has no members, and is not worth a search.
  const bool is_new = std::ranges::any_of(
      running, [](PyObject* module) { return !info_of(module)->label && compat::has_members(module); });
  // An earlier search may have met this model half built, when each of its parts looked like a model.
  const auto outermost = running.empty() ? nullptr : info_of(running.front());
  const bool doubtful = outermost && !std::exchange(outermost->has_run, true) && outermost->label &&
                        outermost->label->name.empty() && compat::has_members(running.front());
  if ((is_new || doubtful) && for_sites.allows()) {
    search_heap(for_sites, running);
  } else if ((is_new || doubtful) && for_running_models.allows()) {
    const uint64_t began = now_ns();
    py::list modules;
    for (PyObject* module : running) {
      modules.append(module);
    }
    adopt_names(modules, py::list(), doubtful);
    for_running_models.spend_since(began);
  } else if (is_new) {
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
