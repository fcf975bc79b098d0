import ml_dtypes
import numpy as np
import pytest

from bytesched.comm import encodings
from bytesched.core import CreditTuner

DTYPES = [np.float32, np.float64, np.float16, ml_dtypes.bfloat16, np.complex64, np.int32, np.uint8]


def encoder(bytes_per_s=1e6, waited_s=100):
    tuner = CreditTuner()
    tuner.bytes_per_s = bytes_per_s
    made = encodings.Encoder(tuner)
    made.waited(waited_s)
    return made


def round_trip(values, using):
    """The share of the bytes that were sent."""
    steps, packed = using.encode(values)
    out = np.ones_like(values) if steps else packed
    if steps:
        using.decode(steps, packed.view(np.uint8).copy(), out)
    assert out.tobytes() == values.tobytes()
    return packed.nbytes / values.nbytes


@pytest.mark.parametrize("seed", range(60))
def test_any_values_arrive_with_all_their_bits(seed):
    rng = np.random.default_rng(seed)
    values = rng.normal(size=rng.integers(1, 60_000)).astype(np.float32)
    if rng.random() < 0.5:
        values = values.astype([np.float16, ml_dtypes.bfloat16][seed % 2]).astype(np.float32)
    for start in rng.integers(values.size, size=rng.integers(8)):
        values[start : start + values.size // 2] = 0
    odd = [np.nan, np.inf, -0.0, 1e-45, 1.2345678]
    values[rng.integers(values.size, size=rng.integers(3))] = odd[seed % 5]
    with np.errstate(all="ignore"):
        for dtype in DTYPES:
            assert round_trip(values.astype(dtype), encoder()) <= 1
        assert round_trip(np.frombuffer(rng.bytes(40_004), np.float32), encoder()) == 1


def test_each_encoding_saves_what_the_manual_says():
    values = np.random.default_rng(0).normal(size=(512, 256)).astype(np.float32)
    rested = encoder(waited_s=0)
    rows = np.where(np.arange(512)[:, None] % 16, np.float32(0), values)
    assert round_trip(rows.ravel(), rested) == 1 / 16
    for narrow in (np.float16, ml_dtypes.bfloat16):
        assert round_trip(values.astype(narrow).astype(np.float32).ravel(), rested) == 0.5
    assert 0.8 < round_trip(values.ravel(), encoder()) < 0.86


def test_exponents_are_coded_only_where_training_waits_for_a_slow_link():
    values = np.random.default_rng(0).normal(size=100_000).astype(np.float32)
    assert round_trip(values, encoder(waited_s=0)) == 1
    assert round_trip(values, encoder(bytes_per_s=1e9)) == 1
    assert round_trip(values, encoder()) < 1
    held_back = encoder()
    held_back.busy_peers.add(1)
    assert round_trip(values, held_back) == 1


def test_decoding_exponents_uses_up_the_time_to_spare():
    values = np.random.default_rng(0).normal(size=1_000_000).astype(np.float32)
    steps, packed = encoder().encode(values)
    receiver = encoder(waited_s=1e-9)
    assert receiver.has_time
    receiver.decode(steps, packed, np.empty_like(values))
    assert not receiver.has_time
