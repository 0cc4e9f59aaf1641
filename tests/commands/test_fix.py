"""`vprof fix`: the edits that it verifies, and those that it refuses."""

import re

import pytest

from support import warm
from support.fixing import RESIDUAL, apply_patch, can_confine, fix, program, with_parts
from support.processes import torchrun, vprof

CLONING = "+ with torch.autograd.graph.saved_tensors_hooks(torch.clone, lambda saved: saved):"


def added(result):
    return [line[2:] for line in result.edits if line.startswith("+")]


def assert_fixed(folder, result):
    assert result.returncode == 0, result.stdout + result.stderr
    assert "still affected" not in result.text and "prove" not in result.text.lower()
    apply_patch(folder)
    again = warm.python(folder, "train.py")
    assert again.returncode == 0, again.stderr


def test_several_findings_get_their_idiomatic_edits_in_one_run(tmp_path):
    source = program(
        tmp_path,
        """
        gate = nn.Sequential(nn.Linear(4, 4), nn.Sigmoid(), nn.ReLU(inplace=True))
        norm = nn.LayerNorm(4)
        for step in range(3):
            x = gate(torch.randn(3, 4)) * 2
            x += norm(x) - 1  # a residual
            scores = x.softmax(-1)
            scores.masked_fill_(scores < 0.1, 0)
            scores.square().sum().backward()
        """,
    )
    before = source.read_bytes()
    result = fix(tmp_path)
    assert source.read_bytes() == before
    assert added(result) == [
        "gate = nn.Sequential(nn.Linear(4, 4), nn.Sigmoid(), nn.ReLU(inplace=False))",
        "x = x + (norm(x) - 1)  # a residual",
        "scores = scores.masked_fill(scores < 0.1, 0)",
    ]
    assert result.stderr.startswith("vprof: this runs the command several times")
    assert result.text.index("gets no gradient at step 0") < result.text.index("--- a/train.py")
    assert "Found a patch for 3 of 3 findings, in 2 runs." in result.text
    assert_fixed(tmp_path, result)


def test_a_safe_edit_goes_before_the_advised_one_that_a_caller_could_see(tmp_path):
    program(
        tmp_path,
        """
        def residual(x):
            x += layer(x)
            return x

        layer = nn.Linear(4, 4)
        hidden = torch.randn(3, 4, requires_grad=True) * 2
        residual(hidden)
        hidden.square().sum().backward()
        """,
    )
    result = fix(tmp_path)
    assert added(result) == ["x += layer(x.clone())"]
    assert "or Write `x = x + ...` instead of `x += ...`. That is unsafe." in result.text
    assert_fixed(tmp_path, result)


def test_a_silent_change_is_measured_and_a_doubtful_order_is_named(tmp_path):
    program(
        tmp_path,
        """
        model = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 1))
        for step in range(10**9):
            model.zero_grad()
            loss = model(torch.ones(1, 4)).sum() + torch.zeros((), requires_grad=True)
            if step >= 250:
                model[1].weight.data.mul_(-1)
            loss.backward()
            if step == 250:
                first = torch.cat([each.grad.flatten() for each in model[0].parameters()]).norm()
                whole = torch.cat([each.grad.flatten() for each in model.parameters()]).norm()
                open("error", "w").write(f"{2 * first / whole:.0%}")
        """,
    )
    result = fix(tmp_path)
    assert result.returncode == 0, result.stderr
    assert f"the gradient at step 250 is off by {(tmp_path / 'error').read_text()}." in result.text
    assert set(re.findall(r"(\S+) \(200%\)", result.text)) == {"0.weight", "0.bias"}
    assert CLONING in result.edits
    assert "but The update still comes between that forward and its backward" in result.text
    assert re.search(r"Only the first \d\d\d steps ran", result.text)


def test_a_reentrant_checkpoint(tmp_path):
    program(
        tmp_path,
        """
        x = torch.randn(3, 4, requires_grad=True)
        loss = checkpoint(nn.Linear(4, 4), x, use_reentrant=True).square().sum()
        torch.autograd.grad(loss, x)
        """,
    )
    result = fix(tmp_path)
    assert added(result) == ["loss = checkpoint(nn.Linear(4, 4), x, use_reentrant=False).square().sum()"]
    assert_fixed(tmp_path, result)


