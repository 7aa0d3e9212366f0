"""What fine-tuners do with a model, written once for a plain process and for parallelized ranks.

`practise` goes through the habits in order, on one tiny Llama, and notes what each gives. A plain
process passes all ranks' rows together, and each rank passes its own, cut to their own length.
"""

import copy
import io
import tempfile
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
import transformers
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.nn.utils import clip_grad_norm_

import shardtune
from tests.support import torch_models, torch_training
from tests.support.torch_models import IGNORED

LAYERS, ROWS, LENGTH = 2, 12, 12


def recipe_of(kind, size):
    """Options of a search whose first trial is a plan of that kind."""
    recipes = {
        "data": f"dp={size}",
        "fsdp": f"dp={size},zero=3,micro_batch=1,recompute=layers",
        "tensor": f"dp={size // 2},tp=2,zero=1",
        "context": f"cp={size}",
        "pipeline": f"dp={size // 2},pp=2,micro_batch=2,zero=1",
    }
    if kind == "random":
        return {}
    if size == 3 and kind == "tensor":  # The hidden size of 44 is split unevenly.
        return {"pins": {"*mlp.up_proj.MatMul": "((1,1,1),(3,1))"}}
    if size == 3 and kind == "pipeline":
        return {"stages": 3, "micro_batches": 2}
    return {"recipes": [recipes[kind]]}


def search(kind, size, out):
    """Gives the plan to use in place of the run's, if there is one."""
    options = recipe_of(kind, size)
    model, sample = build(), torch_models.batch("llama", rows=ROWS, length=LENGTH)
    usual = {"train": True, "optimizer": "adamw", "predict_only": True, "trials": 1}
    shardtune.search(model, size, inputs=sample, out=out, **usual, **options)
    return None if options else torch_training.random_plan(out, (size,), seed=size + len(kind))


def build(seed=0):
    return torch_models.build("llama", layers=LAYERS, seed=seed)


def whole(tensor):
    return tensor.full_tensor() if hasattr(tensor, "full_tensor") else tensor.detach().clone()


