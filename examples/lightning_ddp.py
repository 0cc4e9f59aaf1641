"""Lightning on two ranks, with a residual added in place to the input that a norm has saved.

    vprof run examples/lightning_ddp.py

Lightning starts the second rank itself. The program knows nothing of torch_vprof.
"""

import lightning
import torch
from torch import nn


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.mix = nn.LayerNorm(8), nn.Linear(8, 8)

    def forward(self, x):
        x += self.mix(self.norm(x))
        return x


class Model(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.embed = nn.Linear(4, 8)
        self.blocks = nn.Sequential(*(Block() for _ in range(3)))

    def training_step(self, batch):
        return self.blocks(self.embed(batch)).square().mean()

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters())


if __name__ == "__main__":
    trainer = lightning.Trainer(accelerator="cpu", devices=2, strategy="ddp", max_epochs=1, barebones=True)
    trainer.fit(Model(), torch.utils.data.DataLoader(torch.randn(32, 4), batch_size=4))
