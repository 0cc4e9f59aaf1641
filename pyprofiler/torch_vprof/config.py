"""A team's settings: `[tool.vprof]` in its pyproject.toml, joined with the caller's options."""

import os
import re
import sys
from collections.abc import Iterable
from functools import lru_cache
from itertools import accumulate, chain
from numbers import Real
from pathlib import Path
from typing import NamedTuple

from torch_vprof.sizes import DEFAULT_MAX_BYTES, checked_max_bytes, parse_size

_KEYS = ("ignore", "tolerance", "strict", "audit", "max-bytes")
# The parser recurses at each level, and takes quadratic time over the parts of a key.
_MOST_BYTES = 1 << 20
_DEEPEST = 64
_MOST_BYTES_SEARCHED = 16 << 20
_TEXT = re.compile(
    r"#.*|'''[\s\S]*?(?:'{3,5}|\Z)|\"\"\"(?:\\[\s\S]|[^\\])*?(?:\"{3,5}|\Z)|'[^'\n]*'?|\"(?:\\.|[^\"\\\n])*\"?"
)


class ConfigError(ValueError):
    """A pyproject.toml cannot be used. The message names the file and the cause."""


class Project(NamedTuple):
    """The fields have the names of a recording's settings."""

    ignore: tuple[str, ...] = ()
    tolerance: float = 0.0
    strict: bool = False
    audit: bool | None = None
    max_bytes: int = DEFAULT_MAX_BYTES

    def with_options(
        self,
        ignore: str | Iterable[str] = (),
        tolerance: float | None = None,
        strict: bool | None = None,
        audit: bool | None = None,
        max_bytes: int | None = None,
    ) -> "Project":
        """Patterns add to these. Any other option replaces the project's, unless it is None."""
        return Project(
            (*self.ignore, *_checked_ignore(ignore)),
            self.tolerance if tolerance is None else _checked_tolerance(tolerance),
            self.strict if strict is None else bool(strict),
            self.audit if audit is None else bool(audit),
            self.max_bytes if max_bytes is None else max_bytes,
        )


def of_project(folder: str | os.PathLike[str] = ".") -> Project:
    """Read the nearest pyproject.toml that has the table, in this folder or above it, as ruff does."""
    try:
        start = Path(folder).absolute()
    except OSError:  # the working folder has been deleted
        return Project()
    for parent in (start, *start.parents):
        file = os.path.join(parent, "pyproject.toml")
        try:
            if os.path.isfile(file):
                with open(file, "rb") as stream:
                    if (found := _parse(file, stream.read(_MOST_BYTES_SEARCHED))) is not None:
                        return found
        except OSError as error:
            raise ConfigError(f"{file} cannot be read: {error.strerror or error}") from error
    return Project()


@lru_cache(maxsize=16)  # a program may call record() at each step
def _parse(file: str, data: bytes) -> Project | None:
    # A file that never names us is not ours to find fault with. UTF-16 has zeros between the letters.
    if b"vprof" not in data.replace(b"\0", b""):
        return None
    if len(data) > _MOST_BYTES:
        raise ConfigError(f"{file} is larger than 1 MiB; move its data to a file of its own")
    if _depth(data.decode(errors="replace")) > _DEEPEST:
        raise ConfigError(f"{file} nests more than {_DEEPEST} levels; move that part to a file of its own")
    try:
        if sys.version_info >= (3, 11):
            import tomllib
        else:
            import tomli as tomllib

        document = tomllib.loads(data.decode("utf-8-sig"))
    except ImportError:  # `vprof run` lends this package to environments that lack its dependencies
        raise ConfigError(f"{file} cannot be read by this Python; install tomli") from None
    except UnicodeDecodeError:
        raise ConfigError(f"{file} is not UTF-8, which TOML requires; save it in that encoding") from None
    except ValueError as error:
        raise ConfigError(f"{file} is not valid TOML: {error}") from None
    tools = tools if isinstance(tools := document.get("tool"), dict) else {}
    if "vprof" not in tools:
        headings = [*document, *(f"tool.{name}" for name in tools)]
        if misnamed := [heading for heading in headings if heading.lower().endswith("vprof")]:
            raise ConfigError(f"{file}: [{misnamed[0]}] is not read; head it [tool.vprof]")
        return None
    table = tools["vprof"]
    if not isinstance(table, dict):
        raise ConfigError(f"{file}: tool.vprof must be one table, headed [tool.vprof]")
    if unknown := [key for key in table if key not in _KEYS]:
        known = f"{', '.join(_KEYS[:-1])} and {_KEYS[-1]}"
        raise ConfigError(f"{file}: [tool.vprof] has the unknown key {unknown[0]!r}; it takes {known}")
    try:
        return Project(
            ignore=_checked_ignore(table.get("ignore", ())),
            tolerance=_checked_tolerance(table.get("tolerance", 0.0)),
            strict=bool(_switch(table, "strict")),
            audit=_switch(table, "audit"),
            max_bytes=_max_bytes(table.get("max-bytes", DEFAULT_MAX_BYTES)),
        )
    except (TypeError, ValueError) as error:
        raise ConfigError(f"{file}: in [tool.vprof], {error}") from None


def _switch(table: dict[str, object], key: str) -> bool | None:
    if (value := table.get(key)) is None or isinstance(value, bool):
        return value
    raise TypeError(f"{key} must be true or false, without quotes, not {value!r}")


def _max_bytes(value: object) -> int:
    try:
        return checked_max_bytes(parse_size(str(value)))
    except ValueError:
        raise ValueError(f'max-bytes must be a size from "64K" to "64G", not {value!r}') from None


def _depth(document: str) -> int:
    """The most brackets that are open at once, or the most parts of one key."""
    structure = _TEXT.sub("", document)
    brackets = accumulate(1 if each in "[{" else -1 for each in re.findall(r"[][{}]", structure))
    parts = (each.count(".") + 1 for each in re.split(r"[=,\n]", structure))
    return max(chain(brackets, parts))


def _checked_ignore(ignore: object) -> tuple[str, ...]:
    patterns = (
        (ignore,)
        if isinstance(ignore, (str, bytes, dict)) or not isinstance(ignore, Iterable)
        else tuple(ignore)
    )
    for pattern in patterns:
        if not isinstance(pattern, (str, os.PathLike)):
            raise TypeError(f'ignore must list patterns, such as ["layers.py:212"], not {pattern!r}')
    return tuple(map(os.fspath, patterns))


def _checked_tolerance(tolerance: object) -> float:
    if isinstance(tolerance, bool) or not isinstance(tolerance, Real):
        raise TypeError(f"tolerance must be a number, such as 1e-6, not {tolerance!r}")
    if tolerance < 0 or not tolerance <= sys.float_info.max:
        raise ValueError(f"tolerance must be finite and 0 or more, such as 1e-6, not {tolerance!r}")
    return float(tolerance)