class Practice:
    """`rank` is None in the plain process."""

    def __init__(self, model, size, rank, folder):
        self.model, self.size, self.rank, self.folder = model, size, rank, Path(folder)
        self.notes, self._seed, self.device = {}, 0, next(model.parameters()).device

    def batches(self, rows=7):
        """The batch that this process passes, and which rows of the whole each rank has."""
        self._seed += 1
        data = torch_models.batch("llama", rows=rows, length=9, seed=self._seed)
        longest = data["attention_mask"].sum(1).max()
        data = {name: x[:, :longest].to(self.device) for name, x in data.items()}
        shares = torch.arange(rows).tensor_split(self.size)
        if self.rank is None:
            return data, shares
        own = shares[self.rank]
        length = data["attention_mask"][own].sum(1).max() if len(own) else 1
        return {name: x[own, :length] for name, x in data.items()}, shares

    def note_weights(self, habit):
        self.notes[habit] = {name: whole(x) for name, x in self.model.state_dict().items()}

    def step(self, optimizer, **more):
        loss = self.model(**self.batches()[0], **more).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return loss.detach()

    def own_rows_clipping_and_groups(self):
        model = self.model
        linear = [x.weight for x in model.modules() if isinstance(x, nn.Linear)]
        rest = [x for x in model.parameters() if all(x is not y for y in linear)]
        groups = [{"params": linear, "weight_decay": 0.5}, {"params": rest, "weight_decay": 0}]
        self.optimizer = torch.optim.AdamW(groups, lr=3e-3, eps=1e-3, fused=True)
        for rows, order in (7, 2), (self.size - 1, float("inf")), (5, 1):
            loss = model(**self.batches(rows)[0]).loss
            loss.backward()
            norm = clip_grad_norm_(model.parameters(), 0.05, order)
            self.notes[f"loss and norm of {rows} rows"] = loss.detach(), norm
            self.optimizer.step()
            self.optimizer.zero_grad()

    def accumulation_weighted_by_tokens(self):
        window = [self.batches()[0] for _ in range(2)]
        counts = torch.stack([(batch["labels"][:, 1:] != IGNORED).sum() for batch in window])
        if self.rank is not None:
            dist.all_reduce(counts)
        losses = [self.model(**batch).loss for batch in window]
        penalty = self.model.lm_head.weight.square().sum() + self.model.model.norm.weight.norm()
        (torch.stack(losses) @ (counts / counts.sum()) + 0.01 * penalty).backward()
        self.optimizer.step()
        self.optimizer.zero_grad()

    def optimizers_of_whole_matrices(self):
        matrices = [x for x in self.model.model.layers[-1].mlp.parameters() if x.ndim == 2]
        self.step(torch.optim.Adafactor(self.model.parameters(), lr=1e-2, eps=(1e-6, 1e-3)))
        self.step(torch.optim.SGD(self.model.parameters(), 0.1, momentum=0.9, foreach=True))
        # Muon works in bfloat16, so it gets gradients that are the same to the last bit.
        for number, matrix in enumerate(matrices):
            pattern = torch.arange(matrix.numel()).add(number).square().sin().view(matrix.shape)
            pattern = pattern.to(self.device)
            matrix.grad = torch.zeros_like(matrix).add_(pattern)
        torch.optim.Muon(matrices, lr=0.02).step()
        self.model.zero_grad()

    def a_loss_outside_the_module(self):
        """Two forward passes come before one backward pass, as in a preference loss."""
        optimizer = torch.optim.SGD(self.model.parameters(), 0.1)
        for _ in range(2):
            (chosen, shares), (rejected, _) = self.batches(), self.batches()
            results = [self.model(**batch) for batch in (chosen, rejected)]
            good, bad = map(_likelihood, results, (chosen, rejected))
            losses = -nn.functional.logsigmoid(0.1 * (good - bad))
            means = [losses.mean()] if self.rank is not None else [losses[x].mean() for x in shares]
            (sum(means) / len(means) + 0.5 * results[0].loss).backward()
            optimizer.step()
            optimizer.zero_grad()

    def evaluation_with_other_weights(self):
        """A moving average is swapped in, and only their positions tell packed documents apart."""
        parameters = list(self.model.parameters())
        backup = [x.data for x in parameters]
        for x in parameters:
            x.data = 0.9 * x.data
        batch, shares = self.batches(2 * self.size)
        ids = nn.functional.pad(batch["input_ids"], (0, 9), value=1)[:, :2].repeat(1, 3)
        positions = torch.tensor([[0, 1, 0, 1, 2, 3]], device=self.device).expand_as(ids)
        self.model.eval()
        with torch.no_grad():
            result = self.model(input_ids=ids, position_ids=positions, labels=ids, use_cache=False)
        assert type(result).__name__ == "CausalLMOutputWithPast"
        self.notes["evaluation"] = result.loss, self._of_each_rank(result.logits, shares)
        count = 4 if self.rank == 0 else 3  # The ranks need not stop together.
        texts = self.model.generate(
            ids, do_sample=False, max_new_tokens=count, min_new_tokens=count
        )
        self.notes["generated"] = self._of_each_rank(texts[:, :9], shares)
        self.model.train()
        for x, old in zip(parameters, backup, strict=True):
            x.data = old

    def _of_each_rank(self, rows, shares):
        if self.rank is None:
            return [rows[share] for share in shares]
        of_ranks = [None] * self.size
        dist.all_gather_object(of_ranks, rows)
        return of_ranks

    def unfreezing_and_hooks(self):
        table = self.model.model.embed_tokens.weight
        assert not table.requires_grad
        table.requires_grad_()
        table.data[1].zero_()
        with table.register_hook(
            lambda g: g * (torch.arange(len(g), device=g.device) % 2)[:, None]
        ):
            self.step(torch.optim.SGD(self.model.parameters(), 0.1))
        table.requires_grad_(False)

    def distributed_checkpoints(self):
        """What is loaded undoes a step, and one plain process can read it too."""
        alone = {"checkpoint_id": self.folder / "dcp", "no_dist": self.rank is None}
        weights, moments = get_state_dict(self.model, self.optimizer)
        dcp.save({"weights": weights, "moments": moments}, **alone)
        self.step(self.optimizer)
        weights, moments = get_state_dict(self.model, self.optimizer)
        dcp.load({"weights": weights, "moments": moments}, **alone)
        set_state_dict(
            self.model, self.optimizer, model_state_dict=weights, optim_state_dict=moments
        )
        plain = build(seed=9).state_dict()
        dcp.load({"weights": plain}, **alone | {"no_dist": True})
        self.notes["read by one process"] = dict(plain)
        self.model.load_state_dict(copy.deepcopy(self.model.state_dict()))
        self.step(self.optimizer)

    def saving_for_transformers(self):
        self.model.save_pretrained(self.folder / "saved")
        loaded = transformers.AutoModelForCausalLM.from_pretrained(self.folder / "saved")
        self.notes["from_pretrained"] = dict(loaded.state_dict())

    def what_is_refused(self):
        """None of it may leave the ranks out of step."""
        if self.rank is None:
            return
        with pytest.raises(shardtune.Error, match="full_state_dict"):
            torch.save(self.model.state_dict(), io.BytesIO())
        with pytest.raises(shardtune.Error, match="must not be wrapped in DistributedDataParallel"):
            nn.parallel.DistributedDataParallel(nn.Sequential(self.model))
        with pytest.raises(shardtune.Error, match="use no DistributedSampler"):
            self.model.train_step(**torch_models.batch("llama", seed=self.rank))
        with pytest.raises(shardtune.Error, match=r"is in (save|full_state_dict) while rank"):
            self.model.save(
                self.folder / "alone"
            ) if self.rank == 0 else self.model.full_state_dict()
        self.model(**self.batches()[0]).loss.backward()
        self._seed -= 1
        head = self.model.lm_head.weight.grad
        head[-1, -1] = float("nan")
        assert clip_grad_norm_(self.model.parameters(), 1.0, float("inf")).isnan()
        self.model.zero_grad()


