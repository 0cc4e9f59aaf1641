"""One trace's findings. For the sake of a large job, records that are alike are judged once.

A record is decoded only if it may become a finding's example. The others add their counts and names.
"""

from collections.abc import Iterable
from functools import lru_cache

from torch_vprof.analysis.findings.diagnose import judge
from torch_vprof.analysis.findings.finding import Finding, Share
from torch_vprof.analysis.findings.merge import harm, joined, merge, preference, with_worst
from torch_vprof.trace.model import Identity
from torch_vprof.trace.summaries import REMEMBERED_PATTERNS, Pattern, RecordSummary


def diagnose_alike(summaries: Iterable[RecordSummary], identity: Identity) -> list[Finding]:
    groups: dict[object, list[tuple[Finding, RecordSummary]]] = {}
    for summary in summaries:
        if verdict := _verdict(summary.pattern, identity.torch):
            groups.setdefault(verdict[0], []).append((verdict[1], summary))
    return merge(_join(group, identity) for group in groups.values())


@lru_cache(maxsize=REMEMBERED_PATTERNS)
def _verdict(pattern: Pattern, torch: str | None) -> tuple[object, Finding] | None:
    finding = judge(pattern.evidence, Identity(torch=torch))
    return None if finding is None else (finding.key, finding)


def _join(group: list[tuple[Finding, RecordSummary]], identity: Identity) -> Finding:
    verdicts, summaries = zip(*group, strict=True)
    _, tensors, values, occurrences, first_steps, last_steps, times, _ = zip(*summaries, strict=True)
    places = list(map(preference, verdicts, map(harm, values), first_steps, times))
    first = min(places)
    shown = (summary for summary, place in zip(summaries, places, strict=True) if place == first)
    (finding,) = merge(filter(None, (judge(summary.decode(), identity) for summary in shown)))
    example = with_worst(finding.example, list(dict.fromkeys(values)))
    share = Share(identity.rank, sum(occurrences), min(first_steps), max(last_steps))
    return joined(verdicts, example, (share,), filter(None, tensors), first_steps)
