"""The training steps that overhead.py times. Each function builds one and returns it."""

from collections.abc import Callable

import torch
from torch import nn

Step = Callable[[], None]


def training_step(model: nn.Module, loss_of: Callable[[], torch.Tensor], foreach: bool | None = None) -> Step:
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-5, foreach=foreach)

    def step() -> None:
        optimizer.zero_grad()
        loss_of().backward()
        optimizer.step()

    return step


def chain(device: str, elements: int = 4) -> Step:
    """1,200 operators: 400 times a product, a sum and tanh, which save three tensors."""
    weight = torch.full((elements,), 0.9, device=device, requires_grad=True)
    start = torch.ones(elements, device=device)

    def step() -> None:
        x = start
        for _ in range(400):
            x = (x * weight + start).tanh()
        x.sum().backward()

    return step


def deep_chain(device: str) -> Step:
    """The chain, called under 200 Python frames."""
    step = chain(device)

    def descend(depth: int = 200) -> None:
        descend(depth - 1) if depth else step()

    return descend


def crowded_chain(device: str) -> Step:
    """The chain, beside 200,000 other live saves."""
    step = chain(device)
    weight = torch.ones(4, device=device, requires_grad=True)
    graphs: list[torch.Tensor] = []

    def crowded() -> None:
        if not graphs:  # at the first step, when the tool is on
            graphs.extend(weight.exp() for _ in range(200_000))
        step()

    return crowded


def wide_chain(device: str) -> Step:
    return chain(device, elements=16_384)


def rollout(device: str, rows: int) -> Step:
    """Each row of a buffer is written through `.data` and then saved, so its storage gathers live saves."""
    weight = torch.ones(4, device=device, requires_grad=True)
    buffer = torch.zeros(rows, 4, device=device)

    def step() -> None:
        total = torch.zeros(4, device=device)
        for row in range(rows):
            buffer.data[row] = 1
            total = total + buffer[row] * weight
        total.sum().backward()

    return step


def short_rollout(device: str) -> Step:
    return rollout(device, rows=400)


def long_rollout(device: str) -> Step:
    return rollout(device, rows=8000)


def encoder(width: int, layers: int, device: str) -> nn.Module:
    return nn.Sequential(*(nn.TransformerEncoderLayer(width, 4, 4 * width) for _ in range(layers))).to(device)


def transformer(device: str) -> Step:
    model, batch = encoder(16, 12, device), torch.randn(8, 2, 16, device=device)
    return training_step(model, lambda: model(batch).square().mean())


def inplace_residual(device: str, faulty: bool) -> Step:
    """Twelve blocks of width 64. Where it is faulty, each adds in place to what its norm has saved."""
    blocks = nn.ModuleList(
        nn.Sequential(nn.LayerNorm(64), nn.Linear(64, 256), nn.GELU(), nn.Linear(256, 64)) for _ in range(12)
    ).to(device)
    batch = torch.randn(128, 64, device=device)

    def loss() -> torch.Tensor:
        x = batch.clone()
        for block in blocks:
            x = x.add_(block(x)) if faulty else x + block(x)
        return x.square().mean()

    return training_step(blocks, loss)


def conv(device: str) -> Step:
    """Eight convolutions of 32 channels, each with a batch norm and an in-place ReLU."""
    model = nn.Sequential()
    for _ in range(8):
        model.extend([nn.Conv2d(32, 32, 3, padding=1), nn.BatchNorm2d(32), nn.ReLU(inplace=True)])
    model, images = model.to(device), torch.randn(8, 32, 24, 24, device=device)
    return training_step(model, lambda: model(images).square().mean())


def gpt2(device: str) -> Step:
    """On the CPU it has two of its twelve layers and a small vocabulary, so that many steps can be timed."""
    from transformers import GPT2Config, GPT2LMHeadModel

    config = GPT2Config(n_layer=2, vocab_size=2048) if device == "cpu" else GPT2Config()
    model = GPT2LMHeadModel(config).to(device)
    tokens = torch.randint(config.vocab_size, (1, 64) if device == "cpu" else (8, 512), device=device)
    return training_step(model, lambda: model(tokens, labels=tokens).loss)


def resnet50(device: str) -> Step:
    from transformers import ResNetConfig, ResNetForImageClassification

    model = ResNetForImageClassification(ResNetConfig(num_labels=1000)).to(device)
    images = torch.randn((2, 3, 64, 64) if device == "cpu" else (32, 3, 224, 224), device=device)
    labels = torch.randint(1000, (len(images),), device=device)
    return training_step(model, lambda: model(images, labels=labels).loss)


def ddp(device: str) -> Step:
    """A four-layer transformer of width 256, on each of two ranks over gloo."""
    model = nn.parallel.DistributedDataParallel(encoder(256, 4, device))
    batch = torch.randn(64, 4, 256, device=device)
    return training_step(model, lambda: model(batch).square().mean())
