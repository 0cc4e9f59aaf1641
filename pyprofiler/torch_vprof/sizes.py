"""Sizes in bytes, as users give them in flags, variables and pyproject.toml."""

import operator
import re
from fractions import Fraction

DEFAULT_MAX_BYTES = 64 << 20
_LEAST_MAX_BYTES = 64 << 10
_MOST_MAX_BYTES = 64 << 30
_SIZE = re.compile(r"(\d{1,20}(?:\.\d{1,20})?)\s*(?:([kmgt])(i?b)?|b)?", re.IGNORECASE | re.ASCII)


def checked_max_bytes(max_bytes: int) -> int:
    try:
        size = operator.index(max_bytes)
    except TypeError:
        raise TypeError(f"max_bytes must be an integer, such as 64 << 20, not {max_bytes!r}") from None
    if not _LEAST_MAX_BYTES <= size <= _MOST_MAX_BYTES:
        raise ValueError(f"max_bytes must be from 64 KiB to 64 GiB, not {size:,} bytes")
    return size


def parse_size(text: str) -> int:
    """Read 65536, 64M, 64MiB or 1.5G. As in GNU's tools, MB is a million bytes."""
    match = _SIZE.fullmatch(text.strip().replace("_", ""))
    if match is None:
        raise ValueError(f"{text!r} is not a size; write it like 64M, 1.5G or 1048576")
    number, prefix, unit = match.groups("")
    base = 1000 if unit.lower() == "b" else 1024
    return int(Fraction(number) * base ** ("kmgt".index(prefix.lower()) + 1 if prefix else 0))
