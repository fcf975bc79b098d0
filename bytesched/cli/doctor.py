"""`bytesched doctor`: run a probe on every rank, and judge what comes back."""

import argparse
import json
import signal
import sys
import tempfile
import time
from collections import defaultdict
from collections.abc import Iterator
from typing import Any, Literal, NamedTuple

from rich.console import Console
from rich.table import Column, Table
from rich.text import Text

from bytesched.cli import job, probe
from bytesched.comm.bootstrap import load_mpi
from bytesched.errors import LaunchError

DEADLINE_S = 60
DEADLINE_PER_RANK_S = 2
SLOW_LATENCY_S = 2e-3
SMALL_SHM_BYTES = 256 * 2**20
STYLES = {"ok": "green", "warning": "yellow", "problem": "bold red"}

Record = dict[str, Any]  # one line from the probe


class Finding(NamedTuple):
    level: Literal["ok", "warning", "problem"]
    subject: str
    text: str
    remedy: str = ""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    job.add_cluster_options(parser)
    parser.set_defaults(command=[sys.executable, "-P", "-m", probe.__name__])


def check_launcher(planned: job.Job) -> Finding:
    vendor, version = load_mpi().get_vendor()
    text = f"{planned.launcher.path} with {vendor} {'.'.join(map(str, version))}"
    if planned.launcher.open_mpi == (vendor == "Open MPI"):
        return Finding("ok", "launcher", text)
    remedy = "Name the library's own mpiexec with --mpirun, or the launcher's with MPI4PY_LIBMPI."
    return Finding("problem", "launcher", f"{text}: they belong to different MPIs", remedy)


def check_host(host: Record) -> Iterator[Finding]:
    name, ranks, gpus = host["host"], host["ranks"], host["gpus"]
    cards = ", ".join(f"{card} {ip}" for card, ip in host["interfaces"].items())
    facts = f"ranks: {ranks}, cores: {host['cores']}, interfaces: {cards or 'loopback only'}"
    yield Finding("ok", name, facts)
    if ranks > host["cores"]:
        yield Finding("warning", name, "more ranks than cores", "For speed, start fewer ranks.")
    if host["shm_bytes"] is not None and host["shm_bytes"] < SMALL_SHM_BYTES:
        text = f"/dev/shm holds only {host['shm_bytes'] >> 20} MiB, and MPI and NCCL use it"
        yield Finding("warning", name, text, "Enlarge it, as with `docker run --shm-size 1g`.")
    found = ", ".join(f"{gpus.count(model)} x {model}" for model in dict.fromkeys(gpus))
    yield Finding("ok", name, found or "no GPU, so CuPy and NCCL are not needed")
    if host["cuda_error"]:
        text = f"no NCCL, so GPU gradients go through host memory: {host['cuda_error']}"
        remedy = "Install the extra for your CUDA: cupy-cuda12 or cupy-cuda13."
        yield Finding("warning", name, text, remedy)
    if 0 < len(gpus) < ranks:
        text = "ranks share a GPU, so they take turns and cannot use NCCL"
        yield Finding("warning", name, text, f"Give this host slots={len(gpus)}.")


def check_versions(hosts: list[Record]) -> Iterator[Finding]:
    same = []
    for package in dict.fromkeys(package for host in hosts for package in host["versions"]):
        where = defaultdict(list)
        for host in hosts:
            where[host["versions"].get(package, "none")].append(host["host"])
        if len(where) == 1:
            same.append(f"{package} {next(iter(where))}")
            continue
        text = "; ".join(f"{version} on {', '.join(names)}" for version, names in where.items())
        yield Finding("problem", "versions", f"{package}: {text}", "Install one version on all.")
    if same:
        yield Finding("ok", "versions", ", ".join(same))


def check_interfaces(hosts: list[Record]) -> Iterator[Finding]:
    if len(hosts) > 1 and any(len(host["interfaces"]) > 1 for host in hosts):
        shared = set.intersection(*(set(host["interfaces"]) for host in hosts))
        text = "a host has several, and MPI may pick one that is slow or leads nowhere"
        remedy = f"Name the fastest with --interface. On every host: {', '.join(sorted(shared))}."
        if not shared:
            remedy = "No name is on every host: list the fast ones in UCX_NET_DEVICES."
        yield Finding("warning", "interfaces", text, remedy)


def check_links(links: list[Record]) -> Iterator[Finding]:
    for link in links:
        text = (
            f"{link['host']} to {link['peer']}: {link['bytes_per_s'] * 8e-6:,.0f} Mbit/s, "
            f"latency {link['latency_s'] * 1e6:,.0f} us"
        )
        if link["bytes_per_s"] < max(other["bytes_per_s"] for other in links) / 2:
            remedy = "Under half the best link's rate, and it sets the pace: check its card."
            yield Finding("warning", "link", text, remedy)
        elif link["latency_s"] > SLOW_LATENCY_S:
            remedy = "The latency is high: use nearby hosts, with a free core for each rank."
            yield Finding("warning", "link", text, remedy)
        else:
            yield Finding("ok", "link", text)


def run_probe(args: argparse.Namespace, ranks: int) -> tuple[dict[str, list[Record]], bool]:
    """The probe's records by kind, and whether it ran to its end."""
    deadline = time.monotonic() + DEADLINE_S + DEADLINE_PER_RANK_S * ranks
    records = defaultdict(list)
    with tempfile.TemporaryFile("w+", errors="replace") as output:
        status = job.launch(args, until=lambda: time.monotonic() > deadline, stdout=output)
        output.seek(0)
        for line in output:
            if text := line.partition(probe.MARK)[2]:
                record = json.loads(text)
                records[record["kind"]].append(record)
            else:
                print(line, end="", file=sys.stderr)
    if status == 128 + signal.SIGINT:
        raise KeyboardInterrupt
    return records, status == 0 and time.monotonic() < deadline


def examine(args: argparse.Namespace) -> Iterator[Finding]:
    try:
        planned = job.plan(args)
        yield (launcher := check_launcher(planned))
    except LaunchError as error:
        yield Finding("problem", "MPI", str(error))
        return
    if launcher.level != "ok":
        return
    records, finished = run_probe(args, planned.ranks)
    for world in records["world"]:
        yield Finding("ok", "MPI", f"ranks: {world['size']}, thread level: multiple")
    for name, message in sorted({(error["host"], error["message"]) for error in records["error"]}):
        yield Finding("problem", name, message)
    hosts = sorted(records["host"], key=lambda host: host["host"])
    for host in hosts:
        yield from check_host(host)
    yield from check_versions(hosts)
    if args.interface is None:
        yield from check_interfaces(hosts)
    yield from check_links(records["link"])
    if not finished and not records["error"]:
        text, remedy = (
            "the ranks did not start",
            f"Try `ssh HOST {sys.executable} -m bytesched -h`.",
        )
        if hosts:
            text = "the ranks started, but could not all talk to each other"
            remedy = "Open the firewall between the hosts, and name the network with --interface."
        yield Finding("problem", "hosts", text, remedy)


def main(args: argparse.Namespace) -> int:
    if (args.np, args.hosts, args.hostfile) == (None, None, None):
        args.np = 2  # so that there is a link to measure
    findings = list(examine(args))
    table = Table.grid(Column(), Column(), Column(overflow="fold"), padding=(0, 2))
    for level, subject, text, remedy in findings:
        table.add_row(Text(level, STYLES[level]), Text(subject), Text(f"{text}\n{remedy}".strip()))
    Console().print(table)
    return int(any(finding.level == "problem" for finding in findings))
