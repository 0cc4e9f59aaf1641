"""Run the same training with and without the recorder."""

import torch

from judge import results


def train(model, loss_of, steps=2, optimizer=torch.optim.AdamW, **options):
    """Return every loss, and the final weights and buffers."""
    stepper = optimizer(model.parameters(), lr=1e-3, **options)
    losses = []
    for _ in range(steps):
        stepper.zero_grad()
        loss = loss_of(model)
        loss.backward()
        stepper.step()
        losses.append(loss.detach())
    return [*losses, *model.state_dict().values()]


def assert_unchanged(recording, program):
    """The results are bit-identical, and the recorder has found nothing and copied nothing."""
    torch.manual_seed(0)
    plain = [*program(), torch.get_rng_state()]
    torch.manual_seed(0)
    with recording:
        recorded = [*program(), torch.get_rng_state()]
    torch.testing.assert_close(recorded, plain, rtol=0, atol=0)
    report = results(recording)
    (trace,) = report["ranks"]
    assert (report["findings"], trace["copies"], trace["unchecked"]) == ([], 0, 0)
    assert trace["events"] > 0
