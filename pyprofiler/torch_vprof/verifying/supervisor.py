"""Run a command so that no process of it is left and, if asked, so that none of its writes reaches a file.

This is a program of its own, since only a process with one thread can enter a user namespace. It uses the
standard library alone. Bubblewrap is not used: its overlays fail on a folder with a mount below it, and few
machines have a release that offers them.

The command gets a new root, which shows each file system through an overlay whose upper layer is in memory.
Nothing real is in that root unless it is put there, and then only as a lower layer or read-only. So a step
that fails can make a path unreadable or unwritable, but never lets a write through.
"""

import ctypes
import json
import os
import re
import shutil
import signal
import stat
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

_NEW_MOUNTS, _NEW_IPC, _NEW_USER, _NEW_PIDS = 0x20000, 0x8000000, 0x10000000, 0x20000000
_BIND, _MOVE, _RECURSIVE, _PRIVATE = 1 << 12, 1 << 13, 1 << 14, 1 << 18
_NO_PROGRAMS_OR_DEVICES = 2 | 4 | 8
_MOUNT_SETATTR, _AT_CWD, _AT_RECURSIVE = 442, -100, 0x8000
_SET_DEATH_SIGNAL, _SET_SUBREAPER = 1, 36
# Device nodes and sockets do not work through an overlay. GPUs need the first, and name services the second.
_KERNELS_OWN = tuple(map(Path, ("/dev", "/proc", "/sys")))
_SHARED_MEMORY, _SOCKETS = Path("/dev/shm"), Path("/run")
_MOST_BYTES_COPIED = 256 << 20
_PATIENCE_SECONDS = 5.0
_libc = ctypes.CDLL(None, use_errno=True)


class Confinement(NamedTuple):
    shared: dict[str, str]  # the folders whose writes are real, by the path at which the command sees them
    expected: list[str]  # real paths of folders in which the command is likely to write
    own_pids: bool


def _check(result: int, what: str) -> None:
    if result < 0:
        raise OSError(f"{what}: {os.strerror(ctypes.get_errno())}")


def _mount(source: object, target: object, flags: int = 0, kind: str = "", options: str = "") -> None:
    paths = os.fsencode(str(source)), os.fsencode(str(target))
    _check(_libc.mount(*paths, kind.encode(), ctypes.c_ulong(flags), options.encode()), f"mounting {source}")


class _Root:
    def __init__(self, layers: Path, expected: list[Path]) -> None:
        lines = Path("/proc/self/mountinfo").read_bytes().splitlines()
        points = (re.sub(rb"\\(\d{3})", lambda m: bytes([int(m[1], 8)]), line.split()[4]) for line in lines)
        self._mounts = {Path(os.fsdecode(point)) for point in points}
        self._expected = {*expected, _SHARED_MEMORY}
        self._layers = layers
        self._room = _MOST_BYTES_COPIED
        self.overlays = 0
        self.path = layers / "root"
        _mount("tmpfs", layers, kind="tmpfs")
        self.path.mkdir()
        _mount("tmpfs", self.path, kind="tmpfs")

    def inside(self, path: Path) -> Path:
        return self.path / path.relative_to("/")

    def show(self, path: Path) -> None:
        """Put the file or folder into the new root, with all that is mounted below it."""
        try:
            is_kept = path == _SOCKETS or _is_kernels_own(path) or os.statvfs(path).f_flag & os.ST_RDONLY
            is_kept = is_kept or not path.is_dir()
        except OSError:  # the command could not reach it either
            return
        below = {each for each in self._mounts if path in each.parents}
        if is_kept or not self._overlay(path):
            if not is_kept and below and os.access(path, os.R_OK | os.X_OK):
                return self._show_entries(path)
            self._bind_read_only(path)
            below |= {each for each in self._expected if path in each.parents}
            below = {each for each in below if not _is_kernels_own(each)}
        for each in sorted(below):
            if below.isdisjoint(each.parents):
                self.show(each)

    def _overlay(self, path: Path) -> bool:
        upper, work = (self._layers / f"{name}{len(os.listdir(self._layers))}" for name in ("upper", "work"))
        work.mkdir()
        _make_like(path, upper)
        # An ordinary user cannot copy up a folder whose owner or group is another, nor anything below it.
        for folder in sorted({each for end in self._expected for each in (end, *end.parents)}):
            if path in folder.parents:
                _make_like(folder, upper / folder.relative_to(path))
        lower = os.open(path, os.O_PATH)  # by number, since the path may hold a comma or a colon
        try:
            for option in ("redirect_dir=on", "userxattr"):  # the first, to rename folders, needs privileges
                with suppress(OSError):
                    layers = f"lowerdir=/proc/self/fd/{lower},upperdir={upper.name},workdir={work.name}"
                    _mount("overlay", self.inside(path), kind="overlay", options=f"{layers},{option}")
                    self.overlays += 1
                    return True
            return False
        finally:
            os.close(lower)

    def _show_entries(self, folder: Path) -> None:
        """The kernel gives an ordinary user no overlay of a folder that has a mount below it."""
        for entry in folder.iterdir():
            try:
                status = entry.lstat()
            except OSError:
                continue
            target = self.inside(entry)
            may_change = folder in self._expected and os.access(entry, os.R_OK | os.W_OK)
            if stat.S_ISLNK(status.st_mode):
                target.symlink_to(os.readlink(entry))
            elif stat.S_ISREG(status.st_mode) and may_change and status.st_size <= self._room:
                self._room -= status.st_size
                shutil.copy2(entry, target)
            else:
                if stat.S_ISDIR(status.st_mode):
                    _make_like(entry, target)
                else:
                    target.touch()
                self.show(entry)

    def _bind_read_only(self, path: Path) -> None:
        _mount(path, self.inside(path), _BIND | _RECURSIVE)
        read_only = (ctypes.c_uint64 * 4)(1)
        where = ctypes.c_long(_AT_CWD), os.fsencode(self.inside(path)), ctypes.c_long(_AT_RECURSIVE)
        result = _libc.syscall(ctypes.c_long(_MOUNT_SETATTR), *where, read_only, ctypes.c_size_t(32))
        _check(result, "making a mount read-only, which needs Linux 5.12")


