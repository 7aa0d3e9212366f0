"""docs/models.md says what the code does."""

import re
from pathlib import Path

import numpy as np

from opgraph.evaluation.evaluate import evaluate
from opgraph.frontends.builtin import BUILT_IN
from opgraph.frontends.onnx.importer import CONVERTERS
from opgraph.frontends.onnx.support import NEWEST_OPSET, OLDEST_OPSET

PAGE = (Path(__file__).parents[3] / "docs" / "models.md").read_text()


def test_it_lists_the_operators_opsets_and_built_in_models():
    table = PAGE.partition("| Family | Operators |\n|---|---|\n")[2].partition("\n\n")[0]
    rows = [row.split("|")[1:3] for row in table.splitlines()]
    listed = ["com.microsoft." * ("`" in kind) + op for kind, ops in rows for op in ops.split()]
    assert sorted(listed) == sorted(CONVERTERS)
    assert f"Opsets {OLDEST_OPSET} to {NEWEST_OPSET}" in PAGE
    assert all(f"\n| `{name}` |" in PAGE for name in BUILT_IN)


def test_the_builder_example_runs():
    scope = {}
    exec(re.search(r"```python\n(.*?)```", PAGE, re.DOTALL)[1], scope)
    y = evaluate(scope["build"](), {"x": np.ones((3, 64))}).outputs["y"]
    np.testing.assert_allclose(y.sum(axis=1), np.ones(3), rtol=1e-6)
