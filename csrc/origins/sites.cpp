#include <sys/syscall.h>

#include "origins/origins.h"

namespace vprof {
namespace {

constexpr size_t kMostFrames = 1024;
constexpr size_t kOuterFramesKept = 64;
constexpr size_t kMostCachedSites = 1 << 16;

[[gnu::noinline]] PyThreadState* ask_for_python(ThreadState& thread) {
  thread_local const bool is_main = syscall(SYS_gettid) == getpid();
  PyThreadState* python = PyGILState_GetThisThreadState();
  thread.main_python = is_main ? python : nullptr;
  if (is_main) {
    tracker.main_state = &thread;
    tracker.main_thread = thread_pointer();
  }
  return python;
}

VPROF_RARE void cache_prefixes(ThreadState& thread, const python::RawFrame* top) {
  if (python_calls::Gil gil; gil) {
    thread.hasher.cache_prefixes(top, tracker.module_call);
  }
}

// A device's backward thread has an empty or partial stack. The backward call's goes in front.
[[gnu::noinline]] Site* site_of_other_threads_call(const ThreadState& thread) {
  for (const Pass* pass = thread.pass; pass != nullptr; pass = pass->outer.get()) {
    if (pass->call.thread != thread.number && pass->call.site) {
      return pass->call.site.get();
    }
  }
  return nullptr;
}

std::shared_ptr<const Frame> make_frame(const std::string& json, uint16_t flags) {
  return std::make_shared<const Frame>(
      Frame{json, mix(static_cast<uint64_t>(RecordType::Frame), json), flags});
}

struct Instruction {
  std::shared_ptr<ObjectInfo> code;
  int offset;
};

// `last_offset` is that of the last level's instruction.
std::vector<std::shared_ptr<const Frame>> frames_of(const std::vector<const python::RawFrame*>& levels,
                                                    int last_offset,
                                                    std::vector<std::shared_ptr<ObjectInfo>>& objects) {
  std::vector<Instruction> stack, unknown;
  py::list requests;
  for (const python::RawFrame* level : levels) {
    const int running = python::instruction_offset(level);
    if (const int offset = level == levels.back() ? last_offset : running; offset >= 0) {
      PyObject* code = python::executable(level);
      const auto& info = objects.emplace_back(tracker.origins().objects.info_of(code));
      stack.push_back({info, offset});
      if (!info->frames.contains(offset)) {
        unknown.push_back(stack.back());
        requests.append(py::make_tuple(py::handle(code), offset));
      }
    }
  }
  if (!unknown.empty()) {
    const py::list described = python_calls::call("describe_frames", py::make_tuple(requests));
    for (size_t index = 0; index < unknown.size(); ++index) {
      auto [json, flags] = described[index].cast<std::pair<std::string, uint16_t>>();
      unknown[index].code->frames[unknown[index].offset] = json.empty() ? nullptr : make_frame(json, flags);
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

uint8_t flags_of(const std::vector<std::shared_ptr<const Frame>>& frames) {
  uint8_t flags = frames.empty() ? 0 : frames.back()->flags;
  // Function.apply has a frame of its own before torch 2.14.
  if (frames.size() >= 2 && (flags & kAppliesFunction)) {
    flags |= frames.end()[-2]->flags & kReentrantCheckpoint;
  }
  // The program's own call of increment_version may as well follow its write.
  if (frames.size() < 2 || !(frames.end()[-2]->flags & (kAnnouncesWrite | kInCompiledGraph))) {
    flags &= ~kAnnouncesWrite;
  }
  // Under a dispatch mode, the line that caused the operator is not the innermost, but the one that the
  // mode's handler was called from, by way of some of torch's own.
  bool waits = false;
  for (const auto& frame : frames) {
    flags |=
        (frame->flags & kInCompiledGraph) | (waits && (frame->flags & kDispatchHandler) ? kCallsWait : 0);
    waits = (frame->flags & kCallsWait) || (waits && (frame->flags & kInTorch));
  }
  // Torch's own Python may lie between the call and the wait itself.
  return flags | (waits ? kCallsWait : 0);
}

void finish_site(Site& site) {
  auto& frames = site.frames;
  if (frames.size() > kMostFrames) {
    frames.erase(frames.begin() + kOuterFramesKept, frames.end() - (kMostFrames - kOuterFramesKept));
  }
  frames.shrink_to_fit();
  site.stack_key = static_cast<uint64_t>(RecordType::Stack);
  for (const auto& frame : frames) {
    site.stack_key = mix(site.stack_key, frame->key);
  }
  site.flags = flags_of(frames);
  site.key = site.module ? mix(mix(site.stack_key, site.module->name), site.module->type) : site.stack_key;
}

uint64_t with_all_modules(uint64_t hash, const python::RawFrame* level) {
  for (; level != nullptr; level = python::caller(level)) {
    hash = mix(hash, reinterpret_cast<uintptr_t>(running_module(level, tracker.module_call)));
  }
  return hash;
}

// Needs the GIL. Also gives the objects that the site depends on.
CachedSite describe_stack(const python::RawFrame* top, int offset, const Site* prefix) {
  std::vector<const python::RawFrame*> levels;
  for (const python::RawFrame* level = top; level != nullptr; level = python::caller(level)) {
    levels.push_back(level);
  }
  std::ranges::reverse(levels);
  auto site = c10::make_intrusive<Site>();
  std::vector<std::shared_ptr<ObjectInfo>> objects;
  site->frames = frames_of(levels, offset, objects);
  if (prefix != nullptr) {
    site->frames.insert(site->frames.begin(), prefix->frames.begin(), prefix->frames.end());
  }
  std::vector<PyObject*> running;
  for (const python::RawFrame* level : levels) {
    if (PyObject* module = running_module(level, tracker.module_call)) {
      running.push_back(module);
    }
  }
  site->module = tracker.origins().models.label_innermost(running);
  if (!running.empty()) {
    objects.push_back(tracker.origins().objects.info_of(running.back()));
  }
  const bool borrows_name = running.size() > 1 && !objects.back()->label;
  for (size_t index = 0; borrows_name && index < running.size(); ++index) {
    objects.push_back(tracker.origins().objects.info_of(running[index]));
  }
  finish_site(*site);
  return {std::move(site), std::move(objects), borrows_name};
}

}  // namespace

void Sites::retire(const Locked&, std::vector<CachedSite> entries) {
  if (retired_.is_due()) {
    tracker.last_site_ = nullptr;
    for (auto& [hash, cached] : cache_) {
      cached.site->next = cached.site.get();
    }
    retired_.sweep([](const SitePtr& old) { return old->holders == 0 && old.use_count() == 1; });
  }
  for (const CachedSite& entry : entries) {
    const SitePtr& site = entry.site;
    site->valid_at = Site::kNever;
    site->retired = true;
    retired_.emplace(site.get(), site);
  }
}

SitePtr Sites::intern(const python::RawFrame* top, uint64_t hash, const Site* prefix) {
  python_calls::Gil gil;
  if (!gil) {
    return {};
  }
  on_new_site();
  auto [site, objects, borrows_name, since, until] =
      describe_stack(top, python::instruction_offset(top), prefix);
  hash = borrows_name ? with_all_modules(hash, top) : hash;
  site->hash = hash;
  if (site->flags & kReentrantCheckpoint) {
    tracker.origins().models.search_for_parameters();
  }
  if (in_compiled_graph(site.get())) {
    tracker.origins().graphs.note_call(site, top);
  }
  std::ranges::sort(objects);
  objects.erase(std::unique(objects.begin(), objects.end()), objects.end());
  objects.shrink_to_fit();
  const Locked lock;
  const bool too_many = cache_.size() >= kMostCachedSites;
  auto removed = cache_.sweep([&](CachedSite& each) { return too_many || !each.valid(); });
  CachedSite& entry = cache_[hash];
  if (const uint64_t now = now_ns(); borrows_name) {
    since = entry.site && entry.valid() ? entry.since : now;
    until = now + 8 * (now - since) + kMs;
  }
  if (CachedSite replaced = std::exchange(entry, {site, std::move(objects), borrows_name, since, until});
      replaced.site) {
    removed.push_back(std::move(replaced));
  }
  retire(lock, std::move(removed));
  return site;
}

const python::RawFrame* top_frame(ThreadState& thread) {
  PyThreadState* python = thread.main_python;
  if (python == nullptr) [[unlikely]] {
    python = ask_for_python(thread);
  }
  return python ? python::top_frame(python) : nullptr;
}

CurrentStack::CurrentStack(ThreadState& thread) : top_(top_frame(thread)) {
  if (const Pass* pass = thread.pass) [[unlikely]] {
    if (top_ == pass->frame || top_ == nullptr) [[likely]] {
      top_ = nullptr;
      outer_ = pass->call.site.get();
      return;
    }
    outer_ = site_of_other_threads_call(thread);
  } else if (thread.runs_for_others) [[unlikely]] {
    outer_ = tracker.traces().site_of_finishing_pass();
  }
  if (top_ != nullptr) [[likely]] {
    hash_ = thread.hasher.hash(top_, tracker.module_call) + (outer_ ? outer_->key : 0);
    // Outside backward the thread has just let go of the GIL, and must take it again at once anyway.
    if (fast_paths() && thread.hasher.wants_prefixes() && thread.pass == nullptr) [[unlikely]] {
      cache_prefixes(thread, top_);
    }
  }
}

Site* CurrentStack::site(Locked& lock) const {
  if (top_ == nullptr) [[unlikely]] {
    return outer_;
  }
  return tracker.origins().sites.find(lock, top_, hash_, outer_);
}

Site* Sites::find(Locked& lock, const python::RawFrame* top, uint64_t hash, Site* outer) {
  lock.check_held();
  // Steps repeat, so this is nearly always the last site again, or the one that followed it last time.
  Site* site = tracker.last_site_;
  if (fast_paths() && site != nullptr) [[likely]] {
    site = site->hash == hash ? site : site->next;
    if (site->hash == hash && site->valid_at == tracker.object_deaths.load(std::memory_order_acquire))
        [[likely]] {
      __builtin_prefetch(site->next, 1);
      return tracker.last_site_ = site;
    }
  }
  return look_up(lock, top, hash, outer);
}

Site* Sites::look_up(Locked& lock, const python::RawFrame* top, uint64_t hash, Site* outer) {
  if (const auto cached = cache_.find(hash); cached != cache_.end() && cached->second.valid()) {
    if (Site* last = std::exchange(tracker.last_site_, cached->second.site.get())) {
      last->next = tracker.last_site_;
    }
    return tracker.last_site_;
  }
  if (const auto cached = cache_.find(with_all_modules(hash, top));
      cached != cache_.end() && cached->second.valid() && now_ns() < cached->second.until) {
    return cached->second.site.get();
  }
  lock.unlock();
  const SitePtr site = intern(top, hash, outer);  // one of the tables has it too, and sweeps need the lock
  lock.lock();
  return site.get();
}

SitePtr Sites::site_at(const python::RawFrame* top, int offset) {
  python_calls::Gil gil;
  if (!gil || top == nullptr) {
    return {};
  }
  const ThreadState& thread = this_thread();
  const Site* prefix = thread.pass              ? site_of_other_threads_call(thread)
                       : thread.runs_for_others ? tracker.traces().site_of_finishing_pass()
                                                : nullptr;
  SitePtr site = describe_stack(top, offset, prefix).site;
  // A site that is in no cache is kept among the retired ones, so that hold() works for it too.
  retire(Locked(), {{site, {}}});
  return site;
}

SitePtr extend_site(const Site& outer, const std::vector<std::string>& frames,
                    std::optional<ModuleLabel> module) {
  auto site = c10::make_intrusive<Site>();
  site->frames = outer.frames;
  for (const std::string& json : frames) {
    site->frames.push_back(make_frame(json, 0));
  }
  site->module = std::move(module);
  finish_site(*site);
  site->flags = outer.flags;
  return site;
}

SitePtr current_site(ThreadState& thread) {
  const CurrentStack stack(thread);
  Locked lock;
  return SitePtr::reclaim_copy(stack.site(lock));
}

}  // namespace vprof
