// Matches what a checkpoint's forward produced with what its recomputation produces.
//
// A non-reentrant checkpoint hands backward the k-th save of the recomputation in place of the k-th save of
// the forward, and checks only that shape, dtype and device agree. A reentrant one checks nothing. So where
// the function reads state that has changed, such as a cache, a router's bias or a switch, the gradient is
// silently that of another forward. Here each save of the forward, or each output of a reentrant checkpoint,
// is remembered with its place and shape, and on an audited step with a sample. Recomputed saves are compared
// as they are made. evidence/mismatch.cpp judges the result once backward uses it.
#pragma once

#include "compat/engine.h"
#include "saves/save.h"
#include "values/copy.h"

namespace vprof {

// Parts of storages. The pointers are only ever compared.
using Regions = std::vector<std::pair<const c10::StorageImpl*, TensorLayout>>;

// One call of a checkpointed function.
struct Checkpoint {
  Mutex mutex;
  // In the order of the forward. One that has died is not recomputed for anybody, but keeps its number.
  std::vector<std::weak_ptr<CheckpointedSave>> saves;
  double rounding = 0;             // the relative error that rounding can cause in its coarsest dtype
  c10::Device device = c10::kCPU;  // of any save that lies on an accelerator
  // The saves, for as long as a comparison of the latest recomputation waits for that device.
  std::weak_ptr<const std::vector<std::shared_ptr<CheckpointedSave>>> kept;
  bool reported = false;  // for the latest recomputation
  uint64_t first_node = compat::latest_node_number();
  bool has_padding = false;  // that was never written, which all later values may depend on

  // With `repair`. Parameters are watched for as long as `waiting` lives; see saves/checkpoints.h.
  std::shared_ptr<Save> waiting;
  std::atomic<uint64_t> last_serial{0};  // of its saves
  Regions restored;                      // what had its old values in the latest recomputation

  uint64_t first_serial() const { return waiting ? waiting->serial : UINT64_MAX; }
  // These take the mutex.
  bool was_restored(const Save& save);
  bool has_save_in(const c10::StorageImpl* storage);
  // Null for those that have died. Takes the mutex, under which the result must not be dropped.
  std::vector<std::shared_ptr<CheckpointedSave>> live_saves();
};

// What either run of a checkpoint's function has saved.
struct SaveOfRun {
  Moment saved;
  std::optional<TensorLayout> layout;  // where it is a plain tensor, or a wrapper of one
  WeakStorage storage;
  NamedTensorPtr name;
};

// Under its checkpoint's mutex.
struct CheckpointedSave : SaveOfRun {
  std::shared_ptr<Checkpoint> checkpoint;
  std::shared_ptr<Sample> sample;
  // False for a kernel's own buffer, which may have padding that was never written.
  bool meaningful = true;
  // Its operator fills it after it is saved, so the two runs are compared only when backward reads it.
  bool is_filled_later = false;
  // Its own memory may have changed since the forward, which would explain any later save that differs. This
  // needs no mutex.
  std::atomic<bool> is_overwritten{false};

  struct Recomputed : SaveOfRun {
    Comparison comparison;  // of the sample, where there is one
  };
  std::optional<Recomputed> recomputed;
};

// The checkpoint that `call` stands for; see compat::checkpoint_role. May take the GIL.
std::shared_ptr<Checkpoint> checkpoint_of_call(PyObject* call);

// Before the tensor is added with a sample. Memory that no kernel has written differs from run to run.
void look_for_padding(Checkpoint& checkpoint, const at::Tensor& tensor);

// `values` is a plain tensor, or undefined.
std::shared_ptr<CheckpointedSave> add_to_checkpoint(const std::shared_ptr<Checkpoint>& checkpoint,
                                                    Moment saved, const at::Tensor& values,
                                                    std::shared_ptr<Sample> sample, bool meaningful);

// Goes around whatever may run a checkpoint's function again.
class Recomputation {
 public:
  Recomputation(ThreadState& thread, std::shared_ptr<Checkpoint> checkpoint)
      : thread_(thread),
        outer_(std::exchange(thread.recomputation, this)),
        checkpoint_(std::move(checkpoint)) {}
  Recomputation(const Recomputation&) = delete;
  ~Recomputation() { thread_.recomputation = outer_; }

  // The next recomputed save. May take the GIL.
  void add(const at::Tensor& tensor, SitePtr site);
  size_t size() const { return size_; }

 private:
  ThreadState& thread_;
  Recomputation* const outer_;
  const std::shared_ptr<Checkpoint> checkpoint_;
  size_t size_ = 0;
};

}  // namespace vprof
