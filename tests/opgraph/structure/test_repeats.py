import numpy as np

from opgraph.build.builder import Builder
from opgraph.evaluation.evaluate import evaluate
from opgraph.structure.repeats import Layers
from tests.support.planners import two_kinds


def chain(widths, skip_from=None, only=None):
    b = Builder()
    values = [b.input("x", (4, widths[0]))]
    for number in only or range(len(widths)):
        with b.scope(f"layers.{number}"):
            x = values[-1]
            values.append(x @ b.weight(f"layers.{number}.weight", (x.shape[1], widths[number])))
    return b.finish({"y": values[-1] if skip_from is None else values[-1] + values[skip_from + 1]})


def stand_ins(model, trained=(), marks=None):
    found = Layers(model).repeats(trained, marks or {}).layers.values()
    return [int(name.removeprefix("layers.")) for name in found]


def test_the_second_layer_of_each_kind_stands_for_the_later_ones_but_the_last():
    assert stand_ins(chain([8] * 6)) == [0, 1, 1, 1, 1, 5]
    assert stand_ins(two_kinds(10)) == [0, 1, 2, 1, 1, 5, 1, 1, 5, 9]
    assert stand_ins(chain([8] * 3)) == []


def test_a_layer_stays_if_its_neighbours_could_not_be_joined():
    assert stand_ins(chain([8, 4] * 5)) == []
    assert stand_ins(chain([8] * 8, skip_from=4)) == [0, 1, 1, 1, 4, 5, 1, 7]


def test_frozen_weights_and_marks_make_more_kinds():
    trained = [f"layers.{number}.weight" for number in range(4, 9)]
    assert stand_ins(chain([8] * 9), trained) == [0, 1, 1, 1, 4, 5, 6, 6, 8]
    assert stand_ins(chain([8] * 6), marks={"layers.3.MatMul": "pinned"}) == [0, 1, 1, 3, 1, 5]


def test_a_shortened_model_is_the_model_without_the_repeated_layers():
    layers, x = Layers(chain([8] * 6)), {"x": np.ones((4, 8), "float32")}
    short = layers.shortened(layers.repeats((), {}))
    expected = evaluate(chain([8] * 6, only=[0, 1, 5]), x).outputs["y"]
    np.testing.assert_array_equal(evaluate(short, x).outputs["y"], expected)
