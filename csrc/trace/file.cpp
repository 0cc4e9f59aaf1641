#include "trace/file.h"

#include <fcntl.h>
#include <sys/resource.h>
#include <sys/sysmacros.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <cstring>
#include <stdexcept>
#include <system_error>

#include "trace/encoding.h"

namespace vprof {
namespace {

[[noreturn]] void throw_errno(int error) {
  throw std::runtime_error(std::generic_category().message(error));
}

// Like fstat, which on NFS first waits until the server has all that was written, because it asks for the
// time of the last change. We look at the file at every step, and need only what the client knows already.
bool cached_stat(int fd, struct stat& result) {
#ifdef STATX_SIZE
  if (struct statx facts;
      statx(fd, "", AT_EMPTY_PATH | AT_STATX_DONT_SYNC, STATX_INO | STATX_NLINK | STATX_SIZE, &facts) == 0) {
    result.st_dev = makedev(facts.stx_dev_major, facts.stx_dev_minor);
    result.st_ino = facts.stx_ino;
    result.st_nlink = facts.stx_nlink;
    result.st_size = static_cast<off_t>(facts.stx_size);
    return true;
  }
#endif
  return fstat(fd, &result) == 0;  // some containers forbid statx
}

void seal(Event& event, uint64_t turn) {
  uint64_t words[sizeof(Event) / 8];
  std::memcpy(words, &event, sizeof(Event));
  uint64_t fold = 0;
  for (uint64_t word : words) {
    fold ^= word;
  }
  fold ^= fold >> 32;
  event.check = static_cast<uint16_t>(fold ^ (fold >> 16) ^ turn);
}

}  // namespace

Quotas::Quotas(uint64_t max_bytes) {
  constexpr uint64_t kMiB = 1 << 20;
  block_size = std::max<uint64_t>(1024, std::bit_ceil((max_bytes + kMostBlocks - 1) / kMostBlocks));
  max_blocks = (max_bytes - kMapOffset) / (block_size + 1);
  auto whole_blocks = [&](uint64_t bytes) { return std::min(bytes, 16 * kMiB) / block_size * block_size; };
  evidence_bytes = whole_blocks(std::max(max_bytes / 16, std::min(max_bytes / 8 * 3, kMiB)));
  symbol_bytes = whole_blocks(max_bytes / 8);
  ring_events = (uint64_t{max_blocks} * block_size - evidence_bytes - symbol_bytes) / sizeof(Event);
}

TraceFile::TraceFile(int fd, const Quotas& quotas) : fd_(fd), owner_(getpid()), quotas_(quotas) {
  cached_stat(fd_, opened_);
}

TraceFile::~TraceFile() {
  // On NFS, to close a file waits for its writes. So a forked child leaves that to its exec or its exit.
  if (struct stat now; getpid() == owner_ && is_ours(now)) {
    close(fd_);
  }
}

void TraceFile::begin(uint64_t start, const StatusSlot& status) {
  FileHeader header{.block_size = quotas_.block_size,
                    .max_blocks = quotas_.max_blocks,
                    .event_size = sizeof(Event),
                    .capacity = quotas_.ring_events,
                    .start = start};
  header.crc = crc32(bytes_of(header, offsetof(FileHeader, crc)));
  committed_.rank = status.rank;
  committed_.world_size = status.world_size;
  // One write, so that a kill cannot leave a header without a status.
  std::string front(bytes_of(header));
  for (uint64_t generation : {0, 1}) {
    committed_.generation = generation;
    committed_.crc = crc32(bytes_of(committed_, offsetof(StatusSlot, crc)));
    front += bytes_of(committed_);
  }
  front.resize(kMapOffset + quotas_.max_blocks);
  write_at(0, front);
}

// A program that closes descriptors wholesale may have reused ours for a file of its own.
bool TraceFile::is_ours(struct stat& now) const {
  return cached_stat(fd_, now) && now.st_dev == opened_.st_dev && now.st_ino == opened_.st_ino;
}

void TraceFile::check_intact() const {
  struct stat now;
  if (!is_ours(now)) {
    throw std::runtime_error("its file descriptor was closed");
  }
  if (now.st_nlink == 0) {
    throw std::runtime_error("the file was deleted");
  }
  if (static_cast<uint64_t>(now.st_size) < size_) {
    throw std::runtime_error("the file was truncated");
  }
}

void TraceFile::write_at(uint64_t position, std::string_view bytes) {
  const uint64_t end = position + bytes.size();
  // Writing past the limit raises SIGXFSZ, which kills a process that does not ignore it.
  if (rlimit limit; end > size_ && getrlimit(RLIMIT_FSIZE, &limit) == 0 && end > limit.rlim_cur) {
    throw_errno(EFBIG);
  }
  while (!bytes.empty()) {
    check_intact();  // each time, since the program runs meanwhile
    const ssize_t written = pwrite(fd_, bytes.data(), bytes.size(), static_cast<off_t>(position));
    if (written > 0) {
      position += written;
      bytes.remove_prefix(written);
    } else if (written == 0 || errno != EINTR) {
      throw_errno(written == 0 ? ENOSPC : errno);
    }
  }
  size_ = std::max(size_, end);
}

void TraceFile::write(Section section, uint64_t offset, std::string_view bytes) {
  const uint64_t block_size = quotas_.block_size;
  auto& blocks = blocks_[static_cast<size_t>(section)];
  while (!bytes.empty() && blocks.size() * block_size < offset + bytes.size()) {
    blocks.push_back(map_.size());
    map_ += static_cast<char>(section);
  }
  while (!bytes.empty()) {
    const size_t first = offset / block_size;
    uint64_t room = block_size - offset % block_size;
    for (size_t next = first + 1; room < bytes.size() && blocks[next] == blocks[next - 1] + 1; ++next) {
      room += block_size;
    }
    const std::string_view run = bytes.substr(0, room);
    write_at(kMapOffset + quotas_.max_blocks + blocks[first] * block_size + offset % block_size, run);
    offset += run.size();
    bytes.remove_prefix(run.size());
  }
}

void TraceFile::write_events(uint64_t first, std::span<Event> events) {
  const uint64_t capacity = quotas_.ring_events;
  while (!events.empty()) {
    const uint64_t slot = first % capacity;
    const auto run = events.first(std::min<uint64_t>(events.size(), capacity - slot));
    const uint64_t turn = 1 + first / capacity % 65535;
    for (Event& event : run) {
      seal(event, turn);
    }
    write(Section::Ring, slot * sizeof(Event), bytes_of(run.front(), run.size_bytes()));
    first += run.size();
    events = events.subspan(run.size());
  }
}

void TraceFile::write_status(StatusSlot& status) {
  status.generation = committed_.generation + 1;
  status.crc = crc32(bytes_of(status, offsetof(StatusSlot, crc)));
  write_at(sizeof(FileHeader) + status.generation % 2 * sizeof(StatusSlot), bytes_of(status));
  committed_ = status;
}

void TraceFile::commit(StatusSlot status) {
  const auto added = std::string_view(map_).substr(committed_.blocks);
  if (!added.empty()) {
    write_at(kMapOffset + committed_.blocks, added);
  }
  status.blocks = map_.size();
  status.map_crc = crc32(added, committed_.map_crc);
  write_status(status);
}

void TraceFile::give_up(std::string_view reason) {
  if (struct stat now; !is_ours(now) || static_cast<uint64_t>(now.st_size) < kMapOffset) {
    return;
  }
  size_ = kMapOffset;  // a file that has lost its end can still take the status
  StatusSlot status = committed_;
  status.state = FileState::Stopped;
  reason.copy(status.reason, sizeof(status.reason) - 1);
  try {
    write_status(status);
  } catch (const std::runtime_error&) {
    // The trace then reads as interrupted, and the warning has told the user why.
  }
}

}  // namespace vprof