def test_what_repair_declines_is_held_against_a_run_with_clones(tmp_path):
    program(
        tmp_path,
        """
        layer, mask = nn.Linear(4, 4), torch.ones(4)
        hidden = checkpoint(layer, torch.randn(3, 4, requires_grad=True), use_reentrant=True)
        loss = (hidden * mask).sum()
        mask.numpy()[:] = 3
        loss.backward()
        """,
    )
    result = fix(tmp_path)
    assert added(result) == ["loss = (hidden * mask.clone()).sum()"]
    assert "the gradient at step 0 is off by 200%." in result.text
    assert_fixed(tmp_path, result)


def test_a_finding_without_a_patch_remains_and_says_why(tmp_path):
    program(
        tmp_path,
        RESIDUAL,
        """
        import threading

        code = "y = torch.ones(3, requires_grad=True).exp(); y.add_(1); y.sum().backward()"
        thread = threading.Thread(target=exec, args=[code, {"torch": torch}])
        thread.start()
        thread.join()
        """,
    )
    result = fix(tmp_path)
    assert (result.returncode, added(result)) == (1, ["x = x + layer(x)"])
    assert "That leaves aside 1 finding, remaining or suppressed" in result.text
    assert (
        "why <string> cannot be edited: it is not a file." in result.text
        and "for 1 of 2 findings" in result.text
    )


def test_runs_that_differ_by_themselves_verify_and_measure_nothing(tmp_path):
    source = program(
        tmp_path,
        """
        torch.seed()
        x = torch.randn(99, requires_grad=True).exp()
        x.data.add_(1)
        x.sum().backward()
        """,
    )
    before = source.read_bytes()
    result = fix(tmp_path, "--apply")
    assert (result.returncode, result.edits, source.read_bytes()) == (1, [], before)
    assert "Two runs of the command differ by themselves" in result.text
    assert "As it is" not in result.text and (tmp_path / "fix.patch").read_bytes() == b""


@pytest.mark.parametrize(
    ("code", "status", "message"),
    [
        (
            "while True: torch.ones(1, requires_grad=True).exp().backward()",
            0,
            "No finding in the first 3 steps",
        ),
        ("raise ValueError('no data')", 2, "ValueError: no data"),
    ],
)
def test_a_command_without_findings(code, status, message, tmp_path):
    program(tmp_path, code)
    result = fix(tmp_path, "--steps", "3")
    assert result.returncode == status and message in result.text + result.stderr


def test_bad_arguments_are_refused(tmp_path):
    for arguments, message in [(["no-such-command"], "cannot run"), (["-o", "train.py", "true"], "--apply")]:
        result = vprof(tmp_path, "fix", *arguments)
        assert result.returncode == 2 and message in result.stderr


def test_ddps_broadcast_of_buffers_stays_and_its_option_is_named(tmp_path):
    program(
        tmp_path,
        """
        import contextlib

        # As in older torch, where the broadcast moves the version.
        torch.autograd._unsafe_preserve_version_counter = contextlib.nullcontext
        torch.distributed.init_process_group("gloo")
        model = nn.parallel.DistributedDataParallel(nn.BatchNorm1d(4).eval())
        while True:
            (model(torch.randn(3, 4)).square() + model(torch.randn(3, 4))).sum().backward()
        """,
    )
    result = fix(tmp_path, "--steps", "2", ranks=2)
    assert result.returncode == 0, result.stdout + result.stderr
    assert CLONING in result.edits and "Verified on 2 steps" in result.text
    assert re.search(r"or Pass `(forward_sync|broadcast)_buffers=False`", result.text)


def test_the_script_that_torchrun_starts_with_a_fault_on_one_rank(tmp_path):
    program(
        tmp_path,
        """
        torch.distributed.init_process_group("gloo")
        x = torch.randn(4, requires_grad=True)
        while __name__ == "__main__":
            y = x.exp()
            if torch.distributed.get_rank() == 1:
                y += 1
            y.square().sum().backward()
            torch.distributed.all_reduce(x.grad)
        """,
    )
    options = ["--steps", "2"] + ["--allow-writes"] * (not can_confine())
    result = with_parts(vprof(tmp_path, "fix", *options, "--", *torchrun(2), "train.py"))
    assert (result.returncode, added(result)) == (0, ["y = y + 1"]), result.stdout + result.stderr
    assert "no gradient at step 0 on rank 1" in result.text and "Verified on 2 steps" in result.text


