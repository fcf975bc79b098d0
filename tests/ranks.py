"""How tests start real ranks.

Many cases in one job
    Name the module `mpi_*.py`. Plain `pytest` runs it under `bytesched run`, once for each rank
    count, and reports every test with the failing rank's traceback (see conftest.py):

        RANKS = (2, 3)                  # default: (2,)
        TIMEOUT_S = 60                  # for each test; this is the default
        ENV = {"NAME": "value"}         # optional, for the ranks
        JOB = "torch"                   # optional: modules with one JOB and ENV share their ranks

        @pytest.mark.mpi(min_size=3)    # optional
        def test_sum(world_size):       # the argument is optional too
            assert bytesched.allreduce(numpy.ones(1), op="sum") == world_size

    `pytest tests/x/mpi_foo.py -k "sum and np3"` selects, and `-s` shows the ranks' output. The
    outer pytest imports the module too, so do not start MPI at import. `tmp_path` differs by rank;
    `mpi_tmp_path` is shared. After a failure, the remaining tests run in a new job if need be.

A job of its own, for crashes, signals and shutdown

        from ranks import run_script, start_script

        done = run_script("import sys; sys.exit(3)", 2)
        assert done.returncode == 3, done.stderr
        run_script(path, 4, args=["--steps", 3], options=["--tag-output"], hosts=2, rate="100mbit")

        with start_script(source, 2) as job:
            job.wait_for("ready", count=2)
            job.signal(signal.SIGTERM)
            done = job.finish()

    `np=None` runs plain Python with no launcher. `hosts` spreads the ranks over that many netlab
    hosts, and skips the test where namespaces are not allowed. `run_command` and `Job` do the same
    for any command line. A job that passes its deadline is killed whole and fails the test, and so
    does one that leaves a process behind.
"""

import contextlib
import functools
import os
import subprocess
import sys
import tempfile
import textwrap
import time
import uuid
from pathlib import Path

import psutil
import pytest

ROOT = Path(__file__).resolve().parent.parent
NETLAB = ROOT / "benchmarks" / "netlab"
BYTESCHED = [sys.executable, "-m", "bytesched"]
JOB_VARIABLE = "TEST_JOB_ID"  # inherited by every process of a job, however it detaches
# Outlives the command, or the end of the lab would hide what the command left running.
IN_LAB = '"$@"; echo $? >"$0.new"; mv "$0.new" "$0"; exec sleep 1000'


@functools.cache
def netlab_works():
    return subprocess.run([NETLAB, "2", "1gbit", "true"], capture_output=True).returncode == 0


class Job:
    """A running command. Leaving the `with` block kills whatever remains of it."""

    def __init__(self, argv, *, env=None, hosts=None, rate="none", timeout=60, cwd=None):
        if hosts and not netlab_works():
            pytest.skip("network namespaces are not allowed here")
        self.argv = [str(word) for word in argv]
        self._id = uuid.uuid4().hex
        self._deadline = time.monotonic() + timeout
        self._folder = tempfile.TemporaryDirectory()
        self._out, self._err, self._status = (Path(self._folder.name, n) for n in "123")
        lab = [NETLAB, str(hosts), rate, "bash", "-c", IN_LAB, self._status] if hosts else []
        variables = {**os.environ, **(env or {}), JOB_VARIABLE: self._id}
        with self._out.open("wb") as out, self._err.open("wb") as err:
            self._process = subprocess.Popen(
                lab + self.argv,
                env={name: str(value) for name, value in variables.items()},
                cwd=cwd,
                stdin=subprocess.DEVNULL,
                stdout=out,
                stderr=err,
                start_new_session=True,
            )

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for process in self.processes():
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()
        self._process.wait()
        self._folder.cleanup()

    def processes(self):
        """The job's living processes, on every host."""
        found = psutil.process_iter(["environ", "cmdline"])
        return [p for p in found if (p.info["environ"] or {}).get(JOB_VARIABLE) == self._id]

    def output(self):
        return [path.read_text(errors="replace") for path in (self._out, self._err)]

    def signal(self, number):
        """Signal the command itself, not its children."""
        next(p for p in self.processes() if p.info["cmdline"] == self.argv).send_signal(number)

    def wait_for(self, text, count=1):
        """Block until `text` has appeared `count` times in the output."""
        self._until(lambda: "".join(self.output()).count(text) >= count, f"no {text!r} came")

    def finish(self):
        """Block until the command ends, and return it as a CompletedProcess."""
        self._until(lambda: self._returncode() is not None, "the job did not end in time")
        self._deadline = time.monotonic() + 5
        self._until(lambda: not self._left_behind(), "processes were left behind")
        return subprocess.CompletedProcess(self.argv, self._returncode(), *self.output())

    def _returncode(self):
        return int(self._status.read_text()) if self._status.exists() else self._process.poll()

    def _left_behind(self):
        commands = (process.info["cmdline"] or [] for process in self.processes())
        return [c for c in commands if str(NETLAB) not in c and c != ["sleep", "1000"]]

    def _until(self, condition, complaint):
        while not condition():
            if time.monotonic() > self._deadline:
                alive = "\n".join(" ".join(command)[:200] for command in self._left_behind())
                pytest.fail("\n".join([complaint, alive, *self.output()]), pytrace=False)
            time.sleep(0.02)


def run_command(argv, **job_options):
    """Run a command line to its end. The options are Job's."""
    with Job(argv, **job_options) as job:
        return job.finish()


@contextlib.contextmanager
def start_script(source_or_path, np, *, args=(), options=(), hosts=None, **job_options):
    """Start Python source (a str) or a file (a Path) on `np` ranks, and yield its Job."""
    with tempfile.TemporaryDirectory() as folder:
        script = source_or_path
        if isinstance(script, str) and ("\n" in script or not script.endswith(".py")):
            script = Path(folder, "script.py")
            script.write_text(textwrap.dedent(source_or_path))
        where = ["-H", ",".join(f"host{k}" for k in range(hosts))] if hosts else []
        launcher = [*BYTESCHED, "run", "-np", np, *where, *options] if np else []
        with Job([*launcher, sys.executable, script, *args], hosts=hosts, **job_options) as job:
            yield job


def run_script(source_or_path, np, **options):
    """Run a script to its end. Takes args, options, env, hosts, rate, timeout and cwd."""
    with start_script(source_or_path, np, **options) as job:
        return job.finish()
