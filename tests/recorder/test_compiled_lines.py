"""Findings name the lines that a compiled graph was made from."""

import contextlib
import uuid

import pytest
import torch
from torch import nn
from torch._dynamo.utils import counters as dynamo_counters
from torch._functorch import config as aot_config
from torch.utils.checkpoint import checkpoint

import torch_vprof
from support.inprocess import assert_unchanged, train
from support.tags import only_finding, pairs, results, tags_at
from torch_vprof import torch_facts
from torch_vprof.trace.reader import read_trace

BACKENDS = ["aot_eager", "inductor"]
# Before 2.8, a graph from AOTAutograd's cache has no listing, so the compiled call stands for its saves.
CACHE_LOSES_LINES = torch.__version__ < "2.8" and aot_config.enable_autograd_cache


@pytest.fixture(autouse=True)
def cold_cache():
    """The tag makes each graph new to torch's caches, and leaves Inductor its compiled kernels."""
    torch.compiler.reset()
    with torch.compiler.config.patch(cache_key_tag=uuid.uuid4().hex):
        yield


@contextlib.contextmanager
def raising(recording):
    with pytest.raises(RuntimeError, match="modified by an inplace operation"), recording:
        yield


def leaf(*shape):
    return torch.randn(*shape, requires_grad=True)


def blind_spots(recording):
    """The source line of each place where a compiled graph went unchecked."""
    trace = read_trace(results(recording)["ranks"][0]["path"])
    spots = [each for each in trace.blind_spots if each.reason == "compiled_graph"]
    return [next(f.source[0] for f in reversed(each.stack) if f.file == __file__).strip() for each in spots]


def project(x, matrix):
    return x @ matrix  # [helper]


def two_products(x, first, second):
    hidden = x @ first  # [first]
    return project(hidden, second)


def refresh(first, second):
    second.mul_(2)  # [scale]
    first[0] = 1  # [store]


@pytest.mark.parametrize("backend", BACKENDS)
def test_each_save_and_write_has_its_line_with_a_cold_and_a_warm_cache(backend, tmp_path):
    for cache in ("cold", "warm"):
        torch.compiler.reset()
        dynamo_counters.clear()
        recording = torch_vprof.record(tmp_path / f"{cache}.bin")
        # Inductor saves a transposed matrix under a version counter of its own, so nothing raises there.
        kind = "silent" if backend == "inductor" else "conflict"
        with recording if kind == "silent" else raising(recording):
            first, second = torch.randn(4, 4), torch.randn(4, 4)
            loss = torch.compile(two_products, backend=backend)(leaf(3, 4), first, second).sum()  # [call]
            torch.compile(refresh, backend=backend)(first, second)
            loss.backward()
        was_warm = dynamo_counters["aot_autograd"]["autograd_cache_hit"] > 0
        assert was_warm == ((backend, cache) == ("inductor", "warm") and aot_config.enable_autograd_cache)
        saves = ("call", "call") if was_warm and CACHE_LOSES_LINES else ("first", "helper")
        assert pairs(recording) == {(kind, saves[0], "store"), (kind, saves[1], "scale")}
        findings = results(recording)["findings"]
        assert {each["cause"] for each in findings} == {"index_assignment", "inplace_operator"}
        assert all(each[side]["compiled"] for each in findings for side in ("saved", "write"))


@pytest.mark.skipif(CACHE_LOSES_LINES, reason="a cached graph has no lines")
def test_a_cache_that_other_source_filled_gives_no_line_of_that_source(tmp_path):
    body = "def product(x, a, b):\n    y = x @ a\n    return y @ b\n"
    for name, blank_lines in (("old", 0), ("new", 1)):
        file, scope = tmp_path / f"{name}.py", {}
        file.write_text("\n" * blank_lines + body)
        exec(compile(file.read_text(), file, "exec"), scope)
        torch.compiler.reset()
        recording = torch_vprof.record(tmp_path / f"{name}.bin")
        with recording:
            b = torch.randn(4, 4)
            loss = torch.compile(scope["product"])(leaf(3, 4), torch.randn(4, 4), b).sum()
            b.zero_()
            loss.backward()
        line = only_finding(recording)["saved"]["stack"][-1]
        assert (line["file"], line["line"]) == (str(file), 3 + blank_lines)


