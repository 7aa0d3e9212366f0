"""Sizes, rates and durations as people type them, and as we print them."""

from __future__ import annotations

import re

_PREFIXES = "kmgtpe"
_TOO_LARGE = 2**63
_QUANTITY = re.compile(r"\s*(\d[\d_]*\.?\d*(?:[eE][-+]?\d+)?|\.\d+)\s*(\D*?)\s*")
_SECONDS = {"s": 1.0, "ms": 1e-3, "us": 1e-6, "\u00b5s": 1e-6, "\u03bcs": 1e-6, "ns": 1e-9}


def _split(text: str) -> tuple[float, str]:
    if not (match := _QUANTITY.fullmatch(text)):
        raise ValueError("it is not a number and a unit")
    if float(match[1]) >= _TOO_LARGE:
        raise ValueError("it is too large")
    return float(match[1]), match[2].replace(" ", "")


def _scale(prefix: str, base: int) -> int:
    return base ** (_PREFIXES.index(prefix) + 1) if prefix else 1


def parse_bytes(text: str) -> int:
    """`2GB` is decimal. `2GiB` is binary, and so is `2g`, as in Docker. `2` is bytes."""
    number, unit = _split(text)
    if not (match := re.fullmatch(f"([{_PREFIXES}]?)(i?)(b|bytes?|)", unit.lower())):
        raise ValueError(f"'{unit}' is not a unit of size")
    size = round(number * _scale(match[1], 1000 if match[3] and not match[2] else 1024))
    if size >= _TOO_LARGE:
        raise ValueError("it is too large")
    return size


def parse_bandwidth(text: str) -> float:
    """Bytes per second, from `25 GB/s`, or from bits: `200 Gb/s`, `200 Gbit/s`, `200 Gbps`."""
    number, unit = _split(text)
    match = re.fullmatch(f"((?i:[{_PREFIXES}])?)(i?)(B|b|bit)(?:/s|ps|/sec)", unit)
    if not match or (match[3] == "b" and match[1].islower() and match[1] != "k"):
        raise ValueError(f"'{unit}' is not clearly bytes or bits per second")
    return (
        number
        * _scale(match[1].lower(), 1024 if match[2] else 1000)
        / (1 if match[3] == "B" else 8)
    )


def parse_flops(text: str) -> float:
    number, unit = _split(text)
    if not (match := re.fullmatch(f"([{_PREFIXES}]?)flop(s|/s|s/s)", unit.lower())):
        raise ValueError(f"'{unit}' is not a unit of FLOP/s")
    return number * _scale(match[1], 1000)


def parse_seconds(text: str) -> float:
    number, unit = _split(text)
    if unit.lower() not in _SECONDS:
        raise ValueError(f"'{unit}' is not a unit of time")
    return number * _SECONDS[unit.lower()]


def format_bytes(size: float) -> str:
    for unit in ("B", "KiB", "MiB", "GiB"):
        if size < 999.5:
            return f"{size:.3g} {unit}"
        size /= 1024
    return f"{size:.3g} TiB"


def format_number(value: float) -> str:
    """Four digits, but never an exponent for a large number."""
    return f"{value:.4g}" if value < 1e3 else f"{value:,.0f}"


def format_ms(value: float, sign: str = "") -> str:
    """Three digits, but never an exponent for a large number. With the `sign` "+", it has one."""
    return f"{value:{sign}.3g}" if abs(value) < 999.5 else f"{value:{sign},.0f}"
