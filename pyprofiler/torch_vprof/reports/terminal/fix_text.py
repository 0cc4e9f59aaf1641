"""The report of `vprof fix`: the findings, how wrong the gradient was, and the diffs with their tests."""

import math
from collections.abc import Iterator

from torch_vprof.analysis.findings.finding import Finding
from torch_vprof.analysis.findings.locations import short_location
from torch_vprof.analysis.fix_result import FixResult, Patch
from torch_vprof.reports.prose import checked, kinds, overview, wording
from torch_vprof.reports.prose.safe import terminal_text
from torch_vprof.reports.terminal.wrapping import WIDTH, wrap

_LABEL = 9


def working_diff(result: FixResult, folder: str) -> bytes:
    """What `git apply` takes in the folder."""
    changes = result.patch.changes if result.patch else ()
    return b"".join(change.diff(name) for change in changes if (name := change.within(folder)))


def render(result: FixResult, folder: str) -> Iterator[str | bytes]:
    """Paragraphs as text, and diffs as bytes, since each has its file's encoding and line ends."""
    findings, steps = result.job.findings, wording.plural(result.steps, "step")
    for finding in findings:
        yield _finding(finding)
    if result.harm or result.harmless_steps:
        yield _paragraph(_harm(result))
    if result.patch:
        yield from _patch(result, result.patch, folder)
        if not all(change.within(folder) for change in result.patch.changes):
            yield _paragraph("`-o` leaves out the files that lie outside the working folder.")
    if result.unsafe:
        yield _paragraph(
            f"This {'further ' * bool(result.patch)}patch is unsafe: it passed the runs, but could change "
            "what they did not reach. `--apply` and `-o` take it only with `--unsafe-fixes`."
        )
        yield from _patch(result, result.unsafe, folder)
    if result.upstream:
        ways = ["the patch above"] * bool(result.patch and not result.patch.left)
        ways += ["`vprof run --repair`"] * all(finding.repaired for finding in findings)
        yield _paragraph(
            "This patch is for the makers of an installed library. `--apply` and `-o` leave it out."
            + f" Until they have taken it, use {' or '.join(ways)}." * bool(ways)
        )
        yield from _patch(result, result.upstream, folder)
    for finding, why in result.remaining:
        repair = " Until then, `vprof run --repair` gives backward the saved values." * finding.repaired
        rows = *_row("why", why), *_row("advice", kinds.advise(finding) + repair)
        is_new = finding not in findings
        yield "\n".join([_finding(finding, "Remaining " + "in the patched source, " * is_new, is_new), *rows])
    yield from map(_paragraph, overview.warnings(result.job))
    if rows := tuple(row for label, text in checked.gaps(result.job) for row in _row(label, text)):
        yield "\n".join(rows)
    if not findings:
        yield _paragraph(f"No finding in {'the first ' * (result.status is None)}{steps}.")
        return
    patched = len({*findings} - {finding for finding, _ in result.remaining})
    total = patched + len(result.remaining)
    later = f" The command exits with {result.status} after {steps}." if result.status else ""
    later = f" Only the first {steps} ran; `--steps` looks further." if result.status is None else later
    count, runs = wording.plural(total, "finding"), wording.plural(result.runs, "run")
    yield _paragraph(f"Found a patch for {patched} of {count}, in {runs}.{later}")


def _finding(finding: Finding, prefix: str = "", in_copy: bool = False) -> str:
    """The folder of an edited copy is gone by now."""
    place = short_location if in_copy else wording.file_and_line
    lines = [_paragraph(f"{prefix}{finding.kind}: {kinds.headline(finding)}")]
    for side in kinds.sides_of(finding):
        frame = side.location.shown
        lines += _row(
            side.label, f"{place(frame)} in {wording.function_name(frame)}" if frame else "not seen"
        )
    return "\n".join(lines)


def _harm(result: FixResult) -> str:
    harm = result.harm
    if harm is None:
        return f"As it is, the gradient was not affected on {wording.plural(result.harmless_steps, 'step')}."
    where = f"at step {harm.step}" + (f" on rank {harm.rank}" if result.job.world_size > 1 else "")
    if harm.relative is None:
        return f"As it is, the program gets no gradient {where}, because PyTorch raises."
    worst = ", ".join(f"{name} ({_percent(relative)})" for name, relative in harm.worst)
    return (
        f"As it is, the gradient {where} is off by {_percent(harm.relative)}"
        + (", through these and the suppressed findings." if result.job.suppressed else ".")
        + f" Worst: {worst}." * bool(worst)
    )


def _percent(relative: float) -> str:
    if not math.isfinite(relative):
        return "more than can be measured"
    return f"{relative:,.0%}" if relative >= 0.1 else f"{100 * relative:.2g}%"


def _patch(result: FixResult, patch: Patch, folder: str) -> Iterator[str | bytes]:
    names = {each.path: each.in_package or each.within(folder) or each.path for each in patch.changes}
    lines = []
    for (path, line), remedy, passed_over in patch.applied:
        lines.append(_paragraph(f"{names[path]}:{line}: {remedy.action}. {remedy.why}"))
        others = f"{passed_over.action}. That is unsafe. {passed_over.risk}" if passed_over else ""
        rows = ("risk", remedy.risk), ("but", remedy.caveat), ("or", others)
        lines += [row for label, text in rows if text for row in _row(label, text)]
    yield "\n".join(lines)
    yield b"".join(change.diff(names[change.path].lstrip("/")) for change in patch.changes)
    yield _paragraph(_verified(result, patch))


def _verified(result: FixResult, patch: Patch) -> str:
    _, distance, tensors, unsteady = patch.verdict
    within = f"to within {distance:.0e}" if distance else "exactly"
    others = f"{wording.plural(tensors, 'other tensor')} that the program holds"
    text = (
        f"the patched program runs. Its first loss and {others} are {within} those that the refused write "
        "would give. There was no gradient past that write to compare with."
        if result.losses_only
        else f"losses, gradients and {others} are {within} those of a run in which backward reads the saved "
        "values."
    )
    if unsteady:
        text += f" Not compared: {wording.plural(unsteady, 'tensor')} that no two runs have alike."
    if patch.left:
        left = wording.plural(patch.left, "finding")
        text += (
            f" That leaves aside {left}, remaining or suppressed, by which the gradient is still affected."
        )
    return f"Verified on {wording.plural(result.steps, 'step')}: {text}"


def _row(label: str, text: str) -> list[str]:
    first, *rest = wrap(text, WIDTH - 2 - _LABEL)
    return [f"  {terminal_text(label):{_LABEL - 1}} {first}", *(f"  {'':{_LABEL}}{line}" for line in rest)]


def _paragraph(text: str) -> str:
    return "\n".join(wrap(text))
