"""The recorder runs none of the program's code, holds none of its gradients, and leaves nothing behind."""

import dis
import importlib
import sys
import threading

import numpy
import pytest
import torch
from torch import nn
from torch.utils._pytree import tree_map_only

import torch_vprof
from support import raw, warm
from support.processes import script
from support.tags import blind_spots, counters, only_finding, pairs, results
from torch_vprof import config

calls = []


class Wrapper(torch.Tensor):
    @staticmethod
    def __new__(cls, inner):
        return torch.Tensor._make_wrapper_subclass(cls, inner.shape, dtype=inner.dtype)

    def __init__(self, inner):
        self.inner, self.accumulator = inner, torch.zeros(3)

    def __tensor_flatten__(self):
        calls.append("flatten")
        return ["inner"], None

    @classmethod
    def __torch_dispatch__(cls, operator, types, args=(), kwargs=None):
        args, kwargs = tree_map_only(Wrapper, lambda wrapper: wrapper.inner, (args, kwargs or {}))
        return operator(*args, **kwargs)

    __torch_function__ = torch._C._disabled_torch_function_impl


class ListingWrapper(Wrapper):
    names = ("inner",)

    def __tensor_flatten__(self):
        calls.append("flatten")
        return list(self.names), None


class DelegatingWrapper(Wrapper):
    def __tensor_flatten__(self):
        calls.append("flatten")
        return self.payload(), {"accumulator": self.accumulator}

    def payload(self):
        return ["inner"]


@pytest.mark.parametrize("kind", [Wrapper, ListingWrapper, DelegatingWrapper])
def test_a_wrappers_values_are_found_without_asking_it(kind, recording):
    table = kind(torch.ones(3))
    with recording:
        loss = (torch.ones(3, requires_grad=True) * table).sum()  # [saved]
        table.accumulator += 1
        table.inner.mul_(2)  # [write]
        loss.backward()
    assert pairs(recording) == {("silent", "saved", "write")} and not calls
    assert blind_spots(recording) == {"opaque_tensor": 1}  # for the accumulator


@pytest.mark.parametrize("compiled", [False, True])
def test_no_hook_of_a_model_or_a_function_runs_on_another_thread(compiled, recording):
    threads = set()

    def note(name):
        threads.add((threading.get_ident(), name))

    class Meta(type):
        def __getattribute__(cls, name):
            note(name)
            return super().__getattribute__(name)

    class Members(dict):
        def items(self):
            note("items")
            return super().items()

    class Idle(nn.Linear, metaclass=Meta):
        def __getattribute__(self, name):
            note(name)
            return super().__getattribute__(name)

    class Decorator:
        def __init__(self, function):
            self.function = function

        def __call__(self, *args):
            return self.function(*args)

        def __getattr__(self, name):
            note(name)
            return getattr(self.function, name)

    class Twice(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: x * 2)
        backward = staticmethod(Decorator(lambda ctx, gradient: gradient * 2))

    model = nn.ModuleDict({"idle": Idle(3, 3), "used": nn.Linear(3, 3)})
    model.idle._parameters = Members(model.idle._parameters)
    used = torch.compile(model.used, backend="aot_eager") if compiled else model.used
    with recording:
        loss = (Twice.apply(used(torch.ones(3, requires_grad=True))) * model.idle.bias).sum()
        model.idle.bias.data += 1
        loss.backward()
    assert only_finding(recording)["tensors"][0]["name"] == "idle.bias"
    assert {each for each in threads if each[0] != threading.get_ident()} == set()


def test_a_read_is_seen_through_a_long_chain_of_aliases(tmp_path, monkeypatch, audited):
    stages = 3000
    stage = "        s{1} = s{0}.contiguous() if g.dim() else None\n        s{1} = s{0}.reshape(3)\n"
    stage += "        s{1} = s{0}.view(3)\n"
    (tmp_path / f"chain{stages}.py").write_text(
        "import torch\nclass Scale(torch.autograd.Function):\n"
        "    @staticmethod\n    def forward(ctx, x, s):\n        ctx.s = s\n        return x * s\n"
        "    @staticmethod\n    def backward(ctx, g):\n        s0 = ctx.s\n"
        + "".join(stage.format(index, index + 1) for index in range(stages))
        + f"        return g * s{stages}, None\n"
    )
    monkeypatch.syspath_prepend(tmp_path)
    scale = torch.ones(3)
    with audited:
        loss = importlib.import_module(f"chain{stages}").Scale.apply(torch.ones(3, requires_grad=True), scale)
        scale += 1
        loss.sum().backward()
    assert only_finding(audited)["kind"] == "silent"


class Double(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: x * 2)
    backward = staticmethod(lambda ctx, gradient: gradient * 2)


class Reverse(Double):
    backward = staticmethod(lambda ctx, gradient: gradient.neg_())


