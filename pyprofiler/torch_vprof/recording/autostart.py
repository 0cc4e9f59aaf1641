"""Start recording as soon as a process has imported torch. One that never does is not slowed."""

import os
import sys
from collections.abc import Callable, Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import TYPE_CHECKING, Any

from torch_vprof.recording.trial.protocol import Plan

if TYPE_CHECKING:
    from torch_vprof.recording.settings import Settings


def variables(settings: "Settings") -> dict[str, str]:
    """What to add to the environment so that each Python process that inherits it calls `arm`."""
    from torch_vprof.recording.settings import RUN_VARIABLE

    ours = os.path.join(os.path.dirname(__file__), "bootstrap")
    search = os.environ.get("PYTHONPATH", "")
    if search.split(os.pathsep)[0] != ours:
        search = os.pathsep.join(filter(None, [ours, search]))
    return {RUN_VARIABLE: settings.encode(), "PYTHONPATH": search}


def arm() -> None:
    """For a process of `vprof run`."""
    if (plan := Plan.of_this_run()) and plan.edited:
        from torch_vprof.recording.trial.serving import serve

        serve(plan.edited)
    after_torch(_start)


def after_torch(start: Callable[[], None]) -> None:
    """Call `start` once torch has been imported. It replaces any that is waiting."""
    disarm()
    if "torch" in sys.modules:
        _attempt(start)
    else:
        sys.meta_path.insert(0, _TorchFinder(start))


def disarm() -> None:
    sys.meta_path[:] = [finder for finder in sys.meta_path if not isinstance(finder, _TorchFinder)]


def _start() -> None:
    from torch_vprof.recording.recorder import RECORDER
    from torch_vprof.recording.settings import Settings

    if settings := Settings.of_this_run():
        RECORDER.start(settings)
        if plan := Plan.of_this_run():
            from torch_vprof.recording.trial.probe import install

            install(plan, settings)


def _attempt(start: Callable[[], None]) -> None:
    try:
        start()
    except Exception as error:
        if sys.stderr is not None:
            print(f"torch_vprof: training goes on unrecorded: {error!r}", file=sys.stderr)


class _TorchFinder:
    def __init__(self, start: Callable[[], None]) -> None:
        self.start = start

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name != "torch":
            return None
        for finder in sys.meta_path:
            if finder is not self and hasattr(finder, "find_spec") and (spec := finder.find_spec(name, path)):
                # Libraries look for torch without importing it, so this finder stays until it has run.
                loader: Any = _Loader(spec, self) if spec.loader else None
                spec.loader = loader
                return spec
        return None


class _Loader:
    def __init__(self, spec: ModuleSpec, finder: _TorchFinder) -> None:
        self._spec = spec
        self._real: Any = spec.loader
        self._finder = finder

    def __getattr__(self, name: str) -> object:
        return getattr(self._real, name)

    def exec_module(self, module: ModuleType) -> None:
        module.__loader__ = self._spec.loader = self._real
        self._real.exec_module(module)
        if self._finder in sys.meta_path:
            sys.meta_path.remove(self._finder)
            # Python still counts torch as being imported, and would block any other thread that imports it.
            # Starting the recorder waits for such threads, so that would be a deadlock.
            setattr(self._spec, "_initializing", False)  # noqa: B010
            _attempt(self._finder.start)
