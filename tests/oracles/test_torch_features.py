"""The rest of torch works as before while recording."""

import sys

import pytest
import torch
from torch import nn
from torch.autograd import forward_ad
from torch.utils.checkpoint import checkpoint

from support import warm
from support.inprocess import assert_unchanged, train
from support.processes import ROOT, analyze_json, run, script
from support.tags import counters, only_finding


def network():
    return nn.Sequential(
        nn.Linear(4, 8), nn.BatchNorm1d(8), nn.ReLU(inplace=True), nn.Dropout(), nn.Linear(8, 2)
    )


def loss_of(model, rows=6):
    return model(torch.randn(rows, 4, requires_grad=True)).float().square().mean()


@pytest.mark.parametrize("options", [{"fused": True}, {"foreach": True}, {"foreach": False}], ids=str)
@pytest.mark.parametrize("optimizer", [torch.optim.AdamW, torch.optim.SGD, torch.optim.Adagrad])
def test_optimizers(optimizer, options, recording):
    assert_unchanged(recording, lambda: train(network(), loss_of, 3, optimizer, **options))


def test_autocast(recording):
    assert_unchanged(recording, lambda: train(network(), torch.autocast("cpu", torch.bfloat16)(loss_of)))


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing(reentrant, recording):
    def loss(model):
        return sum(loss_of(lambda x: checkpoint(model, x, use_reentrant=reentrant)) for _ in range(2))

    assert_unchanged(recording, lambda: train(network(), loss))


@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
def test_compile_with_dynamic_shapes(backend, recording):
    def program():
        torch.compiler.reset()
        rows = iter([6, 9, 12])
        model = torch.compile(network(), backend=backend, dynamic=True)
        return train(model, lambda model: loss_of(model, next(rows)), 3)

    assert_unchanged(recording, program)
    assert counters(recording)["steps"] == 3


def test_loading_and_starting_the_recorder_recompile_nothing(tmp_path):
    source = """
        import torch, torch_vprof
        torch._dynamo.config.error_on_recompile = True
        model = torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.ReLU(True))
        model = torch.compile(model, backend="aot_eager")
        model(torch.ones(2)).sum().backward()
        frames = dict(torch._dynamo.utils.counters["frames"])
        with torch_vprof.record():
            model(torch.ones(2)).sum().backward()
        model(torch.ones(2)).sum().backward()
        print(frames == torch._dynamo.utils.counters["frames"])
    """
    result = run([sys.executable, script(tmp_path, source)], tmp_path)
    assert result.stdout == "True\n", result.stderr


def test_compiled_autograd(recording):
    def program():
        torch.compiler.reset()
        with torch._dynamo.compiled_autograd._enable(torch.compile(backend="aot_eager")):
            return train(nn.Sequential(nn.Linear(4, 4), nn.Tanh()), loss_of)

    assert_unchanged(recording, program)


def test_func_transforms(recording):
    def function(x):
        return x.sin().mul_(2).exp().sum()

    def program():
        x = torch.randn(3, 4)
        functional = torch.func.functionalize(function)(x)
        return [torch.func.vmap(torch.func.grad(function))(x), torch.func.hessian(function)(x[0]), functional]

    assert_unchanged(recording, program)


def test_a_write_under_a_func_transform_has_its_operator(recording):
    with pytest.raises(RuntimeError), recording:
        torch.func.grad(lambda x: x.exp().mul_(2).sum())(torch.ones(3))
    finding = only_finding(recording)
    assert (finding["cause"], finding["write"]["op"]) == ("inplace_operator", "aten::mul_")


def test_forward_over_reverse_ad(recording):
    def program():
        x = torch.randn(3, requires_grad=True)
        with forward_ad.dual_level():
            output = (forward_ad.make_dual(x, torch.ones(3)).exp() * x).tanh().sum()
            (gradient,) = torch.autograd.grad(output, x, retain_graph=True)
            tangent = forward_ad.unpack_dual(gradient).tangent
        return [tangent, *torch.autograd.grad(output, x)]

    assert_unchanged(recording, program)


def test_export(recording):
    def program():
        exported = torch.export.export(network().eval(), (torch.randn(6, 4),)).run_decompositions()
        operators = torch.tensor(list(str(exported.graph).encode()))
        return [operators, *train(exported.module(), loss_of)]

    assert_unchanged(recording, program)


def test_tensors_without_plain_storage(recording):
    def program():
        nested = torch.nested.nested_tensor([torch.randn(2, 3), torch.randn(4, 3)], layout=torch.jagged)
        nested.requires_grad_().sin().values().sum().backward()
        sparse = torch.eye(3).to_sparse().requires_grad_()
        torch.sparse.mm(sparse, torch.randn(3, 3, requires_grad=True)).sum().backward()
        torch.ones(3, device="meta", requires_grad=True).sin().add_(1).sum().backward()
        with torch.inference_mode():
            inferred = torch.ones(3).add_(1)
        return [nested.grad.values(), sparse.grad.to_dense(), inferred]

    assert_unchanged(recording, program)


DISTRIBUTED = """
import sys, torch, torch_vprof
sys.path.append(sys.argv[1])
from support.parallel import PROGRAMS, two_ranks

with two_ranks("cpu") as mesh:
    plain = [program(mesh) for program in PROGRAMS.values()]
    with torch_vprof.record():
        torch.testing.assert_close([program(mesh) for program in PROGRAMS.values()], plain, rtol=0, atol=0)
"""


def test_ddp_fsdp_dtensor_and_pipelines(tmp_path):
    program = script(tmp_path, DISTRIBUTED)
    result = warm.python(tmp_path, program, ROOT / "tests", ranks=2, env={"VPROF_AUDIT_INTERVAL": "1"})
    assert result.returncode == 0, result.stderr
    report = analyze_json(tmp_path, "trace.bin")
    assert report["findings"] == []
    steps = 34 if torch.__version__ >= "2.10" else 18 if torch.__version__ >= "2.7" else 9
    counts = [(rank["steps"], rank["copies"], rank["unchecked"]) for rank in report["ranks"]]
    assert counts == [(steps, 0, 0)] * 2
