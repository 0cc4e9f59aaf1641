"""Read a case, and compare a report with what it expects. oracles/cases/README.md has the format."""

import ast

import torch

from support.tags import assert_sound, tags_at

TORCH = tuple(int(part) for part in torch.__version__.split(".")[:2])


def expectation(case):
    body = ast.parse(case.read_text()).body
    assignments = (node for node in body if isinstance(node, ast.Assign))
    return next(
        ast.literal_eval(node.value) for node in assignments if getattr(node.targets[0], "id", "") == "EXPECT"
    )


def suits_this_torch(expect):
    return expect.get("min_torch", TORCH) <= TORCH <= expect.get("max_torch", TORCH)


def check_traces(report, expect):
    assert any(rank["events"] for rank in report["ranks"]), "nothing was recorded"
    if "copies" in expect:
        assert max(rank["copies"] for rank in report["ranks"]) <= expect["copies"]
    if "blind_spots" in expect:
        assert sorted(spot["reason"] for spot in report["blind_spots"]) == expect["blind_spots"]
    assert_sound(report)


def check_findings(findings, expect, case):
    """Each wanted finding is at exactly one pair of the case's lines, and no other pair has a finding."""
    by_lines = {}
    for finding in findings:
        lines = (_innermost_line(finding[side], case) for side in ("saved", "write"))
        by_lines.setdefault((finding["kind"], *lines), []).append(finding)
    unwanted = set(by_lines)
    for wanted in expect["findings"]:
        fitting = [key for key, found in by_lines.items() if _fits(found[0], wanted, case)]
        assert len(fitting) == 1, f"{wanted} fits {fitting} among {list(by_lines)}"
        unwanted.discard(fitting[0])
        _check_details(by_lines[fitting[0]], wanted, list(range(expect["ranks"])))
    assert not unwanted, f"false findings (kind, saved, write): {unwanted}"


def _innermost_line(side, case):
    return next((frame["line"] for frame in reversed(side["stack"]) if frame["file"] == str(case)), None)


def _fits(finding, wanted, case):
    return finding["kind"] == wanted["kind"] and all(
        wanted[side] == "*" or set(wanted[side].split("|")) & set(tags_at(finding[side], case) or ())
        for side in ("saved", "write")
    )


def _check_details(found, wanted, ranks):
    assert sorted({rank for each in found for rank in each["ranks"]}) == wanted.get("on_ranks", ranks)
    if "cause" in wanted:
        assert wanted["cause"] in {each["cause"] for each in found}
    names = {
        "tensor": [tensor["name"] for each in found for tensor in each["tensors"]],
        "saved_module": [name for each in found for name in each["saved"]["modules"]],
        "write_module": [name for each in found for name in each["write"]["modules"]],
    }
    for field in names.keys() & wanted.keys():
        assert any(f".{name}".endswith(f".{wanted[field]}") for name in names[field]), names[field]
    values = found[0]["values"]
    if "values" in wanted:
        assert values["state"] in wanted["values"].split("|")
    if "largest" in wanted:
        assert values["largest"] is not None and values["largest"] >= wanted["largest"]
    if "effect" in wanted:
        assert abs(found[0]["effect"] / wanted["effect"] - 1) < 0.02
    assert all(0 < len(each["advice"].split()) <= 60 for each in found)
