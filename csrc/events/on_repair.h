// Repair where Python reads: in a Function's backward, and in a checkpoint's recomputation. Neither can be
// handed a copy, so the old values are swapped in while it runs; see values/swap.h.
//
// A Function's saves are swapped before its backward begins, since that may reach them another way before it
// fetches them. A recomputation also uses weights that nothing has saved, such as a bias. So its operators
// are watched, and each parameter or saved tensor that has been written since the forward is swapped before
// its first use.
//
// Values are compared before the swap, but the evidence is held until the end: only then is it known whether
// the save was used, and whether a write got in the way.
#pragma once

#include <ATen/record_function.h>

#include "evidence/checks.h"

namespace vprof {

class Restoration {
 public:
  // For the thread's node, or with `checkpoint` for what may recompute that non-reentrant one.
  Restoration(ThreadState& thread, Checkpoint* checkpoint);
  Restoration(const Restoration&) = delete;
  ~Restoration();

  // The thread's node is a Function's, and is about to run on these gradients. Without `can_end_in_time`,
  // end() may come after the engine has passed its results on. Takes the GIL.
  void restore_saves(const std::vector<at::Tensor>& gradients, bool can_end_in_time);

  // The running node is fetching this save, which is `tensor`. Nothing where the usual repair applies. Where
  // the result has values they are the tensor's own, and the read needs no check.
  std::optional<Repair> fetch(const SavedVariable& saved, Save& save, const at::Tensor& tensor);

  // Replaces each result that lies in swapped memory by a copy. Returns PyTorch's error for a conflict that
  // could not be repaired after all. A second call does nothing.
  std::exception_ptr end(std::span<at::Tensor> results = {});

 private:
  struct Entry {
    uint64_t serial;  // of the save, which the node may let go of at any time
    uint64_t key;
    Repair repair;
    std::shared_ptr<Swap> swap = nullptr;
    bool is_used = false;
    std::exception_ptr refusal = nullptr;
  };

  static std::unique_ptr<at::ObserverContext> on_operator(const at::RecordFunction& call);
  void use(const at::Tensor& tensor);
  Entry& prepare(Save& save, const TensorLayout& layout, const c10::Storage& storage);
  Entry* prepare_own(const SavedVariable& saved, Save& save, const at::Tensor& tensor);
  void begin(Entry& entry);

  ThreadState& thread_;
  Restoration* const outer_;
  Checkpoint* const checkpoint_;
  std::optional<at::CallbackHandle> watch_;
  bool serves_function_ = false;
  bool can_end_in_time_ = true;
  Regions gradients_, restored_;
  std::list<Entry> entries_;
};

}  // namespace vprof