class Block(nn.Module):
    def __init__(self, inplace=False):
        super().__init__()
        self.up, self.down = nn.Linear(4, 4, bias=False), nn.Linear(4, 4, bias=False)
        self.squash, self.act = nn.Sigmoid(), nn.ReLU(inplace)

    def forward(self, x):
        x = self.squash(self.up(x))  # [up]
        x = self.act(x)  # [act]
        return self.down(x)  # [down]


@pytest.mark.parametrize("whole", [True, False], ids=["one graph", "a graph that blocks share"])
def test_a_save_has_its_module(whole, recording):
    model = nn.Sequential(Block(), Block())
    for module in [model] if whole else model:
        module.compile(backend="aot_eager")
    with raising(recording):
        loss = nn.Sequential(model)(leaf(3, 4)).sum()
        model[1].down.weight.detach().zero_()  # [zero]
        loss.backward()
    assert pairs(recording) == {("conflict", "down", "zero")}
    assert only_finding(recording)["saved"]["modules"] == ["0.1.down"]
    assert "Move the write" in str(recording.report())


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.qkv, self.out = nn.LayerNorm(8), nn.Linear(8, 24), nn.Linear(8, 8)
        self.gain = nn.Parameter(torch.randn(8))

    def forward(self, x):
        hidden = self.norm(x)
        query, key, value = self.qkv(hidden).chunk(3, -1)
        x = x + self.out(nn.functional.scaled_dot_product_attention(query, key, value))
        return x * self.gain


def test_lines_and_modules_are_those_of_the_uncompiled_model(tmp_path):
    def saves(name, prepare):
        model = nn.Sequential(nn.Embedding(5, 8), Attention(), Attention())
        with torch_vprof.record(tmp_path / name) as recording:
            loss = prepare(model)(torch.ones(2, 3, dtype=torch.long)).sum()
            for parameter in model.parameters():
                parameter.data.mul_(1.5)
            loss.backward()
        sides = [each["saved"] for each in results(recording)["findings"]]
        return sorted((tags_at(side, __file__), side["modules"]) for side in sides)

    expected = saves("eager.bin", lambda model: model)
    assert len(expected) == 4
    assert saves("compiled.bin", lambda model: torch.compile(model, backend="aot_eager")) == expected


def test_a_compiled_optimizer_is_an_optimizer(recording):
    model = nn.Linear(4, 4)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    with raising(recording):
        model(leaf(4)).sum().backward()
        loss = model(leaf(4)).sum()  # [forward]
        torch.compile(lambda: optimizer.step(), backend="aot_eager")()  # [step]
        loss.backward()
    assert pairs(recording) == {("conflict", "forward", "step")}
    assert only_finding(recording)["cause"] == "optimizer_step"


def broken(x, factor):
    x = x + 1
    torch._dynamo.graph_break()
    return x * factor  # [resumed]


def calls_broken(x, factor):
    return broken(x, factor) + 1


def checkpointed(x, factor):
    return checkpoint(project, x, factor, use_reentrant=False) + 1


@pytest.mark.parametrize(("function", "tag"), [(calls_broken, "resumed"), (checkpointed, "helper")])
def test_lines_after_a_graph_break_and_in_a_checkpoint_with_dynamic_shapes(function, tag, recording):
    with raising(recording):
        factor = torch.randn(4, 4)
        loss = torch.compile(function, backend="aot_eager", dynamic=True)(leaf(4, 4), factor).sum()
        factor.zero_()  # [clear]
        loss.backward()
    assert pairs(recording) == {("conflict", tag, "clear")}
    stack = only_finding(recording)["saved"]["stack"]
    assert [frame["function"] for frame in stack if frame["file"] == __file__][1:-1] == [function.__name__]


@pytest.mark.parametrize("backend", BACKENDS)
def test_a_graph_that_writes_to_an_alias_of_a_save_is_a_silent_change(backend, recording):
    with recording:
        second = torch.randn(4, 4)
        loss = (leaf(4, 4) * second).sum()  # [eager]
        torch.compile(refresh, backend=backend)(torch.randn(4, 4), second.data)
        loss.backward()
    assert pairs(recording) == {("silent", "eager", "scale")}


@pytest.mark.parametrize("backend", BACKENDS)
def test_a_conflict_while_tracing_has_both_lines(backend, recording):
    with raising(recording):
        torch.compile(Block(inplace=True), backend=backend)(leaf(3, 4))
    assert pairs(recording) == {("conflict", "up", "act")}
    finding = only_finding(recording)
    assert (finding["cause"], finding["write"]["modules"]) == ("inplace_activation", ["act"])


