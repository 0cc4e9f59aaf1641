"""Saves that are a kernel's own state, which changes in every healthy job.

A replay cannot clear these: recurrent layers are never replayed, and batch norm's statistics get no copy.
"""

from torch_vprof.trace.model import Evidence

# The state of dropout's generator, which every call advances. Backward takes its masks from the workspace.
GENERATOR_STATES = {"CudnnRnnBackward0": "dropout_state", "MiopenRnnBackward0": "dropout_state"}

# In training mode, batch norm and its derivatives use the batch's own statistics. Most of these nodes say
# which mode they were made in, and the following exist only in that one.
ALWAYS_TRAINING = (
    "BatchNormWithUpdateBackward0",
    "CudnnBatchNormBackwardBackward0",
    "MiopenBatchNormBackwardBackward0",
)
_RUNNING_STATISTICS = ("running_mean", "running_var")

# Saves that the node's own kernel uses as scratch memory, so that a second pass finds them changed.
WORKSPACES = {
    "CudnnRnnBackward0": "result3",
    "MiopenRnnBackward0": "result3",
    "MkldnnRnnLayerBackward0": "result3",
}


def is_own_scratch(evidence: Evidence) -> bool:
    return evidence.reread and (evidence.node, evidence.role) in WORKSPACES.items()


def is_ignored_state(evidence: Evidence) -> bool:
    if evidence.role in _RUNNING_STATISTICS and (evidence.training or evidence.node in ALWAYS_TRAINING):
        return True
    return (evidence.node, evidence.role) in GENERATOR_STATES.items()
