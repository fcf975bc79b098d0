"""The `bytesched` command.

A subcommand is a module here with `add_arguments(parser)` and `main(args) -> int`, and a line in
COMMANDS. Only the one that was asked for is imported.
"""

import argparse
import importlib
import sys
from collections.abc import Sequence
from typing import NoReturn

from bytesched.errors import ByteschedError, UsageError

COMMANDS = {
    "run": "start a training script on several ranks and hosts",
    "tune": "run a script for a few steps, and write the settings that suit it",
    "report": "show where a trace's time went, and predict other clusters",
    "doctor": "check MPI, hosts, GPUs and links, and say how to mend what is wrong",
}


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise UsageError(f"{message} (see `{self.prog} --help`)")


def main(argv: Sequence[str] | None = None) -> int:
    """Run a subcommand and return its exit status: 2 for a mistake in how it was called."""
    argv = sys.argv[1:] if argv is None else argv
    parser = _Parser(prog="bytesched", description="Exact gradient sync that hides the waiting.")
    parser.add_argument("--version", action="store_true", help="print the version")
    commands = parser.add_subparsers(metavar="COMMAND")
    for name, summary in COMMANDS.items():
        command = commands.add_parser(name, help=summary, description=summary, allow_abbrev=False)
        if name in argv[:1]:
            module = importlib.import_module(f"{__name__}.{name}")
            module.add_arguments(command)
            command.set_defaults(main=module.main)
    try:
        args = parser.parse_args(argv)
        if "main" in args:
            return int(args.main(args))
        if not args.version:
            parser.error(f"name a command: {', '.join(COMMANDS)}")
        from importlib.metadata import version  # slow to import, so not at the top

        print("bytesched", version("bytesched"))
        return 0
    except ByteschedError as error:
        print(f"bytesched: {error}", file=sys.stderr)
        return 2 if isinstance(error, UsageError) else 1
    except KeyboardInterrupt:
        return 130
