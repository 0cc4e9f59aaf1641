// The layouts of the live saves. Layers and steps repeat theirs, so each is kept once, and a save's record
// needs only a pointer.
#pragma once

#include "core/tensor_layout.h"
#include "core/tracker.h"

namespace vprof {

struct SharedLayout {
  size_t holders = 0;  // records, which keep theirs while they wait in the pool
  DeviceStream device_stream;
  TensorLayout layout;
};

class Layouts {
 public:
  // Points `held`, which may be null, at the entry for these. As with stacks, equal hashes are trusted.
  void assign(const Locked& lock, SharedLayout*& held, const TensorLayout& layout,
              DeviceStream device_stream) {
    const auto [device, stream] = device_stream;
    const uint64_t hash = mix(mix(layout.hash(), std::hash<c10::Device>{}(device)), stream);
    const auto known = entries_.find(hash);
    SharedLayout* entry = known != entries_.end() ? known->second.get() : add(hash, layout, device_stream);
    ++entry->holders;
    let_go(lock, std::exchange(held, entry));
  }

  static void let_go(const Locked& lock, SharedLayout* entry) {
    lock.check_held();
    if (entry != nullptr) [[likely]] {
      --entry->holders;
    }
  }

 private:
  VPROF_RARE SharedLayout* add(uint64_t hash, const TensorLayout& layout, DeviceStream device_stream) {
    entries_.sweep([](const auto& entry) { return entry->holders == 0; });
    return (entries_[hash] = std::make_unique<SharedLayout>(SharedLayout{0, device_stream, layout})).get();
  }

  Swept<ska::flat_hash_map<uint64_t, std::unique_ptr<SharedLayout>, AlreadyHashed>> entries_;
};

}  // namespace vprof
