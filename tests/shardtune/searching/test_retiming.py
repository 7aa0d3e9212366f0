from shardtune.searching.retiming import compare_leaders


def outcome(first, true, predicted=(), slowdown=1.0):
    """The figures after timing the leaders again, and which were compared."""
    figures, comparisons = dict(enumerate(first)), []

    def time_again(leaders):
        comparisons.append(set(leaders))
        return {trial: {"step_ms": true[trial] * slowdown} for trial in leaders}

    for comparison in compare_leaders(dict(figures), predicted, time_again):
        figures |= {trial: each["step_ms"] for trial, each in comparison.columns.items()}
    assert min(figures, key=figures.get) == comparison.fastest
    return list(figures.values()), comparisons


def test_a_lucky_timing_is_replaced_and_slow_plans_are_left_alone():
    assert outcome([95, 100, 200], [108, 101, 200]) == ([108, 101, 200], [{0, 1}])


def test_the_fastest_predicted_plan_gets_another_chance():
    assert outcome([100, 150, 160], [100, 90, 160], predicted=[1]) == ([100, 90, 160], [{0, 1}])


def test_a_plan_that_ends_up_on_top_is_compared_with_the_fastest():
    figures, comparisons = outcome([96, 97, 98, 99, 100], [104, 103, 105, 106, 107])
    assert comparisons == [{0, 1, 2, 3}, {1, 4}]
    assert min(figures) == figures[1]


def test_a_machine_that_slows_down_does_not_choose_a_slow_plan():
    figures, _ = outcome([100, 102, 130, 131, 132], [105, 101, 130, 131, 132], slowdown=1.5)
    assert min(figures) == figures[1]


def test_a_slow_spell_that_confirms_the_order_changes_no_figure():
    first = [100, 102, 130]
    assert outcome(first, first, slowdown=1.5) == (first, [{0, 1}])


def test_a_predicted_plan_that_is_fastest_in_a_slow_spell_comes_first():
    assert outcome([100, 160], [150, 135], predicted=[1])[0] == [150, 135]


def test_without_time_nothing_changes():
    assert list(compare_leaders({0: 1.0, 1: 1.1}, [], lambda leaders: {})) == []
