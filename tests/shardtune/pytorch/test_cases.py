"""Ordinary modules with awkward traits train as in PyTorch on 2 ranks, or are refused."""

import pytest

from tests.support.case_training import CASES, REFUSED, assert_is_right_or_refused


@pytest.mark.sample(4, "packed_documents", "connectionist_temporal_loss", *REFUSED)
@pytest.mark.parametrize("name", CASES)
def test_a_module_trains_as_in_one_process_or_is_refused(ranks, tmp_path, name):
    assert_is_right_or_refused(ranks, name, tmp_path)
