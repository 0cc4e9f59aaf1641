#include "origins/origins.h"

namespace vprof {

void InferenceTensors::note_entry(ThreadState& thread) {
  constexpr size_t kMostEntries = 4096;
  const SitePtr site = current_site(thread);
  // The end of an inner `inference_mode(False)` goes back to the entry from before it.
  if (site && !site->frames.empty() && site->frames.back()->json.find("\"__exit__\"") != std::string::npos) {
    return;
  }
  const Locked lock;
  if (site && entries_.size() < kMostEntries && numbers_.emplace(site->key, entries_.size() + 1).second) {
    entries_.push_back(site);
  }
  const auto known = site ? numbers_.find(site->key) : numbers_.end();
  thread.inference_entry = known != numbers_.end() ? known->second : 0;
}

Moment InferenceTensors::entry_of(const c10::TensorImpl& tensor) {
  const auto storage = reinterpret_cast<uint64_t>(compat::storage_of(tensor).unsafeGetStorageImpl());
  const uint64_t slot = slot_of(storage);
  const auto entry = static_cast<uint16_t>(slot);
  const Locked lock;
  return storage != 0 && entry != 0 && slot == (storage << 16 | entry) ? Moment{entries_.at(entry - 1)}
                                                                       : Moment{};
}

}  // namespace vprof
