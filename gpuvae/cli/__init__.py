"""The command-line interface. No module here imports a numerical library before a command runs."""

from gpuvae.cli.commands import app
from gpuvae.cli.process import run_application

__all__ = ["app", "main"]


def main() -> None:
    """Run `gpuvae`."""
    run_application(lambda: app(prog_name="gpuvae"))
