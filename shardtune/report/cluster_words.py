"""Says what a run's cluster is, and how far its prices can be trusted."""

from __future__ import annotations

from opgraph.serialize import Json
from shardtune.common.quantities import format_bytes, format_number
from shardtune.report.sentence import counted
from strategy.cost.presets import evidence_for


def describe_cluster(cluster: Json, devices: int) -> str:
    """`cluster` is as a run's identity has it, and the run uses so many of its devices."""
    gpu, per_host = cluster["gpu"], min(devices, cluster["devices_per_host"])
    kind = f"{gpu['name'].upper()} GPU".strip() if gpu else "device"
    hosts = -(-devices // per_host)
    parts = [f"{counted(hosts, 'host')} of {counted(per_host, kind)}"]
    if cluster["memory"]:
        parts[0] += f" with {format_bytes(cluster['memory'])}"
    domain = max(cluster["nvlink_domain"] or 0, per_host)
    near = f"among up to {domain} GPUs" if domain > per_host else "within a host"
    links = [
        ("within_host", near, domain > 1),
        ("between_hosts", "between hosts", devices > domain),
    ]
    for link, where, is_used in links:
        if is_used:
            parts.append(f"{format_number(cluster[link]['bandwidth'] / 1e9)} GB/s {where}")
    return ", ".join(parts)


def describe_precision(identity: Json) -> str:
    if identity["dtype"] == "bfloat16" and identity["training"]:
        return "bfloat16 with float32 master weights"
    return str(identity["dtype"])


def how_far_validated(cluster: Json | None) -> str:
    """A run stores the errors with its preset, so they are those of the figures that it used."""
    if not cluster:
        return ""
    gpu = cluster["gpu"]
    if not gpu:
        return (
            "The devices are priced by their arithmetic and bandwidth alone. If they are GPUs, "
            "that flatters them."
        )
    if not gpu["name"]:
        return "The cluster file's own GPU figures have not been compared with any training run."
    if not gpu["time_error"]:
        evidence = evidence_for(gpu["name"]) or "has not been compared with a training run"
        return f"The {gpu['name']} preset {evidence}."
    said = (
        f"On published runs of dense Transformers that it was not fitted to, the {gpu['name']} "
        f"preset misses the step time by {gpu['time_error']:.0%} on average"
    )
    if not gpu["memory_error"]:
        return f"{said}."
    return f"{said}, and the peak memory by {gpu['memory_error']:.0%} at the median."
