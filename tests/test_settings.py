import dataclasses

import pytest

from bytesched import settings
from bytesched.errors import UsageError
from bytesched.settings import Settings, resolve


@pytest.fixture
def config(tmp_path, monkeypatch):
    monkeypatch.setenv("BYTESCHED_CONFIG", str(tmp_path / "c.toml"))
    return tmp_path / "c.toml"


def test_keyword_beats_variable_beats_file(config, monkeypatch):
    config.write_text("partition = 1\ncredit = 1\ntimeout = 1")
    monkeypatch.setenv("BYTESCHED_PARTITION", "2")
    monkeypatch.setenv("BYTESCHED_CREDIT", "2")
    monkeypatch.setenv("BYTESCHED_TIMEOUT", "")
    assert resolve(partition=3, credit=None) == Settings(partition=3, credit=2, timeout=1)


def test_base_takes_the_place_of_the_environment(monkeypatch):
    monkeypatch.setenv("BYTESCHED_CREDIT", "2")
    assert resolve(Settings(credit=7), op="allreduce") == Settings(credit=7, op="allreduce")


@pytest.mark.parametrize(
    ("given", "size"),
    [(4096, 4096), ("512KiB", 2**19), ("1.5 mib", 3 * 2**19), ("2MB", 2 * 10**6), ("auto", None)],
)
def test_sizes(given, size):
    assert resolve(partition=given).partition == size


def test_every_setting_survives_the_trip_through_variables():
    values = Settings(1024, None, "allreduce", "nccl", 0.5, "a b.json", True, False, "fifo")
    variables = settings.to_environment(dataclasses.asdict(values))
    assert Settings(**settings.from_environment(variables)) == values


@pytest.mark.parametrize(
    ("name", "value"),
    [
        *[("partition", value) for value in (0, -1, True, "1XB", "1,024", "9" * 5000)],
        *[("timeout", value) for value in (0, "nan", "soon", True)],
        ("op", "ring"),
        ("encodings", 2),
        ("timeline", 5),
    ],
    ids=lambda value: str(value)[:12],
)
def test_bad_value_names_the_setting_and_its_source(name, value):
    with pytest.raises(UsageError, match=rf"^keyword: {name} must be .{{,120}}$"):
        resolve(**{name: value})


def test_misspelt_name_gets_the_nearest(config, monkeypatch):
    config.write_text("")
    with pytest.raises(UsageError, match="did you mean credit"):
        resolve(credits=None)
    monkeypatch.setenv("BYTESCHED_MY_OWN", "1")
    assert resolve() == Settings()
    monkeypatch.setenv("BYTESCHED_PARTITON", "1")
    with pytest.raises(UsageError, match=r"BYTESCHED_PARTITON.*did you mean partition"):
        resolve()


def test_config_is_read_as_people_save_it(config):
    config.write_bytes(
        '\ufeff# mine\r\nformat = 1\r\n\r\nShard-Optimizer = true\r\nOP = "AllReduce"'.encode()
    )
    assert resolve() == Settings(shard_optimizer=True, op="allreduce")


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"partition = ", "not valid TOML"),
        (b'{"partition": 1}', "not valid TOML"),
        (b"a = " + b"[" * 5000, "not valid TOML"),
        (b"\x89PNG", "not UTF-8"),
        (b"#" * 10**6, "limit"),
        (b"partition_size = 1", "did you mean partition"),
        (b"[project]\nname = 'x'", "unknown setting 'project'"),
        (b"credit = [1]", "credit must be"),
        (b"op = 'allreduce'\nOP = 'push_pull'", "twice"),
        (b"format = 2", "format is 2"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_bad_config_gets_one_line(config, content, cause):
    config.write_bytes(content)
    with pytest.raises(UsageError, match=rf"^config '.*c\.toml': .*{cause}.*$"):
        resolve()
