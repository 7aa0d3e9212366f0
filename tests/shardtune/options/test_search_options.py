import inspect
import pydoc

import numpy as np
import pytest

import shardtune
from shardtune.cli import cli
from shardtune.options.listing import options_of, read_options
from shardtune.options.search import SearchOptions

pytestmark = pytest.mark.usefixtures("no_devices")

OPTIONS = options_of(SearchOptions)
SWITCHES = [name for name, option in OPTIONS.items() if option.kind is bool]


@pytest.mark.parametrize("name", SWITCHES)
def test_a_switch_is_on_only_if_its_value_says_so(name):
    def read(value):
        return getattr(read_options(SearchOptions, {name: value}), name)

    assert all(read(value) is False for value in ("false", "False", "no", "0", 0, np.False_))
    assert all(read(value) is True for value in ("true", 1, True, np.True_))
    for value in ("maybe", "", 2, [False]):
        with pytest.raises(shardtune.OptionError, match="must be True or False"):
            read(value)


def test_text_that_says_false_does_not_train():
    with pytest.raises(shardtune.OptionError, match="--lr is for training"):
        shardtune.search("mlp", 2, train="false", lr=0.1)


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"trails": 3}, "'trails' is not an option. Did you mean 'trials'?"),
        ({"stages": True}, "--stages must be a whole number from 1, not True."),
        ({"seed": 1.5}, "--seed must be a whole number from 0, not 1.5."),
        ({"trials": "many"}, "--trials must be a whole number from 1, or auto, not 'many'."),
        ({"dims": {"batch": -1}}, "--dim batch must be a whole number from 0, not -1."),
        ({"dims": ["batch"]}, "--dim must be a dict by name, not ['batch']."),
        ({"freeze": [1]}, "--freeze must be text, or a list of texts, not [1]."),
        ({"out": 3}, "--out must be a path, not of type int."),
        ({"memory_limit": 0}, "--memory-limit must be at least one byte, not 0."),
        ({"sampler": "tpee"}, "--sampler cannot be 'tpee'. It takes tpe, random, grid. Did you"),
        ({"for_": "flax"}, "--for cannot be 'flax'. It takes jax, dtensor, mindspore, megatron,"),
        ({"with_passes": "overlay"}, "--with-pass cannot be 'overlay'. It takes fuse-attention"),
    ],
)
def test_a_bad_value_is_refused_by_its_flag(keywords, message):
    with pytest.raises(shardtune.OptionError) as raised:
        shardtune.search("mlp", 2, **keywords)
    assert str(raised.value).startswith(message)


def test_values_come_in_the_forms_that_programs_have_them():
    given = {"devices": np.int64(2), "lr": np.float32(0.5), "freeze": "a*", "unfreeze": {"c", "b"}}
    options = read_options(SearchOptions, given | {"trials": " Auto", "memory_limit": "2k"})
    assert (options.devices, type(options.devices), options.lr) == (2, int, 0.5)
    assert (options.freeze, options.unfreeze) == (("a*",), ("b", "c"))
    assert (options.trials, options.memory_limit) == ("auto", 2048)


def test_help_and_the_command_have_every_option():
    parameters = inspect.signature(shardtune.search).parameters
    text = " ".join(pydoc.render_doc(shardtune.search).split())
    flags = {flag for parameter in cli.commands["search"].params for flag in parameter.opts}
    for option in OPTIONS.values():
        assert parameters[option.keyword].default == option.default
        assert f"{option.keyword}: {option.help[:20]}" in text
        assert option.flag in flags or option.flag == "--progress"


def test_the_builder_takes_no_text_for_a_switch():
    b = shardtune.Builder()
    x = b.input("x", (4, 4))
    calls = [
        lambda: b.weight("w", (4, 4), trainable="false"),
        lambda: b.scope("layer", basic="false").__enter__(),
        lambda: x.apply("MatMul", x, transpose_b="false"),
    ]
    for call in calls:
        with pytest.raises(shardtune.ModelError, match="must be True or False, not 'false'"):
            call()
