"""The folders that hold compiled recorders. `vprof fix` needs them too, and does not import torch."""

import os
import tempfile
from pathlib import Path


def cache_folders() -> list[Path]:
    if chosen := os.environ.get("VPROF_CACHE_DIR"):
        return [Path(chosen).absolute()]
    home = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    return [Path(home, "torch_vprof").absolute(), _shared_temporary_cache()]


def _shared_temporary_cache() -> Path:
    return Path(tempfile.gettempdir(), f"torch_vprof-{os.getuid()}")


def is_trusted(cache: Path) -> bool:
    # Anyone can make a folder of this name, and what it holds would be loaded as code.
    return cache != _shared_temporary_cache() or cache.lstat().st_uid == os.getuid()


def first_writable(caches: list[Path]) -> Path:
    for cache in caches:
        try:
            cache.mkdir(parents=True, exist_ok=True, mode=0o755)
        except OSError:
            continue
        if os.access(cache, os.W_OK) and is_trusted(cache):
            return cache
    raise PermissionError(f"{caches[0]} cannot be written")
