#include "compat/memory.h"

#include <c10/core/CachingDeviceAllocator.h>
#include <sys/resource.h>

#include <fstream>

namespace c10 {
struct DeviceAllocator;
}

namespace vprof::compat {
namespace {

constexpr int64_t kNoLimit = int64_t{1} << 60;

// The number after the word `key`, or the file's first number where the key is empty.
std::optional<int64_t> number_in(const std::string& path, std::string_view key = "") {
  std::ifstream file(path);
  for (std::string word; !key.empty() && file >> word && word != key;) {
  }
  int64_t number = 0;
  return file >> number ? std::optional(number) : std::nullopt;
}

int64_t spare_under_rlimit(decltype(RLIMIT_AS) resource, std::string_view usage) {
  rlimit limit{};
  if (getrlimit(resource, &limit) != 0 || limit.rlim_cur >= static_cast<rlim_t>(kNoLimit)) {
    return kNoLimit;
  }
  return static_cast<int64_t>(limit.rlim_cur) - 1024 * number_in("/proc/self/status", usage).value_or(0);
}

// Containers and SLURM set their limit on the process's control group or on one above it. The page cache
// counts towards it but gives way, so only anonymous and shared memory are taken as used.
int64_t spare_in_control_groups() {
  int64_t spare = kNoLimit;
  std::ifstream groups("/proc/self/cgroup");
  for (std::string line; std::getline(groups, line);) {
    const bool unified = line.starts_with("0::");
    if (!unified && line.find(":memory:") == std::string::npos) {
      continue;
    }
    for (std::string path = line.substr(line.find(":/") + 1) + "/"; !path.empty();) {
      path.erase(path.rfind('/'));
      const std::string folder = (unified ? "/sys/fs/cgroup" : "/sys/fs/cgroup/memory") + path;
      if (const auto limit = number_in(folder + (unified ? "/memory.max" : "/memory.limit_in_bytes"))) {
        auto used = [&](const char* kind) { return number_in(folder + "/memory.stat", kind).value_or(0); };
        spare = std::min(spare, *limit - (unified ? used("anon") + used("shmem")
                                                  : used("total_rss") + used("total_shmem")));
      }
    }
  }
  return spare;
}

// What the caching allocator holds beyond the program's peak is spare too. Releases before 2.10, and some of
// its previews, tell of a device's memory only through that device's own library.
template <typename Allocator = c10::DeviceAllocator>
int64_t spare_on_device([[maybe_unused]] c10::Device device) try {
  if constexpr (requires(Allocator* each) { each->getMemoryInfo(0); }) {
    if (auto* allocator = dynamic_cast<Allocator*>(c10::GetAllocator(device.type()))) {
      const auto stats = allocator->getDeviceStats(device.index());
      const auto free = static_cast<int64_t>(allocator->getMemoryInfo(device.index()).first);
      return free + stats.reserved_bytes[0].current - stats.allocated_bytes[0].peak;
    }
  }
  return kNoLimit;
} catch (const std::exception&) {
  return kNoLimit;  // not every backend implements these
}

}  // namespace

int64_t spare_memory(c10::Device device) {
  if (!device.is_cpu()) {
    return spare_on_device(device);
  }
  return std::min({1024 * number_in("/proc/meminfo", "MemAvailable:").value_or(kNoLimit / 1024),
                   spare_under_rlimit(RLIMIT_AS, "VmSize:"), spare_under_rlimit(RLIMIT_DATA, "VmData:"),
                   spare_in_control_groups()});
}

}  // namespace vprof::compat
