"""On PYTHONPATH under `vprof run`."""
