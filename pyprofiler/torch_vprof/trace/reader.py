"""Read a trace without its ring. Training processes call this, so it imports neither numpy nor pandas."""

import os
from collections.abc import Callable
from dataclasses import replace
from functools import partial

from torch_vprof.trace.container import Container, open_container
from torch_vprof.trace.evidence import decode_blind_spot, decode_evidence, decode_identity, is_withdrawn
from torch_vprof.trace.format import Record, Section, State
from torch_vprof.trace.model import BlindSpot, Evidence, Identity, Replicas, Status, Trace
from torch_vprof.trace.process import process_token
from torch_vprof.trace.records import BadRecord, Records
from torch_vprof.trace.replicas import decode_replicas
from torch_vprof.trace.summaries import RecordSummary, summarizer

_ATTEMPTS = 4


def read_trace(path: str | os.PathLike[str]) -> Trace:
    """Read what can be recovered, or raise `TraceError`. The status is `damaged` if anything was lost."""
    trace, summaries = summarize_trace(os.fspath(path))
    return replace(trace, evidence=tuple(summary.decode() for summary in summaries))


def summarize_trace(path: str) -> tuple[Trace, tuple[RecordSummary, ...]]:
    """Read like `read_trace`, but give the evidence apart from the trace, as a summary of each record."""
    for _ in range(_ATTEMPTS):
        with open_container(path) as container:
            trace, summaries = _read(path, container)
            # Beside a live writer, a tally or a status can be caught half written, and the
            # process can exit between our reading its status and our looking for it.
            if trace.status == "damaged":
                again = is_alive(trace.identity) or container.moved_on()
            else:
                again = trace.status == "interrupted" and container.moved_on()
        if not again:
            break
    return trace, summaries


def evidence_by_id(section: bytes, step_is_marks: bool) -> dict[int, Callable[[], Evidence]]:
    """Give a function that decodes each record of an evidence section, but for those that were withdrawn."""
    records = Records(section)
    tallies = records.of(Record.TALLY)
    return {
        number: partial(decode_evidence, payload, tallies.get(number), records, step_is_marks)
        for number, payload in records.of(Record.EVIDENCE).items()
        if not is_withdrawn(tallies.get(number))
    }


def is_alive(identity: Identity) -> bool:
    """Tell whether the process that wrote a trace still runs on this host."""
    if identity.pid is None or identity.process is None:
        return False
    return process_token(identity.pid) == identity.process


def _read(path: str, container: Container) -> tuple[Trace, tuple[RecordSummary, ...]]:
    slot, damage = container.status, container.damage
    records = Records(container.read_kept(Section.EVIDENCE))
    if not records.intact and not damage:
        damage.append("some of its records are damaged")
    identity = _identity(container, records)
    summaries, blind_spots = _evidence(container, records)
    try:
        replicas = decode_replicas(records, slot.marks > 0)
    except BadRecord:
        replicas = Replicas()
        damage.append("its checks of replicas are lost")

    status: Status
    reasons = list(damage)
    if slot.state == State.STOPPED:
        reasons.append(slot.reason.rstrip(b"\0").decode(errors="replace"))
    if damage:
        status = "damaged"
    elif slot.state == State.STOPPED:
        status = "stopped"
    elif slot.state == State.COMPLETE:
        status = "complete"
    else:
        status = "running" if is_alive(identity) else "interrupted"

    trace = Trace(
        path=path,
        identity=identity,
        status=status,
        reason="; ".join(reasons) or None,
        start=container.header.start,
        updated=slot.time,
        failed=slot.failed or None,
        # The step in which a program failed has no closing mark.
        steps=max([slot.marks or slot.passes, *(each.last_step + 1 for each in summaries)]),
        events=slot.events,
        overwritten=container.oldest_event,
        dropped_evidence=slot.dropped_evidence,
        dropped_symbols=slot.dropped_symbols,
        unchecked=slot.unchecked,
        copies=slot.copies,
        copied_bytes=slot.copied_bytes,
        evidence=(),
        passes=slot.passes,
        saves=slot.saves,
        writes=slot.writes,
        audited_steps=slot.audited_steps,
        dropped_events=slot.dropped_events,
        replicas=replicas,
        blind_spots=_with_unchecked(blind_spots, slot.unchecked),
    )
    return trace, summaries


def _identity(container: Container, records: Records) -> Identity:
    identity = Identity()
    for payload in reversed(records.of(Record.IDENTITY).values()):
        try:
            identity = decode_identity(payload)
            break
        except BadRecord:
            container.damage.append("a record of its identity is malformed")
    else:
        # A process can be killed, or find the disk full, before its first record.
        if container.status.evidence_bytes:
            container.damage.append("its identity is lost")
    if container.damage or identity.pid is None:
        # The lost part may hold a later identity, with the rank that the process learnt since.
        return replace(identity, rank=container.status.rank, world_size=container.status.world_size)
    return identity


def _evidence(container: Container, records: Records) -> tuple[tuple[RecordSummary, ...], list[BlindSpot]]:
    summarize = summarizer(records, container.status.marks > 0)
    payloads, tallies = records.of(Record.EVIDENCE), records.of(Record.TALLY)
    summaries, blind_spots = [], []
    lost = len(tallies.keys() - payloads.keys())
    for number, payload in payloads.items():
        if is_withdrawn(tallies.get(number)):
            continue
        try:
            if spot := decode_blind_spot(payload, tallies.get(number), records):
                blind_spots.append(spot)
            else:
                summaries.append(summarize(payload, tallies.get(number)))
        except BadRecord:
            lost += 1
    if lost:
        container.damage.append(f"the evidence of {lost} or more findings is lost")
    return tuple(summaries), blind_spots


def _with_unchecked(spots: list[BlindSpot], unchecked: int) -> tuple[BlindSpot, ...]:
    """The status counts `copy_budget` too, also in format 1 and where its record did not fit."""
    known = next((spot for spot in spots if spot.reason == "copy_budget"), BlindSpot("copy_budget", 0))
    if unchecked <= known.count:
        return tuple(spots)
    return (*(spot for spot in spots if spot is not known), replace(known, count=unchecked))
