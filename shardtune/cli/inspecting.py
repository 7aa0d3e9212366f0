"""The commands that read a run folder."""

from __future__ import annotations

import json
from pathlib import Path

import click

from opgraph.errors import OptionError
from shardtune.cli.plugins import plugin_option
from shardtune.common.terminal import print_text
from shardtune.options.listing import options_of
from shardtune.options.search import PlanOptions

_FOLDER = click.argument("folder", metavar="RUN")
_TRIAL = click.option("--trial", type=int, help="Whose plan to take.  [default: the best]")
_FILE = click.Path(path_type=Path)
_TARGET = click.Choice(options_of(PlanOptions)["target"].choices)


@click.command()
@_FOLDER
@_TRIAL
@click.option("--against", type=click.IntRange(min=0), help="Compare with this trial's plan.")
@click.option("--node", metavar="GLOB", multiple=True, help="Print strategies and tensor maps.")
@click.option("--tensor", metavar="GLOB", multiple=True, help="Print which rank holds which slice.")
@click.option("--ir", is_flag=True, help="Print the program after each pass.")
@click.option("--csv", is_flag=True, help="Print the results, or with --node those operators.")
@plugin_option
def show(
    folder: str,
    trial: int | None,
    against: int | None,
    node: tuple[str, ...],
    tensor: tuple[str, ...],
    ir: bool,
    csv: bool,
) -> None:
    """Show a run's leaderboard and a plan."""
    from shardtune.report import plan_text, summary
    from shardtune.storage.runs.reader import RunFolder
    from shardtune.storage.runs.results import operators_frame, to_csv

    if sum(map(bool, (against is not None, tensor, ir, csv or node))) > 1:
        raise OptionError("give only one of --against, --tensor, --ir, and --node or --csv.")
    run = RunFolder(folder)
    trial = None if trial is None else run.trial(trial)
    if csv and not node:
        rows = run.results if trial is None else run.results.iloc[[trial]]
        return click.echo(to_csv(rows), nl=False)
    if against is None and not (node or tensor or ir):
        return plan_text.print_plan(run, trial)
    number = run.trial(trial)
    if against is not None:
        return plan_text.print_comparison(run, (number, run.trial(against)))
    if ir:
        return summary.print_ir(run, number)
    if tensor:
        return plan_text.print_tensors(run.plan(number), tensor)
    if not csv:
        return plan_text.print_nodes(run.plan(number), node)
    frame = operators_frame(number, run.plan(number), run.operators(number))
    chosen = plan_text.select(list(frame["node"]), node, "--node")
    return click.echo(to_csv(frame[frame["node"].isin(chosen)]), nl=False)


@click.command()
@_FOLDER
@click.option("--output", type=_FILE, metavar="FOLDER", help="Where they go.  [default: RUN]")
@plugin_option
def report(folder: str, output: Path | None) -> None:
    """Write report.html, and the best plan's timeline as trace.json."""
    from shardtune.common.files import is_uri
    from shardtune.report.html import write_report
    from shardtune.storage.runs.reader import RunFolder

    if is_uri(folder) and not output:
        raise OptionError("the run is not a local folder. Say where to write, with --output.")
    if output and output.is_file():
        raise OptionError(f"--output takes a folder, and '{output}' is a file.")
    print_text(str(write_report(RunFolder(folder), output)))


@click.command()
@_FOLDER
@click.option("--to", type=_TARGET, required=True, help="The framework.")
@_TRIAL
@click.option("--output", type=_FILE, metavar="FILE", required=True, help="The file to write.")
def export(folder: str, to: str, trial: int | None, output: Path) -> None:
    """Write a plan for another framework.

    JAX, DTensor and MindSpore get its placements. Megatron, Accelerate and torchtitan get the
    settings of a recipe, and the command that starts it is printed.
    """
    from opgraph.names import some_of
    from shardtune.common.files import write_atomically
    from shardtune.export import LAUNCHES, export
    from shardtune.export.launch import RecipeTrial
    from shardtune.storage.runs.reader import RunFolder
    from shardtune.training.outputs import check_output

    run = RunFolder(folder)
    check_output("--output", output, run)
    if to in LAUNCHES:
        chosen = RecipeTrial(run, run.trial(trial), to)
        launch, status = LAUNCHES[to](chosen, output), run.results["status"][chosen.number]
        write_atomically(output, launch.text.encode())
        print_text(f"Wrote trial {chosen.number} ({status}), {chosen.recipe}, to {output}.")
        print_text(launch.advice)
        hosts = f"each of {chosen.hosts} hosts, with its NODE_RANK and host 0's MASTER_ADDR"
        print_text(f"Run this on {hosts}:" if chosen.hosts > 1 else "Run:")
        print_text(launch.command)
        return
    document = export(run, to, trial)
    write_atomically(output, json.dumps(document, indent=1).encode())
    what = f"trial {document['trial']} ({document['status']})"
    print_text(f"Wrote {what} on mesh {document['mesh']['shape']} to {output}.")
    if document["micro_batches"] > 1 or document["recompute"] != "none":
        print_text(
            "The plan also counts on micro-batches or recomputation, which placements cannot "
            "express. Set them in the framework: see the keys micro_batches and recompute."
        )
    if unknown := [each["name"] for each in document["weights"] if not each["parameter"]]:
        print_text(f"The model does not say which parameters these are: {some_of(unknown)}.")
