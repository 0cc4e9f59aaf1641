#include <pybind11/stl.h>

#include "compat/frame_variables.h"
#include "origins/origins.h"

namespace vprof {
namespace {

// Innermost first.
py::list stack_with_variables(const python::RawFrame* frame) {
  py::list stack;
  for (; frame != nullptr; frame = python::caller(frame)) {
    if (python::instruction_offset(frame) < 0) {
      stack.append(py::none());
    } else {
      stack.append(py::make_tuple(py::handle(python::executable(frame)), python::variables_of(frame)));
    }
  }
  return stack;
}

py::object module_name(const Site& site) {
  return site.module ? py::object(py::str(site.module->name)) : py::none();
}

SitePtr site_with(const Site& outer, const py::object& answer) {
  if (answer.is_none()) {
    return {};
  }
  using Names = std::pair<std::string, std::string>;
  const auto [frames, module] = answer.cast<std::pair<std::vector<std::string>, std::optional<Names>>>();
  return extend_site(outer, frames, module ? ModuleLabel{module->first, module->second} : outer.module);
}

void replace_site(Moment& moment, SitePtr inner) {
  if (inner) {
    moment.site = std::move(inner);
  }
}

SitePtr ask_once(GraphCall& graph, const Site& site, uint64_t key, const char* method,
                 const py::tuple& arguments) {
  if (!graph.lines.contains(key)) {
    const py::object answer = python_calls::call(graph.call.attr(method), arguments);
    graph.lines[key] = site_with(site, answer);
  }
  return graph.lines[key];
}

// The arguments of the graph that this thread is running.
py::tuple running_inputs(const GraphCall& graph) {
  const auto [depth, code, name] = graph.call.attr("inputs").cast<std::tuple<size_t, py::object, py::str>>();
  const python::RawFrame* frame = top_frame(this_thread());
  for (size_t level = 0; frame != nullptr && level < depth; ++level) {
    frame = python::caller(frame);
  }
  if (frame == nullptr || python::instruction_offset(frame) < 0 || python::executable(frame) != code.ptr()) {
    return py::tuple();
  }
  const py::object inputs = python::variables_of(frame).attr("get")(name);
  return py::isinstance<py::tuple>(inputs) ? py::tuple(inputs) : py::tuple();
}

// A graph may write to an alias of its input instead, or to the common base of several.
py::list positions_of(const c10::TensorImpl& target, const py::tuple& inputs, size_t& last) {
  const c10::StorageImpl* storage = plain_storage(target);
  py::list sharing;
  // Inputs are written in order, so starting at the last one keeps an optimizer's graph from taking quadratic
  // time.
  for (size_t step = 0; step < inputs.size(); ++step) {
    const size_t position = (last + step) % inputs.size();
    const at::Tensor* input = compat::tensor_of(inputs[position].ptr());
    const c10::TensorImpl* tensor = input ? input->unsafeGetTensorImpl() : nullptr;
    if (tensor == &target) {
      return py::make_tuple(last = position);
    }
    if (tensor && storage && storage == plain_storage(*tensor) &&
        overlaps(TensorLayout(*tensor), TensorLayout(target))) {
      sharing.append(position);
    }
  }
  return sharing;
}

}  // namespace

void CompiledGraphs::note_call(const SitePtr& site, const python::RawFrame* top) {
  if (compat::is_tracing()) {
    return;
  }
  py::object call =
      python_calls::call("find_graph_call", py::make_tuple(stack_with_variables(top), module_name(*site)));
  if (call.is_none()) {
    return;
  }
  calls_.sweep([](const GraphCall& each) { return each.site.expired(); });
  GraphCall graph{.site = c10::weak_intrusive_ptr<Site>(site), .call = call};
  graph.hidden.graph = call.attr("identity").cast<uintptr_t>();
  for (const py::handle each : call.attr("hidden_writes")) {
    const auto [input, saved, written] = each.cast<std::tuple<int64_t, py::object, py::object>>();
    graph.hidden.all.push_back({input, site_with(*site, saved), site_with(*site, written)});
    any_hidden_writes_ = true;
  }
  calls_.emplace(site.get(), std::move(graph));
}

HiddenWrites CompiledGraphs::hidden_writes_of(const Site* site) {
  if (!any_hidden_writes_ || !in_compiled_graph(site)) {
    return {};
  }
  const python_calls::Gil gil;
  const GraphCall* graph = call_at(gil, site);
  return graph ? graph->hidden : HiddenWrites();
}

bool CompiledGraphs::is_running_input(const Site* site, int64_t position, const c10::TensorImpl& tensor) {
  const python_calls::Gil gil;
  const GraphCall* graph = call_at(gil, site);
  if (graph == nullptr) {
    return false;
  }
  const py::tuple inputs = running_inputs(*graph);
  const bool exists = position >= 0 && std::cmp_less(position, inputs.size());
  const at::Tensor* input = exists ? compat::tensor_of(inputs[position].ptr()) : nullptr;
  return input != nullptr && input->unsafeGetTensorImpl() == &tensor;
}

void CompiledGraphs::add_line_of_save(Moment& moment, Node& node, const SavedVariable& saved) {
  if (!in_compiled_graph(moment.site.get())) {
    return;
  }
  python_calls::Gil gil;
  if (!gil) {
    return;
  }
  const py::object object = compat::python_object_of(compat::unwrapped(node));
  if (GraphCall* graph = call_at(gil, moment.site.get())) {
    if (const auto index = compat::index_of_save(node, saved)) {
      replace_site(moment,
                   ask_once(*graph, *moment.site, *index, "line_of_save", py::make_tuple(object, *index)));
    }
  } else if (compat::is_tracing()) {
    replace_site(moment,
                 site_with(*moment.site, python_calls::call("line_of_traced_save", py::make_tuple(object))));
  }
}

void CompiledGraphs::add_line_of_write(Moment& write, const c10::TensorImpl& tensor, bool by_version) {
  if (!in_compiled_graph(write.site.get())) {
    return;
  }
  python_calls::Gil gil;
  if (GraphCall* graph = call_at(gil, write.site.get())) {
    const py::tuple inputs = running_inputs(*graph);
    const py::list positions = positions_of(tensor, inputs, graph->last_written);
    uint64_t key = mix(by_version, std::string_view("write"));
    for (const py::handle position : positions) {
      key = mix(key, position.cast<uint64_t>());
    }
    replace_site(write, ask_once(*graph, *write.site, key, "line_of_write",
                                 py::make_tuple(positions, inputs.size(), by_version)));
  } else if (gil && compat::is_tracing()) {
    const py::tuple arguments =
        py::make_tuple(stack_with_variables(top_frame(this_thread())), module_name(*write.site));
    replace_site(write, site_with(*write.site, python_calls::call("line_of_traced_write", arguments)));
  }
}

bool dynamo_may_recover(ThreadState& thread) {
  if (!compat::is_tracing()) {
    return false;
  }
  python_calls::Gil gil;
  if (!gil) {
    return false;
  }
  const auto context = py::reinterpret_steal<py::object>(PyContext_CopyCurrent());
  const py::tuple arguments = py::make_tuple(stack_with_variables(top_frame(thread)), context);
  return python_calls::call("dynamo_may_recover", arguments).ptr() == Py_True;
}

}  // namespace vprof
