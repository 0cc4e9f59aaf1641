"""The run in which backward gets the values that were saved, and runs that are compared with it."""

import math
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from dataclasses import dataclass, field, replace
from itertools import compress
from typing import NamedTuple

from torch_vprof.analysis.findings.finding import Finding
from torch_vprof.analysis.fix_result import Harm, Verdict
from torch_vprof.analysis.job.job import Job
from torch_vprof.recording.trial.protocol import Mode, Pass
from torch_vprof.verifying import comparing
from torch_vprof.verifying.comparing import distance, ratio, relative_errors
from torch_vprof.verifying.confining import CannotVerify
from torch_vprof.verifying.files import Edited
from torch_vprof.verifying.running import Command, Process, Run, Step

# Takes what a run is for, and gives a function that takes the number of its passes so far.
Progress = Callable[[str], AbstractContextManager[Callable[[int], None]]]

_ROUNDING = 1e-5
_NOISE_MARGIN = 4
_MOST_NOISE = 0.01
_MOST_TOLERANCE = _NOISE_MARGIN * _MOST_NOISE
# After the latest new finding, the first run goes on a little: to meet others, and to see what an edit
# does to later steps.
_LEAST_PASSES_AFTER, _MOST_PASSES_AFTER, _SECONDS_AFTER = 2, 100, 5.0
_PASSES_KEPT_BEFORE = 100
_WORST_SHOWN = 3
_CONFINED = " If it failed because its writes were confined, see --allow-writes."
# These leave the gradient of every pass that completes as it should be.
_HARMLESS_KINDS = ("freed_graph", "forbidden_write", "inference_tensor", "nan")


def affecting_gradients(job: Job | None) -> list[Finding]:
    """That a finding is suppressed does not make the gradient right."""
    findings = (*job.findings, *job.suppressed) if job else ()
    return [finding for finding in findings if finding.kind not in _HARMLESS_KINDS]


def unrepaired(job: Job | None) -> list[Finding]:
    return [finding for finding in affecting_gradients(job) if not finding.repaired]


def _has(kind: str, job: Job | None) -> bool:
    return job is not None and any(finding.kind == kind for finding in (*job.findings, *job.suppressed))


@dataclass
class Reference:
    job: Job
    status: int | None  # None where the run was stopped
    counts: dict[Process, int]
    passes: dict[Step, Pass]
    mode: Mode
    noise: dict[Step, float] | None = None  # between two runs, once that is measured
    state_noise: dict[str, float] = field(default_factory=dict)
    repeats: bool = False  # another run has given the same
    has_parted: bool = False  # from that run, and the steps from there on are left out

    @property
    def steps(self) -> int:
        return max(self.counts.values(), default=0)

    def covers(self, finding: Finding) -> bool:
        """Some gradient is known from the finding's step or later."""
        return any(
            index >= finding.first_step and (noted.allowed or comparing.has_gradient(noted))
            for (_, index), noted in self.passes.items()
        )

    def tolerance(self, step: Step) -> float:
        return max(_ROUNDING, _NOISE_MARGIN * (self.noise or {}).get(step, 0.0))

    def is_outdone(self, job: Job | None) -> bool:
        """Tell whether a run has findings that the reference got past only by its mode."""
        kinds = ["forbidden_write"] * self.mode.lenient + ["freed_graph"] * self.mode.retains
        return bool(self.mode.plain and unrepaired(job)) or any(_has(kind, job) for kind in kinds)


class Trial(NamedTuple):
    job: Job | None
    distances: dict[Step, float]
    state: dict[Step, dict[str, float]]  # the relative error of each tensor that the program holds
    ending: tuple[int | None, dict[Process, int]]  # as `status` and `counts` of a reference


