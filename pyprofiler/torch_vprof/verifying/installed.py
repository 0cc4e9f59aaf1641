"""Tell the files that an installer or a download has put somewhere from the user's own."""

import csv
import os
from contextlib import suppress
from functools import cache
from pathlib import Path


@cache
def path_in_package(file: str) -> str | None:
    """The path within its folder of packages. None for the user's own, as after an editable install."""
    path = Path(os.path.abspath(file))
    for folder in path.parents:
        inner = path.relative_to(folder)
        is_environment = any(os.path.exists(folder / mark) for mark in ("pyvenv.cfg", "conda-meta"))
        if (
            folder.name in ("site-packages", "dist-packages", "transformers_modules")
            or folder.suffix == ".egg"
            or folder.parts[-2:] == ("torch", "hub")
            or os.path.exists(folder / "trusted_list")  # the same, wherever `TORCH_HOME` has put it
            or folder.name.startswith("models--")  # a download from Hugging Face
            or (is_environment and inner.parts[0] in ("bin", "lib", "lib64", "share"))
            or not _listed_in(folder).isdisjoint((path, folder / inner.parts[0]))
        ):
            return str(inner)
    return None


@cache
def _listed_in(folder: Path) -> set[Path]:
    """What `pip install --target` or the like has put there. An editable install lists no source."""
    listed: set[Path] = set()
    with suppress(OSError):
        for info in (*folder.glob("*.dist-info"), *folder.glob("*.egg-info")):
            if rows := _rows(info / "RECORD"):
                listed.update(folder / row for row in rows)
            elif info.suffix == ".dist-info":  # distributions and build systems remove the record
                names = [*_rows(info / "top_level.txt"), info.name.partition("-")[0]]
                listed.update(folder / f"{name}{suffix}" for name in names for suffix in ("", ".py"))
            listed.update(Path(os.path.normpath(info / row)) for row in _rows(info / "installed-files.txt"))
    return listed


def _rows(file: Path) -> list[str]:
    try:
        return [row[0] for row in csv.reader(os.fsdecode(file.read_bytes()).splitlines()) if row]
    except (OSError, csv.Error):
        return []
