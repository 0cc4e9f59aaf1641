"""The `vprof` command. Each subcommand lives in `commands/` and imports what is heavy when it runs."""

import click


@click.group(context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(package_name="torch-vprof")
def main() -> None:
    """Find who overwrote a tensor that PyTorch's autograd had saved."""
