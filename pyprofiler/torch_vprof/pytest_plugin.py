"""`pytest --vprof`. Every pytest run loads this file, so it imports nothing of ours without the flag."""

import pytest


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.getgroup("vprof").addoption(
        "--vprof", action="store_true", help="Fail each test during which torch_vprof has a finding."
    )


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line("markers", "no_vprof: do not record this test under --vprof")
    if config.getoption("--vprof"):
        from torch_vprof.pytest_recording import TestRecorder

        config.pluginmanager.register(TestRecorder(config))
