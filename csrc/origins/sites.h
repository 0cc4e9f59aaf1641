// Where the program is. A site is a Python stack together with its innermost running module.
#pragma once

#include "origins/objects.h"

namespace vprof {

// A stack's hash is made from the addresses of code objects and modules. When one of those dies, its address
// may be reused, and the same hash would then mean another stack. So a cached site lists its objects, and is
// valid only while they all live. Checking them at each event would be slow; instead the site's valid_at
// holds the value of tracker.object_deaths at the last check, and they are checked again only after some
// object has died.
struct CachedSite {
  SitePtr site;
  std::vector<std::shared_ptr<ObjectInfo>> objects;
  // Where its innermost module has no name, it borrows that of one further out, which the usual hash does not
  // tell. It is then cached under a hash of all the running modules, and described again ever more rarely,
  // since a name may yet be found.
  bool borrows_name = false;
  uint64_t since = 0, until = UINT64_MAX;

  bool valid() {
    const uint64_t deaths = tracker.object_deaths.load(std::memory_order_acquire);
    if (site->valid_at != deaths &&
        std::ranges::all_of(objects, [](auto& each) { return each->alive.load(); })) {
      site->valid_at = deaths;
    }
    return site->valid_at == deaths;
  }
};

class Sites {
 public:
  // The site of a stack with this hash, which lasts until the lock is released. For a new stack, it lets go
  // of the lock and takes the GIL.
  Site* find(Locked& lock, const python::RawFrame* top, uint64_t hash, Site* outer);
  // The site of this thread's stack up to `top`, as it was when that frame ran the instruction at `offset`
  // bytes. It is described anew at each call. Takes the GIL.
  VPROF_RARE SitePtr site_at(const python::RawFrame* top, int offset);

  // Called with the GIL at each new site, which is when a library may have been loaded.
  void (*on_new_site)() = [] {};

 private:
  VPROF_RARE Site* look_up(Locked& lock, const python::RawFrame* top, uint64_t hash, Site* outer);
  SitePtr intern(const python::RawFrame* top, uint64_t hash, const Site* prefix);
  void retire(const Locked& lock, std::vector<CachedSite> entries);

  Swept<ska::flat_hash_map<uint64_t, CachedSite, AlreadyHashed>> cache_;
  Swept<ska::flat_hash_map<const Site*, SitePtr>> retired_;  // in no cache, but something may refer to them
};

// Null on a thread that is running no Python.
const python::RawFrame* top_frame(ThreadState& thread);

// This thread's present stack. Make one without the lock: under a deep stack that may take the GIL.
class CurrentStack {
 public:
  explicit CurrentStack(ThreadState& thread);

  // See Sites::find. Null on a thread with no Python frames, outside backward.
  Site* site(Locked& lock) const;

 private:
  const python::RawFrame* top_;  // null where there is nothing to add to outer_
  uint64_t hash_ = 0;
  Site* outer_ = nullptr;
};

SitePtr current_site(ThreadState& thread);

// Whether any frame of the site, which may be null, has this flag.
inline bool passes_through(const Site* site, uint16_t flag) {
  return site && std::ranges::any_of(site->frames, [&](const auto& frame) { return frame->flags & flag; });
}

// A copy of a site with more frames, given as their JSON, and another module. It cannot be held, only owned.
SitePtr extend_site(const Site& outer, const std::vector<std::string>& frames,
                    std::optional<ModuleLabel> module);

// A site lives while it has holders.
inline Site* hold(const Locked& lock, Site* site) {
  lock.check_held();
  if (site != nullptr) {
    ++site->holders;
  }
  return site;
}

inline void let_go(const Locked& lock, Site* site) {
  lock.check_held();
  if (site != nullptr) {
    --site->holders;
  }
}

}  // namespace vprof
