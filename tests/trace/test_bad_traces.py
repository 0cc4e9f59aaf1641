"""A bad file gives what can be recovered or a `TraceError`, and never another blame."""

import json
import os
import random
import shutil
import struct
import tracemalloc
import warnings
import zlib

import pytest

import torch_vprof
from support.jobs import cli, cli_json, traces
from torch_vprof import TraceError
from torch_vprof.trace import format
from torch_vprof.trace.reader import read_trace


def write(tmp_path, data):
    path = tmp_path / "bad.bin"
    path.write_bytes(data)
    return path


def reseal(data, start, size):
    struct.pack_into("<I", data, start + size - 4, zlib.crc32(data[start : start + size - 4]))


def blames(report):
    keys = ("kind", "cause", "ranks", "saved", "write", "tensors", "advice")
    return {json.dumps([finding[key] for key in keys]) for finding in report["findings"]}


def blocks_of(data, section):
    header = format.Header._make(format.HEADER.unpack_from(data))
    first = format.MAP_OFFSET + header.max_blocks
    owners = data[format.MAP_OFFSET : first]
    return [first + index * header.block_size for index, owner in enumerate(owners) if owner == section]


@pytest.mark.parametrize(
    ("spoil", "cause"),
    [
        (lambda data: b"", "empty"),
        (lambda data: b"PK\x03\x04" + data[4:], "not a vprof trace"),
        (lambda data: data[:5], "cut short"),
        (lambda data: data[:200], "cut short"),
        (lambda data: data[:8] + b"\x63" + data[9:], "version 99 is newer.*upgrade"),
        (lambda data: data[:33] + bytes([data[33] ^ 1]) + data[34:], "header is damaged"),
        (lambda data: data[:64] + bytes(768) + data[832:], "no status"),
    ],
)
def test_an_unreadable_file_is_named_with_the_cause(tmp_path, spoil, cause):
    path = write(tmp_path, spoil(traces("small.bin").read_bytes()))
    with pytest.raises(TraceError, match=f"bad.bin: .*{cause}"):
        torch_vprof.analyze(path)
    result = cli("analyze", path)
    assert (result.exit_code, result.stdout) == (2, "")


def test_a_named_pipe_and_a_dangling_link_do_not_block(tmp_path):
    os.mkfifo(tmp_path / "pipe.bin")
    os.symlink("absent", tmp_path / "link.bin")
    with pytest.raises(TraceError, match=r"link.bin: cannot be read(?s:.*)pipe.bin: not a regular file"):
        torch_vprof.analyze(tmp_path)


def test_bad_files_hide_no_other_rank(tmp_path):
    folder = shutil.copytree(traces("shared"), tmp_path / "traces")
    files = [trace["path"] for trace in cli_json("analyze", folder)["ranks"]]
    os.truncate(files[0], 0)
    os.truncate(files[4], format.MAP_OFFSET)
    report = cli_json("analyze", folder)
    assert [finding["ranks"] for finding in report["findings"]] == [[1, 3]]
    assert [(trace["rank"], trace["status"]) for trace in report["ranks"]][-1] == (4, "damaged")
    assert [file["path"] for file in report["unreadable"]] == files[:1]
    assert (report["missing_ranks"], report["other_runs"]) == ([0], [])
    assert cli("stats", folder).exit_code == 0


def test_a_flipped_byte_in_the_block_map_blames_no_line(tmp_path):
    data = bytearray(traces("small.bin").read_bytes())
    data[data.index(format.Section.SYMBOLS, format.MAP_OFFSET)] = format.Section.EVIDENCE
    report = cli_json("analyze", write(tmp_path, data))
    assert report["ranks"][0]["status"] == "damaged"
    assert "block map" in report["ranks"][0]["reason"]
    assert report["findings"] == []


def test_a_damaged_name_is_noticed_also_after_a_sound_copy_was_read(tmp_path):
    data = bytearray(traces("small.bin").read_bytes())
    assert cli_json("analyze", write(tmp_path, data))["ranks"][0]["reason"] is None
    data[blocks_of(data, format.Section.SYMBOLS)[0] + format.RECORD.size] ^= 1
    assert "names of some" in cli_json("analyze", write(tmp_path, data))["ranks"][0]["reason"]


def test_a_damaged_event_is_left_out_and_the_findings_stay(tmp_path):
    data = bytearray(traces("small.bin").read_bytes())
    data[blocks_of(data, format.Section.RING)[0] + 5 * format.EVENT_SIZE + 16] ^= 1
    report = torch_vprof.analyze(write(tmp_path, data))
    assert (report.ranks.status.item(), len(report.findings)) == ("damaged", 2)
    with pytest.warns(RuntimeWarning, match="1 damaged"):
        assert set(range(report.ranks.events.item())) - set(report.events().event) == {5}