@pytest.mark.parametrize("nan", [False, True])
@pytest.mark.parametrize("python", ["function", "tensor hook", "node hook"])
def test_the_engine_still_adds_gradients_in_place(python, nan, tmp_path):
    def reuses_memory():
        x, addresses = torch.ones(8, requires_grad=True) * 1, []
        branch = Double.apply(x) if python == "function" else x * 2
        if python == "tensor hook":
            branch.register_hook(lambda gradient: None)
        elif python == "node hook":
            branch.grad_fn.register_hook(lambda *gradients: None)
        total = x + branch
        for tensor in (total, x):
            tensor.register_hook(lambda gradient: addresses.append(gradient.data_ptr()))
        (total * 3).sum().backward()
        return addresses[0] == addresses[1]

    assert reuses_memory()
    with torch_vprof.record(tmp_path / "trace.bin", nan=nan):
        assert reuses_memory()


def rollout(hook, last_hook=None):
    weight = torch.ones(4, requires_grad=True)
    outputs = [weight * step for step in range(2000)]
    for output in outputs:
        output.register_hook(hook)
    if last_hook:  # backward comes here midway, when the budget for searches is spent
        other, branch = weight * 5, weight * 7
        branch.register_hook(last_hook)
        outputs += [weight * step for step in range(2000)] + [other + branch]
        for output in outputs[2000:-1]:
            output.register_hook(hook)
    torch.stack(outputs).pow(2).mean().backward()


def test_thousands_of_hooks_after_a_stack_are_not_each_followed_thousands_of_times(recording):
    with recording:
        rollout(lambda gradient: None)
    assert not results(recording)["findings"] and not blind_spots(recording)
    assert counters(recording)["copies"] == 0


@pytest.mark.parametrize("write", [lambda gradient: gradient.mul_(2), lambda each: raw.alias(each).mul_(2)])
def test_a_shared_gradient_is_found_in_such_a_crowd(write, recording):
    with recording:
        rollout(lambda gradient: None, write)
    assert only_finding(recording)["kind"] == "shared_gradient"


def test_writes_to_their_own_slices_are_no_finding_there(recording):
    with recording:
        rollout(lambda gradient: gradient.mul_(2))
    assert not results(recording)["findings"] and set(blind_spots(recording)) <= {"crowded_gradient"}


@pytest.mark.parametrize("beside_a_pass", [False, True])
def test_a_gradient_is_not_shared_with_its_own_result(beside_a_pass, recording):
    inside, done = threading.Event(), threading.Event()
    other = torch.ones(1, requires_grad=True) * 2

    @other.register_hook
    def pause(gradient):
        inside.set()
        done.wait(60 * beside_a_pass)

    thread = threading.Thread(target=other.backward)
    leaves = [torch.ones(4, requires_grad=True) for _ in range(300)]
    for each in leaves:
        each.register_hook(lambda gradient: gradient.clamp_(-1, 1))
    with recording:
        thread.start()
        inside.wait()
        torch.cat([*leaves, *(Reverse.apply(leaves[0] * step) for step in range(600))]).pow(
            2
        ).sum().backward()
        done.set()
        thread.join()
    assert not results(recording)["findings"]


def test_the_search_for_nans_does_not_make_every_node_watch_its_gradient(tmp_path):
    weight = torch.ones(4, requires_grad=True)
    with torch_vprof.record(tmp_path / "trace.bin", nan=True) as recording:
        (weight.neg() + weight.neg()).sum().backward()
    assert counters(recording)["audited_steps"] == 0  # nothing was saved, so nothing had a sample


class Stash(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, scale):
        ctx.scale = scale
        return x * scale

    @staticmethod
    def backward(ctx, gradient):
        return gradient * ctx.scale, None


@pytest.mark.parametrize("use", [Stash.apply, lambda x, scale: x * Wrapper(scale)], ids=["ctx", "wrapper"])
def test_deep_sees_one_element_wherever_it_is_kept(use, tmp_path):
    scale = torch.ones(100_000)
    with torch_vprof.record(tmp_path / "trace.bin", deep=True, audit=False) as recording:
        loss = use(torch.ones(1, requires_grad=True), scale).sum()
        scale.numpy()[12_345] = 2
        loss.backward()
    if use == Stash.apply:  # a raw kernel may change what is on `ctx` on purpose
        assert (results(recording)["findings"], blind_spots(recording)["context_tensor"]) == ([], 1)
    else:
        assert only_finding(recording)["kind"] == "silent"


@pytest.mark.skipif(sys.version_info < (3, 12), reason="only the running thread pays for its trace function")
def test_the_search_for_a_writer_leaves_no_thread_traced(recording):
    done, staging, during = threading.Event(), numpy.ones(4, "float32"), []
    idle = threading.Thread(target=done.wait)
    idle.start()
    with recording:
        for _ in range(12):
            loss = (torch.from_numpy(staging) * torch.ones(4, requires_grad=True)).sum()
            staging += 1
            during.append(is_instrumented())
            loss.backward()
        after = is_instrumented()
    done.set()
    idle.join()
    assert any(during) and not after


