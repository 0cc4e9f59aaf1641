"""The subcommands of `vprof`."""
