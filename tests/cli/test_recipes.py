"""The recipes in launch/ that need no batch system."""

import os
import sys

from ranks import ROOT, run_command

SCRIPT = """
import socket, bytesched
print(f"{bytesched.rank()}/{bytesched.size()}@{socket.gethostname()}")
"""


def test_mpirun_recipe_spreads_ranks_as_its_hostfile_says():
    env = {"PATH": os.pathsep.join([os.path.dirname(sys.executable), *os.get_exec_path()])}
    env |= {
        "OMPI_ALLOW_RUN_AS_ROOT": 1,
        "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": 1,
        "PYTHONUNBUFFERED": "",
    }
    recipe = ["launch/mpirun.sh", "launch/hostfile", 4, "-c", SCRIPT]
    done = run_command(recipe, env=env, hosts=2, cwd=ROOT)
    assert done.returncode == 0, done.stderr
    assert sorted(done.stdout.split()) == ["0/4@host0", "1/4@host0", "2/4@host1", "3/4@host1"]
