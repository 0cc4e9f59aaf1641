"""`%load_ext torch_vprof`: each cell is a run of its own, and its findings are shown under it."""

import sys
from traceback import format_exception_only
from typing import Any

# First, so that under VPROF_RECORD the recorder does not start in the middle of its own import.
import torch  # noqa: F401

from torch_vprof.environment import settings_for
from torch_vprof.recording import ending
from torch_vprof.recording.own_errors import warn
from torch_vprof.recording.recorder import RECORDER
from torch_vprof.recording.settings import Settings
from torch_vprof.reports.terminal.text import render_findings

# In a folder, since each cell with a finding leaves a file.
_PATH = "vprof-traces/notebook.bin"
_loaded: dict[object, "_Notebook"] = {}


def load(shell: Any) -> None:
    notebook = _loaded[shell] = _Notebook(settings_for(_PATH))
    RECORDER.start(notebook.settings)
    shell.events.register("post_run_cell", notebook.end_cell)


def unload(shell: Any) -> None:
    notebook = _loaded.pop(shell)
    shell.events.unregister("post_run_cell", notebook.end_cell)
    notebook.end_cell(None)
    RECORDER.finish(notebook.settings, wait=True, stop=True)


class _Notebook:
    def __init__(self, settings: Settings) -> None:
        self.settings = settings

    def end_cell(self, result: Any) -> None:
        """`result` is IPython's ExecutionResult, or None."""
        error = getattr(result, "error_in_exec", None)
        ending.note_error(error)
        output = RECORDER.output(self.settings)
        if output is None or output.identity is None:
            return  # nothing was saved or read, so there is no file
        try:
            # Recording stays on, since backward may run in a later cell than forward. After an error a device
            # may hang in a collective, so nothing waits for it then.
            RECORDER.finish(self.settings, wait=error is None)
            job = self.settings.load_job([file]) if (file := output.file) else None
            # A FindingError holds its findings, and an error that left a `record()` block has them as a note.
            shown = "".join(format_exception_only(error)) if error else ""
            if job and (new := [each for each in job.findings if render_findings([each]) not in shown]):
                print(f"torch_vprof found in this cell:\n\n{render_findings(new)}", file=sys.stderr)
        except Exception as failure:
            warn(f"this cell's findings cannot be shown ({failure!r}); try `vprof analyze`")
