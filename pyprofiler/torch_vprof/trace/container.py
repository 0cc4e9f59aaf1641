"""Open a trace file and give out its three sections. Trusts no size that the file states."""

import os
import re
import stat
from collections.abc import Iterator
from contextlib import contextmanager
from io import FileIO
from zlib import crc32

from torch_vprof.trace import format
from torch_vprof.trace.format import Header, Section, StatusSlot
from torch_vprof.trace.model import TraceError

# Beyond any real count or time, and small enough that the sum of two fits in a table's int64.
_PLAUSIBLE = 1 << 62


@contextmanager
def open_container(path: str) -> Iterator["Container"]:
    try:
        # Opening a named pipe would wait for its writer.
        if not stat.S_ISREG(os.stat(path).st_mode):
            raise TraceError(f"{path}: not a regular file; name a trace file")
        with FileIO(path) as file:
            yield Container(path, file)
    except OSError as error:
        raise TraceError(f"{path}: cannot be read: {error.strerror or error}") from error


class Container:
    """The file as of one status. `damage` lists what was found wrong so far."""

    def __init__(self, path: str, file: FileIO) -> None:
        self._file = file
        self.damage: list[str] = []
        front = file.read(format.MAP_OFFSET)
        self.header = _header(path, front)
        self._slots = _slots(front, self.header.version)
        if not self._slots:
            fault = "cut short" if len(front) < format.MAP_OFFSET else "damaged"
            raise TraceError(f"{path}: {fault}, no status is left; copy it again if this is a copy")
        self.status = self._slots[0]
        # If one slot is corrupt it may have been the newer one, and then the sections hold more than the
        # surviving status says.
        self.stale = len(self._slots) == 1

        # The map and the size are read after the status, so a live writer has only added to them.
        block_map, block_size = self._block_map(), self.header.block_size
        first = format.MAP_OFFSET + self.header.max_blocks
        # The offset and the length of each run of a section's blocks. `re` finds `xx*` faster than `x+`.
        self._extents = {
            section: [
                (first + run.start() * block_size, len(run[0]) * block_size)
                for run in re.finditer(b"%c%c*" % (section, section), block_map)
            ]
            for section in Section
        }
        self.size = os.fstat(file.fileno()).st_size
        if self.size < self._expected_size():
            self.damage.insert(0, f"cut short at {self.size:,} bytes")
        if self.stale:
            self.damage.append("one of its two statuses is lost")

    @property
    def oldest_event(self) -> int:
        status = self.status
        return min(status.events, max(status.first_event, status.events - self.header.capacity))

    def moved_on(self) -> bool:
        """Tell whether the writer has written a status since this one was read."""
        self._file.seek(0)
        return _slots(self._file.read(format.MAP_OFFSET), self.header.version) != self._slots

    def available(self, section: Section) -> int:
        """Count the bytes of a section that lie within the file."""
        return sum(max(0, min(length, self.size - offset)) for offset, length in self._extents[section])

    def read_kept(self, section: Section) -> bytes:
        stated = self.status.evidence_bytes if section == Section.EVIDENCE else self.status.symbol_bytes
        length = min(format.MAX_KEPT if self.stale else stated, format.MAX_KEPT, self.available(section))
        if length < stated and not self.damage:
            self.damage.append(f"its {section.name.lower()} section is shorter than its status says")
        data = bytearray(length)
        return bytes(data[: self.read_into(section, 0, memoryview(data))])

    def read_into(self, section: Section, position: int, buffer: memoryview) -> int:
        """Fill `buffer` from a section, and count the bytes that were there."""
        done = 0
        for offset, length in self._extents[section]:
            while position < length and done < len(buffer):
                self._file.seek(offset + position)
                count = self._file.readinto(buffer[done : done + length - position])
                if not count:
                    return done
                done += count
                position += count
            position -= length
        return done

    def _block_map(self) -> bytes:
        blocks = min(self.status.blocks, self.header.max_blocks)
        found = self._file.read(blocks)
        if crc32(found) == self.status.map_crc:
            return found
        self.damage.append("its block map is damaged")
        # The evidence and the symbols each number their frames from 1, so a block that is read as part of
        # the wrong section could blame the wrong line. It is safer to read no block at all.
        return b""

    def _expected_size(self) -> int:
        status, capacity = self.status, self.header.capacity
        oldest, ring = self.oldest_event, 0
        if oldest < status.events:
            ring = min(capacity, oldest % capacity + status.events - oldest) * format.EVENT_SIZE
        size = format.MAP_OFFSET + status.blocks
        for section, length in zip(Section, (status.evidence_bytes, status.symbol_bytes, ring), strict=True):
            for offset, room in self._extents[section]:
                if length > 0:
                    size = max(size, offset + min(length, room))
                length -= room
        return size


def _header(path: str, front: bytes) -> Header:
    if not front:
        raise TraceError(f"{path}: the file is empty; its process was killed at once, or the disk was full")
    if not format.MAGIC.startswith(front[: len(format.MAGIC)]):
        raise TraceError(f"{path}: not a vprof trace (wrong magic number); name a file that vprof recorded")
    if len(front) < format.HEADER.size:
        raise TraceError(f"{path}: cut short inside its header; copy it again if this is a copy")
    header = Header._make(format.HEADER.unpack_from(front))
    # Before the checksum, which a later format may keep elsewhere.
    if header.version > format.VERSION:
        raise TraceError(
            f"{path}: format version {header.version} is newer than this release reads "
            f"({format.VERSION}); upgrade torch-vprof"
        )
    if (
        header.crc != crc32(front[: format.HEADER.size - 4])
        or header.version == 0
        or header.block_size not in format.BLOCK_SIZES
        or header.max_blocks > format.MAX_BLOCKS
        or header.event_size != format.EVENT_SIZE
        or header.capacity * header.event_size > header.max_blocks * header.block_size
        or header.start >= _PLAUSIBLE
    ):
        raise TraceError(f"{path}: its header is damaged; copy it again if this is a copy")
    return header


def _slots(front: bytes, version: int) -> list[StatusSlot]:
    """List the valid status slots, the newer first."""
    slots = []
    for offset in format.STATUS_OFFSETS:
        data = front[offset : offset + format.STATUS.size]
        if len(data) == format.STATUS.size:
            if version == 1:
                *fields, crc = format.STATUS_1.unpack(data)
                slot = StatusSlot._make([*fields, None, None, None, 0, crc])
            else:
                slot = StatusSlot._make(format.STATUS.unpack(data))
            largest = max(*slot[:14], slot.saves or 0, slot.writes or 0, slot.audited_steps or 0)
            if slot.crc == crc32(data[:-4]) and largest < _PLAUSIBLE:
                slots.append(slot)
    return sorted(slots, reverse=True)