def test_an_error_that_dynamo_suppresses_is_no_finding(recording):
    with recording, torch._dynamo.config.patch(suppress_errors=True):
        torch.compile(Block(inplace=True), backend="aot_eager")(leaf(3, 4))
    assert pairs(recording) == set()


def contrast(x, queue, keys):
    logits = x @ queue.t()  # [logits]
    queue.data[:2] = keys  # [enqueue]
    return logits


@pytest.mark.parametrize("backend", BACKENDS)
def test_a_graph_that_overwrites_its_own_save_through_data(backend, tmp_path):
    def gradient(function):
        torch.manual_seed(0)
        x, queue = leaf(3, 4), torch.randn(4, 4)
        function(x, queue, torch.randn(2, 4)).sum().backward()
        return x.grad

    right = gradient(lambda x, queue, keys: x @ queue.t())
    for cache in ("cold", "warm"):
        torch.compiler.reset()
        with torch_vprof.record(tmp_path / f"{cache}.bin") as recording:
            assert not torch.allclose(gradient(torch.compile(contrast, backend=backend)), right)
        assert pairs(recording) == {("silent", "logits", "enqueue")}
        assert (only_finding(recording)["values"]["changed"], blind_spots(recording)) == (8, [])


def writes_first(x, queue):
    queue.data.mul_(2)
    return x @ queue


def saves_nothing(x, queue):
    y = x + queue
    queue.data.mul_(2)
    return y


def saves_for_no_output(x, queue):
    y = (x @ queue).detach()
    queue.data.mul_(2)
    return x + y


def puts_it_back(x, queue):
    y = x @ queue
    queue.data.neg_()
    queue.data.neg_()
    return y


@pytest.mark.parametrize("function", [writes_first, saves_nothing, saves_for_no_output, puts_it_back])
def test_a_harmless_write_through_data_is_no_finding(function, recording):
    with recording:
        compiled, queue = torch.compile(function, backend="aot_eager"), torch.randn(4, 4)
        for _ in range(2):
            compiled(leaf(4, 4), queue).sum().backward()
    assert (pairs(recording), blind_spots(recording)) == (set(), [])


def test_a_graph_whose_backward_never_runs_is_no_finding(recording):
    with recording:
        torch.compile(contrast, backend="aot_eager")(leaf(3, 4), torch.randn(4, 4), torch.randn(2, 4))
    assert pairs(recording) == set()


def overwrites_a_result(x, queue):
    y = x.exp()
    y.data.mul_(2)
    return y


def saves_a_part(x, queue):
    y = x @ queue[:, :2]
    queue.data[:, 2:].mul_(2)
    return y


@pytest.mark.parametrize("function", [overwrites_a_result, saves_a_part])
def test_a_write_through_data_that_cannot_be_checked_is_a_blind_spot(function, recording):
    with recording:
        torch.compile(function, backend="aot_eager")(leaf(4, 4), torch.randn(4, 4)).sum().backward()
    (line,) = blind_spots(recording)
    assert line.endswith(".mul_(2)") and pairs(recording) == set()


def test_healthy_training_keeps_its_bits(recording):
    def program():
        model = torch.compile(nn.Sequential(Block(), nn.BatchNorm1d(4)), backend="aot_eager")
        return train(model, lambda model: model(torch.randn(3, 4)).square().sum(), steps=3)

    assert_unchanged(recording, program)


@pytest.mark.parametrize("fact", ["GRAPH_METHOD", "LAZY_BACKWARD", "SAVED_SIZES", "NODE_TRACE_KEY"])
def test_where_torch_lacks_a_name_the_call_is_blamed(fact, recording, monkeypatch):
    monkeypatch.setattr(torch_facts, fact, getattr(torch_facts, fact)._replace(text="renamed"))
    with raising(recording):
        matrix = torch.randn(4, 4)
        loss = torch.compile(project, backend="aot_eager")(leaf(3, 4), matrix).sum()  # [call]
        matrix.zero_()  # [wipe]
        loss.backward()
    assert pairs(recording) == {("conflict", "call", "wipe")}
    assert "inside the compiled function called here" in " ".join(str(recording.report()).split())
