"""Cluster files: a description of hardware in TOML. docs/reference/hardware.md has the format."""

from __future__ import annotations

import difflib
import os
import re
import tomllib
from collections.abc import Callable, Collection, Mapping
from dataclasses import replace
from math import inf
from pathlib import Path
from typing import Any, NamedTuple

from opgraph.errors import OptionError
from shardtune.common.files import PathLike, user_path
from shardtune.common.quantities import parse_bandwidth, parse_bytes, parse_flops, parse_seconds
from strategy.cost.hardware import Gpu, Hardware, LinkSpeed, Software
from strategy.cost.presets import NETWORKS, PRESETS, preset, usual_devices_per_host

FORMAT = 1


class _Key(NamedTuple):
    parse: Callable[[Any], Any]
    example: str
    required: bool = True
    """Unless the file names a preset."""
    write: Callable[[Any], str] = str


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
    if type(value) not in (int, float) or not 1 <= value < inf:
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


def _fraction(value: Any) -> float:
    _check_not_quoted(value)
    if type(value) not in (int, float) or not 0 <= value <= 1:
        raise ValueError("it is not a number from 0 to 1")
    return float(value)


def _switch(value: Any) -> bool:
    if type(value) is not bool:
        raise ValueError("it is not true or false, without quotes")
    return value


def _name_among(known: Collection[str]) -> Callable[[Any], str]:
    def read(value: Any) -> str:
        if not isinstance(value, str) or (name := value.strip().lower()) not in known:
            raise ValueError(f"the known ones are {', '.join(known)}")
        return name

    return read


def _quantity(
    parse: Callable[[str], float], unit: str, may_be_zero: bool = False
) -> Callable[..., _Key]:
    """Makes the keys for one kind of quantity, which are written in `unit`."""
    size = parse(f"1 {unit}")

    def write(number: float) -> str:
        return f'"{number / size:.4g} {unit}"'

    return lambda example, required=True: _Key(
        _with_unit(parse, may_be_zero), f'"{example}"', required, write
    )


_bandwidth, _time = _quantity(parse_bandwidth, "GB/s"), _quantity(parse_seconds, "us", True)
_flops = _quantity(parse_flops, "GFLOP/s")
_SWITCH = _Key(_switch, "true", False, lambda on: str(on).lower())
_LINK = {
    "latency": _time("5 us"),
    "bandwidth": _bandwidth("50 GB/s"),
    "half_rate_bytes": _quantity(parse_bytes, "kB", True)("8 MB", False),
    "contention": _Key(_fraction, "0.2", False),
}
_SECTIONS = {
    "gpu": {
        "multiprocessors": _Key(_count, "132"),
        "float32_flops": _flops("51 TFLOP/s"),
        "unaligned_flops": _flops("137 TFLOP/s"),
        "attention_flops": _flops("550 TFLOP/s"),
        "indexed_bandwidth": _bandwidth("1.5 TB/s"),
        "peak_flops": _flops("989 TFLOP/s", False),
    },
    "software": {
        "fused_kernels": _SWITCH,
        "overlap": _SWITCH,
        "tensor_overlap": _SWITCH,
        "recomputes_whole_layers": _SWITCH,
        "narrow_gradients": _SWITCH,
        "keeps_gathered_activations": _SWITCH,
        "plain_modules": _SWITCH,
        "static_buffers": _SWITCH,
        "sends_tokens_once": _SWITCH,
        "launch_cost": _time("10 us", False),
    },
    "within_host": _LINK,
    "between_hosts": _LINK,
}
_LINKS = {"within_host": "devices_per_host", "between_hosts": "hosts"}
"""Each link, and the count above 1 of which a cluster has it."""
_PRESET_KEYS = {
    "device": _Key(_name_among(PRESETS), '"h100"', False),
    "network": _Key(_name_among(NETWORKS), '"roce"', False),
    "port": _bandwidth("200 Gb/s", False),
}
_FIGURES = {
    "hosts": _Key(_count, "2"),
    "devices_per_host": _Key(_count, "8"),
    "nvlink_domain": _Key(_count, "72", False),
    "devices_per_core": _Key(_ratio, "1", False),
    "flops": _flops("312 TFLOP/s"),
    "memory": _quantity(parse_bytes, "GiB")("80 GB"),
    "memory_bandwidth": _bandwidth("2 TB/s"),
    "cache_bandwidth": _bandwidth("80 GB/s", False),
    "packing_bandwidth": _bandwidth("15 GB/s", False),
    "kernel_overhead": _time("5 us", False),
}
_KEYS = {"format": _Key(_count, str(FORMAT), False), **_PRESET_KEYS, **_FIGURES}


