"""A worked analysis of measured runs in pandas, with nothing but the public API.

python examples/analysis.py RUN [RUN ...]
"""

import argparse

import pandas as pd

import shardtune


def gains(trials: pd.DataFrame) -> pd.DataFrame:
    """Each run's best plan, and how many times as fast as each baseline it is."""
    best = trials.loc[trials.groupby("run", sort=False)["step_ms"].idxmin()].set_index("run")
    times = trials.pivot_table("step_ms", "run", "origin", "min")
    baselines = times.reindex(columns=["single", "data_parallel"])
    ratios = baselines.div(best["step_ms"], axis=0).add_prefix("over_")
    return best[["devices", "trial", "mesh", "passes", "step_ms"]].join(ratios)


def prediction_quality(trials: pd.DataFrame) -> pd.DataFrame:
    """How far off the cost model was, and whether it put the plans in the right order."""
    error = (trials["predicted_ms"] / trials["step_ms"] - 1).abs()
    ranks = trials.groupby("run")[["predicted_ms", "step_ms"]].corr("spearman")
    return pd.DataFrame(
        {
            "median_error": error.groupby(trials["run"]).median(),
            "rank_correlation": ranks["step_ms"].xs("predicted_ms", level=1),
        }
    )


def pareto_fronts(trials: pd.DataFrame) -> pd.DataFrame:
    """The plans that are faster than every plan that takes less memory."""
    rows = trials.sort_values(["run", "peak_bytes", "step_ms"])
    front = rows[rows["step_ms"] == rows.groupby("run")["step_ms"].cummin()]
    front = front.assign(peak_mib=front["peak_bytes"] / 2**20)
    return front.set_index(["run", "trial"])[["mesh", "step_ms", "peak_mib"]]


def time_by_operator(path: str) -> pd.DataFrame:
    """Where the best plan spends its time."""
    run = shardtune.load(path)
    best = run.operators[run.operators["trial"] == run.best.trial]
    totals = best.groupby(["phase", "op"])[["measured_ms", "measured_comm_ms", "predicted_ms"]]
    return totals.sum().nlargest(5, "measured_ms")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("runs", metavar="RUN", nargs="+")
    trials = shardtune.load_results(parser.parse_args().runs).query("status == 'ok'")
    if trials.empty:
        parser.error("these runs have no measured trial.")
    operators = {path: time_by_operator(path) for path in trials["run"].unique()}
    for title, table in {
        "The best plans, and their speed-ups": gains(trials),
        "The cost model": prediction_quality(trials),
        "Time against memory": pareto_fronts(trials),
        "The costliest operators of the best plans": pd.concat(operators, names=["run"]),
    }.items():
        print(f"{title}\n{table.round(3).to_string()}\n")


if __name__ == "__main__":
    main()
