"""What a sharded module does and refuses, on a small module that has one of everything."""

from functools import partial
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn

import shardtune
from shardtune import InputError, ModelError, OptionError, RunError
from shardtune.storage.runs.reader import RunFolder
from strategy.plan import Rewrites
from strategy.space.baselines import data_parallel, sharded_state
from strategy.space.space import Request
from tests.support.plans import make_space
from tests.support.torch_training import parallelize, random_plan, take_steps


class Small(nn.Module):
    """Has a tied, a frozen, an unused and a scalar parameter, and two with the same gradient."""

    def __init__(self, dropout=0.0, width=10, seed=0, norm=nn.BatchNorm1d):
        super().__init__()
        torch.manual_seed(seed)
        self.table, self.norm, self.drop = nn.Embedding(7, width), norm(width), nn.Dropout(dropout)
        self.frozen, self.unused = nn.Linear(width, width).requires_grad_(False), nn.Linear(2, 5)
        self.load = nn.Linear(width, 7)  # named like a method of the sharded module
        self.load.weight = self.table.weight
        self.bias, self.gain = nn.Parameter(torch.randn(7)), nn.Parameter(torch.tensor(0.7))

    def forward(self, ids, labels=None, scale=1.0):
        x = self.drop(self.frozen(self.norm(self.table(ids))).tanh())
        logits = (self.load(x) + self.bias) * self.gain * scale
        loss = None if labels is None else nn.functional.cross_entropy(logits, labels)
        return {"loss": loss, "logits": logits}


def batch(seed=0, rows=6):
    ids, labels = torch.randint(7, (2, rows), generator=torch.Generator().manual_seed(seed))
    return {"ids": ids, "labels": labels, "scale": 0.5}


def search(model, devices, out, **options):
    options = {"train": True, "optimizer": "adamw", "dynamic": ["batch"], "trials": 2} | options
    shardtune.search(model, devices, inputs=batch(), out=out, predict_only=True, **options)
    return out


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    return search(Small(), 2, tmp_path_factory.mktemp("run"))


def with_sharded_optimizer(run):
    """Data parallel, with every weight whole but updated in halves."""
    space = make_space(RunFolder(run).plan(1).graph, (2,))
    allowed = {**data_parallel(space), **sharded_state(space, weights=False)}
    return space.complete(Request(allowed, Rewrites(("fuse-collectives", "shard-optimizer"))))


def accumulate(step, clip, module):
    """Two batches make one gradient, which is clipped in place."""
    losses = [step(**batch(seed, rows)) for seed, rows in enumerate((6, 3))]
    norms = [clip(1e9, float("inf")), clip(1e9, 1), clip(0.1)]
    torch.optim.SGD(module.parameters(), 1.0).step()
    return torch.stack([*losses, *norms]).detach()


def accumulate_sharded(run, plan, options):
    with mock.patch.object(torch, "compile", partial(torch.compile, backend="aot_eager")):
        sharded = parallelize(Small(seed=dist.get_rank()), run, plan, **options)
        numbers = accumulate(sharded.train_step, sharded.clip_grad_norm_, sharded)
        with torch.no_grad():
            outputs = sharded.eval()(ids=batch(rows=1)["ids"])
    sizes = {name: parameter.to_local().numel() for name, parameter in sharded.named_parameters()}
    return numbers, sharded.full_state_dict(), outputs, sizes


def accumulate_plain(model):
    def step(**inputs):
        (loss := model(**inputs)["loss"]).backward()
        return loss

    clip = partial(nn.utils.clip_grad_norm_, list(model.parameters()))
    return accumulate(step, clip, model), model.state_dict(), model.eval()(batch(rows=1)["ids"])


@pytest.mark.parametrize("kind", ["one device", "sharded optimizer", "random", "compiled"])
def test_gradients_add_up_and_are_clipped_as_in_one_process(ranks, run, kind):
    plan = None if kind == "one device" else with_sharded_optimizer(run)
    plan = random_plan(run, (2,), seed=0) if kind == "random" else plan
    options = {"trial": 0, "compile": kind == "compiled"}
    results = ranks.run(2, accumulate_sharded, run, plan, options)
    model = Small()
    wanted = accumulate_plain(model)
    for *got, sizes in results:
        torch.testing.assert_close(got, list(wanted))
        assert list(sizes) == [name for name, _ in model.named_parameters()]
    held = [sizes["table.weight"] for *_, sizes in results]
    assert held == {"one device": [70, 0]}.get(kind, held)
    assert kind != "sharded optimizer" or (sum(held) == 70 and max(held) <= 40)


