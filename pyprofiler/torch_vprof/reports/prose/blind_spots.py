"""What each reason for a blind spot means, and its remedy. csrc/core/traces.cpp lists the reasons."""

from torch_vprof.analysis.job.blind_spots import JobBlindSpot
from torch_vprof.reports.prose.wording import file_and_line, function_name, name_ranks, times

REASONS = {
    "copy_budget": (
        "Values were not compared in full: the budget for copies was spent, a graph may have been being "
        "captured, or a device had not answered. Outside a capture, `--deep` checks every save."
    ),
    "not_audited": (
        "Saves were not sampled, so a write by numpy or a raw kernel would be missed. `--audit` samples "
        "them on any device, except in a compiled graph on a side stream."
    ),
    "audit_budget": (
        "An audit had no time or memory left to sample a save, so a write by numpy or a raw kernel would be "
        "missed. `--deep` checks every save."
    ),
    "graph_capture": (
        "A save was not sampled because a graph may have been being captured, and a replay is not seen. "
        "Record a few steps without the capture."
    ),
    "opaque_tensor": (
        "The elements of a saved tensor are out of reach, as those of a sparse, nested or quantized one are. "
        "Conflicts on it are found, but silent changes are not."
    ),
    "data_replaced": (
        "An assignment to `.data` gave a save memory of another shape, dtype or device, or an expanded save "
        "full memory, which could not be compared with the old. Assign it after backward."
    ),
    "refilled_storage": (
        "A save's memory was freed and filled again, as FSDP does. It had no sample on that step, or came "
        "back within 1%, as in a reversible layer. `--audit` with `VPROF_AUDIT_INTERVAL=1` samples every "
        "step."
    ),
    "transfer_in_flight": (
        "A collective or a copy into pinned memory may still have been filling a tensor, so a change to it "
        "could not be judged. Wait for the transfer, and use a `.clone()` of its result."
    ),
    "recomputation": (
        "A checkpoint's recomputation differed by no more than rounding or in what may be a kernel's "
        "workspace, or it could not be compared with the forward. That cannot be told from a fault."
    ),
    "nested_backward": (
        "A Function's backward ran a pass of its own on something that was never seen to equal its output. "
        "That is right for a surrogate gradient or a reversible layer, and wrong for a checkpoint."
    ),
    "context_tensor": (
        "A tensor on a Function's `ctx` was changed by a raw kernel or by another backward, which may be "
        "meant, or `ctx` holds too much to look through. Keep what must not change with `save_for_backward`."
    ),
    "undecided_change": (
        "A save changed before backward fetched it, and the experiment could not tell whether the gradient "
        "did. To be safe, write to a `.clone()`."
    ),
    "saved_before_recording": (
        "This backward call read a save that was made while nothing was recording. Start the recording "
        "before the forward."
    ),
    "compiled_graph": (
        "What a compiled graph does to its saves is not all seen. Record a few steps without `torch.compile`."
    ),
    "freed_storage": (
        "Backward fetched a save whose memory had been freed, and the node raised nothing. If it needed more "
        "than the shape, its gradient is wrong."
    ),
    "caught_error": (
        "PyTorch refused a write or a tensor, and the error was caught, or the process was killed "
        "first. Libraries do that on purpose. To have it explained, let the error leave a `record()` block."
    ),
    "foreign_memory": (
        "A saved tensor lies in memory that torch does not own, and that could not be read: its owner had "
        "closed it, or it is on an accelerator. Conflicts on it are found, but silent changes are not."
    ),
    "crowded_gradient": (
        "A Function or a hook wrote to its gradient while thousands of others were waiting, and it could not "
        "be told whether one of those shares the changed elements. Write to a `.clone()` of the gradient."
    ),
    "replica_room": (
        "The trace had no room for more checks of replicas, so a later drift would be missed. Raise "
        "`--max-bytes`."
    ),
}
_FROM_A_NEWER_RELEASE = "A newer release recorded this reason. Upgrade torch-vprof to read what it means."


def describe(spot: JobBlindSpot) -> str:
    frame, caller = spot.location.shown, spot.location.caller
    place = f"first at {file_and_line(frame)} in {function_name(frame)}" if frame else "place unknown"
    way = f", from {file_and_line(caller)}" if caller else ""
    if write := spot.write.shown:
        way += f", written at {file_and_line(write)} in {function_name(write)}"
    meaning = REASONS.get(spot.reason, _FROM_A_NEWER_RELEASE)
    return f"{spot.reason}, {times(spot.occurrences)} on {name_ranks(spot.ranks)}, {place}{way}. {meaning}"
