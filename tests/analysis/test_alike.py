"""Records that differ only in their numbers are judged once, with the result of judging each."""

import json
import random
import re
import struct
import zlib
from contextlib import suppress
from dataclasses import replace

import pytest

from support.inprocess import diagnose
from support.jobs import traces
from torch_vprof.analysis.findings.alike import diagnose_alike
from torch_vprof.trace import format
from torch_vprof.trace.container import open_container
from torch_vprof.trace.evidence import decode_evidence
from torch_vprof.trace.format import Record, Section
from torch_vprof.trace.reader import evidence_by_id, read_trace, summarize_trace
from torch_vprof.trace.records import BadRecord, Records
from torch_vprof.trace.summaries import summarizer

EQUAL, UNKNOWN, CHANGED = 2, 3, 4


def shared(rank):
    (path,) = traces("shared").glob(f"*rank{rank}*")
    return path


def records_of(path):
    with open_container(str(path)) as container:
        return Records(container.read_kept(Section.EVIDENCE))


def tally(state=CHANGED, count=1, step=0, size=1.0):
    return format.TALLY.pack(count, step, step, 9) + format.WORST_VALUES.pack(state, 1, 4, 4, size, size, 1)


@pytest.fixture(scope="module")
def records():
    return records_of(shared(0))


@pytest.fixture(scope="module")
def silent(records):
    """A real record, made into that of a batch norm's statistics, for which every judged fact counts."""
    fields = json.loads(records.of(Record.EVIDENCE)[1])
    assert fields["kind"] == "silent"
    node = {"node": "NativeBatchNormBackward0", "role": "running_mean", "needed": [True, True, True]}
    return json.dumps(fields | node | {"training": False}, separators=(",", ":")).encode()


def findings(records, pairs, marks=False):
    """Diagnose records with their tallies in both ways, which must agree."""
    trace = read_trace(shared(0))
    summarize, summaries, evidence = summarizer(records, marks), [], []
    for pair in pairs:
        with suppress(BadRecord):
            summaries.append(summarize(*pair))
        with suppress(BadRecord):
            evidence.append(decode_evidence(*pair, records, marks))
    assert [summary.decode() for summary in summaries] == evidence
    found = diagnose_alike(summaries, trace.identity)
    assert found == diagnose(replace(trace, evidence=tuple(evidence)))
    return found


def renumbered(payload, rng):
    keys = rb'"(version|thread|stream|time|pass|marks|changed|elements)":[0-9]+'
    payload = re.sub(keys, lambda match: b'"%s":%d' % (match[1], rng.choice([0, 7, 10**12])), payload)
    payload = re.sub(rb'"shape":\[[0-9]+', b'"shape":[%d' % rng.randrange(3), payload)
    return payload.replace(b'"cpu"', b'"cuda:%d"' % rng.randrange(2))


def test_real_traces_give_the_same_findings_both_ways():
    for path in traces(".").rglob("*.bin"):
        with open_container(str(path)) as container:
            records = evidence_by_id(container.read_kept(Section.EVIDENCE), container.status.marks > 0)
        decoded = (decode() for decode in records.values())
        evidence = tuple(each for each in decoded if each.kind != "blind_spot")
        trace, summaries = summarize_trace(str(path))
        whole = replace(trace, evidence=evidence)
        assert read_trace(path) == whole
        assert [each.last_step for each in summaries] == [each.last_step for each in evidence]
        assert diagnose_alike(summaries, trace.identity) == diagnose(whole)


def test_real_ranks_share_their_patterns():
    paths = [str(shared(rank)) for rank in (0, 1, 3, 4)]
    patterns = {tuple(summary.pattern for summary in summarize_trace(path)[1]) for path in paths}
    assert len(patterns) == 1 and all(patterns)


def test_numbers_do_not_set_records_apart(records, silent):
    rng, summarize = random.Random(0), summarizer(records, False)
    pairs = [(renumbered(silent, rng), tally(count=n, step=n, size=rng.random())) for n in range(20)]
    assert len({summarize(*pair).pattern for pair in pairs}) == 1


@pytest.mark.parametrize(
    ("fact", "other", "state", "causes"),
    [
        (rb"^", b"", EQUAL, []),
        (rb'"training":false', b'"training":true', CHANGED, []),
        (rb'"op":"[^"]*"', b'"op":"c10d::allreduce_"', CHANGED, ["collective"]),
        (rb'"owner":[^,]*', b'"owner":"buffer"', CHANGED, ["buffer_update"]),
        (rb'\d+(\},"read".*)(,"values")', rb'null\1,"pinned":true\2', CHANGED, []),
    ],
    ids=["state", "training", "op", "owner", "unseen writer"],
)
def test_a_rank_that_differs_in_a_judged_fact_is_judged_anew(records, silent, fact, other, state, causes):
    (usual,) = findings(records, [(silent, tally())])
    odd = findings(records, [(re.sub(fact, other, silent), tally(state))])
    assert [finding.cause for finding in odd] == causes != [usual.cause]


def test_equal_stack_ids_may_be_other_lines(records, silent):
    data = b""
    for kind in (Record.FRAME, Record.STACK):
        for number, payload in records.of(kind).items():
            payload = payload.replace(b'"line":', b'"line":1')
            head = struct.pack("<2sHII", format.RECORD_MAGIC, kind, number, len(payload))
            data += head + struct.pack("<I", zlib.crc32(head + payload)) + payload
    (here,), (there,) = (findings(table, [(silent, tally())]) for table in (records, Records(data)))
    assert here.key != there.key


def test_random_records_give_the_same_findings_both_ways(records, silent):
    rng = random.Random(0)
    flags = [b'"raised":', b'"training":']

    def record():
        payload = renumbered(silent, rng)
        for flag in rng.sample(flags, rng.randrange(2)):
            payload = payload.replace(flag + b"false", flag + b"true")
        fact = rng.choice([b"", b"", b',"updated":true', b',"approximate":true'])
        payload = payload.replace(b',"values"', fact + b',"values"')
        payload = re.sub(rb'"owner":[^,]*', rng.choice([b'"owner":null', b'"owner":"buffer"']), payload)
        payload = payload.replace(b'"module":null', rng.choice([b'"module":"a.2"', b'"module":"{a}"']), 1)
        if rng.random() < 0.3:
            at = rng.randrange(len(payload))
            payload = payload[:at] + bytes([rng.choice(b'0.-"}x')]) + payload[at + rng.randrange(2) :]
        state, size = rng.choice([EQUAL, UNKNOWN, CHANGED]), rng.choice([1, 2, float("inf")])
        full = tally(state, rng.randrange(1, 9), rng.choice([0, 1, 2, 1 << 62]), size)
        return payload, rng.choice([full] * 6 + [full[: format.TALLY.size], None])

    for _ in range(400):
        findings(records, [record() for _ in range(rng.randrange(1, 12))], marks=rng.random() < 0.5)


def test_a_key_after_the_values_is_part_of_the_pattern(records, silent):
    summarize = summarizer(records, False)
    payloads = [silent[:-1] + b',"hooked":%s}' % flag for flag in (b"true", b"false", b"true")]
    first, second, third = (summarize(payload, tally()).pattern for payload in payloads)
    assert first is third and first.evidence.hooked and not second.evidence.hooked
