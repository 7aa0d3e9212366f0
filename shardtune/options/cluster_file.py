"""Cluster files: a description of hardware in TOML. docs/absent-hardware.md gives the format."""

from __future__ import annotations

import difflib
import re
import tomllib
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from opgraph.errors import OptionError
from shardtune.common.quantities import parse_bandwidth, parse_bytes, parse_flops, parse_seconds
from strategy.cost.hardware import Hardware, LinkSpeed

FORMAT = 1


class _Key(NamedTuple):
    parse: Callable[[Any], Any]
    example: str
    required: bool = True


def _check_not_quoted(value: Any) -> None:
    if isinstance(value, str) and re.fullmatch(r"\s*[\d.]+\s*", value):
        raise ValueError("remove the quotes")


def _count(value: Any) -> int:
    _check_not_quoted(value)
    if type(value) is not int or value < 1:
        raise ValueError("it is not a whole number from 1")
    return value


def _ratio(value: Any) -> float:
    _check_not_quoted(value)
    if type(value) not in (int, float) or not value >= 1:
        raise ValueError("it is not a number from 1")
    return float(value)


def _with_unit(parse: Callable[[str], float], may_be_zero: bool = False) -> Callable[[Any], float]:
    def read(value: Any) -> float:
        if not isinstance(value, str) or not value.strip()[-1:].isalpha():
            raise ValueError("it has no unit")
        if not (number := parse(value)) and not may_be_zero:
            raise ValueError("it is zero")
        return number

    return read


_BANDWIDTH, _TIME = _with_unit(parse_bandwidth), _with_unit(parse_seconds, may_be_zero=True)
_LINK = {"latency": _Key(_TIME, '"5 us"'), "bandwidth": _Key(_BANDWIDTH, '"50 GB/s"')}
_LINKS = ("within_host", "between_hosts")
_KEYS = {
    "format": _Key(_count, str(FORMAT), False),
    "hosts": _Key(_count, "2"),
    "devices_per_host": _Key(_count, "8"),
    "flops": _Key(_with_unit(parse_flops), '"312 TFLOP/s"'),
    "memory": _Key(_with_unit(parse_bytes), '"80 GB"'),
    "memory_bandwidth": _Key(_BANDWIDTH, '"2 TB/s"'),
    "cache_bandwidth": _Key(_BANDWIDTH, '"80 GB/s"', False),
    "packing_bandwidth": _Key(_BANDWIDTH, '"15 GB/s"', False),
    "kernel_overhead": _Key(_TIME, '"5 us"', False),
    "devices_per_core": _Key(_ratio, "1", False),
}


def _read_table(table: Mapping[str, Any], keys: Mapping[str, _Key], prefix: str) -> dict[str, Any]:
    for name in table.keys() - keys.keys():
        close = difflib.get_close_matches(name.lower(), [*keys, *(() if prefix else _LINKS)], 1)
        hint = f"Did you mean '{close[0]}'?" if close else f"The keys are {', '.join(keys)}."
        if prefix and name in _KEYS:
            hint = "It belongs above the first [section]."
        raise ValueError(f"'{prefix}{name}' is not a key. {hint}")
    values = {}
    for name, key in keys.items():
        advice = f"Write it like {name} = {key.example}."
        if name in table:
            try:
                values[name] = key.parse(table[name])
            except ValueError as error:
                raise ValueError(
                    f"'{prefix}{name}' is {table[name]!r}: {error}. {advice}"
                ) from None
        elif key.required:
            raise ValueError(f"'{prefix}{name}' is missing. {advice}")
    return values


def _hardware(document: dict[str, Any]) -> Hardware:
    if isinstance(version := document.get("format"), int) and version > FORMAT:
        raise ValueError(f"it has format {version}, which needs a newer shardtune.")
    links: dict[str, Any] = {}
    for name in _LINKS:
        if name in document:
            if not isinstance(table := document.pop(name), dict):
                raise ValueError(f"'{name}' must be a section, with latency and bandwidth.")
            links[name] = LinkSpeed(**_read_table(table, _LINK, f"{name}."))
    values = _read_table(document, _KEYS, "")
    values.pop("format", None)
    for name, count in zip(_LINKS, ("devices_per_host", "hosts"), strict=True):
        if values[count] > 1 and name not in links:
            raise ValueError(f"the section [{name}] is missing. It needs latency and bandwidth.")
    return Hardware(**values, **links)


def _syntax_advice(text: str, error: tomllib.TOMLDecodeError) -> str:
    place = re.search(r"at line (\d+)", str(error))
    line = text.split("\n")[int(place[1]) - 1 if place else -1]
    if re.match(r"[^=#]*=\s*[\d.]+\s*[^\W\d]", line):
        return ' Values with units need quotes, as in memory = "80 GB".'
    return ""


def read_cluster(path: Path) -> Hardware:
    try:
        text = path.read_text(encoding="utf-8-sig")
        return _hardware(tomllib.loads(text))
    except OSError as error:
        raise OptionError(f"cannot read '{path}': {error.strerror}.") from error
    except UnicodeDecodeError as error:
        raise OptionError(f"'{path}' is not UTF-8 text. Save it as UTF-8.") from error
    except tomllib.TOMLDecodeError as error:
        advice = _syntax_advice(text, error)
        raise OptionError(f"'{path}' is not valid TOML: {error}.{advice}") from error
    except ValueError as error:
        raise OptionError(f"'{path}': {error}") from error


def format_cluster(hardware: Hardware, comment: str) -> str:
    rates = ("memory_bandwidth", "cache_bandwidth", "packing_bandwidth")
    lines = [
        f"# {comment}",
        f"format = {FORMAT}",
        f"hosts = {hardware.hosts}",
        f"devices_per_host = {hardware.devices_per_host}",
        f"devices_per_core = {hardware.devices_per_core}",
        f'flops = "{hardware.flops / 1e9:.4g} GFLOP/s"',
        f'memory = "{(hardware.memory or 0) / 2**30:.4g} GiB"',
        *(
            f'{name} = "{rate / 1e9:.4g} GB/s"'
            for name in rates
            if (rate := getattr(hardware, name))
        ),
        f'kernel_overhead = "{hardware.kernel_overhead * 1e6:.4g} us"',
    ]
    for name, count in zip(_LINKS, (hardware.devices_per_host, hardware.hosts), strict=True):
        if count > 1:
            link = getattr(hardware, name)
            lines += ["", f"[{name}]", f'latency = "{link.latency * 1e6:.4g} us"']
            lines.append(f'bandwidth = "{link.bandwidth / 1e9:.4g} GB/s"')
    return "\n".join(lines) + "\n"
