import re

import pytest
from ranks import BYTESCHED, run_command

from bytesched.cli import doctor, mpirun

HOST = {"host": "a", "ranks": 2, "cores": 8, "interfaces": {"eth0": "10.77.0.1"}}
HOST |= {"shm_bytes": 2**30, "gpus": [], "cuda_error": None, "versions": {"torch": "2.13.0"}}


def run_doctor(*options, env=None, **job_options):
    env = {"COLUMNS": 300, **(env or {})}
    return run_command([*BYTESCHED, "doctor", *options], env=env, **job_options)


def complaints(findings):
    found = [finding for finding in findings if finding.level != "ok"]
    assert all(finding.remedy for finding in found)
    return "\n".join(f"{finding.text} {finding.remedy}" for finding in found)


def test_healthy_hosts_pass_and_their_link_is_measured():
    done = run_doctor("-H", "host0,host1", hosts=2, rate="100mbit")
    assert done.returncode == 0, done.stdout + done.stderr
    assert "thread level: multiple" in done.stdout
    assert "eth0 10.77.0.2" in done.stdout
    # Only the shaper's bound is certain on a busy machine.
    assert 0 < int(re.search(r"host0 to host1: (\d+) Mbit/s", done.stdout)[1]) < 120


def test_missing_library_is_a_problem():
    done = run_doctor(env={"MPI4PY_LIBMPI": "/missing/libmpi.so"})
    assert done.returncode == 1
    assert "pip install" in done.stdout


def test_launcher_of_another_mpi_is_a_problem(tmp_path):
    other = tmp_path / "mpiexec"
    other.write_text(f"#!/bin/sh\necho {'HYDRA' if mpirun.find(None).open_mpi else 'Open MPI'}\n")
    other.chmod(0o755)
    done = run_doctor("--mpirun", other)
    assert done.returncode == 1
    assert "different MPIs" in done.stdout


@pytest.mark.parametrize(
    ("change", "expected"),
    [
        ({"cores": 1}, "more ranks than cores"),
        ({"shm_bytes": 64 * 2**20}, "64 MiB"),
        ({"gpus": ["X"]}, "share a GPU"),
        ({"gpus": ["X", "X"], "cuda_error": "No module named 'cupy'"}, "cupy-cuda12"),
    ],
)
def test_each_fault_of_a_host_has_a_remedy(change, expected):
    assert complaints(doctor.check_host(HOST)) == ""
    assert expected in complaints(doctor.check_host(HOST | change))


def test_differences_between_hosts_are_named():
    other = HOST | {"host": "b", "versions": {}, "interfaces": {"eth0": "", "docker0": ""}}
    assert "torch: 2.13.0 on a; none on b" in complaints(doctor.check_versions([HOST, other]))
    assert "On every host: eth0." in complaints(doctor.check_interfaces([HOST, other]))
    fast = {"host": "a", "peer": "b", "bytes_per_s": 1e9, "latency_s": 1e-5}
    slow = complaints(doctor.check_links([fast, fast | {"peer": "c", "bytes_per_s": 1e8}]))
    assert "a to c" in slow
    assert "a to b" not in slow
