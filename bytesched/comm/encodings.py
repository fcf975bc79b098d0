"""Lossless encodings of one partition.

Each looks at the values of each message and either carries all their bits or declines. The note
names those that were applied, so ranks need not agree, and no choice here can change a result.
"""

import time
from collections.abc import Callable
from typing import Any, Protocol

import numpy as np
import zstandard

from bytesched.core import CreditTuner

Steps = tuple[tuple[int, Any], ...]  # which encodings were applied, in order, with their details
MIN_BYTES = 8 << 10
SAMPLES = 64
SLOW_BYTES_PER_S = 200e6  # on a faster link, coding exponents takes longer than it saves
SPARE_SHARE = 0.8
MAX_SPARE_S = 0.1


class Encoding(Protocol):
    def encode(self, values: np.ndarray) -> tuple[Any, np.ndarray] | None:
        """Details for `decode` and a smaller flat array, or None."""

    def decode(self, details: Any, packed: np.ndarray, out: np.ndarray) -> None:
        """Fill `out` with the values that gave `packed`."""


def _sample(values: np.ndarray) -> np.ndarray:
    # An odd stride does not keep to one column of a matrix.
    return values[:: values.size // SAMPLES | 1]


def _bits(values: np.ndarray) -> np.ndarray:
    return values.view(f"u{min(values.itemsize, 8)}")


class Rows:
    """Leaves out blocks of zeros, such as the rows of an embedding that the batch did not touch."""

    BLOCK_BYTES = 256

    def encode(self, values: np.ndarray) -> tuple[Any, np.ndarray] | None:
        sample = _sample(_bits(values))
        if np.count_nonzero(sample) > 0.7 * sample.size:
            return None
        blocks, tail = self._blocks(values)
        kept = np.bitwise_or.reduce(blocks, axis=1) != 0
        if np.count_nonzero(kept) > 0.75 * kept.size:
            return None
        packed = np.concatenate([blocks[kept].reshape(-1).view(values.dtype), tail])
        return np.packbits(kept).tobytes(), packed

    def decode(self, details: Any, packed: np.ndarray, out: np.ndarray) -> None:
        blocks, tail = self._blocks(out)
        kept = np.unpackbits(np.frombuffer(details, np.uint8), count=len(blocks)).view(bool)
        packed_blocks, packed_tail = self._blocks(packed)
        blocks.fill(0)
        blocks[kept] = packed_blocks
        tail[:] = packed_tail

    def _blocks(self, values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        whole = values.nbytes // self.BLOCK_BYTES * self.BLOCK_BYTES // values.itemsize
        return values[:whole].view(np.uint64).reshape(-1, self.BLOCK_BYTES // 8), values[whole:]


class Bfloat16:
    """Sends the upper half of fp32 values whose lower half is zero, as autocast leaves them."""

    def encode(self, values: np.ndarray) -> tuple[Any, np.ndarray] | None:
        if not _ends_in_zeros(values, 0xFFFF):
            return None
        packed, bits = np.empty(values.size, np.uint16), _bits(values)
        pairs, first, second = self._pairs(packed, bits)
        np.right_shift(second, 16, out=pairs)
        pairs |= first
        if values.size % 2:
            packed[-1] = bits[-1] >> 16
        return None, packed

    def decode(self, details: Any, packed: np.ndarray, out: np.ndarray) -> None:
        pairs, first, second = self._pairs(packed, _bits(out))
        np.bitwise_and(pairs, 0xFFFF0000, out=first)
        np.left_shift(pairs, 16, out=second)
        if out.size % 2:
            _bits(out)[-1] = int(packed[-1]) << 16

    @staticmethod
    def _pairs(packed: np.ndarray, bits: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """A word holds a value from each half of the array, as NumPy's narrowing casts are slow."""
        half = bits.size // 2
        return packed[: 2 * half].view(np.uint32), bits[:half], bits[half : 2 * half]


class Float16:
    """Sends fp32 values as fp16, where that gives back the same bits."""

    def encode(self, values: np.ndarray) -> tuple[Any, np.ndarray] | None:
        if not _ends_in_zeros(values, 0x1FFF):
            return None
        packed = values.astype(np.float16)
        exact = np.array_equal(_bits(packed.astype(np.float32)), _bits(values))
        return (None, packed) if exact else None

    def decode(self, details: Any, packed: np.ndarray, out: np.ndarray) -> None:
        out[:] = packed


def _ends_in_zeros(values: np.ndarray, mask: int) -> bool:
    if values.dtype != np.float32:
        return False
    bits = values.view(np.uint32)
    return not (np.bitwise_or.reduce(_sample(bits)) & mask or np.bitwise_or.reduce(bits) & mask)


class Exponents:
    """Huffman-codes the top byte of each value: a gradient's exponents span a narrow range."""

    def __init__(self) -> None:
        # With so small a hash table, zstd finds no matches and only its entropy coder works.
        parameters = zstandard.ZstdCompressionParameters(
            strategy=zstandard.STRATEGY_FAST, min_match=7, hash_log=6, window_log=17
        )
        self._compressor = zstandard.ZstdCompressor(compression_params=parameters)
        self._decompressor = zstandard.ZstdDecompressor()

    def encode(self, values: np.ndarray) -> tuple[Any, np.ndarray] | None:
        if values.itemsize not in (2, 4):
            return None
        packed, rest = np.empty(values.nbytes, np.uint8), _bits(values)
        *planes, tail = self._planes(packed, values)
        for plane in planes:
            np.copyto(plane, rest, casting="unsafe")
            rest = np.right_shift(rest, 8 * plane.itemsize, np.empty_like(plane), casting="unsafe")
        coded = np.frombuffer(self._compressor.compress(rest.data), np.uint8)
        if coded.size >= tail.size:
            return None
        tail[: coded.size] = coded
        return None, packed[: packed.size - tail.size + coded.size]

    def decode(self, details: Any, packed: np.ndarray, out: np.ndarray) -> None:
        *planes, tail = self._planes(packed, out)
        rest = np.frombuffer(self._decompressor.decompress(tail.data), np.uint8)
        for plane in reversed(planes):
            wider: np.ndarray = _bits(out) if plane is planes[0] else np.empty(out.size, np.uint16)
            rest = np.left_shift(rest, 8 * plane.itemsize, wider, dtype=wider.dtype)
            rest |= plane

    @staticmethod
    def _planes(packed: np.ndarray, values: np.ndarray) -> list[np.ndarray]:
        """The lower half of each value, the lower half of the rest, and room for the top bytes."""
        count = values.size
        if values.itemsize == 2:
            return [packed[:count], packed[count:]]
        return [packed[: 2 * count].view(np.uint16), *np.split(packed[2 * count :], [count])]


EXPONENTS = Exponents()
ENCODINGS: tuple[Encoding, ...] = (Rows(), Bfloat16(), Float16(), EXPONENTS)


class Encoder:
    """Applies every encoding that can carry the values, and pays for itself.

    Coding exponents saves a sixth of the bytes at a real cost in processor time, at both ends. So
    it runs on slow links only, and each rank pays out of the time that it has waited. A rank that
    waits for a slower one must not add to that one's work.
    """

    def __init__(self, tuner: CreditTuner) -> None:
        self._tuner = tuner
        self._spare_s = 0.0
        self.busy_peers: set[int] = set()  # those that had no time to spare when last heard from

    @property
    def has_time(self) -> bool:
        return self._spare_s > 0

    def waited(self, seconds: float) -> None:
        """Note that training has waited for the link, rather than for a late peer."""
        self._spare_s = min(MAX_SPARE_S, self._spare_s + SPARE_SHARE * seconds)

    def encode(self, values: np.ndarray) -> tuple[Steps, np.ndarray]:
        is_slow = 0 < self._tuner.bytes_per_s < SLOW_BYTES_PER_S
        affordable = is_slow and self.has_time and not self.busy_peers
        steps = []
        for index, encoding in enumerate(ENCODINGS):
            if values.nbytes < MIN_BYTES or (encoding is EXPONENTS and not affordable):
                break
            if (result := self._run(encoding, encoding.encode, values)) is not None:
                details, values = result
                dtype = None if values.dtype.kind == "V" else values.dtype.str
                steps.append((index, (details, dtype, values.size)))
        return tuple(steps), values

    def decode(self, steps: Steps, payload: np.ndarray, out: np.ndarray) -> None:
        """Undo `steps` on the bytes in `payload`."""
        packed = None
        for depth in reversed(range(len(steps))):
            index, (details, dtype, _) = steps[depth]
            if packed is None:
                packed = payload.view(dtype or out.dtype)
            target = out
            if depth:
                _, (_, dtype, size) = steps[depth - 1]
                target = np.empty(size, dtype or out.dtype)
            self._run(ENCODINGS[index], ENCODINGS[index].decode, details, packed, target)
            packed = target

    def _run(self, encoding: Encoding, method: Callable[..., Any], *arguments: Any) -> Any:
        if encoding is not EXPONENTS:
            return method(*arguments)
        start_s = time.thread_time()
        result = method(*arguments)
        self._spare_s -= time.thread_time() - start_s
        return result
