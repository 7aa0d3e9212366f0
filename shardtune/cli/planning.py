"""The commands that offer one part of the search alone: strategies, calibration and the solver."""

from __future__ import annotations

import json
import time
from pathlib import Path
from typing import Any

import click

from shardtune.cli.flags import flags
from shardtune.options.listing import given_values
from shardtune.options.search import SearchOptions


@click.command()
@click.argument("op")
@click.option(
    "--shape",
    "shapes",
    metavar="A,B,...",
    multiple=True,
    required=True,
    help="Of each operand; -1 is a dynamic size. For FillV2, the shape to fill.",
)
@click.option("--devices", type=int, required=True, help="How many devices share the operator.")
@click.option("--strategy", help="Check this strategy instead of listing all.")
@click.option("--out-strategy", help="With --strategy, the splits of the summed output.")
@click.option(
    "--attr",
    "attrs",
    metavar="NAME=VALUE",
    multiple=True,
    help="An attribute, such as transpose_b=True or axes=[0].",
)
@click.option("--strict", is_flag=True, help="Apply MindSpore's rules, as FillV2 always does.")
@click.option("--all-devices", is_flag=True, help="Leave out strategies that repeat work.")
@click.option("--json", "as_json", is_flag=True, help="Print a list of objects.")
def strategies(op: str, as_json: bool, **query: object) -> None:
    """List the strategies of one operator, with their device matrices and tensor maps."""
    from shardtune.cli.strategy_query import StrategyQuery
    from shardtune.common.terminal import print_table

    found = StrategyQuery(op, **query).answer()  # type: ignore[arg-type]
    if as_json:
        click.echo(json.dumps(found))
    else:
        headers = [key.replace("_", " ") for key in found[0]]
        print_table(headers, (list(each.values()) for each in found))


@click.command()
@click.option("--devices", type=click.IntRange(min=1), required=True, help="How many to start.")
@click.option("--output", type=click.Path(path_type=Path), metavar="FILE.toml", required=True)
@flags(SearchOptions, "address", "transport", "backend", "accelerator")
def calibrate(output: Path, address: str | None, **options: Any) -> None:
    """Time kernels and collectives on real devices, and write a cluster file."""
    from runtime.group import Backend
    from shardtune.common.files import check_writable, write_atomically
    from shardtune.options.cluster_file import format_cluster
    from shardtune.options.settings import read_settings
    from shardtune.training.devices import check_device_count, start_group
    from shardtune.trials import calibration

    check_writable(output)
    settings = read_settings(given_values(SearchOptions, options))
    backend = Backend(settings.backend, settings.accelerator)
    check_device_count(settings.devices, address, backend)
    with start_group(settings.devices, address, settings.transport, backend=backend) as group:
        text = format_cluster(calibration.calibrate(group), f"Measured on {group.pool.processor}.")
    write_atomically(output, text.encode())
    click.echo(text, nl=False)


@click.command()
@click.argument("problem", metavar="PROBLEM.json[.gz]")
@click.option(
    "--timeout",
    type=click.FloatRange(min=0, min_open=True),
    metavar="SECONDS",
    default=60.0,
    show_default=True,
    help="Reading the file counts too.",
)
@click.option("--seed", type=click.IntRange(min=0), default=0, show_default=True)
@click.option("--json", "as_json", is_flag=True, help="Print cost, lower_bound and strategies.")
def solve(problem: str, timeout: float, seed: int, as_json: bool) -> None:
    """Solve a sharding problem in the IOPDDL format with the search's own solver."""
    start = time.monotonic()
    from strategy import solver
    from strategy.solver.iopddl import exact_cost, read_problem

    read = read_problem(problem)
    left = timeout - (time.monotonic() - start) - min(1.0, timeout / 10)
    solution = solver.solve(read, timeout=max(left, 0.0), seed=seed)
    if not solution.feasible:
        over = read.memory and solution.peak > read.memory.limit
        why = f"the least peak found is {solution.peak}" if over else "all use a forbidden choice"
        raise click.ClickException(f"no feasible solution was found: {why}.")
    cost = exact_cost(read, solution.choices)
    bound = min(cost, int(solution.lower_bound))
    if as_json:
        click.echo(
            json.dumps({"cost": cost, "lower_bound": bound, "strategies": list(solution.choices)})
        )
    else:
        click.echo(f"cost {cost:,}\nlower bound {bound:,}\npeak memory {solution.peak:,}")
