// The fixed records of docs/format.md.
#pragma once

#include <bit>
#include <cstddef>
#include <cstdint>

namespace vprof {

static_assert(std::endian::native == std::endian::little, "the trace format is little-endian");

constexpr uint32_t kFormatVersion = 2;
constexpr uint64_t kMapOffset = 1024;
constexpr uint32_t kMostBlocks = 4096;
constexpr size_t kLongestRecord = 1 << 20;
constexpr uint16_t kUnknownDeviceStream = 65535;

enum class Section : uint8_t { Evidence = 1, Symbols, Ring };
enum class RecordType : uint16_t {
  Identity = 1,
  Frame,
  Stack,
  Evidence,
  Tally,
  Site,
  Tensor,
  Op,
  DeviceStream,
  ReplicaSet,
  ReplicaLine,
  ReplicaCheck
};
enum class EventKind : uint8_t { Save = 1, Write, Read, Overwrite, Backward, BackwardEnd, Gap };
enum class FileState : uint32_t { Open, Complete, Stopped };

enum EventFlag : uint8_t {
  kStepIsMarks = 1,
  kFirstOfStorage = 2,
  kHooked = 4,
  kBumped = 8,
  kNested = 16,
  kRaised = 32,
};

struct FileHeader {
  char magic[8] = {'\x89', 'V', 'P', 'R', 'O', 'F', '\r', '\n'};
  uint32_t version = kFormatVersion;
  uint32_t block_size = 0;
  uint32_t max_blocks = 0;
  uint32_t event_size = 0;
  uint64_t capacity = 0;
  uint64_t start = 0;
  char reserved[20] = {};
  uint32_t crc = 0;
};
static_assert(sizeof(FileHeader) == 64);

struct StatusSlot {
  uint64_t generation = 0;
  uint64_t events = 0;
  uint64_t first_event = 0;
  uint64_t evidence_bytes = 0;
  uint64_t symbol_bytes = 0;
  uint64_t passes = 0;
  uint64_t marks = 0;
  uint64_t time = 0;
  uint64_t failed = 0;
  uint64_t dropped_evidence = 0;
  uint64_t dropped_symbols = 0;
  uint64_t unchecked = 0;
  uint64_t copies = 0;
  uint64_t copied_bytes = 0;
  uint32_t blocks = 0;
  uint32_t map_crc = 0;
  int32_t rank = 0;
  int32_t world_size = 1;
  FileState state = FileState::Open;
  char reason[220] = {};
  uint64_t saves = 0;
  uint64_t writes = 0;
  uint64_t audited_steps = 0;
  uint32_t dropped_events = 0;
  uint32_t crc = 0;
};
static_assert(sizeof(StatusSlot) == 384);

struct RecordHeader {
  uint16_t magic = 0x56F5;
  RecordType type{};
  uint32_t id = 0;
  uint32_t length = 0;
  uint32_t crc = 0;
};
static_assert(sizeof(RecordHeader) == 16);

// In rising order of harm.
enum class ValuesState : uint64_t { Pending, Disjoint, Equal, Unknown, Changed };

// How a save's values differed at its read. What was not measured is negative.
struct Values {
  ValuesState state = ValuesState::Unknown;
  int64_t changed = -1;
  int64_t elements = -1;
  int64_t compared = -1;
  double largest = -1;
  double relative = -1;
  double magnitude = -1;
  double effect = -1;  // see evidence/experiment.h
};

struct Tally {
  uint64_t count = 0;
  uint64_t pass = 0;
  uint64_t marks = 0;
  uint64_t time = 0;
  Values worst;
};
static_assert(sizeof(Tally) == 96);

struct Event {
  uint64_t time = 0;
  uint64_t value = 0;
  uint32_t site = 0;
  uint32_t aux = 0;
  uint32_t tensor = 0;
  uint32_t storage = 0;
  uint32_t version = 0;
  uint32_t step = 0;
  uint16_t op = 0;
  uint16_t device_stream = 0;
  EventKind kind{};
  uint8_t flags = 0;
  uint16_t check = 0;
};
static_assert(sizeof(Event) == 48);

}  // namespace vprof