def is_instrumented():
    instructions = dis.get_instructions(is_instrumented, adaptive=True)
    return any(each.opname.startswith("INSTRUMENTED") for each in instructions)


def test_the_search_for_a_writer_gives_up_on_endless_python(audited):
    staging = numpy.ones(4096, "float32")
    with audited:
        for _ in range(3):
            loss = (torch.from_numpy(staging) * torch.ones(1, requires_grad=True)).sum()  # [saved]
            for _ in range(1_000_000):
                pass
            staging += 1
            loss.backward()
    assert pairs(audited) == {("silent", "saved", None)}


@pytest.mark.parametrize(
    ("rest", "cause"),
    [
        ("grid = " + "[" * 2000 + "]" * 2000, "nests more than 64 levels"),
        ("grid = " + "{a=" * 2000 + "1" + "}" * 2000, "nests more than 64 levels"),
        ("a." * 100_000 + "a = 1", "nests more than 64 levels"),
        ("# " + "x" * (1 << 20), "larger than 1 MiB"),
    ],
    ids=["arrays", "tables", "key", "size"],
)
def test_a_pyproject_past_the_limits_is_left_out(rest, cause, tmp_path):
    (tmp_path / "pyproject.toml").write_text(f"[tool.vprof]\nignore = []\n[tool.sweep]\n{rest}\n")
    program = "import torch, torch_vprof\nwith torch_vprof.record():\n    print('trained')"
    result = warm.python(tmp_path, script(tmp_path, program))
    assert (result.returncode, result.stdout) == (0, "trained\n") and cause in result.stderr


def test_brackets_and_dots_in_strings_and_comments_are_no_nesting(tmp_path):
    deep = "[." * 100
    text = (
        f'# {deep}\n[tool.vprof]\nignore = [\'{deep}\', "\\"{deep}", \'\'\'\n{deep}\'\'\', """\n"{deep}"""]'
    )
    (tmp_path / "pyproject.toml").write_text(f"{text}\n[tool.sweep]\nrates = [{'0.1, ' * 100}]")
    assert len(config.of_project(tmp_path).ignore) == 4


def test_an_audit_hook_that_wants_a_lock_of_the_steps_stops_only_the_recorder(tmp_path):
    program = """
        import sys, threading, torch, torch_vprof
        lock = threading.RLock()
        sys.addaudithook(lambda event, _: event == "gc.get_objects" and lock.acquire() and lock.release())
        with torch_vprof.record(), lock:
            for _ in range(100):
                torch.nn.Linear(2, 2)(torch.ones(2)).sum().backward()
        print("trained")
    """
    result = warm.python(tmp_path, script(tmp_path, program), timeout=60)
    assert (result.returncode, result.stdout) == (0, "trained\n") and "is blocked" in result.stderr


def test_the_programs_warnings_are_still_shown_once(tmp_path):
    program = """
        import warnings, torch, torch_vprof
        class Twice(torch.autograd.Function):
            @staticmethod
            def forward(ctx, x):
                return x * 2 + ("" is x)
            @staticmethod
            def backward(ctx, gradient):
                return gradient * 2
        with torch_vprof.record():
            for _ in range(2):
                warnings.warn("once")
                Twice.apply(torch.ones(2, requires_grad=True)).sum().backward()
    """
    errors = warm.python(tmp_path, script(tmp_path, program)).stderr
    assert (errors.count("UserWarning"), errors.count("SyntaxWarning")) == (1, 1)


def test_a_signal_handler_of_torchs_may_still_raise(tmp_path):
    program = """
        import functools, signal, socket, torch, torch_vprof
        from torch.distributed.elastic.multiprocessing.api import _terminate_process_handler
        signal.signal(signal.SIGTERM, _terminate_process_handler)
        socket.gethostname = functools.partial(signal.raise_signal, signal.SIGTERM)
        with torch_vprof.record():
            pass
    """
    assert "SignalException" in warm.python(tmp_path, script(tmp_path, program)).stderr.splitlines()[-1]


@pytest.mark.parametrize(
    "harm", ["os.mkdir('gone'); os.chdir('gone'); os.rmdir('../gone')", "socket.gethostname = None"]
)
def test_an_error_of_ours_is_only_a_warning(harm, tmp_path):
    program = f"""
        import os, socket, torch, torch_vprof
        {harm}
        with torch_vprof.record():
            torch.ones(2, requires_grad=True).exp().sum().backward()
        print("trained")
    """
    result = warm.python(tmp_path, script(tmp_path, program))
    assert (result.returncode, result.stdout) == (0, "trained\n") and "torch_vprof: " in result.stderr
    assert "Traceback" not in result.stderr
