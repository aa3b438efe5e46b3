"""The command line: a file for each command, which imports the engine only when it runs, so `--help` is instant.

This file imports nothing before `main` runs, because only `main` can answer Ctrl-C without a traceback.
"""

VERSION = "0.1.0"  # pyproject.toml reads it from here


def main(arguments: list[str] | None = None) -> None:
    """Exits with 0, or 1 for an error that the user can mend, 2 for bad usage and 130 for Ctrl-C."""
    try:
        from vkinfer.cli.imports import uncollected
        from vkinfer.cli.interrupts import interrupts_kept

        with interrupts_kept():
            with uncollected():
                from vkinfer.cli.app import run_command

            run_command(arguments)
    except KeyboardInterrupt:
        raise SystemExit(130) from None