def test_one_process_needs_no_process_group_and_no_copy(run):
    model = Small()
    address = model.table.weight.data_ptr()
    sharded, wanted = shardtune.parallelize(model, run, trial=0), accumulate_plain(Small())
    got = accumulate(sharded.train_step, sharded.clip_grad_norm_, sharded)
    torch.testing.assert_close((got, model.full_state_dict()), (wanted[0], dict(wanted[1])))
    assert sharded is model and model.table.weight.to_local().data_ptr() == address
    assert model.to("cpu").double().train_step(**batch()).dtype == torch.float64
    assert isinstance(model.load, nn.Linear) and callable(model.shardtune.load)
    with pytest.raises(RunError, match=r"made for 2 devices.*init_process_group"):
        shardtune.parallelize(model, run, trial=1)


def in_bfloat16(run, plan):
    sharded = parallelize(Small(norm=nn.LayerNorm), run, plan)
    loss = sharded.train_step(**batch())
    torch.optim.SGD(sharded.parameters(), 1e-4).step()
    return loss, sharded.full_state_dict()["table.weight"]


def test_in_bfloat16_the_parameters_are_the_float32_masters(ranks, tmp_path):
    model = Small(norm=nn.LayerNorm)
    search(model, 2, tmp_path, dtype="bfloat16", micro_batches=2)
    (loss, table), _ = ranks.run(2, in_bfloat16, tmp_path, random_plan(tmp_path, (2,), seed=0))
    (wanted := model(**batch())["loss"]).backward()
    assert 0 < abs(loss - wanted) < 0.02 * wanted
    # A step this small would be lost in bfloat16.
    gradient = model.table.weight.grad
    assert (((model.table.weight - table) / 1e-4) - gradient).norm() < 0.1 * gradient.norm()


def infer(run, plan):
    sharded = parallelize(Small(0.5, norm=nn.LayerNorm), run, plan)
    return sharded.eval()(**batch(rows=5))


def test_an_inference_plan_gives_each_rank_its_outputs(ranks, tmp_path):
    model = Small(0.5, norm=nn.LayerNorm)
    search(model, 2, tmp_path, train=False, optimizer=None, micro_batches=2)
    for got in ranks.run(2, infer, tmp_path, random_plan(tmp_path, (2,), seed=1)):
        assert isinstance(got, dict), got
        torch.testing.assert_close(got, model.eval()(**batch(rows=5)))


def with_own_rows(run, plan):
    sharded, inputs = parallelize(Small(), run, plan), batch(rows=5)
    rows = sharded.rows(batch=5)
    for name, own in rows.items():
        inputs[name] = torch.full((5,), 99).index_put([torch.tensor(own)], inputs[name][own])
    return rows["ids"], sharded.train_step(**inputs)


def test_a_rank_reads_only_the_rows_that_it_names(ranks, run):
    results = ranks.run(2, with_own_rows, run, with_sharded_optimizer(run))
    assert [rows for rows, _ in results] == [[0, 1, 2], [3, 4]]
    torch.testing.assert_close(results[1][1], Small()(**batch(rows=5))["loss"])


def train_from(run, plan, steps, source, target):
    sharded = parallelize(Small(0.3, seed=bool(source)), run, plan)
    optimizer = torch.optim.AdamW(sharded.parameters(), lr=0.0 if source else 0.05, eps=1e-5)
    first = sharded.shardtune.load(source, optimizer)["step"] if source else 0
    history = take_steps(sharded, optimizer, map(batch, range(first, steps)))
    sharded.save(target, optimizer, extra={"step": steps})
    return torch.tensor(history), sharded.full_state_dict()


def test_a_checkpoint_continues_under_another_plan_on_more_ranks(ranks, tmp_path):
    two, three = (search(Small(0.3), count, tmp_path / str(count)) for count in (2, 3))
    folder, plan = tmp_path / "checkpoint", random_plan(two, (2,), seed=2)
    (unbroken, state), _ = ranks.run(2, train_from, two, None, 6, None, tmp_path / "other")
    ranks.run(2, train_from, two, plan, 3, None, folder)
    plan = random_plan(three, (3,), seed=3)
    for continued, got in ranks.run(3, train_from, three, plan, 6, folder, folder):
        torch.testing.assert_close(continued, unbroken[3:], rtol=1e-4, atol=1e-5)
        torch.testing.assert_close(got, state, rtol=1e-4, atol=1e-4)
    assert len(list(folder.glob("parts-*"))) == 1
    with torch.device("meta"):
        model = Small(0.3)
    loaded = shardtune.parallelize(model, two, trial=0, weights=folder).full_state_dict()
    torch.testing.assert_close(loaded, got, rtol=0, atol=0)


