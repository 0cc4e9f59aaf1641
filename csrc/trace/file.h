// The trace file: blocks, sections and status slots. Not thread-safe. Errors are std::runtime_error.
#pragma once

#include <sys/stat.h>

#include <array>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "trace/format.h"

namespace vprof {

// How max_bytes is shared out.
struct Quotas {
  explicit Quotas(uint64_t max_bytes);

  uint32_t block_size;
  uint32_t max_blocks;
  uint64_t evidence_bytes;
  uint64_t symbol_bytes;
  uint64_t ring_events;
};

// Uses pwrite, never a mapping, which would turn a truncation or a network error into SIGBUS.
class TraceFile {
 public:
  TraceFile(int fd, const Quotas& quotas);  // takes the descriptor
  TraceFile(const TraceFile&) = delete;
  ~TraceFile();

  void begin(uint64_t start, const StatusSlot& status);
  void write(Section section, uint64_t offset, std::string_view bytes);
  void write_events(uint64_t first, std::span<Event> events);
  void commit(StatusSlot status);
  // Marks the last committed status as stopped, if the file still allows that.
  void give_up(std::string_view reason);

 private:
  bool is_ours(struct stat& now) const;
  void check_intact() const;
  void write_at(uint64_t position, std::string_view bytes);
  void write_status(StatusSlot& status);

  const int fd_;
  const pid_t owner_;
  const Quotas quotas_;
  struct stat opened_ = {};
  uint64_t size_ = 0;
  std::string map_;
  std::array<std::vector<uint32_t>, 4> blocks_;  // by Section
  StatusSlot committed_;
};

}  // namespace vprof
