"""The options that describe a job, and `launch`, which runs it. Shared by the subcommands."""

import argparse
import dataclasses
import os
import shlex
import shutil
import socket
import sys
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import IO, Any

from bytesched import files, settings
from bytesched.cli import hosts, keeper, mpirun
from bytesched.cli.supervisor import Supervisor
from bytesched.errors import UsageError
from bytesched.lineage import OWNER_VARIABLE

# Inside an allocation, mpirun takes the hosts from the batch system.
_ALLOCATIONS = ("SLURM_JOB_ID", "PBS_JOBID", "LSB_JOBID", "PE_HOSTFILE")
# The config travels as variables; the rest would tie the ranks to a job that this process is in.
_DROPPED = (settings.CONFIG_VARIABLE, OWNER_VARIABLE, "PMI_", "OMPI_COMM_WORLD_")


def _positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"expected a whole number above 0, not {text!r}")
    return int(text)


def add_cluster_options(parser: argparse.ArgumentParser, grace_s: int = 300) -> None:
    """Add the options that say where ranks run."""
    add, where = parser.add_argument, parser.add_mutually_exclusive_group().add_argument
    add("-np", "-n", "--np", type=_positive, metavar="N", help="ranks in all (default: one a slot)")
    where("-H", "--hosts", metavar="a,b:2", help="hosts, each with its slots if you wish")
    where("--hostfile", metavar="FILE", help="a file with HOST, HOST:N or 'HOST slots=N' a line")
    add("--interface", "--iface", metavar="NAME", help="the network interface between hosts")
    add("--mpirun", metavar="PATH", help="the MPI launcher (default: the library's own)")
    add("--tag-output", action="store_true", help="start each line of output with its rank")
    add(
        "--grace",
        type=_positive,
        default=grace_s,
        metavar="SECONDS",
        help=f"time to save once the job is told to end, even if a rank died (default: {grace_s})",
    )
    parser.set_defaults(config=None, timeline=None)


def add_script_options(parser: argparse.ArgumentParser) -> None:
    """Add the user's command and its settings."""
    parser.add_argument("--config", metavar="FILE", help="a TOML file of settings")
    parser.add_argument("--timeline", metavar="FILE", help=settings.FIELDS["timeline"]["help"])
    parser.add_argument("command", nargs=argparse.REMAINDER, help="such as: python train.py")


@dataclasses.dataclass(frozen=True)
class Job:
    """Checked options."""

    ranks: int
    hosts: dict[str, int]  # ranks by host; empty leaves the choice to mpirun
    command: list[str]
    environ: dict[str, str]
    launcher: mpirun.Mpirun

    def argv(self, address: str | None = None) -> list[str]:
        variables = [*self.environ, keeper.CONTACT_VARIABLE]
        return [
            *self.launcher.command(self.ranks, self.hosts, variables, address),
            *(sys.executable, "-I", "-S", keeper.__file__),
            # One word, because mpirun would split the command at a ":".
            shlex.join(self.command),
        ]


def _environ(args: argparse.Namespace, extra: Mapping[str, str]) -> dict[str, str]:
    given = {**os.environ, **extra}
    if args.config is not None:
        given[settings.CONFIG_VARIABLE] = args.config
    values = settings.from_environment(given)
    if args.timeline is not None and settings.variable("timeline") not in extra:
        values["timeline"] = settings.parse("timeline", args.timeline, "--timeline")
    if "timeline" in values:
        values["timeline"] = os.path.abspath(values["timeline"])
        files.check_writable(values["timeline"], "timeline")
    return {
        "PYTHONUNBUFFERED": "1",
        **{name: value for name, value in given.items() if not name.startswith(_DROPPED)},
        **settings.to_environment(values),
        **mpirun.interface_variables(args.interface),
        # `python` is then this one, whether or not its venv is activated.
        "PATH": os.pathsep.join(
            dict.fromkeys([os.path.dirname(sys.executable), *os.get_exec_path(given)])
        ),
    }


def plan(args: argparse.Namespace, extra_env: Mapping[str, str] | None = None) -> Job:
    """Check the options, without starting anything or using the network."""
    command = args.command[1:] if args.command[:1] == ["--"] else args.command
    if not command:
        raise UsageError("name a command to run, as in `bytesched run -np 2 python train.py`")
    if command[0].endswith(".py"):
        command = [sys.executable, *command]
    if args.interface is not None and args.interface not in (known := hosts.interfaces()):
        raise UsageError(f"--interface {args.interface!r}: this host has only {', '.join(known)}")
    slots: hosts.Slots = {"localhost": None}
    if args.hosts is not None:
        slots = hosts.parse_list(args.hosts)
    elif args.hostfile is not None:
        slots = hosts.read_hostfile(args.hostfile)
    placed = hosts.place(slots, args.np)
    return Job(
        ranks=sum(placed.values()),
        hosts=placed if args.hosts or args.hostfile else {},
        command=command,
        environ=_environ(args, extra_env or {}),
        launcher=mpirun.find(args.mpirun),
    )


def describe(args: argparse.Namespace) -> str:
    """The job as a shell command, with the variables that the launcher adds."""
    job = plan(args)
    added = [f"{name}={text}" for name, text in job.environ.items() if os.environ.get(name) != text]
    return shlex.join(["env", *added, *job.argv()])


def _check_command(job: Job) -> None:
    program, *rest = job.command
    if shutil.which(program, path=job.environ["PATH"]) is None:
        raise UsageError(f"{program!r}: no such program")
    script = rest[0] if rest and Path(program).name.startswith("python") else ""
    if script.endswith(".py") and not os.path.exists(script):
        raise UsageError(f"{script!r}: no such file")


def own_address(job: Job, interface: str | None) -> str | None:
    """Where other hosts reach this one, or None if the job has no others."""
    if others := hosts.remote(job.hosts):
        address = hosts.address_towards(others)
    elif not job.hosts and any(name in os.environ for name in _ALLOCATIONS):
        address = socket.gethostname()
    else:
        return None
    return hosts.interfaces()[interface] if interface else address


def launch(
    args: argparse.Namespace,
    extra_env: Mapping[str, str] | None = None,
    until: Callable[[], bool] | None = None,
    stdout: IO[Any] | None = None,
) -> int:
    """Run the job to its end and return its exit status. Call it from the main thread.

    `extra_env` wins over the options and the environment. `until` is called ten times a second;
    once it is true, the ranks are killed and the status is 0. `stdout` is a file for their output.
    """
    job = plan(args, extra_env)
    _check_command(job)
    address = own_address(job, args.interface)
    supervisor = Supervisor(job.ranks, address, args.tag_output, args.grace)
    return supervisor.run(job.argv(address), job.environ, until, stdout)
