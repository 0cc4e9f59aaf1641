"""The project's settings, as a process that is training gets them."""

import time

from torch_vprof import config
from torch_vprof.recording.file_work import FileWork, Stalled
from torch_vprof.recording.own_errors import shielded, warn_once

# A program may call record() at each step. A look that took longer than this rests a hundred times as long.
_SLOW_SECONDS = 0.05

_files = FileWork()
_latest: config.Project | None = None
_next_look = 0.0


def project_settings() -> config.Project:
    """A slip in a shared file must not stop training. Without the file, more is reported, not less."""
    if time.monotonic() >= _next_look:
        with shielded():
            try:
                _files.run(_look)
            except config.ConfigError as error:
                warn_once(f"{error}. Recording goes on without its settings.")
            except Stalled as error:
                if _latest is None:
                    warn_once(
                        f"pyproject.toml cannot be read: {error.strerror}. Recording goes on without it."
                    )
    return _latest or config.Project()


def _look() -> None:
    global _latest, _next_look
    began, found = time.monotonic(), config.Project()
    try:
        found = config.of_project()
    finally:
        took = time.monotonic() - began
        _latest, _next_look = found, began + 100 * took if took > _SLOW_SECONDS else 0.0
