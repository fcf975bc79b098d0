"""An installed bytesched works away from the checkout, with its venv not activated."""

import os
import shutil
import subprocess
import sys
import zipfile

import pytest
from ranks import ROOT, run_command

SCRIPT = """
import sys, numpy, bytesched
assert bytesched.__file__.startswith(sys.prefix), bytesched.__file__
print("sum", int(bytesched.allreduce(numpy.ones(1), op="sum")[0]))
"""


def call(*argv, cwd=None):
    subprocess.run(argv, cwd=cwd, check=True, timeout=300)


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    """A repository of the working tree's package, so that building leaves the checkout clean."""
    folder = tmp_path_factory.mktemp("source")
    shutil.copytree(ROOT / "bytesched", folder / "bytesched")
    for name in ("pyproject.toml", "LICENSE", ".gitignore"):
        shutil.copy(ROOT / name, folder)
    git = ("git", "-c", "user.name=test", "-c", "user.email=test@localhost")
    for words in (("init", "-q"), ("add", "."), ("commit", "-qm", "Package", "--no-gpg-sign")):
        call(*git, *words, cwd=folder)
    return folder


def test_wheel_built_from_a_git_url_is_whole_and_brings_a_working_mpi(source, tmp_path):
    pip = (sys.executable, "-m", "pip", "-q", "--disable-pip-version-check")
    call(*pip, "wheel", "--no-deps", "-w", tmp_path, f"git+{source.as_uri()}")
    (wheel,) = tmp_path.glob("*.whl")
    names = set(zipfile.ZipFile(wheel).namelist())
    modules = {str(path.relative_to(source)) for path in source.glob("bytesched/**/*.py")}
    assert names >= {*modules, "bytesched/py.typed"}
    assert any(name.endswith("/LICENSE") for name in names)

    venv = tmp_path / "a venv"
    call(sys.executable, "-m", "venv", "--without-pip", venv)
    call(*pip, "--python", venv / "bin" / "python", "install", "--no-compile", wheel)
    (tmp_path / "train.py").write_text(SCRIPT)
    command = [venv / "bin" / "bytesched", "run", "-np", 2, "python", "train.py"]
    done = run_command(command, env={"PATH": os.defpath, "PYTHONPATH": ""}, cwd=tmp_path)
    assert (done.returncode, done.stdout) == (0, "sum 2\nsum 2\n"), done.stderr
