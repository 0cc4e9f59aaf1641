"""`vprof stats` and `vprof history` for a terminal."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import groupby

from torch_vprof.analysis.job.job import Job
from torch_vprof.analysis.job.ranks import format_ranges
from torch_vprof.analysis.log.events import Line
from torch_vprof.analysis.log.history import Entry, History
from torch_vprof.analysis.log.stats import Profile, Sizes, Step, largest_first, total
from torch_vprof.reports.prose.overview import log_notes
from torch_vprof.reports.prose.safe import cell_width, terminal_text
from torch_vprof.reports.prose.wording import file_and_line, name_ranks, plural
from torch_vprof.reports.terminal.wrapping import WIDTH, shorten_name, wrap
from torch_vprof.trace.model import Frame

_SIZES = ("kept", "parameters", "to hooks", "in backward")
_NUMBERS = ("count", "bytes", "step", "version", *_SIZES)
_HISTORIES_SHOWN = 8
_UNKNOWN_IF_KEPT = (
    "The trace does not tell what became of the bytes that went to saved-tensor hooks, or were saved in "
    "backward. A checkpoint frees both."
)
_SEVERAL_STORAGES = "Several storages have this name: models share it, or the tensor's `.data` was replaced."


def render_stats(job: Job, profile: Profile, top: int) -> str:
    """Sum the ranks' tables, and show `top` rows of each, or all for 0."""
    several = len(job.ranks) > 1

    def section(title: str, head: list[str], rows: list[tuple[Iterable[int], list[str]]]) -> list[str]:
        if not rows:
            return [f"{title}: none"]
        body = [cells + [format_ranges(ranks)] * several for ranks, cells in rows[: top or None]]
        more = [f"  and {len(rows) - len(body):,} more; --top 0 shows all"] * (len(rows) > len(body))
        return [title, *_table(head + ["ranks"] * several, body), *more]

    used = [index for index in range(4) if index < 2 or any(row.sizes[index] for row in profile.saves)]
    head = [_SIZES[index] for index in used]

    def sizes(of: Sizes) -> list[str]:
        return [_size(of[index]) for index in used]

    lines = largest_first(total(profile.saves, lambda row: row.at[:3]))
    modules = largest_first(total(profile.saves, lambda row: row.at.module))
    held = sum(ring.events - ring.overwritten - ring.damaged for ring in profile.coverage)
    return _page(
        [
            *wrap(f"Totals of {plural(held, 'event')} on {name_ranks(job.ranks)}"),
            *_notes([*log_notes(job, profile.coverage), *[_UNKNOWN_IF_KEPT] * (len(used) > 2)]),
        ],
        section(
            "In-place writes",
            ["count", "bytes", "line", "operator"],
            [
                (row.ranks, [f"{row.count:,}", _size(row.sizes.bytes), _where(row.at), row.op or "-"])
                for row in total(profile.writes)
            ],
        ),
        section(
            "Saved for backward, in one step of one rank",
            [*head, "steps"],
            [(ranks, [*sizes(size), steps]) for (size, steps), ranks in _alike_steps(profile.steps)],
        ),
        section(
            "Saved for backward in all steps, by line",
            [*head, "count", "line"],
            [(row.ranks, [*sizes(row.sizes), f"{row.count:,}", _where(row.at)]) for row in lines],
        ),
        section(
            "Saved for backward in all steps, by module",
            [*head, "count", "module"],
            [(row.ranks, [*sizes(row.sizes), f"{row.count:,}", _module(row.at.module)]) for row in modules],
        ),
        section(
            "Near misses (a live save was overwritten, but never read)",
            ["count", "saved at", "written at", "operator"],
            [
                (row.ranks, [f"{row.count:,}", _where(row.saved), _where(row.at), row.op or "-"])
                for row in total(profile.near_misses, lambda row: (row.at, row.saved[:2]))
            ],
        ),
    )


def _alike_steps(steps: Iterable[Step]) -> list[tuple[tuple[Sizes, str], list[int]]]:
    """Join the steps that saved the same, and then the ranks that agree in those. The largest come first."""
    numbers: dict[tuple[Sizes, int], list[int]] = {}
    for rank, step, sizes in steps:
        numbers.setdefault((sizes, rank), []).append(step)
    ranks: dict[tuple[Sizes, str], list[int]] = {}
    for (sizes, rank), alike in numbers.items():
        ranks.setdefault((sizes, format_ranges(alike)), []).append(rank)
    return sorted(ranks.items(), reverse=True)


