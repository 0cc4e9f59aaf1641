"""The examples, run as their docstrings say."""

import linecache

import pytest

from support.following import with_edits
from support.processes import ROOT, analyze_json, torchrun, vprof

EXAMPLES = ROOT / "examples"


def diagnose(folder, *command):
    result = vprof(folder, "run", "-o", "traces", *command, env={"HF_HUB_OFFLINE": "1"})
    report = analyze_json(folder, "traces")
    (finding,) = report["findings"]
    return result, report, finding


def innermost_source(side):
    return linecache.getline(side["stack"][-1]["file"], side["stack"][-1]["line"]).strip()


def test_gpt2(tmp_path):
    pytest.importorskip("transformers")
    result, report, finding = diagnose(tmp_path, *torchrun(2), EXAMPLES / "gpt2_ddp.py", "--tiny")
    assert result.returncode == 1
    assert (finding["ranks"], finding["first_step"], report["first_failed_rank"]) == ([1], 3, 1)
    assert finding["saved"]["modules"] == ["pool"] and "sigmoid" in innermost_source(finding["saved"])
    assert innermost_source(finding["write"]) == "weights.masked_fill_(padding.unsqueeze(-1), 0)"
    followed = with_edits((EXAMPLES / "gpt2_ddp.py").read_text(), [finding])
    line = "            weights = weights.masked_fill(padding.unsqueeze(-1), 0)\n"
    assert line in followed


def test_hugging_face_trainer(tmp_path):
    pytest.importorskip("transformers")
    pytest.importorskip("accelerate")
    result, _, finding = diagnose(tmp_path, EXAMPLES / "hf_trainer.py")
    assert (result.returncode, finding["kind"], finding["count"]) == (0, "silent", 4)
    assert "softmax" in innermost_source(finding["saved"]) and "mul_(100)" in innermost_source(
        finding["write"]
    )


def test_lightning(tmp_path):
    pytest.importorskip("lightning")
    result, report, finding = diagnose(tmp_path, EXAMPLES / "lightning_ddp.py")
    assert result.returncode != 0
    # The first rank to fail may end the other before that one has failed too.
    assert [rank["rank"] for rank in report["ranks"]] == [0, 1] and finding["ranks"]
    assert finding["saved"]["modules"] == [f"blocks.{index}.norm" for index in range(3)]
    assert (finding["cause"], innermost_source(finding["write"])) == (
        "inplace_operator",
        "x += self.mix(self.norm(x))",
    )
