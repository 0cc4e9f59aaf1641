"""Find edits that remove findings and change nothing else.

Each accepted edit makes a new version of the program, whose own run gives the findings that are left. So
edits never overlap, and one that removes several findings is made once.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

from torch_vprof.analysis.findings.finding import Finding
from torch_vprof.analysis.findings.locations import Location
from torch_vprof.analysis.fix_result import Applied, FixResult, Patch, Verdict
from torch_vprof.analysis.fixes.edits import Source
from torch_vprof.analysis.job.job import Job
from torch_vprof.recording.trial.protocol import Mode
from torch_vprof.reports.prose.kinds import kind_of
from torch_vprof.trace.model import Frame
from torch_vprof.verifying.files import Edited, Files
from torch_vprof.verifying.reference import Progress, Runs, affecting_gradients, unrepaired
from torch_vprof.verifying.running import Command

Place = tuple[str, int]
Key = tuple[str, tuple[Place, ...], tuple[Place, ...]]  # a kind, and the lines of the save and of the write
MayEdit = Callable[[Finding, Frame], bool]

_NO_GRADIENT = "No backward pass leaves a gradient at its step or later, so there is none to compare with."
_NOT_REPEATABLE = "Two runs of the command differ by themselves. Seed every generator that it uses."
_NO_REFERENCE = "Neither repair nor a clone of every save undoes it, so there is no run to compare with."
_UNSAFE = "Only an unsafe patch passed. `--unsafe-fixes` takes it."


class _Version(NamedTuple):
    edited: Edited
    applied: tuple[Applied, ...]
    findings: dict[Key, Finding]  # by their places before any edit
    verdict: Verdict = Verdict()
    left: int = 0


def find_patches(command: Command, progress: Progress, steps: int | None, takes_unsafe: bool) -> FixResult:
    files = Files(command)
    runs = Runs(command, progress, steps)
    result = FixResult(runs.first.job, runs.first.status, runs.first.steps)
    if not result.job.findings:
        return result
    files.survey(side.own for f in result.job.findings for side in (f.saved, f.example.read) if side.own)
    runs.improve_reference()
    result = _Search(runs, files).patches(result, takes_unsafe)
    harm, harmless_steps = runs.harm()
    reference = runs.reference
    result = replace(result, harm=harm, harmless_steps=harmless_steps, steps=reference.steps or result.steps)
    return replace(result, status=reference.status, runs=runs.count, losses_only=reference.mode.lenient)


class _Search:
    def __init__(self, runs: Runs, files: Files) -> None:
        self._runs = runs
        self._files = files
        self._failed: dict[frozenset[tuple[str, bytes]], str] = {}  # what each version did wrong
        self._tried: dict[Key, dict[object, str]] = {}  # the same for each finding that has edits

    def patches(self, result: FixResult, takes_unsafe: bool) -> FixResult:
        start = _Version({}, (), self._by_key(result.job.findings, {}))
        is_installed = self._files.is_installed

        def lies_in_library(finding: Finding) -> bool:
            return all(side.frame and is_installed(side.frame) for side in (finding.saved, finding.write))

        safe = self._improve(start, lambda finding, frame: not is_installed(frame), unsafe=False)
        risky = self._improve(safe, lambda finding, frame: not is_installed(frame), unsafe=True)
        own = risky if takes_unsafe else safe
        # Even where the user's own edits make do, the fault is the library's, and its makers need a patch.
        upstream = self._improve(
            start, lambda f, frame: is_installed(frame) and lies_in_library(f), unsafe=True
        )
        if any(key in upstream.findings for key in risky.findings):
            base = upstream if upstream.applied and not own.applied else own
            both = self._improve(base, lambda finding, frame: is_installed(frame), unsafe=True)
            upstream = upstream if both is base else both
        is_taken = takes_unsafe or not any(each.remedy.risk for each in upstream.applied)
        remaining = []
        for key, finding in own.findings.items():
            in_upstream = key not in upstream.findings and key in start.findings
            if not (in_upstream and is_taken):
                why = _UNSAFE if in_upstream or key not in risky.findings else self._why(key, finding)
                remaining.append((start.findings.get(key, finding), why))
        return replace(
            result,
            patch=self._patch(own, start, of_library=False),
            unsafe=self._patch(risky, own, of_library=False),
            upstream=self._patch(upstream, start, of_library=True),
            remaining=tuple(remaining),
        )

    def _why(self, key: Key, finding: Finding) -> str:
        reference, problems = self._runs.reference, [*self._tried.get(key, {}).values()]
        if reference.has_parted and not reference.covers(finding):
            return _NOT_REPEATABLE
        if problems and key in self._by_key(unrepaired(reference.job), {}):
            return _NO_REFERENCE
        if key in self._tried:
            tried = f"Of {len(problems)} edits, none passed. The first" if problems[1:] else "The one edit"
            return f"{tried} {problems[0]}." if problems else _NO_GRADIENT
        for frame in filter(None, (finding.saved.frame, finding.write.frame)):
            if reason := self._files.unreadable.get(self._files.path(frame)):
                return f"{frame.file} cannot be edited: {reason}."
        return "No edit is known that keeps what the program computes."

    def _patch(self, version: _Version, base: _Version, of_library: bool) -> Patch | None:
        changes = self._files.changes(version.edited, base.edited)
        changes = [each for each in changes if bool(each.in_package) == of_library]
        applied = [a for a in version.applied[len(base.applied) :] if a.place[0] in {c.path for c in changes}]
        applied.sort(key=lambda each: each.place)
        return Patch(tuple(applied), tuple(changes), version.verdict, version.left) if changes else None

    def _improve(self, start: _Version, may_edit: MayEdit, unsafe: bool) -> _Version:
        version = start
        hopeless: set[Key] = set()
        while better := next(self._better(version, may_edit, unsafe, hopeless, version is start), None):
            version = better
        return version

    def _better(
        self, version: _Version, may_edit: MayEdit, unsafe: bool, hopeless: set[Key], at_once: bool
    ) -> Iterator[_Version]:
        keys = [key for key in version.findings if key not in hopeless]
        options = {key: each for key in keys if (each := self._options(version, key, may_edit, unsafe))}
        # Usually the first choice is right for each finding, and then one run verifies them all.
        firsts = list({each[0].remedy.edits: each[0] for each in options.values()}.values())
        if at_once and len(firsts) > 1:
            yield from self._attempt(version, firsts, {*options})
        for key, each in options.items():
            for option in each:
                yield from self._attempt(version, [option], {key})
            hopeless.add(key)

    def _options(self, version: _Version, key: Key, may_edit: MayEdit, unsafe: bool) -> list[Applied]:
        """In the order of the advice, except that a safe edit goes before one that may merely pass."""
        finding = version.findings[key]

        def read(frame: Frame) -> Source | None:
            return self._files.read(frame, version.edited) if may_edit(finding, frame) else None

        remedies = list(kind_of(finding.example).remedies(finding, read))
        advised, options = remedies[0], []
        usable = (each for each in remedies if each.edits and (unsafe or not each.risk))
        for remedy in sorted(usable, key=lambda each: bool(each.risk)):
            # The first line that changes, apart from an import.
            edit = next(each for each in remedy.edits if not each.replacement.startswith("import "))
            place = self._files.original_place(edit.file, edit.start[0], version.edited)
            is_passed_over = advised.edits and advised.risk and not remedy.risk
            options.append(Applied(place, remedy, advised if is_passed_over else None))
        if options:
            self._tried.setdefault(key, {})
        return options

    def _attempt(self, version: _Version, options: list[Applied], targets: set[Key]) -> Iterator[_Version]:
        """Give the new version if it is rid of the targets, and otherwise does what the reference does."""
        edits = tuple(edit for option in options for edit in option.remedy.edits)
        edited = self._files.with_edits(version.edited, edits)
        content = frozenset(edited.items()) if edited else frozenset()
        if edited is None:
            self._failed[content] = "gave no valid Python"
        elif content not in self._failed and self._covers(version, targets):
            job, verdict = self._try(version, edited, options, targets)
            if job and not verdict.problem and self._covers(version, targets):
                findings, left = self._by_key(job.findings, edited), len(affecting_gradients(job))
                yield _Version(edited, (*version.applied, *options), findings, verdict, left)
                return
            self._failed[content] = verdict.problem
        if len(options) == 1 and content in self._failed:
            for key in targets:
                self._tried[key][options[0].remedy.action, options[0].place] = self._failed[content]

    def _covers(self, version: _Version, targets: set[Key]) -> bool:
        """This can change with each trial, which may show that runs differ by themselves."""
        return all(self._runs.reference.covers(version.findings[key]) for key in targets)

    def _try(
        self, version: _Version, edited: Edited, options: list[Applied], targets: set[Key]
    ) -> tuple[Job | None, Verdict]:
        def is_rid(findings: tuple[Finding, ...]) -> bool:
            found = self._by_key(findings, edited)
            # An error hides the findings behind it. Any other new one is the old one in a new place.
            hid_some = any(version.findings[key].raised for key in targets)
            new, saves = found.keys() - version.findings.keys(), {key[1] for key in targets}
            new = {key for key in new if key[0] != "forbidden_write" or not hid_some}  # one split, two writes
            return not targets & found.keys() and all(hid_some and key[1] not in saves for key in new)

        file, line = options[0].place
        what = f"{len(options)} edits" if options[1:] else f"an edit at {file.rpartition('/')[2]}:{line}"
        trial = self._runs.trial(f"trying {what}", edited, Mode(), lambda run: not is_rid(run.findings()))
        if trial.job is None or not is_rid(trial.job.findings):
            return None, Verdict(
                "left the finding, or made another" if trial.job else "made the command fail"
            )
        return trial.job, self._runs.judge(f"trying {what}", edited, trial)

    def _by_key(self, findings: Sequence[Finding], edited: Edited) -> dict[Key, Finding]:
        def place(location: Location) -> tuple[Place, ...]:
            frames = filter(None, (location.shown, location.caller))
            return tuple(self._files.original_place(self._files.path(f), f.line, edited) for f in frames)

        return {(finding.kind, place(finding.saved), place(finding.write)): finding for finding in findings}