def render_history(job: Job, history: History) -> str:
    """A table for each storage. The ranks whose tables are equal share one."""
    notes = list(log_notes(job, [part.coverage for part in history.parts]))
    tables: dict[tuple[str, ...], list[int]] = {}
    for part in history.parts:
        rank, file = part.coverage.rank, f", {part.coverage.path}" * (len(job.members) > len(job.ranks))
        storages: dict[tuple[str | None, int], list[Entry]] = {}
        for entry in part.entries:
            storages.setdefault((entry.model, entry.storage), []).append(entry)
        if not storages:
            tables.setdefault((f"{file}: no event of this tensor in the ring",), []).append(rank)
        if len(storages) > 1 and _SEVERAL_STORAGES not in notes:
            notes.append(_SEVERAL_STORAGES)
        for number, ((model, _), entries) in enumerate(storages.items(), 1):
            which = f", storage {number:,} of {len(storages):,}, in {model}" * (len(storages) > 1)
            body = _table(["step", "event", "version", "line", "operator"], list(_folded(entries)))
            tables.setdefault((file + which, *body), []).append(rank)
    blocks = [[*wrap(name_ranks(ranks) + title), *body] for (title, *body), ranks in tables.items()]
    if more := blocks[_HISTORIES_SHOWN:]:
        blocks[_HISTORIES_SHOWN:] = [[f"and {len(more):,} more; --rank shows fewer, and --format json all"]]
    return _page([*wrap(f"History of {history.name}"), *_notes(notes)], *blocks)


def _folded(entries: Sequence[Entry]) -> Iterator[list[str]]:
    """Leave out the steps in which nothing happens that has not been shown, except the last."""
    steps = [list(step) for _, step in groupby(entries, lambda entry: entry.step)]
    first: dict[object, int] = {}
    repeats, version = [], entries[0].version
    for index, step in enumerate(steps):
        pattern = tuple((entry.kind, entry.op, entry.at, entry.version - version) for entry in step)
        repeats.append(first.setdefault(pattern, index) < index < len(steps) - 1)
        version = step[-1].version
    for repeat, pairs in groupby(zip(repeats, steps, strict=True), lambda pair: pair[0]):
        run = [step for _, step in pairs]
        if repeat and len(run) > 1:
            yield [f"{run[0][0].step}-{run[-1][0].step}", "", "", "(as in steps above)", ""]
            continue
        rows = ((e.step, e.kind, e.version, _where(e.at), e.op) for step in run for e in step)
        for (number, kind, version, where, op), equal in groupby(rows):
            count = sum(1 for _ in equal)
            event = kind if count == 1 else f"{count:,} {kind}s"
            yield [str(number), event, str(version), where, "(saved there)" if kind == "read" else op or ""]


def _notes(notes: Iterable[str]) -> Iterator[str]:
    for note in notes:
        yield from (f"  {line}" for line in wrap(note, WIDTH - 2))


def _table(head: list[str], body: list[list[str]]) -> Iterator[str]:
    """Shorten the widest columns from the left, since a path or a name ends in what matters."""
    rows = [head, *([terminal_text(cell) for cell in row] for row in body)]
    widths = [max(map(cell_width, set(column))) for column in zip(*rows, strict=True)]
    for _ in range(sum(widths) + 2 * len(widths) - WIDTH):
        widths[widths.index(max(widths))] -= 1
    for row in rows:
        line = ""
        for title, cell, width in zip(head, row, widths, strict=True):
            cell = shorten_name(cell, width)
            padding = " " * (width - cell_width(cell))
            line += f"  {padding}{cell}" if title in _NUMBERS else f"  {cell}{padding}"
        yield line.rstrip()


def _where(line: Line) -> str:
    return (
        "unknown" if line.file is None else file_and_line(Frame(line.file, line.line or 0, "", "", "library"))
    )


def _module(name: str | None) -> str:
    return "(outside modules)" if name is None else name or "(the model itself)"


def _size(size: float) -> str:
    if size < 1024:
        return f"{size} B"
    power = min(5, (int(size).bit_length() - 1) // 10)
    return f"{size / 1024**power:.1f} {' KMGTP'[power]}iB"


def _page(*blocks: list[str]) -> str:
    return "\n\n".join("\n".join(block) for block in blocks) + "\n"
