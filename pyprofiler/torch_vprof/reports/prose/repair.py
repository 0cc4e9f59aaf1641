"""Words for what `repair=True` did about a finding."""

from collections.abc import Sequence

from torch_vprof.analysis.findings.finding import Finding, Repairs
from torch_vprof.reports.prose.wording import plural

_UNREPAIRED = {
    "budget": "there was no memory for a copy",
    "unseen_write": "a write bypassed PyTorch, so no copy was made before it",
    "recomputation": "a checkpoint recomputed from values that could not be put back",
    "opaque_tensor": "the tensor is a wrapper or has no plain memory, so it cannot be copied",
    "displaced": "the tensor's memory was freed or replaced",
    "transfer_in_flight": "a collective was still filling the tensor when it was saved",
    "in_use": "backward wrote to the tensor, or something else may use its memory meanwhile",
    "unchecked": "the save had no sample, so a write that bypassed PyTorch could not be ruled out",
    "graph_capture": "a graph may have been under capture, which allows no copy",
    "saved_earlier": "the tensor was saved before repair was turned on",
    "not_reached": "backward stopped at another error first",
}
# Repair does not try these, so the recorder gives no reason of its own.
_KINDS = {
    "recompute_mismatch": _UNREPAIRED["recomputation"],
    "shared_gradient": "a gradient is no saved tensor",
}


def was_asked(finding: Finding) -> bool:
    return finding.repairs != Repairs()


def outcome(finding: Finding) -> str:
    """Empty without the option."""
    size = finding.repairs.largest_copy
    if finding.repaired:
        copy = f"from a copy of {_size(size)}" if size else "which needed no copy"
        return f"Repaired: backward got the saved values, {copy}."
    if not was_asked(finding):
        return ""
    reasons = [_reason(reason, finding) for reason in finding.repairs.unrepaired]
    verdict = "Not repaired" if size is None else "Not repaired every time"
    return f"{verdict}: {'; '.join(reasons) or 'repair was off at times'}."


def in_a_word(finding: Finding) -> str:
    """Empty without the option."""
    return "repaired" if finding.repaired else "not repaired" if was_asked(finding) else ""


def summary(findings: Sequence[Finding], suppressed: Sequence[Finding]) -> str:
    """Empty without the option. A suppressed finding spoils the gradient as any other does."""
    asked = [finding for finding in (*findings, *suppressed) if was_asked(finding)]
    left = [finding for finding in asked if not finding.repaired]
    if not left:
        return "every finding was repaired" if asked else ""
    hidden = sum(finding in suppressed for finding in left)
    text = f"{len(left):,} of {plural(len(asked), 'finding')} not repaired"
    text += f" ({hidden:,} suppressed)" if hidden else ""
    return text + (", so the gradient may be wrong" if any(finding.let_pass for finding in left) else "")


def _reason(reason: str, finding: Finding) -> str:
    if reason in _UNREPAIRED:
        return _UNREPAIRED[reason]
    if finding.example.evidence.stashed:
        return "the tensor was kept on `ctx` without `save_for_backward`"
    if finding.kind in ("conflict", "silent"):
        return "this kind of save cannot be replaced"
    return _KINDS.get(finding.kind, "only overwritten saves can be repaired")


def _size(size: int) -> str:
    for unit, shift in (("GiB", 30), ("MiB", 20), ("KiB", 10)):
        if size >> shift > 0:
            return f"{size / (1 << shift):.1f} {unit}"
    return plural(size, "byte")