def test_unsafe_edits_are_shown_with_their_risk_and_taken_only_if_asked_for(tmp_path):
    program(
        tmp_path,
        """
        weight = torch.randn(4, 4, requires_grad=True)
        for step in range(3):
            query, key = (torch.randn(3, 4) @ weight).chunk(2, -1)
            query *= 0.5
            key[0] = 0
            (query @ key.T).sum().backward()
        """,
    )
    before = (tmp_path / "train.py").read_bytes()
    shown = fix(tmp_path, "--apply")
    assert (shown.returncode, added(shown)) == (1, ["query = query * 0.5", "key = key.clone()"])
    assert (
        "risk The program had no gradient" in shown.text and "why Only an unsafe patch passed" in shown.text
    )
    assert ((tmp_path / "train.py").read_bytes(), (tmp_path / "fix.patch").read_bytes()) == (before, b"")
    result = fix(tmp_path, "--unsafe-fixes")
    assert added(result) == added(shown) and "no gradient past that write to compare with" in result.text
    assert_fixed(tmp_path, result)


def test_an_update_of_a_leaf_goes_under_no_grad(tmp_path):
    program(
        tmp_path,
        """
        weight = torch.randn(4, requires_grad=True)
        for step in range(3):
            weight.square().sum().backward()
            weight -= 0.1 * weight.grad
        """,
    )
    result = fix(tmp_path)
    assert added(result) == ["with torch.no_grad():", "weight -= 0.1 * weight.grad"]
    assert_fixed(tmp_path, result)


def test_a_refused_write_that_must_show_in_its_base_gets_no_patch(tmp_path):
    program(
        tmp_path,
        """
        hidden = torch.randn(4, requires_grad=True) * 2
        first, _ = hidden.chunk(2)
        first *= 3
        hidden.square().sum().backward()
        """,
    )
    result = fix(tmp_path)
    assert (result.returncode, result.edits) == (1, []) and "`narrow`" in result.text


@pytest.mark.parametrize(
    "step",
    [
        "weight.square().sum().backward(); optimizer.step(); weight += 0.01",
        "layer.weight.add_(adapter); layer(weight).sum().backward()",
        "both = layer(weight); first, _ = both.chunk(2); first += adapter[:2]; both.sum().backward()",
    ],
    ids=["a leaf would leave its optimizer", "no_grad would cut an adapter off", "a rewrite would drop one"],
)
def test_an_edit_that_keeps_the_loss_but_not_the_training_is_no_patch(step, tmp_path):
    program(
        tmp_path,
        """
        weight, adapter = torch.randn(4, requires_grad=True), torch.zeros(4, requires_grad=True)
        layer, optimizer = nn.Linear(4, 4), torch.optim.SGD([weight], 0.1)
        """,
        "for step in range(4):\n    " + step.replace("; ", "\n    "),
    )
    result = fix(tmp_path)
    assert (result.returncode, result.edits) == (1, [])


@pytest.mark.parametrize(
    ("setup", "name"),
    [
        ("bank = torch.zeros(3, 4)", "bank"),
        ("memory = nn.Module(); memory.register_buffer('rows', torch.zeros(3, 4))", "memory.rows"),
        ("class Store: rows = {'old': [torch.zeros(3, 4)]}", "Store.rows['old'][0]"),
    ],
)
def test_an_edit_that_loses_a_write_which_no_loss_reads_is_no_patch(setup, name, tmp_path):
    program(
        tmp_path,
        f"""
        {setup}
        weight = torch.ones(4, requires_grad=True)
        def step(index):
            slot = {name}.unbind()[index]
            slot += weight
            return (slot * weight).sum()
        step(0).backward()
        """,
    )
    result = fix(tmp_path, "--unsafe-fixes")
    assert (result.returncode, result.edits) == (1, []) and f"The one edit changed `{name}`." in result.text


def test_tensors_that_cannot_be_compared_do_not_stand_in_the_way(tmp_path):
    program(
        tmp_path,
        """
        import mmap, time
        clock, freed, lazy = torch.tensor(time.time_ns() % 10**6 * 1.0), torch.ones(99), nn.LazyLinear(3)
        freed.untyped_storage().resize_(0)
        mapping = mmap.mmap(-1, 1 << 26)
        unmapped, huge = torch.frombuffer(mapping, dtype=torch.float32), torch.ones(1).expand(10**5, 10**5)
        mapping.close()
        """,
        RESIDUAL,
    )
    result = fix(tmp_path)
    assert (result.returncode, added(result)) == (0, ["x = x + layer(x)"]), result.stdout + result.stderr
    assert "Not compared: 1 tensor" in result.text


