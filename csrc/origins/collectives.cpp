#include "origins/collectives.h"

#include "core/tensor_layout.h"

namespace vprof {
namespace {

struct Collective {
  WeakStorage output;
  SitePtr site;
  Op* op = nullptr;
};

// Under g.lock. An entry goes when its storage has died.
auto& collective_by_output = *new ska::flat_hash_map<const c10::StorageImpl*, Collective>;
size_t sweep_collectives_at = 64;

}  // namespace

void note_collective(const c10::TensorImpl& output, const Moment& call) {
  const c10::StorageImpl* storage = plain_storage(output);
  if (storage == nullptr) {
    return;
  }
  std::vector<WeakStorage> dropped;
  std::lock_guard lock(g.lock);
  auto& map = collective_by_output;
  if (map.size() >= sweep_collectives_at) {
    for (auto entry = map.begin(); entry != map.end();) {
      const bool is_dead = entry->second.output.expired();
      is_dead ? dropped.push_back(std::move(entry->second.output)) : void();
      entry = is_dead ? map.erase(entry) : std::next(entry);
    }
    sweep_collectives_at = 64 + 2 * map.size();
  }
  dropped.push_back(std::exchange(map[storage], {WeakStorage(output), call.site, call.op}).output);
}

bool is_collective_output(const c10::StorageImpl* storage) {
  std::lock_guard lock(g.lock);
  return collective_by_output.count(storage) != 0;
}

void attribute_to_collective(const c10::StorageImpl* storage, Moment& write) {
  std::lock_guard lock(g.lock);
  if (auto found = collective_by_output.find(storage); found != collective_by_output.end()) {
    write.site = found->second.site;
    write.op = found->second.op;
  }
}

}  // namespace vprof
