from shardtune.searching.retiming import contest


def outcome(first, true, favourites=(), slowdown=1.0):
    """The figures after the contest, and who met."""
    figures, meetings = dict(enumerate(first)), []

    def meet(leaders):
        meetings.append(set(leaders))
        return {trial: {"step_ms": true[trial] * slowdown} for trial in leaders}

    for meeting in contest(dict(figures), favourites, meet):
        figures |= {trial: each["step_ms"] for trial, each in meeting.columns.items()}
    assert min(figures, key=figures.get) == meeting.winner
    return list(figures.values()), meetings


def test_a_lucky_timing_is_replaced_and_slow_plans_are_left_alone():
    assert outcome([95, 100, 200], [108, 101, 200]) == ([108, 101, 200], [{0, 1}])


def test_the_models_favourite_gets_another_chance():
    assert outcome([100, 150, 160], [100, 90, 160], favourites=[1]) == ([100, 90, 160], [{0, 1}])


def test_a_plan_that_ends_up_on_top_meets_the_winner():
    figures, meetings = outcome([96, 97, 98, 99, 100], [104, 103, 105, 106, 107])
    assert meetings == [{0, 1, 2, 3}, {1, 4}]
    assert min(figures) == figures[1]


def test_a_machine_that_slows_down_does_not_crown_a_slow_plan():
    figures, _ = outcome([100, 102, 130, 131, 132], [105, 101, 130, 131, 132], slowdown=1.5)
    assert min(figures) == figures[1]


def test_a_slow_spell_that_confirms_the_order_changes_no_figure():
    first = [100, 102, 130]
    assert outcome(first, first, slowdown=1.5) == (first, [{0, 1}])


def test_a_favourite_that_wins_in_a_slow_spell_comes_first():
    assert outcome([100, 160], [150, 135], favourites=[1])[0] == [150, 135]


def test_without_time_nothing_changes():
    assert list(contest({0: 1.0, 1: 1.1}, [], lambda leaders: {})) == []
