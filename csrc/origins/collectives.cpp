#include "origins/origins.h"

namespace vprof {

void Collectives::note(const c10::TensorImpl& output, const Moment& call) {
  const c10::StorageImpl* storage = plain_storage(output);
  if (storage == nullptr) {
    return;
  }
  std::vector<Collective> dropped;
  const Locked lock;
  dropped = by_output_.sweep([](const Collective& each) { return each.output.expired(); });
  dropped.push_back(std::exchange(by_output_[storage], {WeakStorage(output), call.site, call.op}));
}

bool Collectives::has_written(const c10::StorageImpl* storage) {
  const Locked lock;
  return by_output_.count(storage) != 0;
}

void Collectives::attribute(const c10::StorageImpl* storage, Moment& write) {
  const Locked lock;
  if (auto found = by_output_.find(storage); found != by_output_.end()) {
    write.site = found->second.site;
    write.op = found->second.op;
  }
}

}  // namespace vprof
