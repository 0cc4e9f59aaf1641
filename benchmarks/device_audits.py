"""Tell whether audits may be on by default on a device, by training real architectures in bf16.

`tools/gpu audits` runs this. Each row is printed as a line of JSON, when it is done.
"""

import argparse
import json
import logging
import statistics
import tempfile
import time
import warnings
from contextlib import contextmanager
from pathlib import Path

import torch
import transformers
from torch.nn.attention import SDPBackend, sdpa_kernel

import torch_vprof

KERNELS = {
    "flash": SDPBackend.FLASH_ATTENTION,
    "efficient": SDPBackend.EFFICIENT_ATTENTION,
    "cudnn": SDPBackend.CUDNN_ATTENTION,
    "math": SDPBackend.MATH,
}
CHECKPOINTS = {"non-reentrant": False, "reentrant": True, "none": None}
MODELS = {
    "llama": ("LlamaForCausalLM", "LlamaConfig"),
    "bert": ("BertForMaskedLM", "BertConfig"),
    "vit": ("ViTForImageClassification", "ViTConfig"),
    "mixtral": ("MixtralForCausalLM", "MixtralConfig"),
    "resnet": ("ResNetForImageClassification", "ResNetConfig"),
}
STEPS = 3  # the first three of a recording are always audited
AUDITS_IN_A_THOUSAND_STEPS = 16
WAITS = ("cudaEventSynchronize", "cudaStreamSynchronize", "cudaDeviceSynchronize")


def make_model(name, device, is_small):
    width, layers, heads = (32, 2, 2) if is_small else (1024, 8, 16)
    sizes = {"hidden_size": width, "num_hidden_layers": layers, "num_attention_heads": heads}
    sizes |= {"intermediate_size": 2 * width, "vocab_size": 256, "num_key_value_heads": heads}
    sizes |= {"image_size": 32 if is_small else 224, "num_local_experts": 2 if is_small else 4}
    if name == "resnet":
        sizes = {"hidden_sizes": [8, 16], "depths": [1, 1]} if is_small else {}
    if name == "mixtral" and is_small:
        sizes["experts_implementation"] = "eager"
    model, configuration = (getattr(transformers, each) for each in MODELS[name])
    with torch.device(device):
        return model(configuration(**sizes)).bfloat16().train()


def make_step(model, device, is_small):
    batch, length, side = (2, 8, 32) if is_small else (8, 512, 224)
    if model.main_input_name == "pixel_values":
        inputs = torch.randn(batch, 3, side, side, device=device, dtype=torch.bfloat16)
        labels = torch.zeros(batch, dtype=torch.long, device=device)
    else:
        inputs = labels = torch.randint(256, (batch, length), device=device)
    optimizer = torch.optim.AdamW(model.parameters(), 1e-5, fused=not is_small or None)

    def step():
        optimizer.zero_grad()
        model(inputs, labels=labels).loss.backward()
        optimizer.step()

    return step


class Device:
    def __init__(self, target):
        self.name, self.is_real = target.removeprefix("sim_"), target == "cuda"
        self._control = None
        if target.startswith("sim_"):
            from simulator import control

            self._control = control

    def finish(self):
        if self._control:
            self._control.finish()
        elif self.is_real:
            torch.cuda.synchronize()

    @contextmanager
    def counting_waits(self, counts):
        if self._control:
            with self._control.counted() as counted:
                yield
            counts.append(sum(self._control.hazards(counted).values()))
        elif self.is_real:
            with torch.profiler.profile() as profile:
                yield
            counts.append(sum(event.count for event in profile.key_averages() if event.key in WAITS))
        else:
            yield
            counts.append(0)


def timed(step, device):
    device.finish()
    began = time.perf_counter()
    step()
    device.finish()
    return time.perf_counter() - began


def measure(step, device, folder):
    def recording(audit):
        return torch_vprof.record(folder / f"{time.monotonic_ns()}.bin", audit=audit)

    step()
    seconds, waits = {}, []
    for audit in (False, False, True):  # the first recording also describes each line
        with recording(audit) as last:
            seconds[audit] = statistics.median(timed(step, device) for _ in range(STEPS))
    report = last.report().to_dict()
    for audit in (False, True):
        with recording(audit), device.counting_waits(waits):
            step()
            device.finish()
    spots = {spot["reason"]: spot["count"] for spot in report["blind_spots"]}
    (rank,) = report["ranks"]
    missed = spots.get("audit_budget", 0) + spots.get("not_audited", 0)
    added = seconds[True] - seconds[False]
    return {
        "findings": [f"{each['kind']} in {each['saved']['modules'][:1]}" for each in report["findings"]],
        "blind_spots": spots,
        "coverage": max(0, 1 - missed / rank["saves"]),
        "waits": waits[1] - waits[0],
        "step_ms": 1e3 * seconds[False],
        "audit_ms": 1e3 * added,
        "share_of_a_run": added * AUDITS_IN_A_THOUSAND_STEPS / (1000 * seconds[False]),
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("target", choices=("cuda", "cpu", "sim_cuda"), help="the last two use tiny models")
    parser.add_argument("model", choices=MODELS)
    arguments = parser.parse_args()
    logging.getLogger("torch_vprof").setLevel(logging.ERROR)
    transformers.logging.set_verbosity_error()
    warnings.simplefilter("ignore", FutureWarning)
    device = Device(arguments.target)
    model = make_model(arguments.model, device.name, not device.is_real)
    step = make_step(model, device.name, not device.is_real)
    has_attention = arguments.model != "resnet"
    kernels = [each for each in KERNELS if device.is_real or each == "math"] if has_attention else ["math"]
    for checkpoints in CHECKPOINTS if has_attention else ["none"]:
        if CHECKPOINTS[checkpoints] is not None:
            model.gradient_checkpointing_enable({"use_reentrant": CHECKPOINTS[checkpoints]})
        elif has_attention:
            model.gradient_checkpointing_disable()
        for kernel in kernels:
            row = {"model": arguments.model, "attention": kernel, "checkpoints": checkpoints}
            with sdpa_kernel(KERNELS[kernel]), tempfile.TemporaryDirectory() as folder:
                try:
                    step()
                except RuntimeError as error:  # without the recorder, as where a kernel lacks this shape
                    row["skipped"] = str(error).splitlines()[0]
                else:
                    row |= measure(step, device, Path(folder))
            print(json.dumps(row), flush=True)


if __name__ == "__main__":
    main()
