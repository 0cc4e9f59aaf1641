"""Lays out ranks against findings so that one odd rank among a thousand still gets a column."""

import math
from collections import Counter
from typing import NamedTuple

from torch_vprof.analysis.job.fates import fates
from torch_vprof.analysis.job.job import Job
from torch_vprof.analysis.job.ranks import idle_ranks

_ON_A_PHONE = 4  # the columns that it shows without scrolling
_COLUMNS = 16
_SHADES = 4


class Column(NamedTuple):
    ranks: tuple[int, ...]
    ending: str


class Cell(NamedTuple):
    ranks: int  # how many of the column's ranks have the finding
    least: int  # occurrences on one of those ranks
    most: int
    shade: int  # 0 where no rank has it


class HeatMap(NamedTuple):
    columns: list[Column]
    rows: list[list[Cell]]  # one for each of the job's findings


def heat_map(job: Job) -> HeatMap:
    counts = [{share.rank: share.occurrences for share in finding.shares} for finding in job.findings]
    columns = _columns(job)
    top = max((count for row in counts for count in row.values()), default=1)
    return HeatMap(columns, [[_cell(row, column, top) for column in columns] for row in counts])


def _columns(job: Job) -> list[Column]:
    """A column for each rank of a small job, else for each set of ranks that fared alike."""
    endings: dict[int, str] = dict(sorted(fates(job).items()))
    endings |= {rank: "idle" for rank in idle_ranks(job.members) if endings[rank] == "complete"}
    if len(endings) <= _ON_A_PHONE:
        return [Column((rank,), ending) for rank, ending in endings.items()]

    affected = [set(finding.ranks) for finding in job.findings]
    groups: dict[tuple[str, tuple[bool, ...]], list[int]] = {}
    for rank, ending in endings.items():
        groups.setdefault((ending, tuple(rank in ranks for ranks in affected)), []).append(rank)
    ended = Counter(endings.values())

    def rarity(group: tuple[str, tuple[bool, ...]]) -> tuple[int, int, int]:
        """How few ranks share its ending, or its having or lacking one of the findings."""
        ending, has = group
        peers = (
            len(ranks) if own else len(endings) - len(ranks) for ranks, own in zip(affected, has, strict=True)
        )
        return min([ended[ending], *peers]), len(groups[group]), -sum(has)

    columns = [Column(tuple(groups[group]), group[0]) for group in sorted(groups, key=rarity)]
    if len(columns) > _COLUMNS:
        rest = sorted(rank for column in columns[_COLUMNS - 1 :] for rank in column.ranks)
        columns[_COLUMNS - 1 :] = [Column(tuple(rest), "all others")]
    return columns


def _cell(counts: dict[int, int], column: Column, top: int) -> Cell:
    found = [counts[rank] for rank in column.ranks if rank in counts]
    if not found:
        return Cell(0, 0, 0, 0)
    heat = math.log(max(*found, 1)) / math.log(top) if top > 1 else 1
    return Cell(len(found), min(found), max(found), 1 + round(heat * (_SHADES - 1)))
