"""However a job ends, its status is passed on and no process is left (`finish` checks that)."""

import re
import signal
import time

import pytest
from ranks import run_script, start_script

EVERYWHERE = pytest.mark.parametrize("hosts", [None, 2], ids=["one-host", "two-hosts"])
START = """
import os, signal, subprocess, sys, time
from bytesched.comm.bootstrap import start_mpi
comm = start_mpi().COMM_WORLD
"""
WAIT = """
print("ready", comm.rank, os.getpid())
time.sleep(100)
"""
STUBBORN_CHILD = """
subprocess.Popen(["sh", "-c", "trap '' TERM INT HUP; exec sleep 99"])
"""


def finish_promptly(job):
    began = time.monotonic()
    done = job.finish()
    assert time.monotonic() - began < 5
    return done


@EVERYWHERE
def test_failing_rank_ends_the_job_with_its_status_and_name(hosts):
    fail = "if comm.rank == 2: print('last words'); os._exit(3)\n"
    done = run_script(START + STUBBORN_CHILD + fail + WAIT, 3, hosts=hosts)
    assert done.returncode == 3
    assert "last words" in done.stdout
    assert re.search(r"bytesched: rank 2 on \S+ exited with status 3", done.stderr)
    assert "BAD TERMINATION" not in done.stdout + done.stderr


def test_killed_rank_is_named_though_a_peer_reports_first():
    source = """
import os, psutil, time
pids = comm.allgather(os.getpid())
if comm.rank == 0: os._exit(1)
while psutil.pid_exists(pids[0]): time.sleep(0.01)
time.sleep(0.05)
os.kill(os.getpid(), 9)
"""
    done = run_script(START + source, 2)
    assert done.returncode == 128 + 9
    assert re.search(r"bytesched: rank 1 on \S+ was ended by signal 9", done.stderr)


def test_rank_that_fails_before_mpi_starts_ends_the_job():
    done = run_script("import os\nassert os.environ['RANK'] == '0', 'too early'" + START, 2)
    assert done.returncode == 1
    assert "AssertionError: too early" in done.stderr


@EVERYWHERE
def test_abort_passes_its_status_on(hosts):
    done = run_script(START + "if comm.rank == 1: comm.Abort(7)\n" + WAIT, 2, hosts=hosts)
    assert done.returncode == 7


@pytest.mark.parametrize(
    "source",
    [
        "import os\nif os.environ['RANK'] == '1': raise SystemExit" + START,
        START + "if comm.rank == 1: os._exit(0)\ncomm.barrier()",
    ],
    ids=["before-mpi", "without-exit-hooks"],
)
def test_rank_that_deserts_with_status_0_is_named(source):
    done = run_script(source, 2)
    assert done.returncode == 1
    assert re.search(r"rank 1 on \S+ finished early", done.stderr)


def test_ranks_that_all_skip_their_exit_hooks_succeed():
    assert run_script(START + "comm.barrier()\nos._exit(0)", 2).returncode == 0


def test_rank_that_succeeds_early_leaves_the_others_alone():
    source = "import os, time\ntime.sleep(1.3 * int(os.environ['RANK']))\nprint('done')"
    done = run_script(source, 2)
    assert (done.returncode, done.stdout.split()) == (0, ["done", "done"])


@pytest.mark.parametrize("victim", ["os.getpid()", "os.getppid()"], ids=["rank", "keeper"])
def test_killed_process_on_another_host_ends_the_job(victim):
    kill = (
        f"comm.barrier()\nif comm.rank == 1: print('now'); time.sleep(.1); os.kill({victim}, 9)\n"
    )
    with start_script(START + STUBBORN_CHILD + kill + WAIT, 2, hosts=2) as job:
        job.wait_for("now")
        done = finish_promptly(job)
    assert done.returncode != 0


def test_ctrl_c_gives_tracebacks_and_ends_even_a_deaf_rank():
    deaf = "if comm.rank == 1: signal.signal(signal.SIGINT, signal.SIG_IGN)\n"
    with start_script(START + STUBBORN_CHILD + deaf + WAIT, 2, hosts=2) as job:
        job.wait_for("ready", 2)
        job.signal(signal.SIGINT)
        done = finish_promptly(job)
    assert done.returncode == 130
    assert "KeyboardInterrupt" in done.stderr


@EVERYWHERE
def test_ranks_do_not_outlive_a_killed_launcher(hosts):
    with start_script(START + STUBBORN_CHILD + WAIT, 2, hosts=hosts) as job:
        job.wait_for("ready", 2)
        job.signal(signal.SIGKILL)
        assert finish_promptly(job).returncode != 0


@pytest.mark.parametrize(
    ("number", "hosts"), [(signal.SIGTERM, None), (signal.SIGTERM, 2), (signal.SIGUSR1, 2)]
)
def test_every_handler_has_time_to_save_though_another_rank_has_died(number, hosts):
    handle = f"""
worker = subprocess.Popen(["sleep", "99"])
def save(*_):
    time.sleep(0 if comm.rank == 0 else 1.6)
    print("saved", comm.rank, "worker alive:", worker.poll() is None)
    os._exit(5)
signal.signal({int(number)}, save)
"""
    with start_script(START + handle + WAIT, 3, hosts=hosts) as job:
        job.wait_for("ready", 3)
        job.signal(number)
        done = job.finish()
    assert done.returncode == 5
    for rank in range(3):
        assert f"saved {rank} worker alive: True" in done.stdout


def test_job_goes_on_after_a_signal_that_its_ranks_handle():
    source = """
signals = []
signal.signal(signal.SIGUSR1, lambda *_: signals.append(1))
print("ready")
while not signals:
    time.sleep(0.01)
print("sum", comm.allreduce(len(signals)))
"""
    with start_script(START + source, 2) as job:
        job.wait_for("ready", 2)
        job.signal(signal.SIGUSR1)
        done = job.finish()
    assert (done.returncode, done.stdout.count("sum 2")) == (0, 2)


def test_grace_bounds_the_wait_for_a_rank_that_never_ends():
    deaf = "if comm.rank == 1: signal.signal(signal.SIGTERM, signal.SIG_IGN)\n"
    with start_script(START + deaf + WAIT, 2, options=["--grace", 1]) as job:
        job.wait_for("ready", 2)
        job.signal(signal.SIGTERM)
        assert finish_promptly(job).returncode == 128 + signal.SIGTERM


def test_the_rank_that_failed_first_gives_the_status_though_it_is_slow_to_die():
    source = """
    import os, sys, time, bytesched
    rank, leave = bytesched.rank(), os._exit
    bytesched.barrier()
    if rank == 1:
        def slowly(status):
            open(sys.argv[0] + ".dying", "w").close()
            time.sleep(0.5)
            leave(status)
        os._exit = slowly
        sys.exit(3)
    while not os.path.exists(sys.argv[0] + ".dying"):
        time.sleep(0.01)
    time.sleep(0.2)
    raise ConnectionError
    """
    done = run_script(source, 2)
    assert done.returncode == 3 and "rank 1 on" in done.stderr, done.stderr
