#include "evidence/shared_gradients.h"

namespace vprof {
namespace {

// How many gradients and nodes the searches before nodes may look at: at once in each pass, and for each node
// that wants one. Those after a write have that much for each node too, and a store that is not renewed.
constexpr int64_t kLooksAtOnce = 1 << 15;
constexpr int64_t kLooksForANode = 16;
constexpr int64_t kLooksAfterWrites = 1 << 19;

// A wrapper's storage has no memory, but still tells which gradients are the same.
const c10::StorageImpl* storage_of(const at::Tensor& gradient) {
  return gradient.defined() ? compat::storage_of(*gradient.unsafeGetTensorImpl()).unsafeGetStorageImpl()
                            : nullptr;
}

std::optional<TensorLayout> layout_of(const at::Tensor& gradient) {
  const c10::TensorImpl& tensor = *gradient.unsafeGetTensorImpl();
  return plain_storage(tensor) ? std::optional(TensorLayout(tensor)) : std::nullopt;
}

bool may_overlap(const at::Tensor& one, const at::Tensor& other) {
  if (storage_of(one) != storage_of(other)) {
    return false;
  }
  const auto first = layout_of(one), second = layout_of(other);
  return !first || !second || overlaps(*first, *second);
}

// Whether a change anywhere in `part` is sure to be one in `whole`.
bool holds(const at::Tensor& whole, const at::Tensor& part) {
  const auto outer = layout_of(whole), inner = layout_of(part);
  return outer && inner ? outer->covers(*inner) : whole.is_same(part);
}

// The leaf's node that gets this result, if no more than a transpose or a reshape lies between.
compat::NodePtr leaf_behind(const Node& node, size_t output) {
  const compat::NodePtr& next = node.next_edge(output).function;
  const compat::NodePtr& last = next && next->num_outputs() == 1 ? next->next_edge(0).function : next;
  const Node* leaf = last.get();
  return leaf && &typeid(*leaf) == &compat::accumulator_type ? last : compat::NodePtr();
}

bool has_other_owner(const at::Tensor& gradient) {
  return gradient.defined() && plain_storage(*gradient.unsafeGetTensorImpl()) &&
         (gradient.storage().use_count() > 1u + gradient.is_view() ||
          (gradient.is_view() && gradient._base().use_count() > 1));
}

}  // namespace

void Checks::note_lent_gradient(const c10::TensorImpl& gradient) {
  WeakStorage storage(gradient);
  std::vector<WeakStorage> dead;
  const Locked lock;
  dead = lent_.sweep(std::mem_fn(&WeakStorage::expired));
  std::swap(lent_[storage.address()], storage);
}

bool Checks::is_lent(const c10::StorageImpl* storage) {
  const Locked lock;
  return lent_.count(storage) != 0;
}

// Autograd takes a leaf's first gradient without a copy. If that is a buffer which its Function keeps, this
// backward may fill it again: for the same leaf in the next micro-batch, or for the next layer.
void SharedGradients::watch_lent() {
  auto candidates = under_lock([&] { return thread_.pass->outcome->borrowers; });
  for (size_t output = 0; output < thread_.node->num_outputs(); ++output) {
    if (const compat::NodePtr leaf = leaf_behind(*thread_.node, output)) {
      leaves_.emplace_back(output, leaf);
      if (std::ranges::count(candidates, leaf) == 0) {
        candidates.push_back(leaf);
      }
    }
  }
  for (const compat::NodePtr& leaf : candidates) {
    const at::Tensor gradient = compat::accumulated_leaf(*leaf).grad();
    if (has_other_owner(gradient) && tracker.checks().is_lent(storage_of(gradient))) {
      watch({leaf, 0, gradient, /*is_accumulated=*/true}, /*is_own=*/false, /*is_lent=*/true);
    }
  }
}

void SharedGradients::note_results(const std::vector<at::Tensor>& results) {
  constexpr size_t kMostBorrowers = 8;
  for (auto& [output, leaf] : leaves_) {
    if (output < results.size() && has_other_owner(results[output])) {
      tracker.checks().note_lent_gradient(*results[output].unsafeGetTensorImpl());
      const Locked lock;
      auto& borrowers = thread_.pass->outcome->borrowers;
      borrowers.resize(std::min(borrowers.size() + 1, kMostBorrowers));
      std::rotate(borrowers.begin(), borrowers.end() - 1, borrowers.end());
      std::swap(borrowers.front(), leaf);  // the oldest dies after the lock
    }
  }
}

SharedGradients::SharedGradients(ThreadState& thread, compat::Engine& engine, GraphTask& task,
                                 const std::vector<at::Tensor>& inputs)
    : thread_(thread), engine_(engine), task_(task) {
  // A node of PyTorch's uses all its gradients after its hooks. What a Function does with its own is unknown.
  const bool uses_all = !compat::python_context(*thread.node);
  if (tracker.auditing && !uses_all) {
    watch_lent();
  }
  c10::SmallVector<at::Tensor, 2> own;
  ska::flat_hash_map<const c10::TensorImpl*, int> times_given;
  for (uint32_t input = 0; input < inputs.size(); ++input) {
    const at::Tensor& gradient = inputs[input];
    if (storage_of(gradient) == nullptr ||
        (gradient.use_count() == 1 && gradient.storage().use_count() == 1)) {
      continue;
    }
    with_leaves_ |= tracker.auditing && gradient.storage().use_count() > 1u + gradient.is_view();
    if (const int times = inputs.size() == 1 ? 1 : ++times_given[gradient.unsafeGetTensorImpl()];
        times == 1) {
      own.push_back(gradient);
    } else if (times == 2 && uses_all) {
      watch({thread.node->getptr(), input, gradient}, /*is_own=*/false);
    }
  }
  if (own.empty()) {
    return;
  }
  thread.pass->outcome->gradient_looks_left += kLooksForANode;
  if (auto& left = tracker.checks().looks_left_after_writes; left.load(std::memory_order_relaxed) < 0) {
    left += kLooksForANode;
  }
  if (const auto waiting = search(own, /*is_needed=*/false)) {
    ska::flat_hash_set<uint64_t> seen;  // a sum of many gives them all one gradient
    for (const compat::WaitingGradient& each : *waiting) {
      const auto tensor = reinterpret_cast<uintptr_t>(each.gradient.unsafeGetTensorImpl());
      if (seen.insert(tensor + each.is_accumulated).second) {
        watch(each, /*is_own=*/false);
      }
    }
  } else {
    for (const at::Tensor& gradient : own) {
      // A leaf takes its gradient without a copy only if nothing else refers to that very tensor.
      const auto layout = layout_of(gradient);
      watch({nullptr, 0, layout ? layout->view(gradient.storage()) : gradient}, /*is_own=*/true);
    }
  }
}

// The waiting gradients that overlap one of `own`. Nothing where the budget is spent.
std::optional<std::vector<compat::WaitingGradient>> SharedGradients::search(std::span<const at::Tensor> own,
                                                                            bool is_needed) {
  std::atomic<int64_t>& left =
      is_needed ? tracker.checks().looks_left_after_writes : thread_.pass->outcome->gradient_looks_left;
  const int64_t most = left + (is_needed ? kLooksAfterWrites : kLooksAtOnce);
  if (most <= 0) {
    return std::nullopt;
  }
  // A search that has begun may overdraw, or none would ever end in a large graph.
  int64_t count = 0;
  auto is_shared = [&](const at::Tensor& gradient) {
    count += std::ssize(own);
    return count <= most + kLooksAfterWrites &&
           std::ranges::any_of(own, [&](const at::Tensor& each) { return may_overlap(each, gradient); });
  };
  auto found = compat::gradients_waiting(engine_, task_, is_shared);
  if (with_leaves_) {
    std::ranges::move(compat::gradients_accumulated(task_, is_shared), std::back_inserter(found));
    count += compat::node_count(task_);
    std::erase_if(
        found, [&](const auto& each) { return each.is_accumulated && each.receiver.get() == thread_.node; });
  }
  left -= std::min(count, most + kLooksAfterWrites);
  return count <= most + kLooksAfterWrites ? std::optional(std::move(found)) : std::nullopt;
}

void SharedGradients::watch(const compat::WaitingGradient& waiting, bool is_own, bool is_lent) {
  for (at::Tensor& values : plain_parts(waiting.gradient)) {
    auto save = tracker.values().watch(*values.unsafeGetTensorImpl(), thread_.pass->call.site.get());
    if (tracker.auditing) {
      tracker.values().audits.audit(*save, *values.unsafeGetTensorImpl());
    }
    watched_.push_back({waiting, is_own, std::move(values), std::move(save), is_lent});
  }
}

void SharedGradients::release_leaves() {
  with_leaves_ = false;
  std::erase_if(watched_, [](const Watched& each) { return each.waiting.is_accumulated; });
}

void SharedGradients::check(bool results_are_out) {
  for (Watched& each : std::exchange(watched_, {})) {
    if (may_have_changed(*each.save)) {
      check(each, results_are_out);
    }
  }
}

void SharedGradients::check(Watched& watched, bool results_are_out) {
  auto& [waiting, is_own, values, save, is_lent] = watched;
  const auto history = history_of(*save);
  if (is_own) {
    const auto sample = save->extras ? save->extras->sample : nullptr;
    if (!history && !options().deep && values.is_cpu() && !(sample && sample->differs(values.storage()))) {
      return;
    }
    // The node's own results would be taken for another branch's gradient.
    const auto others = results_are_out ? std::nullopt : search({&waiting.gradient, 1}, /*is_needed=*/true);
    if (history && (!others || others->empty())) {
      history->note(Budget::Outcome::Unused);
    }
    if (others && others->empty()) {
      return;
    }
    auto holds_own = [&, &own = waiting.gradient](const auto& other) { return holds(other.gradient, own); };
    if (!others || std::ranges::none_of(*others, holds_own)) {
      return note_blind_spot(BlindSpot::CrowdedGradient,
                             history ? history->first_write().site.get() : save->site);
    }
    waiting = *std::ranges::find_if(*others, holds_own);
  }
  auto amend = [&, &waiting = waiting](Evidence& evidence) {
    evidence.kind = "shared_gradient";
    Node* source = watched.is_lent
                       ? thread_.node
                       : compat::common_source(task_, waiting.receiver.get(), waiting.input, *thread_.node);
    evidence.node = source ? std::optional(source->name()) : std::nullopt;
    evidence.needed.clear();
    if (watched.is_lent) {
      evidence.add_flag("lent");
      evidence.set_tensor(nullptr, compat::accumulated_leaf(*waiting.receiver));
    } else if (waiting.receiver) {
      evidence.add_text("holder", waiting.receiver->name());
    }
    evidence.saved = source ? first_line_of(*source) : Moment{};
  };
  check_for_silent_change(thread_, nullptr, *save, values, amend);
  if (history && history->has_running_writer() && !compat::is_tracing()) {
    note_blind_spot(BlindSpot::TransferInFlight, history->first_write().site.get());
  }
}

}  // namespace vprof
