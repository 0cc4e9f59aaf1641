"""How a recording ends, whether `record()`, `VPROF_RECORD`, a notebook or pytest has started it.

The recorder first hears of the error, if there is one. Then its diagnosis is attached to PyTorch's own
exception, unless the caller completes the trace and shows the findings itself.
"""

import multiprocessing
import sys

from torch_vprof.analysis.findings.diagnose import judge
from torch_vprof.analysis.findings.merge import merge
from torch_vprof.recording.output import Output
from torch_vprof.recording.own_errors import shielded, warn
from torch_vprof.recording.process_text import described
from torch_vprof.recording.recorder import RECORDER
from torch_vprof.recording.settings import Settings
from torch_vprof.reports.prose.kinds import kinds_that_raise
from torch_vprof.reports.terminal.text import render_findings
from torch_vprof.trace.reader import evidence_by_id

_HEADING = "torch_vprof found the cause:"


def note_error(error: BaseException | None) -> None:
    """Call this before the recording stops, with the error that has ended its block, cell or test."""
    if error is not None:
        RECORDER.note_uncaught_error(described(type(error), error))


@shielded()
def note_escape(error: BaseException, settings: Settings) -> None:
    """A child may leave through `os._exit`, or lose its error before we look, so this may be all we hear."""
    is_child = RECORDER.is_forked or multiprocessing.parent_process() is not None
    if is_child and isinstance(error, Exception) and (output := RECORDER.output(settings)):
        output.note_escape(described(type(error), error, causes=0))


def explain_last_error(settings: Settings) -> None:
    """For `atexit`, where there is no block for the error to leave, and its traceback has been printed."""
    if error := getattr(sys, "last_value", None):
        note_error(error)
        explain(error, settings, 0, printed=True)


def explain(error: BaseException, settings: Settings, since: int, printed: bool = False) -> None:
    """Add a note on the last backward pass that failed after `since`, if this is its error."""
    try:
        output, notes = RECORDER.output(settings), list(getattr(error, "__notes__", ()))
        if output is None or any(_HEADING in note for note in notes):
            return
        kinds = kinds_that_raise(str(error))
        if kinds and (diagnosis := _diagnosis(output, kinds, since)):
            note = f"\n{_HEADING}\n\n{diagnosis.rstrip()}"
            setattr(error, "__notes__", [*notes, note])  # noqa: B010
            if (printed or sys.version_info < (3, 11)) and sys.stderr is not None:
                print(note, file=sys.stderr)
    except Exception as failure:
        warn(f"the error could not be explained here ({failure!r}); try `vprof analyze`")


def _diagnosis(output: Output, kinds: set[str], since: int) -> str | None:
    every = (decode() for decode in evidence_by_id(*output.trace.evidence()).values())
    evidence = [item for item in every if item.kind in kinds]
    raised = [item.last_time for item in evidence if item.raised]
    if output.identity is None or not raised or max(raised) < since:
        return None
    # When a pass fails, the recorder also searches the nodes that had yet to run. Their evidence comes just
    # after the error's own, so everything from that time on belongs to this pass.
    findings = [judge(item, output.identity) for item in evidence if item.last_time >= max(raised)]
    return render_findings(merge(filter(None, findings)))
