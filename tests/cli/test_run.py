"""What `bytesched run` gives its ranks, and what it refuses."""

import argparse
import json
import shlex
import sys
from pathlib import Path

import pytest
from ranks import BYTESCHED, run_command, run_script

from bytesched.cli import hosts, job, keeper, main
from bytesched.comm.defaults import TRANSPORT_DEFAULTS

AWKWARD = "a b 'c' \"d\" $HOME `id` ; , = \\ é\nnext"
REPORT = """
import json, os, socket, sys
env = dict(os.environ)
from bytesched import settings
from bytesched.comm.bootstrap import start_mpi
comm = start_mpi().COMM_WORLD
master = os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])
server = socket.create_server(("", master[1])) if comm.rank == 0 else None
comm.barrier()
socket.create_connection(master).close()
everything = comm.gather(dict(
    env=env, argv=sys.argv[1:], cwd=os.getcwd(), prefix=sys.prefix,
    host=socket.gethostname(), cpus=len(os.sched_getaffinity(0)), settings=vars(settings.resolve()),
))
if comm.rank == 0:
    print(json.dumps(everything))
"""


@pytest.mark.parametrize("lab", [None, 2], ids=["one-host", "two-hosts"])
def test_ranks_get_the_launchers_world_unchanged(lab, tmp_path):
    folder = tmp_path / "a 'folder' $x"
    folder.mkdir()
    (folder / "my script.py").write_text(REPORT)
    (folder / "c.toml").write_text('partition = "1KiB"\nop = "allreduce"\ncredit = 5000')
    arguments = [AWKWARD, ":", "-np", "", "--dry-run"]
    # Rank 0 is on the other host, so MASTER_ADDR cannot be this one's.
    where = ["-H", "host1,host0", "--interface", "eth0"] if lab else []
    options = ["-np", 3, *where, "--config", "c.toml", "--timeline", "t.json"]
    done = run_command(
        [
            "env",
            "-u",
            "OMP_NUM_THREADS",
            *BYTESCHED,
            "run",
            *options,
            "python",
            "my script.py",
            *arguments,
        ],
        env={"AWKWARD": AWKWARD, "BYTESCHED_CREDIT": "2KiB", "PATH": "/usr/bin:/bin", "RANK": 9},
        hosts=lab,
        cwd=folder,
    )
    assert done.returncode == 0, done.stderr
    ranks = json.loads(done.stdout)
    names = ("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE")
    places = [" ".join(rank["env"][name] for name in names) for rank in ranks]
    if lab:
        assert places == ["0 3 0 2", "1 3 1 2", "2 3 0 1"]
        assert [rank["host"] for rank in ranks] == ["host1", "host1", "host0"]
        assert {rank["env"]["GLOO_SOCKET_IFNAME"] for rank in ranks} == {"eth0"}
    else:
        assert places == ["0 3 0 3", "1 3 1 3", "2 3 2 3"]
        assert min(rank["cpus"] for rank in ranks) >= keeper.cores()
        assert ranks[0]["env"]["OMP_NUM_THREADS"] == str(max(keeper.cores() // 3, 1))
    for rank in ranks:
        assert (rank["argv"], rank["env"]["AWKWARD"]) == (arguments, AWKWARD)
        assert (rank["cwd"], rank["prefix"]) == (str(folder), sys.prefix)
        assert rank["env"].keys() >= TRANSPORT_DEFAULTS.keys()
        assert "BYTESCHED_CONFIG" not in rank["env"]
        expected = {"partition": 1024, "op": "allreduce", "credit": 2048}
        assert rank["settings"].items() >= {**expected, "timeline": str(folder / "t.json")}.items()


def test_output_is_tagged_in_whole_lines():
    source = "import sys\nfor i in range(300): print('line', i)\nsys.stderr.write('no newline')"
    done = run_script(source, 2, options=["--tag-output"])
    expected = [f"[{rank}] line {i}" for rank in range(2) for i in range(300)]
    assert sorted(done.stdout.splitlines()) == sorted(expected)
    assert "[1] no newline" in done.stderr


def test_standard_input_reaches_rank_0():
    done = run_command(["sh", "-c", 'echo typed | "$@"', "-", *BYTESCHED, "run", "head", "-n1"])
    assert done.stdout == "typed\n"


def test_dry_run_prints_a_command_that_works(capsys):
    assert main(["run", "-np", "2", "--dry-run", "sh", "-c", "echo $RANK/$WORLD_SIZE"]) == 0
    done = run_command(shlex.split(capsys.readouterr().out))
    assert sorted(done.stdout.split()) == ["0/2", "1/2"]


def test_until_ends_a_job_with_status_0(tmp_path):
    parser = argparse.ArgumentParser()
    job.add_cluster_options(parser)
    job.add_script_options(parser)
    args = parser.parse_args(["-np", "2", "sh", "-c", 'touch "$FLAG"; exec sleep 99'])
    flag = tmp_path / "flag"
    assert job.launch(args, {"FLAG": str(flag)}, until=flag.exists) == 0
    assert flag.exists()


def test_launcher_does_not_import_what_is_slow():
    source = "import sys, bytesched.cli.run; print({'torch', 'numpy', 'mpi4py'} & set(sys.modules))"
    assert run_script(source, None).stdout == "set()\n"


@pytest.mark.parametrize(
    ("words", "named"),
    [
        ("-np 0 true", "-np"),
        ("-np two true", "'two'"),
        ("-np 99999999 true", "limit"),
        ("-np 2", "name a command"),
        ("--nq=2 true", "--nq"),
        ("-np 3 -H localhost:2 true", "2 slots"),
        ("-H localhost:0 true", "localhost:0"),
        ("--hosts=-x true", "'-x'"),
        ("-H , true", "names no host"),
        ("--hostfile missing true", "'missing'"),
        ("--config missing.toml true", "'missing.toml'"),
        ("--timeline missing/t.json true", "missing/t.json"),
        ("--interface missing0 true", "'missing0'"),
        ("--mpirun missing true", "--mpirun"),
        ("missing-program", "'missing-program'"),
        ("python missing.py", "'missing.py'"),
    ],
)
def test_mistake_gets_one_line_that_names_it(words, named, capfd):
    assert main(["run", *words.split()]) == 2
    out, err = capfd.readouterr()
    assert (out, err.count("\n")) == ("", 1)
    assert named in err


@pytest.mark.parametrize(
    ("host", "status", "named"), [("host7", 2, "'host7'"), ("10.77.0.2", 1, "ssh")]
)
def test_host_that_cannot_be_used_ends_the_launch(host, status, named):
    """The lab knows no host7, and its ssh takes only names."""
    done = run_command([*BYTESCHED, "run", "-H", f"host0,{host}", "echo", "started"], hosts=2)
    assert done.returncode == status
    assert named in done.stderr.splitlines()[-1]
    assert "started" not in done.stdout


@pytest.mark.parametrize(
    "text",
    [
        "a:2\nb\n",
        "\ufeff# hosts\r\n\r\n  A  Slots = 2 max_slots=4 # big\r\n\tb",
        "a\nb\na\n",
    ],
)
def test_hostfile_is_read_as_people_save_it(text, tmp_path):
    Path(tmp_path, "hosts").write_bytes(text.encode())
    assert hosts.read_hostfile(str(tmp_path / "hosts")) == {"a": 2, "b": None}


@pytest.mark.parametrize(
    ("text", "ranks", "expected"),
    [
        ("a,b", None, {"a": 1, "b": 1}),
        ("a,b,c", 5, {"a": 2, "b": 2, "c": 1}),
        ("a,b,c", 1, {"a": 1}),
        ("a:4,b:4", 6, {"a": 4, "b": 2}),
        ("a,b:3,c", 7, {"a": 2, "b": 3, "c": 2}),
    ],
)
def test_ranks_fill_slots_and_share_the_other_hosts(text, ranks, expected):
    assert hosts.place(hosts.parse_list(text), ranks) == expected
