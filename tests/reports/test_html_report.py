"""The HTML report, in real Chromium."""

import re
import shutil
import socket
import sys
from collections import OrderedDict
from dataclasses import replace

import pytest
import torch

import torch_vprof
from support.inprocess import as_rank, gate, job_of, record_job, record_trace
from support.jobs import traces
from support.processes import script
from torch_vprof.analysis.job.load import load_job, only_rank
from torch_vprof.reports.html.html import render
from torch_vprof.reports.prose import kinds
from torch_vprof.trace.model import BlindSpot

sync_api = pytest.importorskip("playwright.sync_api")
CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser")
pytestmark = pytest.mark.skipif(CHROMIUM is None, reason="chromium is not on PATH")


@pytest.fixture(scope="module")
def browser():
    with sync_api.sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=CHROMIUM)
        yield browser
        browser.close()


@pytest.fixture
def show(browser, tmp_path):
    """Open a job's report. Afterwards, check that the page raised nothing and asked for no other file."""
    context = browser.new_context(offline=True, permissions=["clipboard-read"])
    path = tmp_path / "report.html"
    errors, requests = [], set()

    def show(job):
        path.write_text(render(job), encoding="utf-8")
        page = context.new_page()
        page.on("pageerror", lambda error: errors.append(error))
        page.on("request", lambda request: requests.add(request.url))
        page.goto(path.as_uri())
        return page

    yield show
    context.close()
    assert (errors, requests) == ([], {path.as_uri()})


def common():
    x = gate()
    x.add_(1)
    x.mul_(2)
    x.sum().backward()


def rare():
    x = gate()
    x.data.zero_()
    x.sum().backward()


@pytest.fixture
def large_job(tmp_path):
    """Rank 617 has a finding of its own, in place of the one that the others share."""
    usual, odd = (record_trace(tmp_path, program) for program in (common, rare))
    return job_of([as_rank(odd if rank == 617 else usual, rank, 1024) for rank in range(1024)])


def test_a_finding_has_both_lines_the_fix_and_the_tensors_life(show, tmp_path):
    page = show(record_job(tmp_path, common))
    saved, written = page.locator("mark").all_inner_texts()
    assert saved.endswith(".sigmoid()") and written == "x.add_(1)"
    assert page.locator(".fix code").first.inner_text() == "x = x.add(...)"
    stages = page.locator(".life b").all_inner_texts()
    assert stages[:3] == ["saved, version 0", "written, version 1", "written, version 2"]
    assert stages[3].startswith("read")


def test_one_odd_rank_in_1024_has_a_column(show, large_job):
    page = show(large_job)
    assert page.locator(".heat thead b").all_inner_texts() == ["rank 617", "0-616, 618-1023"]
    assert page.locator(".heat td").all_inner_texts() == ["1", "·", "·", "1"]
    for width in (1280, 400):
        page.set_viewport_size({"width": width, "height": 800})
        assert page.evaluate("document.documentElement.scrollWidth") <= width


def test_ranks_that_all_differ_still_fit_and_the_odd_one_leads(show, tmp_path):
    program = "from support.inprocess import gate\ngate().add_(1).sum().backward()\n"
    usual = [record_trace(tmp_path, script(tmp_path, program, f"{bit}.py")) for bit in range(6)]
    traces = []
    for rank in range(64):
        evidence = tuple(trace.evidence[0] for bit, trace in enumerate(usual) if rank >> bit & 1)
        traces.append(as_rank(usual[0], rank, 64, evidence=evidence))
    traces[41] = replace(traces[41], evidence=record_trace(tmp_path, rare).evidence)
    page = show(job_of(traces))
    assert page.locator(".heat thead button").count() == 16
    assert page.locator(".heat thead b").first.inner_text() == "rank 41"
    assert "49 ranks" in page.locator(".heat thead button").last.inner_text()