@pytest.mark.parametrize(
    "other",
    [
        "loss = loss + checkpoint(lambda: (w * t[0]).sin().sum(), use_reentrant=False); t[0] += 1",
        "loss = loss + shared",
        "both = w * 2; first, _ = both.chunk(2); first *= 1 + step; loss = loss + both.sum()",
    ],
    ids=["a recomputation that differs", "a freed graph", "a refused write"],
)
def test_a_finding_without_a_patch_does_not_block_another(other, tmp_path):
    program(
        tmp_path,
        f"""
        w, t = torch.ones(4, requires_grad=True), [1.0]
        shared = w.sin().sum()
        shared.backward()
        for step in range(3):
            y = w.exp()
            y += 1
            loss = y.sum()
            if step or {"shared" in other}:
                {other}
            loss.backward()
        """,
    )
    result = fix(tmp_path)
    assert (result.returncode, added(result)) == (1, ["y = y + 1"]), result.stdout + result.stderr
    assert "why No edit is known" in result.text and "true gradient" not in result.text + result.stderr


def test_a_suppressed_finding_is_said_to_leave_the_gradient_wrong(tmp_path):
    program(
        tmp_path,
        """
        y = torch.ones(3, requires_grad=True).exp()
        y.data.mul_(2)  # vprof: ignore
        y.sum().backward()
        """,
        RESIDUAL,
    )
    result = fix(tmp_path)
    assert (result.returncode, added(result)) == (0, ["x = x + layer(x)"])
    assert "1 finding, remaining or suppressed, by which the gradient is still affected" in result.text
    assert "true gradient" not in result.text + result.stderr


def test_megatrons_call_of_the_engine_and_its_main_grad(tmp_path):
    program(
        tmp_path,
        """
        def to_main_grad(parameter):
            parameter.main_grad += parameter.grad
            parameter.grad = None

        weight = nn.Parameter(torch.ones(3))
        weight.main_grad = torch.zeros(3)
        weight.register_post_accumulate_grad_hook(to_main_grad)
        y = weight.exp()
        y.data.mul_(3)
        torch.autograd.Variable._execution_engine.run_backward(
            tensors=(y,), grad_tensors=(torch.ones(3),), keep_graph=False, create_graph=False, inputs=(),
            allow_unreachable=True, accumulate_grad=True,
        )
        """,
    )
    result = fix(tmp_path)
    assert (result.returncode, added(result)) == (0, ["y = weight.exp().clone()"]), result.stderr
    assert "the gradient at step 0 is off by 200%." in result.text


def test_runs_are_set_up_to_repeat_and_audits_can_be_switched_off(tmp_path):
    program(
        tmp_path,
        """
        import os
        torch.backends.cudnn.benchmark = True
        assert not torch._C._get_cudnn_benchmark() and os.environ["CUBLAS_WORKSPACE_CONFIG"]
        assert torch.are_deterministic_algorithms_enabled()
        assert torch.is_deterministic_algorithms_warn_only_enabled()
        y = torch.ones(3, requires_grad=True).exp()
        y.detach().numpy()[:] = 0
        y.sum().backward()
        """,
    )
    assert "Found a patch for 1 of 1" in fix(tmp_path).text
    unaudited = fix(tmp_path, "--no-audit")
    assert "No finding in 1 step" in unaudited.text and "audit" in unaudited.text, unaudited.stdout


def test_only_the_backward_of_attention_is_strict_about_determinism(tmp_path):
    # These operators have kernels for a GPU only, so the program brings its own.
    program(
        tmp_path,
        """
        modes = []

        @torch.library.impl("aten::_scaled_dot_product_efficient_attention", "CPU")
        def forward(query, *rest, **options):
            return query * 2, query.sum(-1), torch.tensor(0), torch.tensor(0)

        @torch.library.impl("aten::_scaled_dot_product_efficient_attention_backward", "CPU")
        def backward(gradient, *rest, **options):
            modes.append(torch.get_deterministic_debug_mode())
            return gradient * 2, gradient * 0, gradient * 0, None

        x = torch.ones(1, 1, 2, 8, requires_grad=True)
        torch.ops.aten._scaled_dot_product_efficient_attention(x, x, x, None, True)[0].sum().backward()
        assert x.grad.eq(2).all() and (modes, torch.get_deterministic_debug_mode()) == ([2], 1)
        assert not torch.backends.cuda.cudnn_sdp_enabled()
        """,
    )
    result = fix(tmp_path)
    assert (result.returncode, "No finding in 1 step" in result.text) == (0, True), result.stderr


def test_a_compiled_step_that_calls_backward(tmp_path):
    program(
        tmp_path,
        """
        @torch.compile(backend="eager")
        def step(loss):
            (loss * 2).backward()

        for _ in range(2):
            y = torch.ones(3, requires_grad=True).exp()
            y += 1
            step(y.sum())
        """,
    )
    result = fix(tmp_path)
    assert added(result) == ["y = y + 1"] and "Verified on 2 steps" in result.text, result.stdout


