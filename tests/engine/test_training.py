import os

import numpy as np
import pytest
import torch

from bytesched import UsageError
from bytesched import engine as E


def make(seed=0, width=4, dtype=np.float64):
    rng = np.random.default_rng(seed)
    values = {"w": rng.normal(size=(3, width)), "a/b": rng.normal(size=width), "array": 1.5}
    return {name: E.Parameter(np.asarray(value, dtype)) for name, value in values.items()}


def inputs(step):
    return np.random.default_rng(step).normal(size=(5, 3))


def loss_of(parameters, x):
    return (((x @ parameters["w"] + parameters["a/b"]) * parameters["array"]) ** 2).mean()


def train(parameters, optimizer, steps):
    for step in steps:
        optimizer.zero_grad()
        for part in range(2):
            loss_of(parameters, inputs(2 * step + part)).backward()
        optimizer.step()


def values(parameters):
    return {name: p.numpy() for name, p in parameters.items()}


@pytest.mark.parametrize("kind", ["SGD", "Adam"])
@pytest.mark.parametrize(
    "common", [{}, {"grad_scale": 0.5}, {"grad_scale": 0.5, "clip_norm": 2, "clip_value": 0.5}]
)
def test_optimizers_equal_pytorch(kind, common):
    options = {"lr": 0.02, "weight_decay": 0.1}
    options |= {"momentum": 0.9} if kind == "SGD" else {"betas": (0.8, 0.9), "eps": 1e-3}
    ours = make()
    theirs = {name: torch.tensor(v, requires_grad=True) for name, v in values(ours).items()}
    optimizer = getattr(E, kind)({**ours, "tied": ours["w"]}, **options, **common)
    train(ours, optimizer, range(6))
    reference = getattr(torch.optim, kind)(theirs.values(), **options)
    for step in range(6):
        reference.zero_grad()
        for part in range(2):
            loss = loss_of(theirs, torch.tensor(inputs(2 * step + part)))
            (loss * common.get("grad_scale", 1)).backward()
        if "clip_norm" in common:
            norm = torch.nn.utils.clip_grad_norm_(theirs.values(), 2)
            torch.nn.utils.clip_grad_value_(theirs.values(), 0.5)
        reference.step()
    for name, tensor in theirs.items():
        np.testing.assert_allclose(ours[name].numpy(), tensor.detach(), rtol=1e-10)
    if "clip_norm" in common:
        assert optimizer.grad_norm.item() == pytest.approx(norm.item())


def test_float16_adam_keeps_its_type_and_small_gradients():
    weight = E.Parameter(np.ones(2, np.float16))
    (weight * 1e-4).sum().backward()
    E.Adam({"w": weight}, lr=0.25).step()
    np.testing.assert_array_equal(weight.numpy(), np.full(2, 0.75, np.float16), strict=True)


def test_bad_options_are_named():
    with pytest.raises(UsageError, match="lr must be"):
        E.SGD(make(), lr=-1)
    with pytest.raises(UsageError, match="beta2 must be"):
        E.Adam(make(), betas=(0.9, 1))
    with pytest.raises(UsageError, match="dict of Parameters"):
        E.SGD(list(make().values()), lr=1)


def test_initialisers_are_seeded_and_have_their_spread():
    for draw, std in [
        (lambda seed: E.init.uniform((200, 100), 3, seed=seed), 3**0.5),
        (lambda seed: E.init.normal((200, 100), 0.5, seed=seed), 0.5),
        (lambda seed: E.init.glorot((200, 100), seed=seed), (2 / 300) ** 0.5),
    ]:
        assert np.array_equal(draw(1), draw(1))
        assert not np.array_equal(draw(1), draw(2))
        assert draw(1).std() == pytest.approx(std, rel=0.02)
    assert E.init.constant(2, 7).tolist() == [7, 7]


@pytest.mark.parametrize("kind", [lambda p, lr: E.SGD(p, lr, 0.9), E.Adam])
def test_resumed_run_equals_the_unbroken_one(kind, tmp_path):
    unbroken, resumed = make(0, dtype=np.float32), make(1, dtype=np.float32)
    first, second = kind(unbroken, 0.01), kind(resumed, 0.5)
    train(unbroken, first, range(3))
    E.save(tmp_path / "run", unbroken, first)
    train(unbroken, first, range(3, 6))
    E.load(tmp_path / "run", resumed, second)
    train(resumed, second, range(3, 6))
    np.testing.assert_equal(values(resumed), values(unbroken))
    assert os.listdir(tmp_path) == ["run"]


def test_copies_are_independent():
    source, target = make(0), make(1)
    E.copy_parameters(source, target)
    train(source, E.SGD(source, 0.1), range(1))
    np.testing.assert_equal(values(target), values(make(0)))


def test_a_checkpoint_that_does_not_fit_changes_nothing(tmp_path):
    path, target = tmp_path / "run", make(1)
    optimizer = E.Adam(target)
    train(target, optimizer, range(1))
    before = values(target), optimizer.state_dict()
    renamed = {("v" if name == "w" else name): p for name, p in make().items()}
    wider = {**make(), "array": E.Parameter([1.0, 2.0])}
    for parameters, its_optimizer, message in [
        (renamed, E.Adam(renamed), "lacks w, and has an unknown v"),
        (wider, E.Adam(wider), r"array in shape \(2,\), but the parameter has shape \(\)"),
        (make(), E.SGD(make(), 1), "SGD's, not Adam's"),
        (make(), E.Adam(renamed), "saved state .* lacks w"),
        (make(), None, "without an optimizer"),
    ]:
        E.save(path, parameters, its_optimizer)
        with pytest.raises(UsageError, match=message):
            E.load(path, target, optimizer)
    with pytest.raises(UsageError, match="shape"):
        E.copy_parameters(wider, target)
    np.testing.assert_equal((values(target), optimizer.state_dict()), before)


def test_damaged_and_foreign_files_are_refused(tmp_path):
    path = tmp_path / "run.npz"
    E.save(path, make())
    whole = path.read_bytes()
    np.savez(path, index=np.array([{"format": 1}], object))
    pickled = path.read_bytes()
    np.savez(path, index=np.frombuffer(b'{"format": 1}', np.uint8))
    for contents in (b"", b"text", whole[:-40], pickled, path.read_bytes()):
        path.write_bytes(contents)
        with pytest.raises(UsageError, match="damaged, or is not a bytesched checkpoint"):
            E.load(path, make())


def test_a_failed_save_keeps_the_old_file(tmp_path, monkeypatch):
    def full_disk(_):
        raise OSError("No space left on device")

    E.save(tmp_path / "run", make(0))
    monkeypatch.setattr(os, "fsync", full_disk)
    with pytest.raises(OSError, match="No space"):
        E.save(tmp_path / "run", make(1))
    E.load(tmp_path / "run", loaded := make(2))
    np.testing.assert_equal(values(loaded), values(make(0)))
    assert os.listdir(tmp_path) == ["run"]
