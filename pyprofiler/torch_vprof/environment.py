"""`VPROF_RECORD` and `VPROF_OPTIONS`, for processes whose command nobody can wrap.

`torch_vprof.pth` calls `arm` while Python starts, when other packages may not be on the path yet. So all but
that waits until the process has imported torch.
"""

import atexit
import os

from torch_vprof.recording import autostart
from torch_vprof.recording.settings import RECORD_VARIABLE, Settings, checked_path

OPTIONS_VARIABLE = "VPROF_OPTIONS"
_SWITCHES = ("0", "1", "false", "true", "no", "yes", "off", "on")


def arm() -> None:
    if not (path := os.environ[RECORD_VARIABLE].strip()):
        return
    if path.lower() not in _SWITCHES:
        # A child that starts in another folder then records to the same place.
        path = os.environ[RECORD_VARIABLE] = checked_path(path)
    autostart.after_torch(lambda: _start(path))


def settings_for(path: str) -> Settings:
    """What `vprof run -o PATH $VPROF_OPTIONS` would ask for. Bad options are left out, with a warning."""
    import shlex

    import click

    from torch_vprof.commands.run import run, settings_of
    from torch_vprof.recording.own_errors import warn
    from torch_vprof.recording.project import project_settings

    project = project_settings()
    options: list[click.Parameter] = [each for each in run.params if isinstance(each, click.Option)]
    parser = click.Command(None, params=options, add_help_option=False)

    def parsed(*words: str) -> Settings:
        return settings_of(project, **parser.make_context(None, ["-o", path, *words]).params)

    text = os.environ.get(OPTIONS_VARIABLE, "")
    try:
        return parsed(*shlex.split(text))
    except (click.ClickException, ValueError) as error:
        reason = error.format_message() if isinstance(error, click.ClickException) else str(error)
        warn(
            f"{OPTIONS_VARIABLE}={text!r} is ignored, and the defaults apply. It takes the options that "
            f"`vprof run --help` lists: {reason}"
        )
        return parsed()


def _start(path: str) -> None:
    from torch_vprof.recording.ending import explain_last_error
    from torch_vprof.recording.own_errors import warn
    from torch_vprof.recording.recorder import RECORDER

    if path.lower() in _SWITCHES:
        warn(f"{RECORD_VARIABLE}={path} is ignored: it takes a .bin file or a folder, such as /tmp/traces.")
        return
    # The settings' run id is not exported, so no trace holds it. Ranks that share no parent could not agree
    # on one, and the analysis joins them by their launcher or rendezvous.
    settings = settings_for(path)
    if RECORDER.start(settings):
        # No `vprof run` waits to print the findings, and the log may be all that is left of a pod.
        atexit.register(explain_last_error, settings)
