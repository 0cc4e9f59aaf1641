"""Train a classifier on GPT-2, on two ranks. The first padded batch, rank 1's fourth, is masked in place.

    vprof run -o traces torchrun --standalone --nproc-per-node 2 examples/gpt2_ddp.py
    vprof analyze traces

This needs transformers, and downloads GPT-2, about 500 MB. With --tiny it uses a small untrained one.
"""

import sys

import torch
import torch.distributed as dist
from torch import nn
from transformers import GPT2Config, GPT2Model

PAD = 0


class GatedMean(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.gate = nn.Linear(width, 1)

    def forward(self, hidden, padding):
        weights = self.gate(hidden).sigmoid()
        if padding.any():
            weights.masked_fill_(padding.unsqueeze(-1), 0)
        return (weights * hidden).sum(1) / weights.sum(1)


class Classifier(nn.Module):
    def __init__(self, gpt2):
        super().__init__()
        self.gpt2 = gpt2
        self.pool = GatedMean(gpt2.config.n_embd)
        self.head = nn.Linear(gpt2.config.n_embd, 2)

    def forward(self, tokens):
        return self.head(self.pool(self.gpt2(tokens).last_hidden_state, tokens == PAD))


def main():
    dist.init_process_group("gloo")
    rank = dist.get_rank()
    if "--tiny" in sys.argv:
        gpt2 = GPT2Model(GPT2Config(n_embd=24, vocab_size=256))
    else:
        gpt2 = GPT2Model.from_pretrained("openai-community/gpt2")
    model = nn.parallel.DistributedDataParallel(Classifier(gpt2).train())
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-5)
    batches, labels = torch.randint(1, 256, (6, 2, 16)), torch.tensor([0, 1])
    if rank == 1:
        batches[3, 0, 12:] = PAD
    for step, tokens in enumerate(batches):
        optimizer.zero_grad()
        loss = nn.functional.cross_entropy(model(tokens), labels)
        loss.backward()
        optimizer.step()
        print(f"rank {rank}, step {step}: loss {loss.item():.3f}", flush=True)


if __name__ == "__main__":
    main()