def test_everything_works_from_the_keyboard(show, large_job):
    page = show(large_job)
    kinds = page.locator("article:visible .kind")
    page.keyboard.press("Tab")
    page.keyboard.type("617")
    assert kinds.all_inner_texts() == ["1. silent"]
    page.keyboard.type(", 3-5")
    assert kinds.count() == 2
    for key in ("Tab", "Tab", "Enter"):  # the second column
        page.keyboard.press(key)
    assert kinds.all_inner_texts() == ["2. conflict"]
    for key in ("Tab", "Enter", "Tab", "Tab"):  # to its finding, and on to the first stack
        page.keyboard.press(key)
    assert page.locator(".stack:visible").count() == 0
    page.keyboard.press("Enter")
    assert "in common" in page.locator(".stack:visible").inner_text()


def test_light_and_dark(show, tmp_path):
    page = show(record_job(tmp_path, lambda: gate().sum().backward()))
    assert page.locator("h1").inner_text().startswith("No findings")
    brightness = "+getComputedStyle(document.body).backgroundColor.match(/\\d+/)[0]"
    assert page.evaluate(brightness) > 200
    page.emulate_media(color_scheme="dark")
    assert page.evaluate(brightness) < 50


def test_names_and_source_are_not_markup(show, tmp_path):
    markup = "</pre></script><img src=x onerror=alert(1)>"
    program = f"""
    import torch
    model = torch.nn.Sequential()
    model.add_module({markup!r}, torch.nn.Sigmoid())
    d = {{"<b>": model(torch.ones(2, requires_grad=True))}}
    d["<b>"] += 1  # {markup} \u202e
    d["<b>"].sum().backward()
    """
    page = show(record_job(tmp_path, script(tmp_path, program, '"><img src=y>.py')))
    assert page.locator("img").count() == 0
    assert markup in page.locator("h2").inner_text()
    assert f"{markup} \\u202e" in page.locator(".side.write pre").inner_text()
    assert markup in page.locator(".fix").inner_text()


def test_a_report_displays_itself_in_a_notebook(show, tmp_path):
    job = record_job(tmp_path, common)
    page = show(job)
    page.set_content(torch_vprof.analyze(job.traces[0].path)._repr_html_())
    report = page.frame_locator("iframe")
    report.locator(".heat a").click()
    report.get_by_label("Copy the fix").press("Enter")
    sync_api.expect(report.get_by_label("Copy the fix")).to_have_text("Copied")
    assert pasted(page) == kinds.advise(job.findings[0])
    report.get_by_label("Filter by rank").fill("0")
    assert report.get_by_role("status").inner_text() == "1 of 1 shown."


def pasted(page):
    return page.evaluate("navigator.clipboard.readText()")


@pytest.fixture
def holed_job(tmp_path):
    """Of 256 ranks, 3 is healthy, 4 idle, 5 stopped early and 117 lost. 200 has a finding of its own."""
    programs = (common, rare, lambda: gate().sum().backward(), gate)
    usual, odd, healthy, idle = (record_trace(tmp_path, program) for program in programs)
    special = {3: healthy, 4: idle, 5: replace(healthy, status="stopped"), 200: odd}
    ranks = [rank for rank in range(256) if rank != 117]
    return job_of([as_rank(special.get(rank, usual), rank, 256) for rank in ranks], missing_ranks=(117,))


def test_the_filter_gives_no_false_all_clear(show, holed_job):
    page = show(holed_job)
    for typed, shown, answer in [
        ("120-110", 2, "120-110 runs backwards. Type 110-120."),
        ("9999", 2, "The job has no rank 9999, only ranks 0-255."),
        ("9" * 400, 2, "Type ranks or ranges, as in 0-7, 12."),
        ("-1", 2, "Type ranks or ranges, as in 0-7, 12."),
        ("117", 0, "Unknown for rank 117, which left no trace."),
        ("rank 117", 0, "Unknown for rank 117, which left no trace."),
        ("Ranks 110 \u2013 120", 1, "1 of 2 shown. Unknown for rank 117, which left no trace."),
        ("200, 250-300", 2, "2 of 2 shown. The job has no ranks 256-300, only ranks 0-255."),
        ("3", 0, "No finding on rank 3."),
        ("4", 0, "Nothing was checked on rank 4."),
        ("5", 0, "The trace of rank 5 lacks part of the run."),
        ("", 2, ""),
    ]:
        page.get_by_label("Filter by rank").fill(typed)
        assert (page.locator("article:visible").count(), page.locator("#shown").inner_text()) == (
            shown,
            answer,
        )


