"""The commands that read a run folder."""

from __future__ import annotations

import click


@click.command()
@click.argument("folder", metavar="RUN")
@click.option("--trial", type=int, help="Whose plan to show.  [default: the best]")
@click.option("--ir", is_flag=True, help="Print the program after each pass.")
@click.option("--csv", is_flag=True, help="Print the results as CSV.")
def show(folder: str, trial: int | None, ir: bool, csv: bool) -> None:
    """Show a run's leaderboard and a plan."""
    from shardtune import summary
    from shardtune.folder import RunFolder

    run = RunFolder(folder)
    if csv:
        click.echo(run.results.to_csv(index=False), nl=False)
    elif ir:
        summary.print_stages(run, trial)
    else:
        summary.print_leaderboard(run)
        summary.print_plan(run, trial)
