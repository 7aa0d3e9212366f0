"""Any region of a source is that region of the whole."""

import zlib

import numpy as np
import pytest

from opgraph.ir import sources
from opgraph.ir.box import Box
from opgraph.ir.region import Region
from opgraph.ir.sources import FileRange, InMemory, Pieced, Seeded, read_into

SHAPE = (5, 12, 7)
BOXES = [
    Box(((5,), (12,), (7,)), (1, 0, 0), (3, 12, 7)),
    Box(((5,), (12,), (7,)), (0, 5, 3), (5, 6, 3)),
    Box(((5,), (3, 4), (7,)), (2, 0, 1, 0), (3, 3, 2, 7)),
    Box(((5,), (3, 4), (7,)), (0, 1, 0, 6), (5, 2, 4, 1)),
    Box(((5,), (12,), (7,)), (5, 0, 0), (0, 12, 7)),
]


def released_values():
    """As 0.1 made seeded weights. Stored runs depend on these values."""
    values = np.random.default_rng(zlib.crc32(b"w")).random(SHAPE, np.float32)
    values *= 0.3 * 12**0.5
    values += 1.0 - 0.3 * 12**0.5 / 2
    return values


@pytest.mark.parametrize("box", BOXES)
@pytest.mark.parametrize("block", [5, 40, 1000])
def test_a_region_is_read_in_blocks(box, block, tmp_path, monkeypatch):
    monkeypatch.setattr("opgraph.ir.region.BLOCK_ELEMENTS", block)
    monkeypatch.setattr(sources, "_LONGEST_SKIPPED", block)
    whole, region = released_values(), Region.of(box)
    (tmp_path / "data").write_bytes(b"abc" + whole.tobytes())
    halves = [Box(((5,), (2, 6), (7,)), (0, 0, at, 0), (5, 2, 3, 7)) for at in (0, 3)]
    pieces = tuple((Region.of(half), InMemory(half.take(whole).copy)) for half in halves)
    for source in (
        Seeded("w", 0.3, 1.0),
        FileRange(tmp_path / "data", 3, whole.dtype),
        InMemory(whole.copy),
        Pieced(pieces, whole.dtype),
    ):
        got = read_into(np.empty(region.shape, "f"), source, SHAPE, region)
        np.testing.assert_array_equal(got, box.take(whole))
    assert all(each.size <= block for each in region.blocks())