def test_a_page_of_one_rank_does_not_clear_the_others(show, holed_job):
    page = show(only_rank(holed_job, 200))
    page.get_by_label("Filter by rank").fill("7")
    assert page.locator("#shown").inner_text() == "This page leaves out rank 7."


def test_a_page_of_one_rank_counts_all_that_share_its_finding(show, holed_job):
    page = show(only_rank(holed_job, 7))
    assert "on 251 of 256 ranks" in page.locator(".heat tbody th").inner_text()
    assert "251 of 256 ranks, among them rank 7, step 0, once" in page.locator("article").inner_text()


def test_the_highlight_leaves_an_underscore_visible(show, tmp_path):
    mark = show(record_job(tmp_path, common)).locator(".write mark")
    lines = "m => [getComputedStyle(m).borderBottomWidth, getComputedStyle(m).textDecorationLine]"
    assert mark.evaluate(lines) == ["0px", "none"]
    with_underscore = mark.screenshot()
    mark.evaluate("m => m.textContent = m.textContent.replace('_', ' ')")
    assert mark.screenshot() != with_underscore


def test_a_phone_shows_ranks_and_their_cells(show, holed_job):
    page = show(holed_job)
    page.set_viewport_size({"width": 390, "height": 800})
    assert page.evaluate("document.documentElement.scrollWidth") <= 390
    for index in range(4):
        head, cell = (page.locator(f".heat {part}").nth(index).bounding_box() for part in ("button", "td"))
        assert head["x"] + head["width"] <= 390 and abs(head["x"] - cell["x"]) < 3


@pytest.mark.parametrize("width", [1280, 390])
def test_columns_stay_under_the_pointer(show, holed_job, width):
    page = show(holed_job)
    page.set_viewport_size({"width": width, "height": 700})
    columns = page.locator(".heat button").all()
    page.evaluate("scrollTo(0, 100)")
    for column in columns * 2:
        column.scroll_into_view_if_needed()
        before = [each.bounding_box() for each in columns]
        column.click()
        assert [each.bounding_box() for each in columns] == [pytest.approx(box, abs=1) for box in before]


def test_back_returns_from_a_finding_to_the_overview(show, holed_job):
    page = show(holed_job)
    address = page.url
    page.locator(".heat a").last.click()
    sync_api.expect(page.locator("#finding-2")).to_be_in_viewport()
    page.go_back()
    assert page.url == address
    sync_api.expect(page.locator("h1")).to_be_in_viewport()
    sync_api.expect(page.locator(".heat a").last).to_be_focused()


def test_a_location_and_the_fix_are_copied_by_keyboard(show, tmp_path):
    job = record_job(tmp_path, common)
    page = show(job)
    copied = []
    for _ in range(8):
        page.keyboard.press("Tab")
        if page.locator(".copy:focus").count():
            page.keyboard.press("Enter")
            sync_api.expect(page.locator(".copy:focus")).to_have_text("Copied")
            copied.append(pasted(page))
    (finding,) = job.findings
    saved, written, fix = copied
    assert finding.saved.frame.file.endswith(saved.removesuffix(f":{finding.saved.frame.line}"))
    assert written.endswith(f"test_html_report.py:{finding.write.frame.line}")
    assert fix == kinds.advise(finding)


def facts(page):
    labels, texts = (page.locator(f"section.card {tag}").all_inner_texts() for tag in ("dt", "dd"))
    return list(zip(labels, texts, strict=True))


def test_each_rank_of_a_crash_has_one_fate(show):
    page = show(load_job(traces("crash").glob("*.bin")))
    assert page.locator("h1").inner_text() == "1 finding in 1 of 6 ranks, 4 steps; 2 ranks left no trace"
    assert page.locator(".heat button b").all_inner_texts() == ["rank 3", "rank 5", "0-1", "2, 4"]
    fates = ["failed first", "failed", "interrupted", "no trace"]
    assert page.locator(".heat button span:last-child").all_inner_texts() == fates
    assert page.locator(".heat td").all_inner_texts() == ["1", "·", "·", "?"]
    assert facts(page)[0] == ("failed", "rank 3 failed first, at step 3")