def _unknown_key(name: str, keys: Collection[str], section: str) -> ValueError:
    close = difflib.get_close_matches(name.lower(), [*keys, *(() if section else _SECTIONS)], 1)
    hint = f"Did you mean '{close[0]}'?" if close else f"The keys are {', '.join(keys)}."
    if name in _KEYS:
        hint = "It belongs above the first [section]."
    elif homes := [f"[{each}]" for each, known in _SECTIONS.items() if name in known]:
        hint = f"It belongs under {' or '.join(homes)}."
    return ValueError(f"'{section}{'.' if section else ''}{name}' is not a key. {hint}")


def _read_table(table: Any, section: str, has_preset: bool) -> dict[str, Any]:
    """The values of one section or, if `section` is empty, those above the first."""
    keys, prefix = (_SECTIONS[section], f"{section}.") if section else (_KEYS, "")
    if not isinstance(table, dict):
        advice = ' To name a preset, write device = "h100".' if section == "gpu" else ""
        raise ValueError(f"'{section}' must be a section, with {', '.join(keys)}.{advice}")
    if unknown := table.keys() - keys.keys():
        raise _unknown_key(min(unknown), keys, section)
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
        elif key.required and not has_preset:
            raise ValueError(f"'{prefix}{name}' is missing. {advice}")
    return values


def _hardware(document: dict[str, Any]) -> Hardware:
    if isinstance(version := document.get("format"), int) and version > FORMAT:
        raise ValueError(f"it has format {version}, which needs a newer shardtune.")
    has_preset = "device" in document
    sections = {
        name: _read_table(document.pop(name), name, has_preset)
        for name in _SECTIONS
        if name in document
    }
    values = _read_table(document, "", has_preset)
    values.pop("format", None)
    chosen = {name: values.pop(name) for name in _PRESET_KEYS if name in values}
    software = sections.pop("software", {})
    values["overlaps"] = software.pop("overlap", True)
    if has_preset:
        base = preset(**chosen)
        parts = {name: replace(getattr(base, name), **each) for name, each in sections.items()}
        return replace(base, **values, **parts, software=replace(base.software, **software))
    if chosen:
        raise ValueError(f"'{min(chosen)}' goes with a preset, such as device = \"h100\".")
    if software and "gpu" not in sections:
        raise ValueError(f"'software.{next(iter(software))}' needs a device or a [gpu] section.")
    for name, count in _LINKS.items():
        if values[count] > 1 and name not in sections:
            raise ValueError(f"the section [{name}] is missing. It needs latency and bandwidth.")
    parts = {name: (LinkSpeed if name in _LINKS else Gpu)(**v) for name, v in sections.items()}
    return Hardware(**values, **parts, software=Software(**software))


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


def open_cluster(given: PathLike, devices: int | None = None) -> Hardware:
    """What `--cluster` names: a file, `h100:8x8` for 8 hosts of 8, or `h100` for `devices` GPUs."""
    path, text = user_path(given), str(given).strip().lower()
    name, colon, shape = text.partition(":")
    if os.path.lexists(path) or not re.fullmatch(r"[\w-]{2,}", name) or "/" in shape:
        return read_cluster(path)
    if name not in PRESETS:
        raise OptionError(
            f"--cluster '{given}' is neither a file nor a preset. The presets are "
            f"{', '.join(PRESETS)}, as in h100:8x8 for 8 hosts of 8 GPUs."
        )
    if not colon and devices:
        per_host = min(devices, usual_devices_per_host(name))
        return preset(name, -(-devices // per_host), per_host)
    if not (counts := re.fullmatch(r"\s*([1-9]\d{0,8})\s*[x*\u00d7]\s*([1-9]\d{0,8})", shape)):
        raise OptionError(
            f"--cluster '{given}' must say how many GPUs there are, as in {name}:4x8 for 4 hosts "
            "of 8 GPUs."
        )
    return preset(name, int(counts[1]), int(counts[2]))


def format_cluster(hardware: Hardware, comment: str) -> str:
    """A file with every figure, which needs no preset."""

    def entries(keys: Mapping[str, _Key], values: Mapping[str, Any]) -> list[str]:
        given = (name for name in keys if values[name] is not None)
        return [f"{name} = {keys[name].write(values[name])}" for name in given]

    sections = {name: vars(getattr(hardware, name)) for name in _LINKS}
    sections = {name: each for name, each in sections.items() if vars(hardware)[_LINKS[name]] > 1}
    if hardware.gpu:
        software = vars(hardware.software) | {"overlap": hardware.overlaps}
        sections = {"gpu": vars(hardware.gpu), "software": software, **sections}
    else:
        sections = {name: each | {"half_rate_bytes": None} for name, each in sections.items()}
    figures = vars(hardware) | {"memory": hardware.memory or 0}
    lines = [f"# {comment}", f"format = {FORMAT}", *entries(_FIGURES, figures)]
    for name, values in sections.items():
        lines += ["", f"[{name}]", *entries(_SECTIONS[name], values)]
    return "\n".join(lines) + "\n"
