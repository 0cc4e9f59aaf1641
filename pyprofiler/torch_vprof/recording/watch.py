"""Decide what to say of a trace's findings while it is recorded. csrc/evidence/unreported.cpp says when."""

import math
import threading
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field

from torch_vprof.analysis.findings.diagnose import judge
from torch_vprof.analysis.findings.finding import Finding
from torch_vprof.analysis.findings.merge import merge
from torch_vprof.analysis.findings.suppress import is_ignored, is_tolerated
from torch_vprof.recording.native import NativeTrace
from torch_vprof.recording.settings import OnFinding, Settings
from torch_vprof.trace.model import Identity
from torch_vprof.trace.reader import evidence_by_id


@dataclass
class Verdict:
    """What is to be done about one finding that has just occurred."""

    finding: Finding
    file: str | None  # None where the trace will be gone before anybody could open it
    log: bool = False
    fail: bool = False
    callbacks: list[OnFinding] = field(default_factory=list)


class Watch:
    """Several recordings may write to one trace, each with its own options. They are its listeners."""

    def __init__(self, trace: NativeTrace) -> None:
        self._trace = trace
        self._lock = threading.RLock()  # a signal handler may stop a recording
        self._listeners: Sequence[Settings] = ()
        self._muted_for: set[object] = set()  # the listeners' options that every mute respects
        self._parts: dict[int, Finding] = {}  # what each record that shows a fault would be alone
        # These two hold the findings that have been reported, by their keys.
        self.logged: dict[object, Finding] = {}
        self._passed_on: dict[object, Finding] = {}
        self._logged_unrepaired: dict[object, Finding] = {}

    def listen(self, listeners: Sequence[Settings]) -> None:
        """A program may record each step anew, so only options that are new undo the mutes."""
        with self._lock:
            self._listeners = listeners
            if options := set(map(_options_of, listeners)) - self._muted_for:
                self._trace.unmute_all()
                self._muted_for |= options

    def judge(self, records: Collection[int], file: str | None, identity: Identity) -> list[Verdict]:
        with self._lock:
            if not self._listeners:  # another thread has just stopped the recording
                return []
            self._muted_for = set(map(_options_of, self._listeners))
            # First, so that a failure below is not repeated at each step.
            for record in records:
                self._trace.mute(record, math.inf)
            parts = self._read(records, identity)
            findings: dict[object, Finding] = {each.key: each for each in merge(self._parts.values())}
            self.logged = _merged_into(self.logged, findings)
            self._logged_unrepaired = _merged_into(self._logged_unrepaired, findings)
            self._passed_on = _merged_into(self._passed_on, findings)
            verdicts = {key: Verdict(finding, file) for key, finding in findings.items()}
            for record, part in parts.items():
                whole = _whole(part, findings)
                verdict = verdicts.setdefault(whole.key, Verdict(whole, file))
                self._trace.mute(record, min(self._weigh(verdict, part, each) for each in self._listeners))
            for key, verdict in verdicts.items():
                if verdict.log:
                    self.logged[key] = verdict.finding
                    if verdict.finding.repairs.unrepaired:
                        self._logged_unrepaired[key] = verdict.finding
                if verdict.callbacks:
                    self._passed_on[key] = verdict.finding
            return [each for each in verdicts.values() if each.log or each.fail or each.callbacks]

    def _read(self, records: Collection[int], identity: Identity) -> dict[int, Finding]:
        evidence = evidence_by_id(*self._trace.evidence())

        def part_of(record: int) -> Finding | None:
            return judge(evidence[record](), identity) if record in evidence else None

        parts = {record: part for record in records if (part := part_of(record))}
        # The other records of these findings have gone on counting while they were muted.
        saves = {part.saved.key for part in parts.values()}
        for record, old in self._parts.items():
            if record not in parts and old.saved.key in saves:
                self._parts[record] = part_of(record) or old
        self._parts |= parts
        return parts

    def _weigh(self, verdict: Verdict, part: Finding, listener: Settings) -> float:
        """Add what one listener asks, and return the relative change up to which it need hear no more."""
        finding = verdict.finding
        if is_ignored(finding, listener.ignore):
            return math.inf
        if is_tolerated(finding, listener.tolerance):
            return listener.tolerance
        # Until a finding is in the file, the log is all that would be left of it after a kill.
        verdict.log |= (part.let_pass or self._trace.is_behind()) and finding.key not in self.logged
        # Whoever asked for a repair must hear that it failed, also after hearing that it worked.
        verdict.log |= bool(part.repairs.unrepaired) and finding.key not in self._logged_unrepaired
        callback = listener.on_finding
        if callback is not None and finding.key not in self._passed_on and callback not in verdict.callbacks:
            verdict.callbacks.append(callback)
        if listener.strict and part.let_pass:
            verdict.fail = True
            return -math.inf
        return math.inf


def _options_of(listener: Settings) -> object:
    return listener.strict, listener.ignore, listener.tolerance, listener.on_finding is None


def _merged_into(
    reported: Mapping[object, Finding], findings: Mapping[object, Finding]
) -> dict[object, Finding]:
    return {(whole := _whole(part, findings)).key: whole for part in reported.values()}


def _whole(part: Finding, findings: Mapping[object, Finding]) -> Finding:
    """The finding that this has been merged into. That has another key once a search has named the writer."""
    if part.key in findings:
        return findings[part.key]
    return next((whole for whole in findings.values() if len(merge([whole, part])) == 1), part)
