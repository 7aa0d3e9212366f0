import numpy as np
import pytest

from shardtune.trials.timing.race import Race


def raced(true_seconds, noise=0.0, drift=0.0, seed=0, most_rounds=6):
    """The race, and how many turns each plan had. `drift` moves the machine's speed per round."""
    rng, race = np.random.default_rng(seed), Race(range(len(true_seconds)))
    turns = [0] * len(true_seconds)

    def seconds_of(trial):
        turns[trial] += 1
        return true_seconds[trial] * np.exp(rng.normal(0, noise) + drift * race.rounds)

    while race.rounds < most_rounds and not (race.rounds and race.is_decided):
        race.run_round(seconds_of)
    return race, turns


def test_slow_plans_drop_out_and_close_ones_get_the_turns():
    race, turns = raced([1.5, 1.0, 1.005, 1.3], noise=0.02)
    assert race.remaining == [1, 2]
    assert max(turns[0], turns[3]) < turns[1]


def test_a_machine_that_slows_down_changes_no_outcome():
    assert raced([1.1, 1.0, 1.2], noise=0.005, drift=0.4)[0].remaining == [1]


@pytest.mark.parametrize("noise", [0.01, 0.05, 0.2])
@pytest.mark.parametrize("copies", [2, 4])
def test_copies_of_one_plan_are_tied(noise, copies):
    races = [raced([1.0] * copies, noise, seed=seed)[0] for seed in range(100)]
    assert sum({0, 1} <= set(race.remaining) for race in races) >= 95


def test_the_simpler_plan_wins_a_tie_unless_it_measured_clearly_slower():
    def simplest_is_last(trial):
        return -trial

    assert raced([1.0, 1.008])[0].winner(simplest_is_last) == 1
    undecided, _ = raced([1.0, 1.08], most_rounds=1)
    assert undecided.remaining == [0, 1] and undecided.winner(simplest_is_last) == 0