def refusals(run, plan, folder):
    """Each attempt is wrong on rank 1 alone. Afterwards the ranks are still in step."""
    wrong, errors = dist.get_rank() == 1, []

    def attempt(function, *arguments, **keywords):
        with pytest.raises(shardtune.Error) as raised:
            function(*arguments, **keywords)
        errors.append(raised.value)

    attempt(parallelize, Small(width=10 + wrong), run, plan)
    attempt(parallelize, Small(), folder if wrong else run)
    attempt(parallelize, Small(), run, trial=int(wrong))
    sharded = parallelize(Small(), run, plan)
    sharded.rows()  # From now on, only the rows that a rank reads count.
    for change in (
        {"ids": torch.zeros(6, 2, dtype=torch.int64)},
        batch(rows=4),
        {"scale": 2},
        {"ids": torch.full((6,), 7)},
        {"labels": torch.full((6,), -1)},
    ):
        attempt(sharded.train_step, **batch() | (change if wrong else {}))
    attempt(sharded, **batch() | {"scale": torch.tensor(1.0 + wrong)})
    sharded.save(folder)
    attempt(sharded.save, folder, extra=object() if wrong else 1)
    attempt(
        sharded.shardtune.load, folder, torch.optim.Adam(sharded.parameters()) if wrong else None
    )
    assert all(parameter.grad is None for parameter in sharded.parameters())
    return errors, sharded.shardtune.load(folder), sharded.train_step(**batch())


def test_what_one_rank_refuses_is_raised_on_all(ranks, run, tmp_path):
    expected = [
        (ModelError, "its 'norm.weight' has shape [11], not [10]"),
        (RunError, "is not a run folder"),
        (RunError, "were given different plans"),
        (InputError, "but rank 1 passes 'ids' (2-D torch.int64)"),
        (InputError, "input 'ids' has the shapes [6] and [4] on the ranks"),
        (ModelError, "computes something else on rank 1 than on rank 0"),
        (InputError, "index 7 is out of range for an axis of size 7"),
        (InputError, "label -1 is not a class"),
        (InputError, "input 'scale' differs between ranks 0 and 1"),
        (OptionError, "which a checkpoint cannot hold"),
        (RunError, "was saved without an optimizer"),
    ]
    for errors, extra, loss in ranks.run(2, refusals, run, with_sharded_optimizer(run), tmp_path):
        for error, (kind, words) in zip(errors, expected, strict=True):
            assert isinstance(error, kind) and words in str(error)
        assert extra is None
        torch.testing.assert_close(loss, Small()(**batch())["loss"])
    assert len(list(tmp_path.glob("parts-*"))) == 1


def with_own_batch(run, plan):
    parallelize(Small(), run, plan).train_step(**batch(seed=dist.get_rank()))


def test_ranks_that_read_the_same_rows_must_be_given_the_same(ranks, run):
    space = make_space(RunFolder(run).plan(1).graph, (2,))
    whole = {
        n: [i for i, c in enumerate(each) if c.parts == 1] for n, each in enumerate(space.choices)
    }
    for error in ranks.run(2, with_own_batch, run, space.complete(Request(whole))):
        assert "input 'ids' differs between ranks 0 and 1" in str(error)


def test_another_world_size_is_refused(ranks, run):
    for error in ranks.run(3, parallelize, Small(), run):
        assert "made for 2 devices, but the world size is 3" in str(error)


def on_meta():
    with torch.device("meta"):
        return Small()


@pytest.mark.parametrize(
    ("model", "cause"),
    [
        (
            lambda: Small(norm=nn.Identity),
            "do not carry over to this Small: it lacks 'norm.weight'",
        ),
        (on_meta, "on the meta device, and no `weights=`"),
        (lambda: "hf:gpt2", "takes a torch.nn.Module or"),
    ],
)
def test_a_module_without_the_plans_weights_is_refused(run, model, cause):
    with pytest.raises(ModelError, match=cause):
        shardtune.parallelize(model(), run, trial=0)


def test_a_checkpoint_that_does_not_fit_changes_nothing(run, tmp_path):
    sharded = shardtune.parallelize(Small(), run, trial=0)
    optimizer = torch.optim.Adam(sharded.parameters())
    sharded.save(tmp_path, optimizer)
    take_steps(sharded, optimizer, [batch()])
    before = sharded.full_state_dict()
    with pytest.raises(RunError, match="has the state of Adam, not of SGD"):
        sharded.shardtune.load(tmp_path, torch.optim.SGD(sharded.parameters()))
    with pytest.raises(OptionError, match=r"not from `model.parameters\(\)`"):
        sharded.shardtune.load(tmp_path, torch.optim.Adam(Small().parameters()))
    torch.testing.assert_close(sharded.full_state_dict(), before, rtol=0, atol=0)
