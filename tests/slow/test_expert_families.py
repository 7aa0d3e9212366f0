"""Five families of mixtures of experts, on 2, 3 and 4 ranks, against plain PyTorch."""

import pytest

from tests.support.experts import FAMILIES, assert_steps_alike

pytestmark = pytest.mark.slow

RECIPES = [
    (2, "dp=2"),
    (2, "dp=2,ep=2"),
    (2, "tp=2"),
    (3, "dp=3,zero=3"),
    (3, "dp=3,ep=3,zero=1,micro_batch=2"),
    (4, "dp=4,zero=1"),
    (4, "dp=4,ep=4,recompute=layers"),
    (4, "dp=4,ep=2,zero=3"),
    (4, "dp=2,ep=2,tp=2,sp=on"),
    (4, "dp=2,ep=2,cp=2,zero=2,micro_batch=3"),
    (4, "dp=2,ep=2,pp=2,micro_batch=2"),
]


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize(("size", "recipe"), RECIPES)
def test_a_family_trains_as_in_one_process(ranks, tmp_path, family, size, recipe):
    assert_steps_alike(ranks, size, family, recipe, tmp_path, layers=2 if "pp" in recipe else 1)