def test_a_rank_that_is_killed_after_it_failed_has_only_failed(show, tmp_path):
    faulty, quiet = (record_trace(tmp_path, program) for program in (common, rare))
    killed = [
        as_rank(trace, rank, 3, status="interrupted") for rank, trace in enumerate([faulty, faulty, quiet])
    ]
    page = show(job_of(killed, first_failed_rank=1))
    assert page.locator(".heat button span").all_inner_texts() == ["failed", "failed first", "interrupted"]
    said = [(label, re.match(r"ranks? [-\d, ]*\d", text)[0]) for label, text in facts(page)[:-2]]
    assert said == [("failed", "rank 1"), ("failed", "rank 0"), ("interrupted", "rank 2")]


def test_the_rare_finding_and_the_missing_rank_come_first(show, holed_job):
    page = show(holed_job)
    assert "2 findings in 252 of 256 ranks" in page.locator("h1").inner_text()
    assert facts(page)[0] == ("missing", "rank 117 left no trace")
    assert page.locator("dd").first.bounding_box()["y"] < page.locator(".heat").bounding_box()["y"]
    assert page.locator(".kind").all_inner_texts() == ["1. silent", "2. conflict"]
    assert page.locator(".heat thead b").last.inner_text().startswith("0-2, 6-116")
    rows = page.locator(".heat tbody th").all_inner_texts()
    for row, finding, ranks in zip(rows, reversed(holed_job.findings), (1, 251), strict=True):
        assert kinds.headline(finding) in row and f"on {ranks} of 256 ranks" in row


@pytest.mark.parametrize("program", [common, lambda: gate().sum().backward()])
def test_the_page_names_the_command_host_and_time(show, tmp_path, monkeypatch, program):
    monkeypatch.setattr(sys, "argv", ["<img src=x>.py"])
    ran = dict(facts(show(record_job(tmp_path, program))))["ran"]
    assert f"'<img src=x>.py' on {socket.gethostname()}" in ran
    assert re.search(r"started \d{4}-\d\d-\d\d \d\d:\d\d:\d\d UTC", ran)


