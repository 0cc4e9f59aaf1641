"""`vprof fix` on a GPU, whose kernels add up in any order unless they are told not to."""

import pytest

from device.targets import DEVICE
from support.fixing import can_confine, with_parts
from support.processes import script, vprof

pytestmark = [pytest.mark.runs_on("cuda", "cpu"), pytest.mark.slow_on_cpu]

PROGRAM = """
import sys, torch
from torch import nn
from torch.utils.checkpoint import checkpoint

device = sys.argv[1]
length = 2048 if device == "cuda" else 16
torch.backends.cudnn.benchmark = True


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(50, 128)
        self.convolve = nn.Conv1d(128, 128, 3, padding=1)
        self.layer = nn.TransformerEncoderLayer(128, 2, 256, batch_first=True)
        self.gate = nn.Linear(128, 1)

    def forward(self, tokens):
        hidden = checkpoint(self.layer, self.convolve(self.embed(tokens).mT).mT, use_reentrant=False)
        weights = self.gate(hidden).sigmoid()
        weights.masked_fill_((tokens == 0).unsqueeze(-1), 0)
        rows = (weights * hidden).flatten(0, 1)
        return rows.new_zeros(50, 128).index_add(0, tokens.flatten(), rows)


model = Model().to(device)
optimizer = torch.optim.AdamW(model.parameters(), fused=True)
for _ in range(5):
    with torch.autocast(device, torch.bfloat16):
        loss = model(torch.randint(50, (2, length), device=device)).square().mean()
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    torch.save(model.state_dict(), "best.pt")
"""


def test_confined_runs_repeat_exactly_and_verify_a_patch(tmp_path):
    if not can_confine():
        pytest.skip("this kernel cannot confine a command")
    (tmp_path / "best.pt").write_text("a week of training")
    result = with_parts(vprof(tmp_path, "fix", script(tmp_path, PROGRAM).name, DEVICE))
    assert result.returncode == 0, result.stdout + result.stderr
    assert result.edits[1:] == ["+ weights = weights.masked_fill((tokens == 0).unsqueeze(-1), 0)"]
    assert "Verified on 5 steps" in result.text and "are exactly those" in result.text, result.stdout
    assert (tmp_path / "best.pt").read_text() == "a week of training"
