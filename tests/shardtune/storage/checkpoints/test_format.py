"""Writing pieces, and reading any box back."""

import json

import numpy as np
import pytest
from safetensors.numpy import save_file

from opgraph.errors import RunError
from opgraph.ir.box import Box
from opgraph.ir.dtypes import BFLOAT16
from shardtune.storage.checkpoints import format
from shardtune.storage.checkpoints.reader import StoredTensors

WHOLE = np.arange(5 * 12).reshape(5, 12).astype(BFLOAT16)
STRIDED = [Box(((5,), (3, 4)), (0, 0, start), (5, 3, n)) for start, n in ((0, 3), (3, 1))]


def save(folder, whole=WHOLE, commit=True):
    parts = format.new_parts()
    for rank, box in enumerate(STRIDED):
        format.write_pieces(folder, parts, rank, {"w": box.take(whole), "n": np.int64(7)})
    pieces = {
        "w": [format.Piece(*each) for each in enumerate(STRIDED)],
        "n": [format.Piece(1, format.whole_box(()))],
    }
    if commit:
        format.commit(folder, format.Manifest(parts, pieces, {"step": 3}))
    return folder / parts


@pytest.mark.parametrize(
    "box",
    [
        STRIDED[1],
        Box(((5,), (12,)), (1, 2), (3, 7)),
        Box(((5,), (2, 6)), (4, 0, 1), (1, 2, 4)),
        Box(((5,), (12,)), (5, 0), (0, 12)),
    ],
)
def test_any_box_is_read_from_strided_pieces(tmp_path, box):
    save(tmp_path)
    stored = StoredTensors.open(tmp_path)
    np.testing.assert_array_equal(stored.read("w", box), box.take(WHOLE))
    assert stored.read("w").dtype == BFLOAT16
    assert (stored.read("n"), stored.data) == (7, {"step": 3})


def test_a_save_that_is_cut_short_leaves_the_old_checkpoint(tmp_path):
    (tmp_path / "notes").mkdir()
    save(tmp_path)
    save(tmp_path, WHOLE * 2, commit=False)
    np.testing.assert_array_equal(StoredTensors.open(tmp_path).read("w"), WHOLE)
    parts = save(tmp_path, -WHOLE)
    np.testing.assert_array_equal(StoredTensors.open(tmp_path).read("w"), -WHOLE)
    assert {path.name for path in tmp_path.iterdir()} == {"notes", format.MANIFEST, parts.name}


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda m: m.update(version=2), "has version 2.*Upgrade"),
        (lambda m: m.update(parts="../elsewhere"), "is damaged"),
        (lambda m: m.pop("kind"), "is not shardtune's"),
        (lambda m: m["tensors"]["w"].pop(), "do not make it up"),
        (lambda m: m["tensors"]["w"][1].__setitem__(2, [0, 0, 4]), "is damaged"),
        (lambda m: m["tensors"]["w"][1].__setitem__(0, 0), "is not the piece that is listed"),
        (lambda m: m["tensors"]["w"][1].__setitem__(0, 5), "cannot read .*rank-00005"),
    ],
)
def test_a_damaged_checkpoint_is_refused(tmp_path, change, cause):
    save(tmp_path)
    manifest = json.loads((tmp_path / format.MANIFEST).read_text())
    change(manifest)
    (tmp_path / format.MANIFEST).write_text(json.dumps(manifest))
    with pytest.raises(RunError, match=cause):
        StoredTensors.open(tmp_path).read("w")


def test_only_safetensors_files_are_read(tmp_path):
    (tmp_path / "pytorch_model.bin").write_bytes(b"\x80\x04N.")
    with pytest.raises(RunError, match="are pickles"):
        StoredTensors.open(tmp_path)
    with pytest.raises(RunError, match="as a safetensors file"):
        StoredTensors.open(tmp_path / "pytorch_model.bin")
    save_file({"w": WHOLE}, tmp_path / "model.safetensors")
    read = StoredTensors.open(tmp_path).read("w", STRIDED[0])
    np.testing.assert_array_equal(read, STRIDED[0].take(WHOLE))
