// nan=True: finds the first node of a pass that returns a NaN from input that has none.
#include <cmath>

#include "evidence/checks.h"

namespace vprof {
namespace {

using torch::autograd::variable_list;

// Calls `visit` on our own view of a gradient's values, if they are floats that can be examined.
void examine(const at::Tensor& gradient, const std::function<void(const at::Tensor&)>& visit) {
  if (!gradient.defined() || !plain_storage(*gradient.unsafeGetTensorImpl()) ||
      !(gradient.is_floating_point() || gradient.is_complex()) ||
      compat::may_be_capturing(gradient.device())) {
    return;
  }
  const Unobserved unobserved(gradient.device());
  const TensorLayout layout(*gradient.unsafeGetTensorImpl());
  const at::Tensor values = layout.arranged_like(layout)->view(gradient.storage());
  if (values.defined() && values.numel() != 0) {
    visit(values);
  }
}

bool has_nan(const at::Tensor& gradient) {
  constexpr int64_t kWorthAKernel = 4096;
  const c10::TensorImpl& impl = *gradient.unsafeGetTensorImpl();
  if (fast_paths() && gradient.defined() && plain_storage(impl) && impl.is_cpu() &&
      impl.numel() < kWorthAKernel && gradient.scalar_type() == at::kFloat &&
      impl.is_non_overlapping_and_dense()) {
    return std::ranges::any_of(std::span(static_cast<const float*>(impl.data()), impl.numel()),
                               [](float value) { return std::isnan(value); });
  }
  bool found = false;
  examine(gradient, [&](const at::Tensor& values) {
    // A sum needs no temporary, and is NaN whenever an element is.
    const bool may_have = values.element_size() == 1 || values.sum().isnan().item<bool>();
    found = may_have && values.ne(values).any().item<bool>();
  });
  return found;
}

struct Extent {
  double largest_finite = 0;
  bool infinite = false;
};

Extent extent_of(const variable_list& gradients) {
  Extent extent;
  auto add = [&](const at::Tensor& slice) {
    const at::Tensor sizes = (slice.element_size() <= 2 ? slice.to(at::kFloat) : slice).abs();
    extent.infinite |= sizes.isinf().any().item<bool>();
    extent.largest_finite = std::max(extent.largest_finite, sizes.nan_to_num_(0, 0, 0).max().item<double>());
  };
  for (const at::Tensor& gradient : gradients) {
    examine(gradient, [&](const at::Tensor& values) { for_each_slice(add, values); });
  }
  return extent;
}

// A loss scaler multiplies the loss, so its factor is among the first gradients of a pass, which are scalars.
void note_precision(PassOutcome& outcome, const variable_list& outputs, const variable_list& inputs) {
  auto is_half = [](const at::Tensor& gradient) {
    return gradient.defined() && gradient.scalar_type() == at::kHalf;
  };
  if (std::ranges::any_of(inputs, is_half) || std::ranges::any_of(outputs, is_half)) {
    outcome.half_precision = true;
  }
  if (outcome.past_scalars) {
    return;
  }
  const bool scalars = std::ranges::all_of(inputs, [](const at::Tensor& gradient) {
    return !gradient.defined() || (plain_storage(*gradient.unsafeGetTensorImpl()) && gradient.numel() == 1);
  });
  outcome.past_scalars = !scalars;
  outcome.loss_scale = std::max(outcome.loss_scale.load(), scalars ? extent_of(inputs).largest_finite : 0);
}

// A node has no forward line but that of its saves, so one without any borrows its nearest neighbour's.
std::optional<Moment> nearest_save(Node& start) {
  constexpr int kMostNodes = 64;
  std::deque<Node*> queue{&start};
  for (int visited = 0; !queue.empty() && visited < kMostNodes; ++visited, queue.pop_front()) {
    if (auto save = first_save_of(*queue.front())) {
      return save;
    }
    for (const auto& edge : queue.front()->next_edges()) {
      if (edge.function) {
        queue.push_back(edge.function.get());
      }
    }
  }
  return std::nullopt;
}

// What tells a fault from the habits of mixed-precision training. Occurrences need agree only roughly in
// sizes.
void describe_gradients(Evidence& evidence, Node& node, size_t output, Extent given, Extent returned) {
  const PassOutcome& outcome = *evidence.pass->outcome;
  const double loss_scale = outcome.loss_scale;
  std::vector<std::string> leaf_attributes;
  if (python_calls::Gil gil; gil && compat::is_functions_leaf_gradient(node, output)) {
    leaf_attributes = compat::tensor_attributes_of_leaf(node, output);
  }
  Json json;
  json.flag("half_precision", outcome.half_precision)
      .flag("infinite_input", given.infinite)
      .flag("infinite_output", returned.infinite)
      .list("leaf_attributes", leaf_attributes, Json::quoted);
  auto order = [](double size) { return size < 1 ? 0 : 1 + std::ilogb(size); };
  const uint64_t identity = mix(mix(order(loss_scale), json.str()), (order(given.largest_finite) + 7) / 8);
  json.real("loss_scale", loss_scale > 0 ? std::optional(loss_scale) : std::nullopt)
      .real("largest_input", given.largest_finite);
  evidence.add_json("gradients", json.str(), identity);
}

void record_nan(ThreadState& thread, const variable_list& outputs, size_t index,
                const variable_list& inputs) {
  Evidence evidence("nan", thread);
  evidence.set_node(*thread.node, nullptr);
  evidence.set_tensor(nullptr, outputs[index]);
  describe_gradients(evidence, *thread.node, index, extent_of(inputs), extent_of(outputs));
  evidence.write = evidence.read;
  std::optional<Moment> saved;
  bool approximate;
  {
    const Locked lock;
    saved = evidence.pass->outcome->last_saved;
    approximate = evidence.pass->outcome->last_reader != thread.node;
  }
  if (python_calls::Gil gil; gil && approximate) {
    approximate = !first_save_of(*thread.node);
    if (auto nearest = nearest_save(*thread.node)) {
      saved = nearest;
    }
  }
  evidence.add_flag("approximate", approximate);
  evidence.saved = saved.value_or(Moment{});
  record_evidence(evidence);
}

}  // namespace

void check_for_nan(const variable_list& outputs, const variable_list& inputs) {
  ThreadState& thread = this_thread();
  if (!recording() || !options().nan || thread.pass == nullptr || thread.pass->outcome->nan_seen) {
    return;
  }
  PassOutcome& outcome = *thread.pass->outcome;
  if (std::ranges::any_of(outputs, [](const at::Tensor& gradient) {
        return gradient.defined() && plain_storage(*gradient.unsafeGetTensorImpl()) &&
               compat::may_be_capturing(gradient.device());
      })) {
    return tracker.traces().count(&StatusSlot::unchecked);
  }
  note_precision(outcome, outputs, inputs);
  for (size_t index = 0; index < outputs.size(); ++index) {
    // A gradient that nothing will receive may well be NaN.
    if (index >= thread.node->num_outputs() || !thread.node->task_should_compute_output(index) ||
        !has_nan(outputs[index])) {
      continue;
    }
    if (std::ranges::any_of(inputs, has_nan)) {
      return;
    }
    record_nan(thread, outputs, index, inputs);
    // The search ends at the first NaN, unless the analysis may yet find that one harmless: a Function's
    // placeholder for a gradient that it accumulates itself, or an overflow under a loss scaler.
    if (!compat::is_functions_leaf_gradient(*thread.node, index)) {
      outcome.nan_seen = !outcome.half_precision && outcome.loss_scale <= 1;
      return;
    }
  }
}

}  // namespace vprof
