"""Compile the recorder against the user's own torch, once for each torch and Python."""

import hashlib
import os
import platform
import shlex
import shutil
import socket
import subprocess
import sys
import sysconfig
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import filelock
import torch

from torch_vprof.recording import stdio, toolchain
from torch_vprof.recording.caches import cache_folders, first_writable, is_trusted
from torch_vprof.recording.settings import RECORD_VARIABLE, RUN_VARIABLE
from torch_vprof.recording.toolchain import BuildError

_PACKAGE = Path(__file__).parent.parent
_LIBRARY = "_vprof.so"
_FLAGS = [
    "-std=c++20",
    "-DNDEBUG",
    "-fPIC",
    "-fvisibility=hidden",
    "-fno-plt",
    "-fno-strict-aliasing",
    "-Wall",
    "-Wextra",
]
# The folders of csrc/, lowest first. Each includes only those before it.
LAYERS = ("compat", "trace", "core", "origins", "saves", "values", "evidence", "events", "hooks")
# Torch's headers take most of the time, so the sources are compiled as two units. What a plain step runs
# is in the first, so that it inlines across files. The second is optimised less, to build sooner.
_RARELY_RUN = ("compat", "values", "evidence")
_UNITS = {
    "hot": [f"{folder}/*.cpp" for folder in LAYERS if folder not in _RARELY_RUN],
    "rest": [*(f"{folder}/*.cpp" for folder in _RARELY_RUN), "module.cpp"],
}
_LEVELS = {"hot": "-O2", "rest": "-O1"}
_LOG_LINES = 25
_ABANDONED_SECONDS = 24 * 3600


def library() -> Path:
    """Return the compiled recorder, building it first if need be."""
    toolchain.check_supported()
    key = _cache_key()
    caches = cache_folders()
    for cache in caches:
        if _is_built(cache, key):
            return cache / key / _LIBRARY
    try:
        cache = first_writable(caches)
        # The kernel drops this lock when its holder dies, so a killed build blocks nobody.
        with stdio.reserved(), filelock.FileLock(cache / f"{key}.lock"):
            if not _is_built(cache, key):
                _build(cache, key)
    except OSError as error:
        raise BuildError(
            f"the recorder cannot be built: {error}. Set VPROF_CACHE_DIR to a folder that can be written."
        ) from error
    return cache / key / _LIBRARY


def _sources() -> Path:
    installed = _PACKAGE / "csrc"
    return installed if installed.is_dir() else _PACKAGE.parent.parent / "csrc"


def _flags() -> list[str]:
    abi = f"-D_GLIBCXX_USE_CXX11_ABI={int(torch.compiled_with_cxx11_abi())}"
    return [*_FLAGS, abi, *shlex.split(os.environ.get("VPROF_CXXFLAGS", ""))]


def _cache_key() -> str:
    # Builds of one version differ between distributors, and the size of the library tells them apart.
    size = (toolchain.torch_libraries() / "libtorch_cpu.so").stat().st_size
    facts = [torch.version.git_version, size, sys.version, platform.machine(), platform.libc_ver(), _flags()]
    digest = hashlib.sha256(repr(facts).encode())
    for source in sorted([*_sources().rglob("*.cpp"), *_sources().rglob("*.h")]):
        digest.update(source.name.encode() + source.read_bytes())
    return f"torch{torch.__version__}-py{sysconfig.get_python_version()}-{digest.hexdigest()[:16]}"


def _is_built(cache: Path, key: str) -> bool:
    return os.path.isfile(cache / key / _LIBRARY) and is_trusted(cache)


