"""The advice's edit is one value, which each report renders."""

import html
import re

from support.inprocess import gate, record_job
from torch_vprof.reports.data.findings_json import finding_to_dict
from torch_vprof.reports.html.html import render
from torch_vprof.reports.terminal import text


def masked():
    scores = gate()
    scores *= scores < 0.5
    scores.sum().backward()


def test_each_report_shows_the_same_edit(tmp_path):
    job = record_job(tmp_path, masked)
    old, new = "scores *= scores < 0.5", "scores = scores * (scores < 0.5)"
    line = masked.__code__.co_firstlineno + 2
    assert finding_to_dict(job.findings[0])["fix"]["edits"] == [
        {"file": __file__, "start": [line, 4], "end": [line, 4 + len(old)], "replacement": new}
    ]
    assert re.findall(r"(?m)^ +([-+] .*)", text.render(job, color=False)) == [f"- {old}", f"+ {new}"]
    page = render(job)
    assert f"<del>- {html.escape(old)}</del><ins>+ {html.escape(new)}</ins>" in page
    assert "Not verified" in page
