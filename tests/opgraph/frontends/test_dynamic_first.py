import pytest

from opgraph.errors import ModelError
from opgraph.frontends.dynamic_first import prefer_dynamic

SIZES = {"batch": 4, "sequence": 6, "target": 5, "cache": 0, "layers": 2}
WANTED = ["batch", "sequence", "target", "cache"]


@pytest.mark.parametrize(
    ("refused", "kept"),
    [
        ("", "batch sequence target"),
        ("batch", "sequence target"),
        ("target", "batch sequence"),
        ("batch target", "sequence"),
        ("batch sequence target", ""),
    ],
)
def test_only_the_sizes_that_a_model_refuses_become_static(refused, kept):
    attempts = []

    def capture(static, dynamic):
        assert static | dynamic == SIZES and not static.keys() & dynamic.keys()
        assert dynamic not in attempts
        attempts.append(dynamic)
        if dynamic.keys() & refused.split():
            raise ModelError("it loops over that size.")
        return list(dynamic)

    assert prefer_dynamic(capture, SIZES, WANTED) == kept.split()


def test_a_model_that_never_exports_gets_the_error_of_static_sizes():
    def capture(static, dynamic):
        raise ModelError(f"{len(dynamic)} sizes are dynamic.")

    with pytest.raises(ModelError, match="0 sizes"):
        prefer_dynamic(capture, SIZES, WANTED)
