"""Random raw writers, shared gradients and stateful checkpoints, judged by the true gradient."""

import gc

import pytest
import torch

from support.random_programs import UNSEEN, UnseenMachine, make_unseen_program, record_unseen

PROGRAMS = 60


def true_gradients(seed, lines):
    reference = UnseenMachine(seed, corrected=True)
    with torch.autograd.graph.saved_tensors_hooks(lambda tensor: tensor.detach().clone(), lambda copy: copy):
        reference.run(lines, "<reference>")
    return reference.gradients()


@pytest.fixture(autouse=True)
def _frozen_heap():
    """Each recording searches the heap for modules."""
    gc.freeze()
    yield
    gc.unfreeze()


@pytest.mark.parametrize("name", UNSEEN)
def test_only_a_wrong_gradient_has_a_finding_and_none_passes_in_silence(name, tmp_path):
    found = 0
    for seed in range(PROGRAMS):
        lines, machine = make_unseen_program(seed, name), UnseenMachine(seed)
        kinds, blind_spots = record_unseen(machine, lines, tmp_path / f"{seed}.bin")
        if all(map(torch.allclose, machine.gradients(), true_gradients(seed, lines))):
            # A changed save may still be multiplied by zero, or be needed only for its sign.
            assert kinds <= {"silent"}, (seed, lines)
        else:
            assert kinds or blind_spots, (seed, lines)
            found += bool(kinds)
    assert found > PROGRAMS / 6
