"""Starting MPI: in ranks, never in their children, and not under the wrong launcher."""

import sys

import pytest
from ranks import run_command, run_script

from bytesched.cli import mpirun

START = """
from bytesched.comm.bootstrap import start_mpi
MPI = start_mpi()
print("size", MPI.COMM_WORLD.size, MPI.Query_thread() == MPI.THREAD_MULTIPLE)
"""
CHILDREN = """
import multiprocessing, os, subprocess, sys
import bytesched.lineage

def child():
    try:
        bytesched.barrier()
    except bytesched.ByteschedError:
        print("child of", bytesched.rank(), bytesched.size(), bytesched.local_rank(), flush=True)

def start_children():
    for method in ("fork", "spawn"):
        process = multiprocessing.get_context(method).Process(target=child)
        process.start()
        process.join()
    if "RANK" in os.environ:
        subprocess.run([sys.executable, __file__, "child"])
    if os.fork() == 0:
        child()
        sys.exit()  # runs the exit hooks that it inherited
    os.wait()

if sys.argv[1:]:
    child()
elif __name__ == "__main__":
    if "RANK" in os.environ:
        start_children()
    bytesched.init()
    start_children()
    print("size", bytesched.broadcast_object(bytesched.size()))
"""


@pytest.mark.parametrize(
    "before",
    [
        "",
        "from mpi4py import MPI",
        "import mpi4py; mpi4py.rc.initialize = False; import mpi4py.MPI",
    ],
)
def test_script_with_no_launcher_is_one_rank(before):
    done = run_script(before + START, None)
    assert (done.returncode, done.stdout, done.stderr) == (0, "size 1 True\n", "")


def test_plain_mpirun_works(tmp_path):
    (tmp_path / "script.py").write_text(START + "assert MPI.COMM_WORLD.size == 2")
    launcher = mpirun.find(None).command(2, {}, [], None)
    done = run_command([*launcher, sys.executable, tmp_path / "script.py"])
    assert (done.returncode, done.stdout.count("size")) == (0, 2)


@pytest.mark.parametrize(
    ("np", "expected"),
    [
        (None, ["child of 0 1 0"] * 3 + ["size 1"]),
        (2, ["child of 0 2 0"] * 8 + ["child of 1 2 1"] * 8 + ["size 2"] * 2),
    ],
)
def test_children_know_their_parents_place_and_never_start_mpi(np, expected):
    done = run_script(CHILDREN, np)
    assert (done.returncode, sorted(done.stdout.splitlines())) == (0, expected), done.stderr


@pytest.mark.parametrize("np", [None, 2])
def test_fork_server_that_imports_the_script_never_starts_mpi(np):
    source = """
    import multiprocessing, sys, bytesched
    RANK = bytesched.rank()

    def look():
        return RANK, bytesched.rank(), "mpi4py.MPI" in sys.modules

    if __name__ == "__main__":
        with multiprocessing.get_context("forkserver").Pool(1) as pool:
            assert pool.apply(look) == (RANK, RANK, False)
    """
    done = run_script(source, np)
    assert (done.returncode, done.stderr) == (0, "")


@pytest.mark.parametrize(
    ("before", "env", "remedy"),
    [
        ("", {"RANK": 0, "WORLD_SIZE": 2, "LOCAL_RANK": 0}, "bytesched run"),
        ("", {"SLURM_PROCID": 0, "SLURM_STEP_NUM_TASKS": 4, "SLURM_LOCALID": 0}, "srun started 4"),
        ("", {"MPI4PY_LIBMPI": "/missing/libmpi.so"}, "pip install"),
        ("import mpi4py; mpi4py.rc.thread_level = 'single'; import mpi4py.MPI", {}, "thread_level"),
        ("from mpi4py import MPI; MPI.Finalize()", {}, "finalized"),
    ],
)
def test_unusable_start_is_refused_with_the_remedy(before, env, remedy):
    done = run_script(before + START, None, env=env)
    assert done.returncode == 1
    assert "LaunchError" in done.stderr
    assert remedy in done.stderr