def test_events_ahead_of_the_status_of_a_killed_writer_are_no_damage(tmp_path):
    data = bytearray(traces("wrapped_killed.bin").read_bytes())
    # As if the kill had come just before the last status was written.
    older, newer = sorted(format.STATUS_OFFSETS, key=lambda offset: struct.unpack_from("<Q", data, offset))
    for offset in (older, newer):
        struct.pack_into("<Q", data, offset + 8, read_trace(traces("wrapped_killed.bin")).events - 7)
        reseal(data, offset, format.STATUS.size)
    report = torch_vprof.analyze(write(tmp_path, data))
    assert report.ranks.status.item() == "interrupted"
    assert report.coverage.overwritten.item() == report.ranks.overwritten.item() + 7
    assert len(report.events()) == report.ranks.events.item() - report.coverage.overwritten.item()


def spoil_at_random(data, rng):
    data = bytearray(data)
    for _ in range(rng.choice([1, 1, 1, 2, 8])):
        at = rng.randrange(min(len(data), rng.choice([1100, len(data), len(data)])) or 1)
        size = rng.choice([1, 8, 48, 1024])
        source = rng.randrange(len(data) or 1)
        match rng.randrange(7):
            case 0:
                del data[at:]
            case 1:
                data[at : at + size] = bytes(size)
            case 2:
                data[at : at + size] = rng.randbytes(size)
            case 3:
                data[at : at + size] = data[source : source + size]
            case 4:
                del data[at : at + size]
            case _ if data:
                data[at] ^= 1 << rng.randrange(8)
    return data


@pytest.mark.parametrize("name", ["small.bin", "wrapped_killed.bin"])
def test_random_damage_is_reported_and_never_moves_the_blame(tmp_path, name):
    data = traces(name).read_bytes()
    whole = torch_vprof.analyze(write(tmp_path, data)).to_dict()
    outcomes = set()
    for seed in range(int(os.environ.get("VPROF_FUZZ_SEEDS", 400))):
        path = write(tmp_path, spoil_at_random(data, random.Random(seed)))
        try:
            report = torch_vprof.analyze(path)
        except TraceError as error:
            assert str(path) in str(error), seed
            outcomes.add("error")
            continue
        found = report.to_dict()
        assert blames(found) <= blames(whole), seed
        if found["ranks"][0]["status"] == "damaged":
            outcomes.add("recovered" if found["findings"] else "lost")
        else:
            assert found == whole, seed
        if seed % 8 == 0:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore", RuntimeWarning)
                assert len(report.events()) <= found["ranks"][0]["events"], seed
            assert cli("stats", path).exit_code == 0, seed
    assert outcomes == {"error", "recovered", "lost"}


def test_wild_sizes_under_a_valid_checksum_allocate_nothing(tmp_path):
    header = [(0, format.HEADER.size, at, "<I") for at in range(12, 40, 4)]
    status = [(None, format.STATUS.size, at, "<I") for at in range(0, 132, 4)]
    original = traces("small.bin").read_bytes()
    cli("stats", traces("small.bin"))  # imports what it needs
    tracemalloc.start()
    try:
        for start, size, at, form in header + status:
            for value in (0, 1 << 24, (1 << 32) - 1):
                data = bytearray(original)
                for offset in format.STATUS_OFFSETS if start is None else [start]:
                    struct.pack_into(form, data, offset + at, value)
                    reseal(data, offset, size)
                assert cli("stats", write(tmp_path, data)).exit_code in (0, 2)
        assert tracemalloc.get_traced_memory()[1] < 32 << 20
    finally:
        tracemalloc.stop()


def test_unknown_records_are_skipped_and_malformed_ones_are_damage(tmp_path):
    def with_record(kind, payload):
        data = bytearray(traces("mixed.bin").read_bytes())
        head = struct.pack("<2sHII", format.RECORD_MAGIC, kind, 99, len(payload))
        record = head + struct.pack("<I", zlib.crc32(head + payload)) + payload
        used = max(struct.unpack_from("<Q", data, offset + 24)[0] for offset in format.STATUS_OFFSETS)
        block_size = struct.unpack_from("<I", data, 12)[0]
        at = blocks_of(data, format.Section.EVIDENCE)[used // block_size] + used % block_size
        data = data.ljust(at, b"\0")
        data[at : at + len(record)] = record
        for offset in format.STATUS_OFFSETS:
            struct.pack_into("<Q", data, offset + 24, used + len(record))
            reseal(data, offset, format.STATUS.size)
        report = cli_json("analyze", write(tmp_path, data))
        return report["ranks"][0]["status"], len(report["findings"])

    assert with_record(77, b"from a later release") == ("complete", 2)
    for payload in (
        b"[",
        b"[]",
        b"[" * 3000,
        b'{"kind": 1}',
        b'{"kind": "conflict", "saved": {"stack": 99}}',
    ):
        assert with_record(format.Record.EVIDENCE, payload) == ("damaged", 2)
    assert with_record(format.Record.IDENTITY, b'{"rank": "x"}') == ("damaged", 2)
