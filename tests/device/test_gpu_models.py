"""Training as it is done on a GPU: bf16, each attention kernel, checkpoints and a fused optimizer."""

from contextlib import contextmanager

import pytest
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

import torch_vprof
from device.targets import DEVICE
from support.inprocess import assert_unchanged, train
from support.tags import counters, pairs, results

pytestmark = [pytest.mark.runs_on("cuda", "cpu"), pytest.mark.slow_on_cpu]

KERNELS = {
    "math": SDPBackend.MATH,
    "flash": SDPBackend.FLASH_ATTENTION,
    "efficient": SDPBackend.EFFICIENT_ATTENTION,
    "cudnn": SDPBackend.CUDNN_ATTENTION,
}
CHECKPOINTS = {"whole": None, "reentrant": True, "non-reentrant": False}


def llama(checkpoints, dtype=torch.bfloat16):
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 128, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 256}
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(**sizes, vocab_size=64))
    if CHECKPOINTS[checkpoints] is not None:
        model.gradient_checkpointing_enable({"use_reentrant": CHECKPOINTS[checkpoints]})
    return model.to(DEVICE, dtype).train()


def loss_of(model):
    # So short a sequence is one block of each attention kernel, which then adds up in a fixed order.
    tokens = torch.randint(64, (2, 32), device=DEVICE)
    return model(tokens, labels=tokens, use_cache=False).loss  # [forward]


@contextmanager
def attention(kernel):
    if DEVICE == "cpu" and kernel in ("efficient", "cudnn"):
        pytest.skip("this kernel needs a GPU")
    with sdpa_kernel(KERNELS[kernel]):
        yield


@pytest.mark.parametrize("checkpoints", CHECKPOINTS)
@pytest.mark.parametrize("kernel", KERNELS)
def test_healthy_training_is_unchanged_under_audits(kernel, checkpoints, audited):
    with attention(kernel):
        assert_unchanged(audited, lambda: train(llama(checkpoints), loss_of, 3, fused=True))
    assert counters(audited)["audited_steps"] == 3


@pytest.mark.parametrize("checkpoints", CHECKPOINTS)
@pytest.mark.parametrize("kernel", KERNELS)
def test_healthy_mixed_precision_is_unchanged(kernel, checkpoints, recording):
    mixed = torch.autocast(DEVICE, torch.bfloat16)(loss_of)
    with attention(kernel):
        assert_unchanged(recording, lambda: train(llama(checkpoints, torch.float32), mixed, 3, foreach=True))


def gradients_after_an_early_step(model, steps_early):
    """The gradients of a second pass, whose forward has come before the first one's update."""
    optimizer = torch.optim.AdamW(
        [each for each in model.parameters() if each.requires_grad], 0.1, fused=True
    )
    loss_of(model).backward()
    loss = loss_of(model)
    if steps_early:
        optimizer.step()  # [step]
    optimizer.zero_grad()
    loss.backward()
    return [each.grad for each in model.parameters() if each.requires_grad]


@pytest.mark.parametrize("checkpoints", CHECKPOINTS)
def test_a_fused_step_before_backward_is_found(checkpoints, recording):
    with recording:
        gradients_after_an_early_step(llama(checkpoints), steps_early=True)
    assert {(kind, write) for kind, _, write in pairs(recording)} == {("silent", "step")}


@pytest.mark.parametrize("checkpoints", CHECKPOINTS)
def test_lora_that_steps_before_backward_is_repaired(checkpoints, tmp_path):
    peft = pytest.importorskip("peft")

    def gradients(steps_early):
        torch.manual_seed(0)
        model = peft.get_peft_model(llama(checkpoints), peft.LoraConfig(r=8, lora_dropout=0.1))
        return gradients_after_an_early_step(model, steps_early)

    with torch_vprof.record(tmp_path / "trace.bin", repair=True) as recording:
        repaired = gradients(steps_early=True)
    torch.testing.assert_close(repaired, gradients(steps_early=False), rtol=0, atol=0)
    assert not all(map(torch.equal, repaired, gradients(steps_early=True)))
    assert {finding["repaired"] for finding in results(recording)["findings"]} == {True}
