#include "recorder/sites.h"

#include <sys/syscall.h>

#include <algorithm>

#include "recorder/catalog.h"
#include "recorder/lifetimes.h"
#include "recorder/passes.h"
#include "recorder/stack_hash.h"

namespace vprof {
namespace {

constexpr size_t kMostFrames = 1024;
constexpr size_t kOuterFramesKept = 64;
constexpr size_t kMostCachedSites = 1 << 16;

// A hash of addresses means the same stack only while the objects at those addresses live.
struct CachedSite {
  SitePtr site;
  uint64_t valid_at = 0;  // the value of watched_deaths
  std::unique_ptr<std::vector<std::shared_ptr<Watched>>> objects;

  bool valid() {
    const uint64_t deaths = watched_deaths.load(std::memory_order_acquire);
    return valid_at == deaths || revalidate(deaths);
  }

  VPROF_RARE bool revalidate(uint64_t deaths) {
    const bool alive = std::ranges::all_of(*objects, [](const auto& object) { return object->alive.load(); });
    valid_at = alive ? deaths : valid_at;
    return alive;
  }
};

struct AlreadyHashed {
  using hash_policy = ska::power_of_two_hash_policy;
  size_t operator()(uint64_t hash) const { return hash; }
};

const PyObject* module_call_code = nullptr;
auto& site_cache = *new ska::flat_hash_map<uint64_t, CachedSite, AlreadyHashed>;  // under g.lock
size_t sweep_sites_at = 256;
Site* last_site = nullptr;

// Sites that have left the cache, until nothing refers to them.
auto& retired_sites = *new std::vector<SitePtr>;  // under g.lock
size_t sweep_retired_at = 256;

void retire(SitePtr site) {
  last_site = nullptr;
  if (retired_sites.size() >= sweep_retired_at) {
    std::erase_if(retired_sites,
                  [](const SitePtr& old) { return old->holders == 0 && old.use_count() == 1; });
    sweep_retired_at = 256 + 2 * retired_sites.size();
  }
  retired_sites.push_back(std::move(site));
}

void cache_site(uint64_t hash, CachedSite entry) {
  std::lock_guard guard(g.lock);
  if (site_cache.size() >= sweep_sites_at) {
    const bool too_many = site_cache.size() >= kMostCachedSites;
    for (auto cached = site_cache.begin(); cached != site_cache.end();) {
      if (too_many || !cached->second.valid()) {
        retire(std::move(cached->second.site));
        cached = site_cache.erase(cached);
      } else {
        ++cached;
      }
    }
    sweep_sites_at = 256 + 2 * site_cache.size();
  }
  if (SitePtr replaced = std::exchange(site_cache[hash], std::move(entry)).site) {
    retire(std::move(replaced));
  }
}

VPROF_RARE StackHasher* prepare_thread(ThreadState& thread, PyThreadState* python) {
  thread_local StackHasher per_thread;  // a thread's Python frames are gone before this is
  thread.main_python = syscall(SYS_gettid) == getpid() ? python : nullptr;
  return thread.hasher = &per_thread;
}

struct Instruction {
  std::shared_ptr<Watched> code;
  int offset;
};

std::vector<std::shared_ptr<const Frame>> frames_of(const std::vector<StackHasher::Level>& levels,
                                                    std::vector<std::shared_ptr<Watched>>& objects) {
  std::vector<Instruction> stack, unknown;
  py::list requests;
  for (const auto& level : levels) {
    if (const int offset = python::instruction_offset(level.frame); offset >= 0) {
      PyObject* code = python::executable(level.frame);
      const auto& watched = objects.emplace_back(watch(code));
      stack.push_back({watched, offset});
      if (!watched->frames.contains(offset)) {
        unknown.push_back(stack.back());
        requests.append(py::make_tuple(py::handle(code), offset));
      }
    }
  }
  if (!unknown.empty()) {
    const py::list described = host::call("describe_frames", py::make_tuple(requests));
    for (size_t index = 0; index < unknown.size(); ++index) {
      auto [json, line_key, flags] = described[index].cast<std::tuple<std::string, uint64_t, uint8_t>>();
      const uint64_t key = mix(static_cast<uint64_t>(RecordType::Frame), json);
      unknown[index].code->frames[unknown[index].offset] =
          json.empty() ? nullptr
                       : std::make_shared<const Frame>(Frame{std::move(json), key, line_key, flags});
    }
  }
  std::vector<std::shared_ptr<const Frame>> frames;
  for (const auto& [code, offset] : stack) {
    if (const auto& frame = code->frames.at(offset)) {
      frames.push_back(frame);
    }
  }
  return frames;
}

void seal_site(Site& site) {
  auto& frames = site.frames;
  if (frames.size() > kMostFrames) {
    frames.erase(frames.begin() + kOuterFramesKept, frames.end() - (kMostFrames - kOuterFramesKept));
  }
  frames.shrink_to_fit();
  site.stack_key = static_cast<uint64_t>(RecordType::Stack);
  for (const auto& frame : frames) {
    site.stack_key = mix(site.stack_key, frame->key);
  }
  site.flags = frames.empty() ? 0 : frames.back()->flags;
  // Function.apply has a frame of its own before torch 2.14.
  if (frames.size() >= 2 && (site.flags & kAppliesFunction)) {
    site.flags |= frames.end()[-2]->flags & kReentrantCheckpoint;
  }
  site.key = site.module ? mix(mix(site.stack_key, site.module->name), site.module->type) : site.stack_key;
}

VPROF_RARE SitePtr intern_site(uint64_t hash, const StackHasher& hasher, const Site* prefix) {
  host::Gil gil;
  if (!gil) {
    return {};
  }
  on_new_site();
  auto site = c10::make_intrusive<Site>();
  auto objects = std::make_unique<std::vector<std::shared_ptr<Watched>>>();
  site->frames = frames_of(hasher.levels(), *objects);
  if (prefix != nullptr) {
    site->frames.insert(site->frames.begin(), prefix->frames.begin(), prefix->frames.end());
  }
  std::vector<PyObject*> running;
  for (const auto& level : hasher.levels()) {
    if (level.module != nullptr) {
      running.push_back(level.module);
      objects->push_back(watch(level.module));
    }
  }
  site->module = label_innermost(running);
  seal_site(*site);
  if (site->flags & kReentrantCheckpoint) {
    search_for_parameters();
  }
  std::ranges::sort(*objects);
  objects->erase(std::unique(objects->begin(), objects->end()), objects->end());
  objects->shrink_to_fit();
  cache_site(hash, {site, watched_deaths, std::move(objects)});
  return site;
}

}  // namespace

void (*on_new_site)() = [] {};

void set_module_call(PyObject* code) {
  module_call_code = py::handle(code).inc_ref().ptr();
}

Here::Here(ThreadState& thread) {
  // A device's backward thread has an empty or partial stack. The backward call's goes in front.
  for (const Pass* pass = thread.pass; pass != nullptr && prefix_ == nullptr; pass = pass->outer.get()) {
    prefix_ = pass->call.thread == thread.number ? nullptr : pass->call.site.get();
  }
  PyThreadState* python = thread.main_python ? thread.main_python : PyGILState_GetThisThreadState();
  if (python::RawFrame* top = python ? python::top_frame(python) : nullptr) {
    hasher_ = thread.hasher ? thread.hasher : prepare_thread(thread, python);
    hash_ = mix(hasher_->hash(top, module_call_code), prefix_ ? prefix_->key : 0);
  }
}

Site* Here::known() const {
  if (hasher_ == nullptr) {
    return prefix_;
  }
  const auto cached = site_cache.find(hash_);
  if (cached == site_cache.end() || !cached->second.valid()) [[unlikely]] {
    return nullptr;
  }
  // Steps repeat, so the site that came next last time will come next again.
  Site* site = cached->second.site.get();
  if (Site* last = std::exchange(last_site, site)) {
    last->followed_by[0] = site;
    last->followed_by[1] = &*cached;
  }
  __builtin_prefetch(site->followed_by[0], 1);
  __builtin_prefetch(site->followed_by[1]);
  return site;
}

SitePtr Here::site() const {
  {
    std::lock_guard guard(g.lock);
    if (Site* site = known(); site != nullptr || hasher_ == nullptr) {
      return SitePtr::reclaim_copy(site);
    }
  }
  return intern_site(hash_, *hasher_, prefix_);
}

}  // namespace vprof
