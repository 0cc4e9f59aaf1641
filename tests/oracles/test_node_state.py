"""The tables of a kernel's own state must name saves that torch has."""

import pytest
import torch

from torch_vprof.analysis.findings.node_state import ALWAYS_TRAINING, GENERATOR_STATES, WORKSPACES


@pytest.mark.parametrize(
    ("node", "role"),
    [
        *GENERATOR_STATES.items(),
        *WORKSPACES.items(),
        *((node, role) for node in ALWAYS_TRAINING for role in ("running_mean", "running_var")),
    ],
)
def test_the_tables_name_saves_that_torch_has(node, role):
    """Most of these nodes run only on a GPU, but every build has their classes."""
    assert hasattr(getattr(torch._C._functions, node), f"_raw_saved_{role}")


@pytest.mark.parametrize("node", ALWAYS_TRAINING)
def test_a_node_that_always_trains_has_no_mode(node):
    assert not {"_saved_training", "_saved_train"} & set(dir(getattr(torch._C._functions, node)))
