"""`bytesched run`: start a command on every rank."""

import argparse

from bytesched import settings
from bytesched.cli import job


def add_arguments(parser: argparse.ArgumentParser) -> None:
    job.add_cluster_options(parser)
    job.add_script_options(parser)
    parser.add_argument("--dry-run", action="store_true", help="print the mpirun command and stop")
    parser.formatter_class = argparse.RawDescriptionHelpFormatter
    parser.epilog = "settings (also keys in --config; none is needed):\n" + "\n".join(
        f"  {settings.variable(name):27}{field['help']}" for name, field in settings.FIELDS.items()
    )


def main(args: argparse.Namespace) -> int:
    if args.dry_run:
        print(job.describe(args))
        return 0
    return job.launch(args)