class Doubles(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x * 2

    @staticmethod
    def backward(ctx, gradient):
        return gradient.mul_(2)


def shares_a_gradient():
    x = torch.ones(3, requires_grad=True)
    ((x.sin() + Doubles.apply(x)) * torch.ones(3)).sum().backward()


def test_the_timeline_ends_at_the_node_that_the_headline_names(show, tmp_path):
    page = show(record_job(tmp_path, shares_a_gradient))
    assert "that SinBackward0 had yet to use" in page.locator("h2").inner_text()
    assert page.locator(".life b").all_inner_texts() == ["shared", "written", "yet to be used"]
    assert "SinBackward0" in page.locator(".life li").last.inner_text()


def test_the_timeline_of_a_refused_write_has_no_write(show, recording, tmp_path):
    with pytest.raises(RuntimeError, match="leaf"), recording:
        torch.ones(3, requires_grad=True).add_(1)
    page = show(load_job([tmp_path / "trace.bin"]))
    assert page.locator(".life b").all_inner_texts() == ["made", "write refused"]
    assert "not seen" not in page.locator(".life").inner_text()


class KeepsOnContext(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, scale):
        ctx.scale = scale
        return x * scale

    @staticmethod
    def backward(ctx, gradient):
        return gradient * ctx.scale, None


def test_the_overview_says_which_findings_were_repaired(show, tmp_path):
    def program():
        common()
        scale = torch.ones(4, 3)
        loss = KeepsOnContext.apply(gate(), scale).sum()
        scale.add_(1)
        loss.backward()
        shares_a_gradient()

    job = record_job(tmp_path, program, repair=True)
    page = show(job)
    assert page.locator(".heat tbody b").all_inner_texts() == ["(repaired)", *["(not repaired)"] * 2]
    assert dict(facts(page))["repair"].startswith("2 of 3 findings not repaired")
    assert page.locator("article dd code").all_inner_texts() == ["ctx", "save_for_backward"]
    assert "`" not in page.locator("main").inner_text()


def healthy():
    gate().sum().backward()


@pytest.mark.parametrize("size", [6, 16, 200])
def test_one_faulty_rank_has_the_first_column(show, tmp_path, size):
    usual, odd = (record_trace(tmp_path, program) for program in (healthy, rare))
    page = show(job_of([as_rank(odd if rank == size - 1 else usual, rank, size) for rank in range(size)]))
    page.set_viewport_size({"width": 390, "height": 800})
    assert page.locator("h1").inner_text().startswith(f"1 finding in 1 of {size} ranks")
    assert page.locator(".heat thead b").all_inner_texts() == [f"rank {size - 1}", f"0-{size - 2}"]
    sync_api.expect(page.locator(".heat .shade-4")).to_be_in_viewport(ratio=1)


def test_the_filter_tells_why_a_rank_with_no_finding_may_not_be_sound(show, tmp_path):
    usual, odd = (record_trace(tmp_path, program) for program in (healthy, rare))
    blind = replace(usual, blind_spots=(BlindSpot("opaque_tensor", 1),))
    failed = replace(usual, identity=replace(usual.identity, error="OSError"))
    ranks = [odd, replace(usual, status="interrupted"), usual, blind, failed]
    job = job_of([as_rank(trace, rank, 5) for rank, trace in enumerate(ranks)])
    members = [replace(member, suppressed=job.findings * (member.rank == 2)) for member in job.members]
    page = show(replace(job, members=tuple(members)))
    for rank, answer in enumerate(["a kill or a crash", "suppressed", "blind spots", "An error ended"], 1):
        page.get_by_label("Filter by rank").fill(str(rank))
        doubt = page.locator("#shown").inner_text()
        assert answer in doubt and f"rank {rank}" in doubt and "No finding" not in doubt


def test_a_count_of_audited_steps_is_a_lower_bound(show, tmp_path):
    def program():
        for _ in range(20):
            rare()
            x = gate()
            x.detach().numpy()[:] = 3
            x.sum().backward()

    job = record_job(tmp_path, program)
    page = show(job)
    seen = job.findings[0].count
    assert seen < 20 and page.locator(".heat td").all_inner_texts() == [f"≥{seen}", "20"]
    assert f"at least {seen} times" in page.locator("#finding-1").inner_text()
    assert "at least" not in page.locator("#finding-2").inner_text()


def test_a_restart_that_succeeded_follows_the_failure(show):
    job = load_job(traces("restart").glob("*.bin"))
    failure, (label, restart) = facts(show(job))[:2]
    assert "failed first" in failure[1] and label == "restarts"
    assert "the last attempt ended with no error" in restart
    assert "no error" not in dict(facts(show(replace(job, members=job.members[:-1]))))["restarts"]


def test_a_tap_on_a_column_is_answered_in_sight(show, holed_job):
    page = show(holed_job)
    page.set_viewport_size({"width": 390, "height": 500})
    column = page.locator(".heat button", has_text="rank 117")
    column.evaluate("button => button.scrollIntoView({block: 'center'})")
    sync_api.expect(page.locator("h1")).not_to_be_in_viewport()
    column.click()
    sync_api.expect(page.get_by_role("status")).to_contain_text("left no trace")
    sync_api.expect(page.get_by_role("status")).to_be_in_viewport(ratio=1)


BROKEN_WORDS = """() => {
  const walker = document.createTreeWalker(document.querySelector("main"), NodeFilter.SHOW_TEXT), broken = [];
  while (walker.nextNode()) {
    for (const word of walker.currentNode.data.matchAll(/[a-z]+/gi)) {
      const range = new Range();
      range.setStart(walker.currentNode, word.index);
      range.setEnd(walker.currentNode, word.index + word[0].length);
      if (range.getClientRects().length > 1) broken.push(word[0]);
    }
  }
  return broken;
}"""


@pytest.mark.parametrize("width", [320, 390, 800])
def test_no_name_breaks_within_a_word(show, tmp_path, width):
    model = torch.nn.Sigmoid()
    for name in ["activation", "feed_forward_network", "transformer_blocks", "language_model"] * 2:
        model = torch.nn.Sequential(OrderedDict({name: model}))
    trace = record_trace(tmp_path, lambda: model(gate()).add_(1).sum().backward())
    page = show(job_of([as_rank(trace, 0, 4), as_rank(trace, 1, 4, evidence=(), status="interrupted")]))
    page.set_viewport_size({"width": width, "height": 800})
    assert page.evaluate(BROKEN_WORDS) == []