def _build(cache: Path, key: str) -> None:
    rules = _ninja_rules()
    ninja = toolchain.find_ninja()
    if stdio.has_stderr():
        print(
            f"torch_vprof: compiling the recorder for torch {torch.__version__}. This happens once and takes "
            "a few minutes.",
            file=sys.stderr,
            flush=True,
        )
    # On some shared file systems the lock holds only within a node, so another node may be building too.
    node = hashlib.sha256(os.fsencode(socket.gethostname())).hexdigest()[:12]
    prefix = f"{key}.building-{node}-"
    for leftover in cache.glob(f"{key}.building-*"):
        with suppress(OSError):
            if (
                leftover.name.startswith(prefix)
                or time.time() - leftover.stat().st_mtime > _ABANDONED_SECONDS
            ):
                shutil.rmtree(leftover, ignore_errors=True)
    with tempfile.TemporaryDirectory(prefix=prefix, dir=cache) as name:
        folder = Path(name)
        for unit, patterns in _UNITS.items():
            files = [
                file.relative_to(_sources()) for part in patterns for file in sorted(_sources().glob(part))
            ]
            (folder / f"{unit}.cpp").write_text("".join(f'#include "{file}"\n' for file in files))
        (folder / "build.ninja").write_bytes(os.fsencode(rules))
        _run(
            [ninja],
            folder,
            f"the recorder does not compile against torch {torch.__version__}. It needs "
            f"{toolchain.SUPPORTED_COMPILER} (choose one with CXX), and a very new torch may need a newer "
            "torch-vprof",
        )
        # In a process of its own, where a crash stops nothing and a backward pass has no side effect.
        _run(
            [sys.executable, "-m", "torch_vprof.recording.self_test", str(folder / _LIBRARY)],
            folder,
            f"the recorder fails its self-test with this build of torch {torch.__version__}. Use a build "
            "of torch from PyPI or conda-forge",
        )
        (cache / key).mkdir(exist_ok=True)
        # The first library stays: over NFS, replacing it would crash the nodes that have loaded it.
        try:
            os.link(folder / _LIBRARY, cache / key / _LIBRARY)
        except OSError:
            if not _is_built(cache, key):  # the file system has no hard links
                os.replace(folder / _LIBRARY, cache / key / _LIBRARY)


def _ninja_rules() -> str:
    def words(*parts: object) -> str:
        return shlex.join(map(str, parts)).replace("$", "$$")

    compiler = f"{words(*toolchain.find_compiler())} $level {words(*_flags())}"
    includes = [part for folder in toolchain.include_folders() for part in ("-isystem", folder)]
    # No run path: torch has loaded these before us, wherever it is installed by then.
    libraries = [
        "-L",
        toolchain.torch_libraries(),
        "-lc10",
        "-ltorch_cpu",
        "-ltorch_python",
        "-ldl",
        "-pthread",
    ]
    return (
        f"rule compile\n  command = {compiler} {words('-I', _sources(), *includes)} -c $in -o $out\n"
        f"rule link\n  command = {compiler} -shared $in {words(*libraries)} -o $out\n"
        + "".join(f"build {unit}.o: compile {unit}.cpp\n  level = {_LEVELS[unit]}\n" for unit in _UNITS)
        + f"build {_LIBRARY}: link {' '.join(f'{unit}.o' for unit in _UNITS)}\n"
    )


def _run(command: list[str], folder: Path, failure: str) -> None:
    # A self-test that was itself recorded would wait for the lock of this build.
    environment = {
        name: value for name, value in os.environ.items() if name not in (RUN_VARIABLE, RECORD_VARIABLE)
    }
    # The self-test must find the very torch that this process found.
    environment["PYTHONPATH"] = os.pathsep.join([*map(os.path.abspath, sys.path), str(_PACKAGE.parent)])
    result = subprocess.run(
        command,
        cwd=folder,
        env=environment,
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        errors="replace",
    )
    if result.returncode != 0:
        lines = [line[:300] for line in result.stdout.splitlines()]
        telling = [line for line in lines if "error:" in line][:_LOG_LINES] or lines[-_LOG_LINES:]
        raise BuildError("\n  ".join([f"{failure}:", *telling]))
