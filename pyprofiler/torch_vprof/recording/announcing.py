"""Report findings to the running program: in the log, through its callbacks, and with `strict` by raising."""

import logging
import shlex
import sys
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from typing import Any, cast

import torch

from torch_vprof.recording.finding_error import FindingError
from torch_vprof.recording.settings import OnFinding, Settings
from torch_vprof.recording.watch import Verdict
from torch_vprof.reports.data.findings_json import finding_to_dict
from torch_vprof.reports.prose.safe import terminal_text
from torch_vprof.reports.terminal.text import render_findings, render_line

_Call = tuple[OnFinding, dict[str, Any]]
_HEADING = "strict recording stops at a finding that PyTorch let pass:"
_PREFIX = "torch_vprof: "
_LONGEST_LINE = 400


def announcement(verdicts: Sequence[Verdict], may_raise: bool) -> Callable[[], None]:
    """Word everything here, on the recorder's thread, and return the little that needs the program's own."""
    calls = [(callback, finding_to_dict(each.finding)) for each in verdicts for callback in each.callbacks]
    failed = list({each.finding.key: each.finding for each in verdicts if each.fail and may_raise}.values())
    raised = {finding.key for finding in failed}
    lines = [_line(each) for each in verdicts if each.log and each.finding.key not in raised]
    # `vprof run` prints each finding in full when its command has ended.
    is_brief = bool(failed) and (run := Settings.of_this_run()) is not None and run.strict
    told = (
        "\n".join(render_line(each, _LONGEST_LINE) for each in failed)
        if is_brief
        else render_findings(failed)
    )
    message = f"{_HEADING}\n\n{told}"
    # Where a compiled function calls backward, Dynamo would go on to compile the handlers and callbacks.
    announce = cast(Any, torch.compiler.disable)(_announce) if "torch._dynamo" in sys.modules else _announce
    return partial(announce, lines, calls, message, list(map(finding_to_dict, failed)))


def _line(verdict: Verdict) -> str:
    # A path that is cut short would open nothing, so the finding makes room for it.
    command = f". Run: vprof analyze {terminal_text(shlex.quote(verdict.file))}" if verdict.file else ""
    room = _LONGEST_LINE - len(_PREFIX)
    return render_line(verdict.finding, max(room - len(command), room // 2)) + command


def _announce(lines: list[str], calls: list[_Call], message: str, failed: list[dict[str, Any]]) -> None:
    for line in lines:
        _log(logging.WARNING, line)
    for callback, finding in calls:
        try:
            callback(finding)
        except Exception as error:  # Ctrl-C and sys.exit() are meant to stop the program
            _log(logging.ERROR, "on_finding raised an exception, which is ignored", error)
    if failed:
        raise FindingError(message, failed)


def _log(level: int, message: str, error: Exception | None = None) -> None:
    # A handler or a filter may raise too. Where logging is not configured, nothing else says who speaks.
    with suppress(Exception):
        logging.getLogger("torch_vprof").log(level, _PREFIX + "%s", message, exc_info=error)
