#include "origins/origins.h"

namespace vprof {
namespace {

constexpr size_t kMostProtected = 1 << 16;
constexpr size_t kMostDeadLines = 512;
constexpr int kLongestViewChain = 32;

const void* base_of(const compat::ViewMeta& view) {
  return view.get_backward_view().base_.unsafeGetTensorImpl();
}

}  // namespace

void ProtectedTensors::keep(const Locked&, const void* meta, Protected entry) {
  // Some sites are of code that has died, such as a notebook's cell, whose leaves live on. A program that
  // generates code at each step would leave ever more.
  if (tensors_.is_due()) {
    ska::flat_hash_set<const Site*> dead;
    for (const auto& [key, each] : tensors_) {
      if (each.site && each.site->retired) {
        dead.insert(each.site.get());
      }
    }
    tensors_.sweep(
        [&](const auto& each) { return dead.size() > kMostDeadLines && dead.count(each.site.get()); });
  }
  // Views come and go at every step, and parameters stay, so the views give way first.
  if (tensors_.size() >= kMostProtected) {
    tensors_.sweep([](const auto& each) { return each.creation != CreationMeta::DEFAULT; },
                   /*is_forced=*/true);
    if (tensors_.size() >= kMostProtected / 2) {
      tensors_.clear();
    }
  }
  tensors_[meta] = std::move(entry);
}

void ProtectedTensors::note(const c10::TensorImpl& tensor) {
  ThreadState& thread = this_thread();
  // The formulas of backward make many views without a gradient, and none that the program writes to.
  if (thread.depth > 0 || (thread.node != nullptr && thread.python == nullptr) || compat::is_tracing()) {
    return;
  }
  Protected entry{.owner = &tensor, .site = {}, .time = thread.clock.now(), .thread = thread.number};
  if (const compat::ViewMeta* view = compat::protected_view(tensor)) {
    const bool tracked = c10::GradMode::is_enabled();
    entry.owner = base_of(*view);
    entry.creation = view->get_creation_meta();
    entry.inherited = tracked && entry.creation != CreationMeta::MULTI_OUTPUT_NODE;
    // An operator makes its node just before its result.
    entry.sequence_nr = tracked && view->requires_grad() ? at::sequence_number::peek() - 1 : kNoNode;
  }
  const CurrentStack stack(thread);
  Locked lock;
  entry.site = SitePtr::reclaim_copy(stack.site(lock));
  keep(lock, tensor.autograd_meta(), std::move(entry));
}

void ProtectedTensors::note_function_output(const c10::TensorImpl& tensor, const Node* node,
                                            const SitePtr& site) {
  if (const compat::ViewMeta* view = compat::protected_view(tensor)) {
    ThreadState& thread = this_thread();
    const uint64_t time = thread.clock.now();
    const Locked lock;
    keep(lock, view,
         {base_of(*view), view->get_creation_meta(), false, node ? node->sequence_nr() : kNoNode, site, time,
          thread.number});
  }
}

Origin ProtectedTensors::origin_of_leaf(const c10::TensorImpl& leaf) {
  const Locked lock;
  const auto known = tensors_.find(leaf.autograd_meta());
  const bool found = known != tensors_.end() && known->second.owner == &leaf;
  return {found ? known->second.moment() : Moment{}, std::nullopt, false};
}

Origin ProtectedTensors::origin_of_view(const compat::ViewMeta& view, const Site* write) {
  std::vector<Protected> siblings;
  std::optional<Protected> own;
  {
    const Locked lock;
    for (const auto& [meta, entry] : tensors_) {
      if (entry.owner == base_of(view) && entry.creation == view.get_creation_meta()) {
        siblings.push_back(entry);
        own = meta == &view ? entry : own;
      }
    }
  }
  // The nodes lead from the view to its base, through each view in between.
  Origin origin;
  Node* node = view.grad_fn_.get();
  for (int step = 0; node != nullptr && step < kLongestViewChain; ++step) {
    const auto maker = std::ranges::find(siblings, node->sequence_nr(), &Protected::sequence_nr);
    if (maker != siblings.end() && !maker->inherited) {
      origin = {maker->moment(), node->name(), false};
    }
    node = node->num_outputs() > 0 ? node->next_edge(0).function.get() : nullptr;
  }
  auto is_first = [&](const Protected& each) { return !each.inherited && each.site.get() != write; };
  if (origin.node && origin.made.site.get() != write) {
    return origin;
  }
  if (own && is_first(*own)) {
    return {own->moment(), std::nullopt, false};
  }
  // A view that was made without a gradient has no node to follow.
  std::erase_if(siblings, [&](const auto& each) { return !own || !is_first(each) || each.time > own->time; });
  if (origin.node || siblings.empty()) {
    return origin;
  }
  const Protected& latest = *std::ranges::max_element(siblings, {}, &Protected::time);
  return {latest.moment(), std::nullopt,
          std::ranges::any_of(siblings, [&](const auto& each) { return each.site != latest.site; })};
}

}  // namespace vprof
