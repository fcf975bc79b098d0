"""Runs `mpi_*.py` modules on real ranks. ranks.py says how to write one.

The outer pytest starts a job for each `JOB` and rank count, in which every rank runs an inner
pytest. Ranks leave their reports as files, one for each test, and the outer pytest replays them.
"""

import faulthandler
import json
import os
import sys
import tempfile
import time
from pathlib import Path

import pytest
from ranks import BYTESCHED, run_command

REPORTS_VARIABLE = "TEST_REPORTS_FOLDER"
INNER = REPORTS_VARIABLE in os.environ
STARTUP_S = 90
AFTER_FAILURE_S = 2  # how long a rank that failed waits for the others


def is_mpi_module(node):
    return node.path.name.startswith("mpi_")


def timeout_s(item):
    return getattr(item.module, "TIMEOUT_S", 60)


def job_of(item):
    """Equal for tests that run in one job."""
    name, env = getattr(item.module, "JOB", item.path), getattr(item.module, "ENV", {})
    return name, item.callspec.params["world_size"], env


def pytest_generate_tests(metafunc):
    if is_mpi_module(metafunc.definition):
        if "world_size" not in metafunc.fixturenames:
            metafunc.fixturenames.append("world_size")
        metafunc.parametrize(
            "world_size", getattr(metafunc.module, "RANKS", (2,)), ids="np{}".format
        )


def pytest_configure(config):
    # Popped, so that a pytest started by a test is an outer one again.
    plugin = Rank(config, Path(os.environ.pop(REPORTS_VARIABLE))) if INNER else Outer(config)
    if INNER or not config.getoption("--with-mpi"):
        config.pluginmanager.register(plugin)


class Rank:
    """The inner side: runs the chosen tests, in step with the other ranks."""

    def __init__(self, config, folder):
        self.config, self.folder = config, folder
        self.chosen = json.loads((folder / "chosen").read_text())
        self.reports = []

    @pytest.hookimpl(trylast=True)
    def pytest_collection_modifyitems(self, items):
        by_id = {item.nodeid: item for item in items}
        items[:] = [by_id[nodeid] for nodeid in self.chosen]

    def pytest_runtest_logreport(self, report):
        self.reports.append(report)

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_protocol(self, item):
        self.reports = []
        faulthandler.dump_traceback_later(timeout_s(item), exit=True, file=sys.__stderr__)
        result = yield
        faulthandler.cancel_dump_traceback_later()
        index, serialise = (
            self.chosen.index(item.nodeid),
            self.config.hook.pytest_report_to_serializable,
        )
        draft = self.folder / f"draft.{os.environ['RANK']}"
        reports = [serialise(config=self.config, report=report) for report in self.reports]
        draft.write_text(json.dumps(reports, default=str))
        draft.rename(self.folder / f"{index}.{os.environ['RANK']}")
        failed = any(report.failed for report in self.reports)
        give_up = time.monotonic() + (AFTER_FAILURE_S if failed else timeout_s(item) + STARTUP_S)
        peers = [self.folder / f"{index}.{rank}" for rank in range(int(os.environ["WORLD_SIZE"]))]
        while not all(peer.exists() for peer in peers):
            if time.monotonic() > give_up:  # the others are waiting for this rank, in vain
                os._exit(1)
            time.sleep(0.002)
        return result

    def pytest_sessionfinish(self, session):
        if session.exitstatus == pytest.ExitCode.TESTS_FAILED:  # the reports tell of those
            session.exitstatus = pytest.ExitCode.OK


class Outer:
    """The outer side: starts jobs and replays their reports."""

    def __init__(self, config):
        self.config = config
        self.reports = {}  # by test: what to replay

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_protocol(self, item, nextitem):
        if not is_mpi_module(item):
            return None
        item.ihook.pytest_runtest_logstart(nodeid=item.nodeid, location=item.location)
        if item not in self.reports:
            rest = item.session.items[item.session.items.index(item) :]
            self.run_job([i for i in rest if is_mpi_module(i) and job_of(i) == job_of(item)])
        for report in self.reports[item]:
            item.ihook.pytest_runtest_logreport(report=report)
        item.session._setupstate.teardown_exact(nextitem)  # what earlier tests kept for this one
        item.ihook.pytest_runtest_logfinish(nodeid=item.nodeid, location=item.location)
        return True

    def run_job(self, items):
        """Run the tests, as far as the first that ends the job."""
        _, size, env = job_of(items[0])
        with tempfile.TemporaryDirectory() as name:
            folder = Path(name)
            (folder / "chosen").write_text(json.dumps([item.nodeid for item in items]))
            argv = [*BYTESCHED, "run", "-np", size, "--tag-output", sys.executable, "-m", "pytest"]
            argv += ["--with-mpi", "-qq", "--no-summary", "--capture=tee-sys", "-pno:cacheprovider"]
            argv += [f"--rootdir={self.config.rootpath}", f"--tb={self.config.option.tbstyle}"]
            argv += dict.fromkeys(item.path for item in items)
            env = {**env, REPORTS_VARIABLE: folder}
            try:
                deadline = STARTUP_S + sum(map(timeout_s, items))
                done = run_command(argv, env=env, timeout=deadline)
                status, output = done.returncode, done.stdout + done.stderr
            except pytest.fail.Exception as error:
                status, output = 1, str(error)
            if self.config.option.capture == "no":
                print(output)
            for index, item in enumerate(items):
                by_rank = [self.load(folder / f"{index}.{rank}") for rank in range(size)]
                crashed = not all(by_rank) or (status != 0 and item is items[-1])
                self.reports[item] = self.merge(item, by_rank, output if crashed else None)
                if crashed:
                    break

    def load(self, path):
        revive = self.config.hook.pytest_report_from_serializable
        found = json.loads(path.read_text()) if path.exists() else []
        for data in found:
            if isinstance(data["longrepr"], list):  # a skip: JSON has no tuples
                data["longrepr"] = tuple(data["longrepr"])
        return [revive(config=self.config, data=data) for data in found]

    @staticmethod
    def merge(item, by_rank, crash_output):
        """One rank's reports if all went well, or else one report with each failure in it."""
        failures = [
            f"---- rank {rank} of {len(by_rank)} ----\n{report.longreprtext}\n"
            + report.capstdout
            + report.capstderr
            for rank, reports in enumerate(by_rank)
            for report in reports
            if report.failed
        ]
        if crash_output is not None:
            failures.append(
                f"---- the job ended badly; its last output ----\n{crash_output[-8000:]}"
            )
        if not failures:
            return by_rank[0]
        return [
            pytest.TestReport(item.nodeid, item.location, {}, "failed", "\n".join(failures), "call")
        ]
