// What activation checkpoints hide from PyTorch's version check.
//
// A reentrant checkpoint runs its forward without autograd, so it saves none of the parameters that it uses.
// In backward it runs that forward again, and saves them then. If a parameter was written in between, the new
// save has the new version and the new values: nothing looks wrong, yet the gradient is that of a forward
// which never ran. At the time of the write there is no save to hit, and we cannot know which parameters the
// checkpoint will use. So while any such checkpoint is waiting for its backward, every parameter or buffer
// that is written gets a parameter watch: a Save of our own, which belongs to no SavedVariable and collects
// the history of the writes. When a recomputation later saves that parameter, the new save takes over that
// history and is checked against it at the read. The watches are dropped when no checkpoint waits.
#pragma once

#include <deque>
#include <set>

#include "saves/save.h"

namespace vprof {

class Checkpoints {
 public:
  bool any_waits(const Locked&) const { return !waiting_.empty(); }
  // For an input of torch's reentrant checkpoint, or a save that the recomputation of one has made.
  VPROF_RARE void note_save(const Locked& lock, Save& save, const Save* recomputing);
  // A checkpoint that has no saved inputs of torch's own waits for as long as this lives.
  std::shared_ptr<Save> make_waiting_save(Site* site);
  VPROF_RARE void end(std::optional<uint64_t> serial);  // of its save; none for all

  VPROF_RARE void watch_parameter(const Locked& lock, const c10::TensorImpl& written,
                                  const TensorLayout& layout);
  VPROF_RARE void claim_watch(const Locked& lock, Save& save, const Save& recomputing);
  void trim_watches();

  // A non-reentrant checkpoint recomputes into new memory, and replays its writes there. These note and
  // recall the storages in which such a write hit a save, until the pass ends.
  using Replayed = std::unordered_map<const c10::StorageImpl*, WeakStorage>;
  void note_replayed(const Locked&, const Save& save) { replayed_.try_emplace(save.storage(), save.pin); }
  bool was_replayed(const Locked&, const c10::StorageImpl* storage) const {
    return replayed_.contains(storage);
  }
  // The result is to be dropped after the lock.
  [[nodiscard]] Replayed forget_replayed(const Locked&) { return std::exchange(replayed_, {}); }

 private:
  void note_waiting(const Locked& lock, Save& save);
  void drop_watches_beyond(Locked& lock, size_t count);

  std::set<uint64_t> waiting_;  // the serial numbers of their saves
  std::deque<Save*> watches_;
  Replayed replayed_;
};

}  // namespace vprof
