"""Put the C++ sources into the wheel. They are compiled later, against the user's own torch."""

import shutil
from pathlib import Path

from setuptools import setup
from setuptools.command.build_py import build_py


class BuildWithSources(build_py):
    def run(self) -> None:
        super().run()
        target = Path(self.build_lib, "torch_vprof", "csrc")
        shutil.rmtree(target, ignore_errors=True)
        shutil.copytree(Path(__file__).parent / "csrc", target)


setup(cmdclass={"build_py": BuildWithSources})