def _is_kernels_own(path: Path) -> bool:
    return any(map(path.is_relative_to, _KERNELS_OWN)) and not path.is_relative_to(_SHARED_MEMORY)


def _make_like(real: Path, new: Path) -> None:
    new.mkdir()
    with suppress(OSError):
        status = real.stat()
        new.chmod(stat.S_IMODE(status.st_mode))
        os.chown(new, status.st_uid, status.st_gid)


def _enter_namespaces(own_pids: bool) -> None:
    """A user namespace only where it is needed, since other owners' files cannot be copied up in one."""
    user, group = os.geteuid(), os.getegid()
    if _libc.unshare(_NEW_MOUNTS) < 0:
        _check(_libc.unshare(_NEW_USER | _NEW_MOUNTS), "making a user namespace")
        Path("/proc/self/setgroups").write_text("deny")
        Path("/proc/self/uid_map").write_text(f"{user} {user} 1")
        Path("/proc/self/gid_map").write_text(f"{group} {group} 1")
    _libc.unshare(_NEW_IPC)  # where it works, System V memory goes with the run
    if own_pids:
        _check(_libc.unshare(_NEW_PIDS), "making a PID namespace")


def _change_root(folder: Path, confinement: Confinement) -> None:
    working_folder = os.getcwd()
    # The supervisor stays outside these mounts, so that removing `folder` cannot reach into them.
    _check(_libc.unshare(_NEW_MOUNTS), "making a mount namespace")
    _mount("none", "/", _PRIVATE | _RECURSIVE)
    root = _Root(folder / "layers", [Path(each) for each in confinement.expected])
    os.chdir(folder / "layers")
    root.show(Path("/"))
    if not root.overlays:
        raise OSError("no overlay can be mounted")
    for seen, real in confinement.shared.items():
        _mount(real, root.inside(Path(seen)), _BIND)
    if confinement.own_pids:
        _mount("proc", root.path / "proc", _NO_PROGRAMS_OR_DEVICES, "proc")
    else:  # a process must still be able to set its own name and the like
        _mount("/proc", root.path / "proc", _BIND | _RECURSIVE)
    os.chdir(root.path)
    _mount(".", "/", _MOVE)
    os.chroot(".")
    os.chdir(working_folder)


def _run(folder: Path, confinement: Confinement | None, command: list[str]) -> int:
    """In a PID namespace this is the first process, whose end is that of all the others."""
    _libc.prctl(_SET_DEATH_SIGNAL, signal.SIGKILL)
    signal.pthread_sigmask(signal.SIG_SETMASK, [])
    try:
        if confinement:
            _change_root(folder, confinement)
        process = subprocess.Popen(command)
    except OSError as error:
        print(error, file=sys.stderr, flush=True)
        return 126
    while (ended := os.wait())[0] != process.pid:
        pass
    return _shell_status(ended[1])


def _shell_status(status: int) -> int:
    code = os.waitstatus_to_exitcode(status)
    return code if code >= 0 else 128 - code


def _end_descendants() -> None:
    """Whoever loses its parent becomes our child, and a child's id cannot be reused before we wait for it."""
    with suppress(ChildProcessError):
        while True:
            for file in Path("/proc").glob("[0-9]*/stat"):
                with suppress(OSError):
                    if int(file.read_bytes().rpartition(b")")[2].split()[1]) == os.getpid():
                        os.kill(int(file.parent.name), signal.SIGKILL)
            os.wait()


def main(parent: int, folder: Path, confinement: Confinement | None, command: list[str]) -> int:
    """End the command at SIGTERM, or when `parent` dies. In that case also remove its `folder`."""
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM, signal.SIGCHLD])
    _libc.prctl(_SET_SUBREAPER, 1)
    try:
        if confinement:
            _enter_namespaces(confinement.own_pids)
    except OSError as error:
        sys.exit(str(error))
    child = os.fork()
    if not child:
        os._exit(_run(folder, confinement, command))
    deadline = float("inf")
    while not (ended := os.waitpid(child, os.WNOHANG))[0] and time.monotonic() < deadline:
        received = signal.sigtimedwait([signal.SIGTERM, signal.SIGCHLD], 0.05)
        if (received and received.si_signo == signal.SIGTERM) or os.getppid() != parent:
            # A command whose writes are real gets the time to reach its next backward pass, and to unwind.
            deadline = min(deadline, time.monotonic() + (0 if confinement else _PATIENCE_SECONDS))
    _end_descendants()
    if os.getppid() != parent:
        shutil.rmtree(folder, ignore_errors=True)
    return _shell_status(ended[1])


if __name__ == "__main__":
    asked = json.loads(sys.argv[3])
    sys.exit(main(int(sys.argv[1]), Path(sys.argv[2]), asked and Confinement(*asked), sys.argv[4:]))