class Runs:
    """Makes the first run when it is built."""

    def __init__(self, command: Command, progress: Progress, steps: int | None) -> None:
        self.count = 0
        self._command = command
        self._progress = progress
        self._steps = steps
        self.first = self.reference = self._explore("finding the faults, with repair", Mode())

    def improve_reference(self) -> None:
        """Get past what repair has not. Where that fails, the first run still serves for what it repaired."""
        first, job = self.first, self.first.job
        is_cut_short = _has("freed_graph", job) and not all(map(first.covers, affecting_gradients(job)))
        mode = Mode(bool(unrepaired(job) or job.unchecked), _has("forbidden_write", job), is_cut_short)
        if not any(mode):
            return
        ways = "every save cloned and no checkpoints", "refused writes let through", "graphs retained"
        with suppress(CannotVerify):  # as when it needs more memory than there is
            other = self._explore(f"a reference, with {', '.join(compress(ways, mode))}", mode)
            other = _up_to_refusal(other) if mode.lenient else other
            if sum(map(other.covers, job.findings)) >= max(1, sum(map(first.covers, job.findings))):
                self.reference = other

    def _explore(self, purpose: str, mode: Mode) -> Reference:
        passes: dict[Step, Pass] = {}
        known: set[object] = set()
        # A later run may have no findings to go by, so it goes on from where the first met its last.
        latest = (self.first.steps if self.first.status is not None else 0) if any(mode) else None
        limit = self._steps or (self.first.steps if any(mode) and self.first.status is None else None)
        since = time.monotonic()

        def is_done(process: Process) -> bool:
            return limit is not None and run.counts[process] >= limit

        with self._run(purpose, {}, mode) as run:
            for step, noted in run.passes(is_done):
                passes[step] = noted
                count = max(run.counts.values())
                # Findings are read with a delay, and the passes of one that is yet unread must stay.
                forgets = latest is None and len(passes) >= 2 * _PASSES_KEPT_BEFORE * len(run.counts)
                if new := {finding.key for finding in run.findings(fresh=forgets)} - known:
                    known |= new
                    latest = max(count, latest or 0)
                if latest is None:
                    passes = _latest(passes, run.counts) if forgets else passes
                elif new or count <= latest:
                    since = time.monotonic()
                elif limit is None and count >= latest + _LEAST_PASSES_AFTER:
                    is_late = time.monotonic() - since > _SECONDS_AFTER
                    limit = count if is_late or count >= latest + _MOST_PASSES_AFTER else None
            job = run.job(fresh=True) or (self.first.job if any(mode) else None)
            if job is None or not (any(mode) or job.findings or (passes and not run.status)):
                problem = f"exited with status {run.status}" if run.status else "recorded no backward pass"
                output = f" Its output ends:\n{run.output()}" if run.output() else ""
                hint = _CONFINED * bool(run.status and self._command.supervision.is_confined)
                raise CannotVerify(f"the command {problem}, and has no finding to fix.{hint}{output}")
            return Reference(job, run.status, dict(run.counts), passes, mode)

    def measure_noise(self) -> None:
        """Repeat the reference. Steps from the first on which the two runs part ways no longer count."""
        reference = self.reference
        again = self.trial("the reference again, to see how much two runs differ", {}, reference.mode)
        reference.noise, largest = {}, 0.0
        for step in sorted(reference.passes, key=lambda step: step[1]):
            largest = reference.noise[step] = max(largest, again.distances.get(step, math.inf))
            if largest > _MOST_NOISE:
                reference.status, reference.has_parted = None, True
                reference.counts = {each: min(count, step[1]) for each, count in reference.counts.items()}
                reference.passes = {key: noted for key, noted in reference.passes.items() if key[1] < step[1]}
                break
        reference.state_noise = self._state_errors(again)

    def trial(
        self, purpose: str, edited: Edited, mode: Mode, has_failed: Callable[[Run], bool] | None = None
    ) -> Trial:
        """Run with repair, so that the findings which are left do not hide whether the edits are right."""
        reference = self.reference
        distances: dict[Step, float] = {}
        state: dict[Step, dict[str, float]] = {}
        lost = False

        def is_done(process: Process) -> bool:
            return lost or (reference.status is None and self._has_reached(run, process))

        with self._run(purpose, edited, mode) as run:
            for step, noted in run.passes(is_done):
                if step in reference.passes:
                    distances[step] = distance(reference.passes[step], noted)
                    state[step] = comparing.state_errors(reference.passes[step], noted)
                lost |= reference.status is not None and step[1] >= reference.counts.get(step[0], 0)
                if has_failed and not lost:
                    is_far = distances.get(step, 0.0) > _MOST_TOLERANCE
                    lost = has_failed(run) or (is_far and not reference.is_outdone(run.job(fresh=True)))
            return Trial(run.job(fresh=True), distances, state, (run.status, run.counts))

    def judge(self, purpose: str, edited: Edited, trial: Trial) -> Verdict:
        """Compare like with like. What another finding does to a run is no fault of the edits.

        So where the reference needed a mode, the edited program may get it too. That also evens out what a
        checkpoint does by running its function twice, as to batch norm's statistics.
        """
        reference = self.reference
        verdict = None if reference.is_outdone(trial.job) else self._verdict(trial)
        if verdict is None or (reference.mode.plain and verdict.problem and verdict.tensors):
            verdict = self._verdict(self.trial(f"{purpose}, as the reference ran", edited, reference.mode))
        return verdict

    def _verdict(self, trial: Trial) -> Verdict:
        reference = self.reference
        far = [s for s, d in trial.distances.items() if s in reference.passes and d > reference.tolerance(s)]
        largest = max((trial.distances.get(step, 0.0) for step in reference.passes), default=0.0)
        # An optimizer such as Adam blows up rounding in a gradient that is 0 in theory.
        limit = _MOST_TOLERANCE if largest else _ROUNDING
        errors = self._state_errors(trial)
        steady = [name for name in errors if reference.state_noise.get(name, 0) <= limit / _NOISE_MARGIN]
        changed = [name for name in steady if errors[name] > limit]
        if (far or changed) and reference.noise is None:
            self.measure_noise()
            return self._verdict(trial)
        if far:
            return Verdict(f"changed a loss or a gradient at step {min(step[1] for step in far)}")
        ends_alike = reference.status is None or trial.ending == (reference.status, reference.counts)
        if not (ends_alike and trial.distances.keys() >= reference.passes.keys()):
            return Verdict("made the command fail, or end at another step")
        reference.repeats = True
        problem = f"changed `{min(changed, key=len)}`" if changed else ""
        largest = max([largest, *(errors[name] for name in steady)])
        return Verdict(problem, largest, len(steady), len(errors) - len(steady))

    def _state_errors(self, trial: Trial) -> dict[str, float]:
        errors = (item for step in self.reference.passes for item in trial.state.get(step, {}).items())
        return dict(sorted(errors, key=lambda item: item[1]))  # the largest of each name stays

    def _has_reached(self, run: Run, process: Process) -> bool:
        counts = self.reference.counts
        # A process that has yet to start its first pass may come after this one, or beside it.
        return run.counts[process] >= counts.get(process, 0) and (
            counts.keys() <= run.counts.keys()
            or run.counts[process] > counts.get(process, 0) + _MOST_PASSES_AFTER
        )

    def harm(self) -> tuple[Harm | None, int]:
        """The first wrong step, and how many were compared. Later ones start from other weights."""
        reference, findings = self.reference, self.first.job.findings
        raising = [f for f in (*findings, *self.first.job.suppressed) if f.raised or f.kind == "conflict"]
        shares = [(share.first_step, share.rank) for finding in raising for share in finding.shares]
        harms = [Harm(*min(shares), None)] if shares else []
        if all(f in raising or (harms and f.first_step >= harms[0].step) for f in findings):
            return min(harms, default=None), 0
        if unrepaired(reference.job):  # the reference is wrong too
            return min(harms, default=None), 0
        if reference.noise is None and not reference.repeats and any(map(reference.covers, findings)):
            self.measure_noise()  # or chance would pass for harm
        if not any(map(reference.covers, findings)):
            return min(harms, default=None), 0
        compared = set()

        def is_done(process: Process) -> bool:
            return self._has_reached(run, process) or any(run.counts[process] > harm.step for harm in harms)

        with self._run("the command as it is, to see how wrong it goes", {}, Mode(), repair=False) as run:
            for step, noted in run.passes(is_done):
                expected = reference.passes.get(step)
                if expected and expected.gradients and noted.gradients:
                    compared.add(step[1])
                    if distance(expected, noted) > reference.tolerance(step):
                        harms.append(_harm(step, expected, noted))
        first = min(harms, key=lambda harm: (harm.step, -(harm.relative or math.inf)), default=None)
        return first, len(compared)

    @contextmanager
    def _run(self, purpose: str, edited: Edited, mode: Mode, repair: bool = True) -> Iterator[Run]:
        self.count += 1
        with (
            self._progress(f"run {self.count}: {purpose}") as show,
            Run(self._command, edited, repair, mode, show).started() as run,
        ):
            yield run


