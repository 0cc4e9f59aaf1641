"""Run the real `vprof fix` on a command that hands its environment to `warm.py`, and so starts at once."""

import json
import socketserver
import subprocess
import sys
import tempfile
import textwrap
import threading
from contextlib import contextmanager
from functools import cache

from support import warm
from support.processes import run, script, vprof

HEADER = "import torch\nfrom torch import nn\nfrom torch.utils.checkpoint import checkpoint\n"
RESIDUAL = """
    layer = nn.Linear(4, 4)
    x = torch.randn(3, 4)
    x += layer(x)
    x.square().sum().backward()
"""
_CLIENT = """
import json, os, socket, sys
with socket.socket(socket.AF_UNIX) as server:
    server.connect(sys.argv[1])
    server.sendall(json.dumps(dict(os.environ)).encode() + b"\\n")
    status, output = json.load(server.makefile())
print(output)
sys.exit(status)
"""


def program(folder, *parts, name="train.py"):
    return script(folder, HEADER + "".join(map(textwrap.dedent, parts)), name)


@contextmanager
def warm_command(folder, ranks=1):
    """Give a command that acts as `python train.py` would, but imports it."""
    (folder / "main.py").write_text("import train\n")

    class Handler(socketserver.StreamRequestHandler):
        def handle(self):
            done = warm.python(folder, "main.py", ranks=ranks, env=json.loads(self.rfile.readline()))
            self.wfile.write(json.dumps([done.returncode, done.stdout + done.stderr]).encode())

    with (
        tempfile.TemporaryDirectory() as own,
        socketserver.UnixStreamServer(f"{own}/socket", Handler) as server,
    ):
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        try:
            yield [sys.executable, "-I", "-S", "-c", _CLIENT, server.server_address]
        finally:
            server.shutdown()


@cache
def can_confine():
    return subprocess.run("unshare -Urmpf --mount-proc true", shell=True, capture_output=True).returncode == 0


def fix(folder, *options, ranks=1):
    """The result also has `text`, the report on one line, and `edits`, the diff's changed lines.

    The warm process lies outside any confinement, which test_fix_confinement.py tests with real commands.
    """
    with warm_command(folder, ranks) as command:
        return with_parts(vprof(folder, "fix", "--allow-writes", "-o", "fix.patch", *options, "--", *command))


def with_parts(result):
    lines = result.stdout.splitlines()
    result.text = " ".join(result.stdout.split())
    changed = [line for line in lines if line.startswith(("-", "+")) and not line.startswith(("---", "+++"))]
    result.edits = [f"{line[0]} {line[1:].strip()}" for line in changed]
    return result


def apply_patch(folder):
    applied = run(["git", "apply", "fix.patch"], folder)
    assert applied.returncode == 0, applied.stderr
