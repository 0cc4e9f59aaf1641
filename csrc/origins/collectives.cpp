#include "origins/origins.h"

namespace vprof {

void Collectives::note(const c10::TensorImpl& output, const Moment& call, bool is_awaited) {
  const c10::StorageImpl* storage = plain_storage(output);
  if (storage == nullptr) {
    return;
  }
  std::vector<Collective> dropped;
  const Locked lock;
  dropped = by_output_.sweep([](const Collective& each) { return each.output.expired(); });
  dropped.push_back(std::exchange(by_output_[storage],
                                  {WeakStorage(output), call.site, call.op, is_awaited ? 0 : call.time}));
}

bool Collectives::is_writing(const c10::StorageImpl* storage) {
  const Locked lock;
  const auto found = by_output_.find(storage);
  return found != by_output_.end() && found->second.time > last_pass_began_;
}

void Collectives::attribute(const c10::StorageImpl* storage, Moment& write) {
  const Locked lock;
  if (auto found = by_output_.find(storage); found != by_output_.end()) {
    write.site = found->second.site;
    write.op = found->second.op;
  }
}

}  // namespace vprof
