"""Memory that torch does not own can vanish under a live save, and its deleter can be Python's."""

import ctypes
import mmap
import threading
import weakref
from functools import partial

import numpy
import pytest
import torch
from torch.utils.checkpoint import checkpoint

import torch_vprof
from support.tags import blind_spots, only_finding, pairs, results

ROWS = 1024


class UsesOnlyTheShape(torch.autograd.Function):
    @staticmethod
    def forward(ctx, weight, batch):
        ctx.save_for_backward(batch)
        return weight * len(batch)

    @staticmethod
    def backward(ctx, gradient):
        return gradient * len(ctx.saved_tensors[0]), None


def mapped(tmp_path):
    """A batch, and two ways to take its memory away: one gives SIGSEGV, the other SIGBUS."""
    with open(tmp_path / "batch", "w+b") as file:
        file.truncate(4 * 256 * ROWS)
        mapping = mmap.mmap(file.fileno(), 0)
    batch = torch.frombuffer(mapping, dtype=torch.float32).view(ROWS, 256)
    # To close the mapping would do too, but the next one might get its address.
    protect = partial(ctypes.CDLL(None).mprotect, ctypes.c_void_p(batch.data_ptr()), batch.nbytes, 0)
    return batch, {"protect": protect, "truncate": lambda: (tmp_path / "batch").write_bytes(b"")}


@pytest.mark.parametrize("option", ["audit", "deep", "repair"])
@pytest.mark.parametrize("when", ["before the save", "after the save", "after a write"])
@pytest.mark.parametrize("how", ["protect", "truncate"])
def test_memory_that_has_gone_is_a_blind_spot(how, when, option, tmp_path):
    weight = torch.ones(2, requires_grad=True)
    with torch_vprof.record(tmp_path / "trace.bin", **{option: True}) as recording:
        batch, take_away = mapped(tmp_path)
        if when == "before the save":
            take_away.pop(how)()
        loss = UsesOnlyTheShape.apply(weight, batch).sum()
        if when == "after a write":
            batch.data[3] = 1
        take_away.get(how, list)()
        loss.backward()
    assert weight.grad.tolist() == [ROWS, ROWS]
    assert not results(recording)["findings"] and "foreign_memory" in blind_spots(recording)


@pytest.mark.parametrize("repair", [False, True])
def test_memory_that_has_gone_can_be_replaced(repair, tmp_path):
    with torch_vprof.record(tmp_path / "trace.bin", repair=repair) as recording:
        batch, take_away = mapped(tmp_path)
        loss = UsesOnlyTheShape.apply(torch.ones(2, requires_grad=True), batch).sum()
        take_away["protect"]()
        batch.data = torch.zeros_like(batch)
        loss.backward()
    assert not results(recording)["findings"] and "foreign_memory" in blind_spots(recording)


def test_a_slice_of_a_storage_that_has_been_freed(audited):
    whole = torch.ones(16 << 20).untyped_storage()  # large enough to be unmapped when it is freed
    with audited:
        loss = UsesOnlyTheShape.apply(
            torch.ones(2, requires_grad=True), torch.empty(0).set_(whole[4096:])
        ).sum()
        whole.resize_(0)
        loss.backward()
    assert "foreign_memory" in blind_spots(audited)


def test_the_writer_of_a_column_of_a_large_array_is_named(audited):
    table = numpy.ones((4096, 256), "float32")
    with audited:
        for _ in range(3):
            loss = (torch.from_numpy(table[:, :1]) * torch.ones(1, requires_grad=True)).sum()  # [saved]
            sorted(number for number in range(500))
            table += 1  # [write]
            loss.backward()
    assert pairs(audited) == {("silent", "saved", "write")}


@pytest.mark.parametrize("columns", [slice(None), slice(0, 3), slice(0, None, 500)])
@pytest.mark.parametrize("rows", [5, 3000])
def test_a_change_in_it_is_found_and_measured(rows, columns, audited):
    array = numpy.ones((rows, 1000), "float32")
    batch = torch.from_numpy(array)[:, columns]
    with audited:
        loss = (batch * torch.ones(1, requires_grad=True)).sum()
        array *= 3
        loss.backward()
    values = only_finding(audited)["values"]
    assert (values["largest"], values["relative"]) == (2, pytest.approx(2))


def test_a_batch_that_dies_during_the_search_for_a_writer_is_freed_under_no_lock(audited):
    """The checked build aborts where it would be."""
    layer, freed = torch.nn.Linear(64, 1), []

    def steps(count, trains):
        for _ in range(count):
            array = numpy.ones((128, 64), "float32")
            weakref.finalize(array, lambda: freed.append(torch.ones(1).add_(1)))
            batch = torch.from_numpy(array)
            loss = layer(batch).sum() + checkpoint(layer, batch * 2, use_reentrant=False).sum()  # [saved]
            if trains:
                array *= 2
                loss.backward()

    with audited:
        threads = [threading.Thread(target=steps, args=each) for each in [(1, True), *[(100, False)] * 3]]
        threads[0].start()
        threads[0].join()
        for action in (threading.Thread.start, threading.Thread.join):
            list(map(action, threads[1:]))
    assert len(freed) == 301 and pairs(audited) == {("silent", "saved", None)}