@pytest.mark.parametrize(
    ("update", "export"),
    [
        ("net.last.weight.data.mul_(2)", "torch.jit.script(net)"),
        ("net.tau.mul_(2)", "net.tau = 1.0; net(torch.ones(4))"),
    ],
)
def test_a_patch_does_not_break_another_file_of_the_project(update, export, tmp_path):
    model = """
        class Net(nn.Module):
            def __init__(self):
                super().__init__()
                self.last, self.tau = nn.Linear(4, 4), torch.tensor(2.0)

            def forward(self, x):
                return self.last(x) / self.tau

        net = Net()
        """
    program(tmp_path, model, name="model.py")
    program(tmp_path, f"from model import net\n{export}", name="export.py")
    forward = "loss = net(torch.ones(4, requires_grad=True)).sum()"
    program(tmp_path, f"from model import net\n{forward}\n{update}\nloss.backward()")
    assert_fixed(tmp_path, fix(tmp_path))
    exported = warm.python(tmp_path, "export.py")
    assert exported.returncode == 0, exported.stderr


def test_a_weight_that_a_backward_updates_is_not_cloned_unasked(tmp_path):
    program(
        tmp_path,
        """
        class Fused(torch.autograd.Function):
            @staticmethod
            def forward(ctx, x, w):
                ctx.save_for_backward(w)
                return x * w

            @staticmethod
            def backward(ctx, gradient):
                (w,) = ctx.saved_tensors
                result = gradient * w
                w.data.sub_(0.1 * gradient)
                return result, None

        w = nn.Parameter(torch.ones(3))
        loss = Fused.apply(torch.ones(3, requires_grad=True), w).sum()
        w.data.mul_(0.9)
        loss.backward()
        """,
    )
    result = fix(tmp_path)
    assert (result.returncode, (tmp_path / "fix.patch").read_bytes()) == (1, b"")
    assert "that write would go to the clone and be lost" in result.text


def test_a_suppressed_conflict_is_where_the_program_stops(tmp_path):
    program(
        tmp_path,
        """
        y = torch.ones(3, requires_grad=True).exp()
        y += 1  # vprof: ignore
        y.sum().backward()
        """,
        RESIDUAL,
    )
    assert "gets no gradient at step 0" in fix(tmp_path).text


def test_a_finding_that_only_the_patched_program_reaches(tmp_path):
    program(
        tmp_path,
        """
        x = torch.ones(3, requires_grad=True)
        torch.autograd.grad(checkpoint(torch.sin, x, use_reentrant=True).sum(), x)
        loss = x.sin().sum()
        loss.backward()
        loss.backward()
        """,
    )
    result = fix(tmp_path)
    assert "Remaining in the patched source, freed_graph" in result.text and "vprof-fix-" not in result.text
    assert "Found a patch for 1 of 2 findings" in result.text


def test_a_step_before_the_backward_of_a_checkpoint(tmp_path):
    program(
        tmp_path,
        """
        def block(x):
            return layer(x).tanh()

        layer = nn.Linear(4, 4, bias=False)
        loss = checkpoint(block, torch.ones(4), use_reentrant=False).sum()
        layer.weight.data.mul_(2)
        loss.backward()
        """,
    )
    result = fix(tmp_path)
    assert CLONING in result.edits and "The checkpoint around it no longer drops them." in result.text
    assert_fixed(tmp_path, result)


@pytest.mark.parametrize(
    "line", ["v *= w.grad_scale", "v -= torch.autograd.grad(w.sin().sum(), w, create_graph=True)[0]"]
)
def test_a_write_that_a_gradient_passes_through_is_not_put_under_no_grad(line, tmp_path):
    setup = "w = torch.ones(3, requires_grad=True)\nw.grad_scale = 0.5\nv = w[:]"
    program(tmp_path, f"{setup}\n{line}\nv.square().sum().backward()")
    result = fix(tmp_path)
    assert result.returncode == 1 and not any("no_grad" in line for line in result.edits), result.stdout


def test_the_call_of_backward_is_not_named_as_the_forward(tmp_path):
    program(
        tmp_path,
        """
        net = nn.Sequential(nn.Linear(4, 4), nn.Tanh())
        loss = checkpoint(net, torch.ones(4), use_reentrant=False).sum()
        net[0].bias.data.add_(1)
        loss.backward()
        """,
    )
    assert "Backward needs `0.bias` as the checkpointed forward used it." in fix(tmp_path).text
