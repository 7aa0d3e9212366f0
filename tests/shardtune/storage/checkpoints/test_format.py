"""Writing pieces, and reading any box back."""

import json
import random
from collections import Counter, OrderedDict
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import save_file

from opgraph.errors import OptionError, RunError
from opgraph.ir.box import Box, whole_box
from opgraph.ir.dtypes import BFLOAT16
from opgraph.ir.region import Region
from shardtune.storage.checkpoints import fingerprints, format
from shardtune.storage.checkpoints.contents import Contents, from_format_1
from shardtune.storage.checkpoints.plain_data import decode, encode
from shardtune.storage.checkpoints.reader import StoredTensors
from shardtune.storage.checkpoints.writer import reserved, write_pieces
from shardtune.storage.location import locate

WHOLE = np.arange(5 * 12).reshape(5, 12).astype(BFLOAT16)
STRIDED = [Box(((5,), (3, 4)), (0, 0, start), (5, 3, n)) for start, n in ((0, 3), (3, 1))]


def save(path, whole=WHOLE, commit=True):
    with reserved(locate(path)) as writer, writer.saving() as parts:
        checksums = {}
        for rank, box in enumerate(STRIDED):
            blocks = {"w": [box.take(whole)], "n": [np.int64(7)]}
            types = {name: (array.dtype, array.shape) for name, [array] in blocks.items()}
            checksums[rank] = write_pieces(writer.folder, parts, rank, types, blocks.get)
        pieces = {
            "w": [format.Piece(*each) for each in enumerate(STRIDED)],
            "n": [format.Piece(1, whole_box(()))],
        }
        if commit:
            writer.commit(format.Manifest(parts, pieces, checksums, Contents(extra=[{"step": 3}])))
    return path / parts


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
    assert (stored.read("n"), stored.contents.extra) == (7, [{"step": 3}])


def test_a_save_that_is_cut_short_leaves_the_old_checkpoint(tmp_path):
    (tmp_path / "notes").mkdir()
    save(tmp_path)
    save(tmp_path, WHOLE * 2, commit=False)
    np.testing.assert_array_equal(StoredTensors.open(tmp_path).read("w"), WHOLE)
    parts = save(tmp_path, -WHOLE)
    np.testing.assert_array_equal(StoredTensors.open(tmp_path).read("w"), -WHOLE)
    assert {path.name for path in tmp_path.iterdir()} == {
        "notes",
        ".lock",
        format.MANIFEST,
        parts.name,
    }


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda m: m.update(version=3), "has version 3.*Upgrade"),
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
    del manifest["checksum"]
    change(manifest)
    manifest["checksum"] = format._checksum(manifest)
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


def test_changed_bytes_are_noticed(tmp_path):
    file = save(tmp_path) / "rank-00001.safetensors"
    file.write_bytes(file.read_bytes()[:-4] + bytes(4))
    with pytest.raises(RunError, match="does not match its checksum"):
        StoredTensors.open(tmp_path).read("w")
    manifest = tmp_path / format.MANIFEST
    manifest.write_text(manifest.read_text().replace('"step": 3', '"step": 2'))
    with pytest.raises(RunError, match="is damaged"):
        StoredTensors.open(tmp_path)


def test_a_fingerprint_depends_on_values_and_places_but_not_on_the_cut():
    def of(values):
        return fingerprints.of_part(values, Region.whole(values.shape))

    parts = (fingerprints.of_part(box.take(WHOLE), Region.of(box)) for box in STRIDED)
    assert fingerprints.combined(parts) == of(WHOLE) == of(WHOLE.astype("float32"))
    assert of(WHOLE) == 7082247152332701696, "checkpoints store fingerprints"
    doubles = WHOLE.astype("float64")
    others = [WHOLE, WHOLE[::-1], WHOLE[:, ::-1], -WHOLE, doubles, -doubles, np.float32(1)]
    assert len(set(map(of, map(np.asarray, others)))) == len(others)


def test_plain_data_comes_back_equal_or_is_refused():
    data = {
        "milestones": Counter({2: 1, 5: 2}),
        (1, None): OrderedDict(b={1.5, float("inf")}, a=b"\x00\xff"),
        "marked": {"$type": "tuple", "value": []},
        "random": random.Random(0).getstate(),
        "numbers": [np.float32(0.1), np.int8(3), np.arange(6).reshape(2, 3).T, 1 << 70, True],
    }
    assert repr(decode(json.loads(json.dumps(encode(data, "extra"))))) == repr(data)
    loop = []
    loop.append(loop)
    for bad in (Path(), len, np.array([None]), loop):
        with pytest.raises(OptionError, match=r"extra(\['a'\]\[0\] is a| contains itself)"):
            encode({"a": [bad]}, "extra")


def test_format_1_gets_its_milestones_back():
    scheduler = {"milestones": {"2": 1}, "gamma": 0.1, "last_epoch": 1}
    contents, _ = from_format_1({"extra": {"scheduler": scheduler, "ids": {"2": 1}}}, [])
    extra = decode(contents.extra[0])
    assert (extra["scheduler"]["milestones"], extra["ids"]) == ({2: 1}, {"2": 1})
