"""One way to mend a finding. The advice is the first of them in words, and `vprof fix` tries their edits."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

from torch_vprof.analysis.findings.example import Example
from torch_vprof.analysis.findings.finding import Finding
from torch_vprof.analysis.findings.locations import short_location
from torch_vprof.analysis.fixes.edits import Edits, Reader
from torch_vprof.trace.model import Frame

MOST_WORDS = 60


class Remedy(NamedTuple):
    """Code is set between backticks. Where there are edits, only `line` may name a line, since they move."""

    action: str  # a sentence without its full stop
    why: str = ""
    caveat: str = ""  # a doubt that no run settles
    line: Frame | None = None  # where to act, unless `action` says so
    edits: Edits = ()
    risk: str = ""  # what the edits could change where no run looks. Without one they are safe.

    @property
    def in_library(self) -> bool:
        return self.line is not None and self.line.origin == "library"

    def spelled(self, spellings: Sequence[tuple[Edits, str]]) -> Iterator["Remedy"]:
        """Each is edits with their risk. Unless there is just one, the words come first, alone."""
        if len(spellings) != 1:
            yield self
        yield from (self._replace(edits=edits, risk=risk) for edits, risk in spellings)

    def text(self, notes: Iterable[str] = ()) -> str:
        """The action, and as much of the rest as a tired reader takes in."""
        where = f" at {short_location(self.line)}" if self.line else ""
        text = f"{self.action}{where}{', in a library' * self.in_library}."
        for part in filter(None, (self.why, self.caveat, *notes)):
            text += f" {part}" * (len(f"{text} {part}".split()) <= MOST_WORDS)
        return text


Remedies = Callable[[Finding, Reader], Iterator[Remedy]]  # the best first, and at least one


def in_words(advise: Callable[[Example], str]) -> Remedies:
    """For a kind that has no edit."""
    return lambda finding, read: iter([Remedy(advise(finding.example).removesuffix("."))])
