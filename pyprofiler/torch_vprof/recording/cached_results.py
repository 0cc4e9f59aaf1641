"""What a selective checkpoint had kept, read from the traceback of its error."""

from types import TracebackType

from torch_vprof import torch_facts
from torch_vprof.recording import frames, stored


def find(traceback: TracebackType) -> tuple[object, object, str, list[str]] | None:
    """Give the result, its version then, its operator, and the frames that lead to that operator."""
    levels = [traceback]
    while levels[-1].tb_next is not None:
        levels.append(levels[-1].tb_next)
    codes = [level.tb_frame.f_code for level in levels]
    handlers = [at for at, code in enumerate(codes) if code.co_name == torch_facts.DISPATCH_HANDLER.text]
    if not handlers or not torch_facts.CACHE_CHECK.holds(codes[-1].co_filename, codes[-1].co_name):
        return None
    result, version, operator = (each.text for each in torch_facts.CACHE_VARIABLES)
    wrapper = vars(levels[-1].tb_frame.f_locals["self"])
    name = stored.attribute(levels[handlers[-1]].tb_frame.f_locals.get(operator), "_name")
    described = (
        frames.describe(level.tb_frame.f_code, level.tb_lasti)[0] for level in levels[: handlers[-1] + 1]
    )
    return wrapper[result], wrapper[version], str(name or "an operator"), list(filter(None, described))
