// The things that events and evidence refer to, and the table that gives them ids in a section.
#pragma once

#include <c10/util/flat_hash_map.h>
#include <c10/util/intrusive_ptr.h>

#include <array>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "trace/encoding.h"

namespace vprof {

// A symbol's id in the trace that last asked for it.
struct CachedId {
  uint32_t trace = 0;
  uint32_t id = 0;
};

// What a stack tells about an operation. recording/frames.py sets these.
enum SiteFlag : uint8_t {
  kReentrantCheckpoint = 1,
  kInTorch = 2,
  kCallsWait = 4,
  kAppliesFunction = 8,
  kDispatchHandler = 16,  // a __torch_dispatch__ method
  kInCompiledGraph = 32,
  kInCheckpoint = 64,     // any line of torch's checkpoint
  kAnnouncesWrite = 128,  // torch moves the version for a write that is still to come
};

// Those that only a frame has.
enum FrameFlag : uint16_t { kInOptimizer = 256, kInDdp = 512, kWrapsInDdp = 1024 };

struct Frame {
  std::string json;
  uint64_t key;
  uint16_t flags;
};

struct ModuleLabel {
  std::string name;
  std::string type;
};

// A stack with its innermost running module. Keys hash the content, never an address.
struct alignas(64) Site : c10::intrusive_ptr_target {
  static constexpr uint64_t kNever = UINT64_MAX;

  CachedId cached;
  uint32_t holders = 0;  // saves that point here; counted under the recorder's lock, which spares an atomic
  uint8_t flags = 0;
  std::atomic<bool> has_saved{false};  // a new one starts an audit
  // Under the recorder's lock; see origins/sites.cpp.
  bool retired = false;
  uint64_t hash = 0;
  uint64_t valid_at = kNever;
  Site* next = this;
  uint64_t stack_key = 0;
  uint64_t key = 0;
  std::vector<std::shared_ptr<const Frame>> frames;
  std::optional<ModuleLabel> module;

  Json& add_module(Json& json) const;
};
using SitePtr = c10::intrusive_ptr<Site>;

// A parameter or buffer. The name is empty for a parameter outside any module.
struct TensorName {
  CachedId cached;
  bool parameter = false;
  std::string name;
  std::string model;

  Json& add_to(Json& json) const;
};

struct OpName {
  std::string name;
  CachedId cached;
};

// The records of one section that are not yet in the file, and the ids of all.
class RecordTable {
 public:
  RecordTable(uint64_t quota, bool keeps_all) : quota_(quota), keeps_all_(keeps_all) {}

  // These return 0 where the record does not fit.
  uint32_t add(RecordType type, std::string_view payload);
  uint32_t intern(RecordType type, std::string_view payload);
  uint32_t intern_stack(const Site& site);

  void set_quota(uint64_t quota) { quota_ = quota; }
  bool fits(size_t bytes) const { return size_ + bytes <= quota_; }
  uint64_t size() const { return size_; }
  std::string take_pending() { return std::exchange(pending_, {}); }
  // With `keeps_all`, so that findings can be told without the file.
  const std::string& all() const { return all_; }

 private:
  uint32_t intern(RecordType type, uint64_t key, std::string_view payload);

  uint64_t quota_;
  const bool keeps_all_;
  uint64_t size_ = 0;
  std::string pending_, all_;
  ska::flat_hash_map<uint64_t, uint32_t> ids_;
  std::array<uint32_t, 16> last_id_ = {};
};

}  // namespace vprof
