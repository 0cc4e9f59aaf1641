#include "origins/functions.h"

namespace vprof {

std::shared_ptr<FunctionFacts> facts_of_function(PyObject* context, bool learn) {
  const py::handle type = py::type::handle_of(context);
  const auto info = info_of(type.ptr());
  if (!info->function && learn) {
    const py::tuple found = python_calls::call("describe_function", py::make_tuple(type));
    auto facts = std::make_shared<FunctionFacts>();
    facts->repeats_forward = found[0].cast<bool>();
    for (py::handle item : found[1]) {
      const auto read = py::reinterpret_borrow<py::tuple>(item);
      facts->values_read.push_back({read[0].cast<std::string>(), {}});
      for (py::handle input : read[1]) {
        facts->values_read.back().needed_inputs.push_back(input.cast<size_t>());
      }
    }
    for (py::handle name : found[2]) {
      facts->maybe_read.push_back(name.cast<std::string>());
    }
    info->function = std::move(facts);
  }
  return info->function;
}

}  // namespace vprof
