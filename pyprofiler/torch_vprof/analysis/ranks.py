"""What sets ranks apart within a job."""

from collections.abc import Iterable


def format_ranges(ranks: Iterable[int]) -> str:
    """Write ranks as `0-616, 618-1023`."""
    spans: list[list[int]] = []
    for rank in sorted(set(ranks)):
        if spans and spans[-1][1] == rank - 1:
            spans[-1][1] = rank
        else:
            spans.append([rank, rank])
    return ", ".join(str(first) if first == last else f"{first}-{last}" for first, last in spans)
