// Replacements for the engine's functions, and for the end of a custom Function's forward. As in
// autograd.cpp, our work runs inside shielded(). The exception is Checks::report_evidence, which raises where
// the program has asked for that.
#include <c10/core/StreamGuard.h>
#include <c10/util/ScopeExit.h>
#include <torch/csrc/autograd/custom_function.h>

#include "compat/symbols.h"
#include "events/on_function.h"
#include "hooks/hooks.h"

namespace vprof {
namespace {

using torch::autograd::Engine;

// The types of the node and of the parameters after it vary between releases.
template <typename Function>
struct WrapOutputs;

template <typename Result, typename Inputs, typename Constant, typename Dirty, typename Raw, typename Owner,
          typename... Rest>
struct WrapOutputs<Result (*)(Inputs, Constant, Dirty, Raw, Owner, Rest...)> {
  static Result call(Inputs inputs, Constant constant, Dirty dirty, Raw raw, Owner node, Rest... rest) {
    Result outputs = original<call>(inputs, constant, dirty, raw, node, rest...);
    if (recording()) {
      shielded([&] { on_function_forward(node ? &*node : nullptr, outputs); });
    }
    return outputs;
  }
};

// The parameters after the gradients vary between releases.
template <typename Method>
struct Execute;

template <typename Result, typename... Rest>
struct Execute<Result (Engine::*)(const torch::autograd::edge_list&, const std::vector<at::Tensor>&,
                                  Rest...)> {
  static Result call(Engine* self, const torch::autograd::edge_list& roots,
                     const std::vector<at::Tensor>& gradients, Rest... rest) {
    std::shared_ptr<Pass> pass;
    if (recording()) {
      shielded([&] { pass = begin_pass(roots, gradients); });
    }
    if (!pass) {
      return original<call>(self, roots, gradients, rest...);
    }
    Result result;
    try {
      result = original<call>(self, roots, gradients, rest...);
    } catch (const std::exception&) {
      shielded([&] { end_pass(*pass, true); });
      tracker.checks().report_evidence(pass.get(), /*may_raise=*/false);
      throw;
    }
    shielded([&] { end_pass(*pass, false); });
    tracker.checks().report_evidence(pass.get(), /*may_raise=*/true);
    return result;
  }
};

template <typename Method>
struct Evaluate;

template <typename Task, typename... Rest>
struct Evaluate<void (Engine::*)(Task, Node*, Rest...)> {
  VPROF_HOT static void call(Engine* self, Task task, Node* node, Rest... rest) {
    if (!recording()) {
      return original<call>(self, task, node, rest...);
    }
    ThreadState& thread = this_thread();
    if (thread.own_pass == nullptr || thread.own_pass->first_root != compat::first_root(*task)) [[unlikely]] {
      return run_for_another(thread, self, task, node, rest...);
    }
    run(thread, thread.own_pass, self, task, node, rest...);
  }

  [[gnu::noinline]] static void run_for_another(ThreadState& thread, Engine* self, Task task, Node* node,
                                                Rest... rest) {
    run(thread, tracker.traces().borrow_pass(*task).get(), self, task, node, rest...);
  }

  // For a node that runs Python, or that may need an experiment or a look at its results.
  [[gnu::noinline]] static void run_closely(ThreadState& thread, Engine* self, Task task, Node* node,
                                            Rest... rest) {
    const compat::InputBuffer& inputs = std::get<0>(std::tie(rest...));
    tracker.saves().freed_nodes.prefetch(*node);
    // The engine selects the node's stream only inside the call, and our kernels before and after need it
    // too.
    const bool is_on_cpu = std::ranges::all_of(inputs.buffer, [](const at::Tensor& gradient) {
      return !gradient.defined() ||
             compat::device_of(*gradient.unsafeGetTensorImpl()) == c10::Device(c10::kCPU);
    });
    const c10::OptionalStreamGuard stream(is_on_cpu ? std::nullopt : node->stream());
    std::optional<Experiment> experiment;
    std::optional<PythonNodeRun> run;
    shielded([&] {
      const bool is_python = runs_python(*node);
      if (is_python && !is_on_cpu && tracker.auditing) {
        compat::wait_for_gradients(inputs);
      }
      if (node->num_outputs() != 0) {
        if (is_python || tracker.copies != 0) {
          experiment.emplace(thread, inputs.buffer);
        }
        prepare_node(thread);
      }
      thread.python = is_python ? &run.emplace(thread, *self, *task, inputs.buffer) : nullptr;
    });
    const auto forget = c10::make_scope_exit([&] {
      thread.python = nullptr;
      thread.checkpoint = nullptr;
    });
    original<call>(self, task, node, rest...);
    shielded([&] {
      if (run) {
        run->finish();
      }
    });
  }

  static void run(ThreadState& thread, Pass* pass, Engine* self, Task task, Node* node, Rest... rest) {
    const NodeScope scope(thread, pass, *task, node);
    try {
      const bool is_plain =
          !runs_python(*node) && !options().nan && tracker.copies.load(std::memory_order_relaxed) == 0;
      if (!is_plain && pass != nullptr) [[unlikely]] {
        run_closely(thread, self, task, node, rest...);
      } else {
        original<call>(self, task, node, rest...);
      }
    } catch (const std::exception& error) {
      shielded([&] { on_node_error(thread, *task, error); });
      throw;
    }
    if (thread.read_freed) [[unlikely]] {
      shielded([&] { tracker.checks().conclude_freed_reads(thread, /*raised_for_it=*/false); });
    }
    if (&typeid(*node) == &compat::accumulator_type && !node->post_hooks().empty() && thread.pass) {
      shielded([&] { tracker.checks().note_gradient_ready(thread); });
    }
    if (&typeid(*node) == &compat::copy_slices_type && !thread.keep_graph && thread.pass) [[unlikely]] {
      shielded([&] { tracker.saves().freed_nodes.note_view_write_freed(thread); });
    }
  }
};

template <typename Inputs, typename Result, typename... Rest>
constexpr auto overload_for(Result (*function)(Inputs, Rest...)) {
  return function;
}

// Later releases have an overload that takes pointers to the inputs, and call that for Python's Functions.
template <typename Inputs>
Redirect redirect_wrap_outputs(std::string_view prefix) {
  using torch::autograd::_wrap_outputs;
  if constexpr (requires { overload_for<Inputs>(&_wrap_outputs); }) {
    return redirect<WrapOutputs<decltype(overload_for<Inputs>(&_wrap_outputs))>::call>(prefix, false);
  } else {
    return redirect_wrap_outputs<const std::vector<at::Tensor>&>(compat::symbols::kWrapOutputs);
  }
}

}  // namespace

std::vector<Redirect> engine_redirects() {
  namespace symbols = compat::symbols;
  return {
      redirect<Execute<decltype(&Engine::execute)>::call>(symbols::kEngineExecute),
      redirect<Evaluate<decltype(&Engine::evaluate_function)>::call>(symbols::kEngineEvaluateFunction),
      redirect_wrap_outputs<at::ArrayRef<const at::Tensor*>>(symbols::kWrapOutputsOfPointers),
  };
}

}  // namespace vprof
