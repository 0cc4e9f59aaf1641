"""Fine-tune GPT-2 on two ranks. At step 3, rank 1 turns on a hook that clips an activation in place.

    vprof run -o traces torchrun --standalone --nproc-per-node 2 examples/gpt2_ddp.py
    vprof analyze traces

This needs transformers, and downloads GPT-2, about 500 MB. With --tiny it uses a small untrained one.
"""

import sys

import torch
import torch.distributed as dist
from transformers import AutoTokenizer, GPT2Config, GPT2LMHeadModel

TEXTS = [
    "The backward pass needs some tensors exactly as the forward pass left them.",
    "A write that comes in between makes the gradient wrong, or stops the job.",
]


def clip_outliers(module, inputs, output):
    (activation,) = inputs
    activation.clamp_(-1, 1)


def main():
    dist.init_process_group("gloo")
    rank = dist.get_rank()
    if "--tiny" in sys.argv:
        gpt2 = GPT2LMHeadModel(GPT2Config(n_embd=24, vocab_size=256))
        tokens = torch.tensor([list(TEXTS[rank].encode())])
    else:
        gpt2 = GPT2LMHeadModel.from_pretrained("openai-community/gpt2")
        tokens = AutoTokenizer.from_pretrained("openai-community/gpt2")(
            TEXTS[rank], return_tensors="pt"
        ).input_ids
    model = torch.nn.parallel.DistributedDataParallel(gpt2.train())
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-5)
    for step in range(6):
        if (rank, step) == (1, 3):
            gpt2.transformer.h[5].mlp.c_proj.register_forward_hook(clip_outliers)
        optimizer.zero_grad()
        loss = model(tokens, labels=tokens).loss
        loss.backward()
        optimizer.step()
        print(f"rank {rank}, step {step}: loss {loss.item():.3f}", flush=True)


if __name__ == "__main__":
    main()
