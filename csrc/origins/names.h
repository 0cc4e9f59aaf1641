// The names that the user knows: of modules, and of the parameters and buffers that a tensor is or is a view
// of.
#pragma once

#include <span>

#include "origins/objects.h"

namespace vprof {

struct NamedTensorHead : c10::intrusive_ptr_target {
  const c10::StorageImpl* fills = nullptr;  // its storage, if it is the whole of it
};

struct alignas(64) NamedTensor : NamedTensorHead, TensorName {
  TensorLayout layout;
  Span bytes;
  // The serial numbers of its last parameter watch, and of the last that was dropped; see
  // saves/checkpoints.h.
  uint64_t watched_at = 0;
  uint64_t lost_watch = 0;
};
using NamedTensorPtr = c10::intrusive_ptr<NamedTensor>;

// Nothing here refers to a tensor, even weakly: torch.utils.swap_tensors refuses those that have weak
// references. Storages and version counters stand in for them.
class TensorNames {
 public:
  void add(const c10::TensorImpl& tensor, TensorName name, bool replace);
  void publish();  // after add(); also forgets the dead

  // `.data` shares only the storage, and `p.data = new` keeps only the counter.
  NamedTensor* find(const Locked&, const c10::StorageImpl* storage, const TensorLayout& layout,
                    const void* counter);
  NamedTensor* find(const Locked&, const c10::StorageImpl* storage, const c10::TensorImpl& tensor);
  // A parameter or buffer whose storage has never been freed and refilled, as FSDP's are.
  NamedTensor* find_steady(const Locked&, const c10::StorageImpl* storage, const TensorLayout& layout);
  void note_resized(const Locked&, const c10::StorageImpl* storage);

  void prefetch(const c10::TensorImpl& tensor);

 private:
  // An RNN's flattened weights share one storage, so it may hold several names, sorted by position.
  struct NamesInStorage {
    WeakStorage pin;
    std::vector<NamedTensorPtr> names;
    bool resized = false;

    NamedTensor* holding(Span bytes) const {
      auto after =
          std::ranges::upper_bound(names, bytes.begin, {}, [](auto& name) { return name->bytes.begin; });
      return after != names.begin() && bytes.end <= after[-1]->bytes.end ? after[-1].get() : nullptr;
    }
  };

  struct NameOfCounter {
    std::optional<compat::WeakCounter> pin;
    NamedTensorPtr name;
  };

  static constexpr int kHintBits = 12;

  uintptr_t& hint_for(const void* address);
  [[gnu::noinline]] NamedTensor* ask_the_maps(const Locked&, const c10::StorageImpl* storage,
                                              const c10::TensorImpl& tensor);

  Swept<ska::flat_hash_map<const void*, NamesInStorage>> by_storage_;
  Swept<ska::flat_hash_map<const void*, NameOfCounter>> by_counter_;
  // The hot path's summary of by_storage_: a word for each hash of an address. It is empty, or the name that
  // fills the one storage with this hash, or kAskTheMaps.
  std::array<uintptr_t, 1 << kHintBits> hints_ = {};
};

// Finds the program's models. A search goes through the garbage collector's list of objects, which is slow,
// so searches have a budget. Everything here needs the GIL.
class ModelSearch {
 public:
  void set_types(PyObject* module_type, PyObject* parameter_type);
  bool is_module(PyObject* object) const { return PyObject_TypeCheck(object, module_class_); }
  void renew_budget();  // for a new trace
  // A search has met a model that may have replicas. Needs no GIL.
  std::atomic<bool> has_new_model{false};

  // For parameters that no running module has led to: a program may call none, and a reentrant checkpoint's
  // modules save nothing in forward.
  void search_for_parameters() { search(for_parameters_); }
  // Searches again, so that a finding has today's names.
  void search_for_finding() { search(for_findings_); }
  // The label of the innermost of the running modules, which are given outermost first.
  std::optional<ModuleLabel> label_innermost(std::span<PyObject* const> running);

 private:
  // Allows some searches outright, and then as many as take a fixed share of the time.
  struct SearchBudget {
    int free_searches;
    uint64_t rest_factor;
    int used = 0;
    uint64_t next_at = 0;
  };

  // Names the running modules, and with `in_heap` all others. Returns false where the budget refuses.
  bool search(SearchBudget& budget, std::span<PyObject* const> running = {}, bool in_heap = true,
              bool replace = true);
  void collect_from_heap(py::list modules, py::list parameters) const;

  PyTypeObject* module_class_ = nullptr;
  PyTypeObject* parameter_class_ = nullptr;
  py::object get_objects_;
  SearchBudget for_sites_{4, 1000}, for_running_models_{64, 100}, for_parameters_{2, 1000},
      for_findings_{32, 50};
};

}  // namespace vprof
