// The hooks that we add to a node, for work that must be done inside the engine's call of it: after the
// program's hooks have changed the gradient, or before the saves are released and the results passed on. They
// stay on their node, and do nothing unless its run has work for them.
#include "events/on_function.h"

namespace vprof {
namespace {

using torch::autograd::variable_list;

struct BeforeNode final : compat::OwnPreHook {
  variable_list operator()(const variable_list& gradients) override {
    ThreadState& thread = this_thread();
    if (thread.node == nullptr) {
      return gradients;
    }
    thread.had_no_post_hook = std::ranges::all_of(thread.node->post_hooks(), compat::is_own);
    shielded([&] {
      if (thread.experiment) {
        thread.experiment->note_gradients(gradients);
      }
      if (thread.python) {
        thread.python->before_backward(gradients);
      }
    });
    return gradients;
  }
};

struct AfterNode final : compat::OwnPostHook {
  variable_list operator()(const variable_list& results, const variable_list& gradients) override {
    ThreadState& thread = this_thread();
    shielded([&] {
      if (thread.experiment) {
        thread.experiment->end(&results);
      }
    });
    shielded([&] { check_for_nan(results, gradients); });
    // The engine keeps the gradient only for a node that had a hook when it began. One that the program has
    // added since must get none, as it would without us.
    if (thread.had_no_post_hook) {
      const_cast<variable_list&>(gradients).clear();
    }
    return thread.python ? thread.python->after_backward(results) : results;
  }
};

struct AfterHooks final : compat::OwnPostHook {
  variable_list operator()(const variable_list& results, const variable_list&) override {
    if (PythonNodeRun* run = this_thread().python) {
      shielded([&] { run->after_hooks(); });
    }
    return results;
  }
};

template <typename Own>
constexpr auto is_hook = [](const auto& hook) { return dynamic_cast<Own*>(hook.get()) != nullptr; };

// The engine goes through a node's hooks without a lock, so they may change only while no other thread's pass
// can be in that node.
bool may_change_hooks(const Locked& lock, const ThreadState& thread) {
  return tracker.traces().runs_alone(lock, *thread.pass);
}

template <typename Own, typename Hooks>
bool add_last(const ThreadState& thread, Hooks& hooks) {
  const Locked lock;
  if (!may_change_hooks(lock, thread)) {
    return false;
  }
  std::erase_if(hooks, is_hook<Own>);
  hooks.push_back(std::make_unique<Own>());
  return true;
}

}  // namespace

bool hook_before_node(ThreadState& thread) {
  return add_last<BeforeNode>(thread, thread.node->pre_hooks());
}

bool hook_after_node(ThreadState& thread) {
  auto& hooks = thread.node->post_hooks();
  const Locked lock;
  thread.had_no_post_hook = std::ranges::all_of(hooks, compat::is_own);
  // With nan=True every pass adds it before it enters the node, so none finds the list changing.
  if (std::ranges::none_of(hooks, is_hook<AfterNode>) && (options().nan || may_change_hooks(lock, thread))) {
    hooks.insert(hooks.begin(), std::make_unique<AfterNode>());
  }
  return !hooks.empty() && is_hook<AfterNode>(hooks.front());
}

bool hook_after_hooks(ThreadState& thread) {
  return hook_after_node(thread) && add_last<AfterHooks>(thread, thread.node->post_hooks());
}

void prepare_node(ThreadState& thread) {
  Node& node = *thread.node;
  const bool has_pre_hooks = !node.tensor_pre_hooks().empty() || !node.pre_hooks().empty();
  if (has_pre_hooks && !hook_before_node(thread) && thread.experiment && !thread.experiment->watches()) {
    thread.experiment->end(nullptr);
  }
  if (options().nan || (thread.experiment && !node.post_hooks().empty())) {
    hook_after_node(thread);
  }
}

void follow_trials(ThreadState& thread) {
  auto& hooks = thread.node->post_hooks();
  // Hooks that an unpack hook has just added come before the later saves, one of which may need a trial.
  if (!thread.experiment->has_trials() && hooks.empty()) {
    return;
  }
  // A node that frees its saves is run by no other thread.
  if (const Locked lock; !thread.keep_graph || may_change_hooks(lock, thread)) {
    thread.had_no_post_hook = true;
    hooks.insert(hooks.begin(), std::make_unique<AfterNode>());
  }
}

}  // namespace vprof