def _likelihood(result, batch):
    scores, labels = result.logits[:, :-1].transpose(1, 2), batch["labels"][:, 1:]
    return -nn.functional.cross_entropy(scores, labels, reduction="none").sum(1)


HABITS = (
    Practice.own_rows_clipping_and_groups,
    Practice.accumulation_weighted_by_tokens,
    Practice.optimizers_of_whole_matrices,
    Practice.what_is_refused,
    Practice.unfreezing_and_hooks,
    Practice.evaluation_with_other_weights,
    Practice.distributed_checkpoints,
    Practice.a_loss_outside_the_module,
    Practice.saving_for_transformers,
)


def practise(size, folder, run=None, plan=None):
    """Without `run`, in one plain process. Only rank 0 starts with the right weights."""
    rank = dist.get_rank() if run else None
    model = build(seed=rank or 0)
    model.model.embed_tokens.requires_grad_(False)
    parameters = list(model.parameters())
    if run:
        assert torch_training.parallelize(model, run, plan, trial=0) is model
    assert type(model) is transformers.LlamaForCausalLM
    assert all(a is b for a, b in zip(parameters, model.parameters(), strict=True))
    practice = Practice(model, size, rank, folder)
    for habit in HABITS:
        habit(practice)
        practice.note_weights(habit.__name__)
    return practice.notes


def assert_keeps_the_contract(ranks, kind, size):
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        plan = search(kind, size, folder / "run")
        results = ranks.run(size, practise, size, folder / "ranks", folder / "run", plan)
        wanted = practise(size, folder / "plain")
    for notes in results:
        assert isinstance(notes, dict), notes
        for habit, value in wanted.items():
            torch.testing.assert_close(
                notes[habit],
                value,
                rtol=1e-4,
                atol=2e-5,
                check_device=False,
                msg=lambda text, h=habit: f"{h}: {text}",
            )
