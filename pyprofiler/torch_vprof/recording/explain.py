"""Attach the diagnosis to PyTorch's own exception."""

import sys

from torch_vprof.recording.output import Output
from torch_vprof.recording.own_errors import warn
from torch_vprof.trace.reader import evidence_by_id

_HEADING = "torch_vprof found the cause:"


def explain(error: BaseException, output: Output | None, since: int, printed: bool = False) -> None:
    """Add a note on the last backward pass that failed after `since`, if this is its error."""
    try:
        notes = list(getattr(error, "__notes__", ()))
        if output is None or any(_HEADING in note for note in notes):
            return
        from torch_vprof.reports.prose.kinds import kinds_that_raise

        kinds = kinds_that_raise(str(error))
        if kinds and (diagnosis := _diagnosis(output, kinds, since)):
            note = f"\n{_HEADING}\n\n{diagnosis.rstrip()}"
            setattr(error, "__notes__", [*notes, note])  # noqa: B010
            if (printed or sys.version_info < (3, 11)) and sys.stderr is not None:
                print(note, file=sys.stderr)
    except Exception as failure:
        warn(f"the error could not be explained here ({failure!r}); try `vprof analyze`")


def _diagnosis(output: Output, kinds: set[str], since: int) -> str | None:
    from torch_vprof.analysis.findings.diagnose import judge
    from torch_vprof.analysis.findings.merge import merge
    from torch_vprof.reports.terminal.text import render_findings

    every = (decode() for decode in evidence_by_id(*output.trace.evidence()).values())
    evidence = [item for item in every if item.kind in kinds]
    raised = [item.last_time for item in evidence if item.raised]
    if output.identity is None or not raised or max(raised) < since:
        return None
    # When a pass fails, the recorder also searches the nodes that had yet to run. Their evidence comes just
    # after the error's own, so everything from that time on belongs to this pass.
    findings = [judge(item, output.identity) for item in evidence if item.last_time >= max(raised)]
    return render_findings(merge(filter(None, findings)))
