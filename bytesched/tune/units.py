"""Quantities as people read and write them."""

import re

_RATE_UNITS = {"k": 1e3, "m": 1e6, "g": 1e9, "t": 1e12}


def size(nbytes: float) -> str:
    for unit, shift in (("GiB", 30), ("MiB", 20), ("KiB", 10)):
        if nbytes >= 1 << shift:
            return f"{_digits(nbytes / (1 << shift))} {unit}"
    return f"{nbytes:.0f} B"


def duration(seconds: float) -> str:
    return f"{seconds:.2f} s" if seconds >= 10 else f"{_digits(seconds * 1e3)} ms"


def rate(bytes_per_s: float) -> str:
    bits = 8 * bytes_per_s
    return f"{_digits(bits / 1e9)} Gbit/s" if bits >= 1e9 else f"{_digits(bits / 1e6)} Mbit/s"


def parse_rate(text: str) -> float:
    """Bytes a second, from bits a second: `10gbit`, `100 Mbit/s`, `25Gbps` or `1Gb/s`."""
    match = re.fullmatch(
        r"(\d{1,9}(?:\.\d+)?) ?(?i:([kmgt]))(?:(?i:bit)(?:/s)?|bps|b/s)", text.strip()
    )
    if match is None or float(match[1]) * _RATE_UNITS[match[2].lower()] < 1e3:
        raise ValueError(f"expected bits a second, such as 100mbit or 2.5gbit, not {text!r}")
    return float(match[1]) * _RATE_UNITS[match[2].lower()] / 8


def _digits(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{round(value, 3):.3g}"