def _up_to_refusal(run: Reference) -> Reference:
    """A program with a refused write has no gradient, but it does have a first loss after that write."""
    passes: dict[Step, Pass] = {}
    lines: dict[Process, int] = {}
    for (process, index), noted in run.passes.items():
        if not noted.allowed:
            passes[process, index] = noted
        elif process not in lines:
            lines[process] = noted.allowed
            passes[process, index] = noted._replace(gradients=())
        elif noted.allowed == lines[process]:
            # The weights are wrong by now. An edit must still get this far, but no further, where another
            # write is refused and nothing could be compared.
            passes[process, index] = noted._replace(losses=(), gradients=(), state=())
    counts = {process: index + 1 for process, index in passes}
    return replace(
        run, status=0 if run.status == 0 and counts == run.counts else None, counts=counts, passes=passes
    )


def _latest(passes: dict[Step, Pass], counts: dict[Process, int]) -> dict[Step, Pass]:
    return {step: noted for step, noted in passes.items() if step[1] >= counts[step[0]] - _PASSES_KEPT_BEFORE}


def _harm(step: Step, expected: Pass, noted: Pass) -> Harm:
    parts = comparing.differences(expected.gradients, noted.gradients)
    ranked = sorted(zip(relative_errors(parts), parts, strict=True), reverse=True)
    worst = tuple(
        (part.name or f"a tensor of shape {list(part.shape)}", ratio(part.error, part.norm))
        for error, part in ranked[:_WORST_SHOWN]
        if error > _ROUNDING
    )
    # An input or a constant that requires grad is not trained, and its gradient would water the error down.
    named = [part for part in parts if part.name]
    parts = named if any(error > _ROUNDING for error in relative_errors(named)) else parts
    error, norm = math.hypot(*(part.error for part in parts)), math.hypot(*(part.norm for part in parts))
    return Harm(step[1], step[0][0], ratio(error, norm), tuple(sorted(worst, key=lambda each: -each[1])))
