"""Makes a built `transformers.Trainer`, or one of TRL's, work with a parallelized model.

The trainer keeps its loop. It gets a subclass that saves and loads on all ranks, and that makes the
losses what one process would log. Importing this file does not import transformers.
"""

from __future__ import annotations

import sys
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, nullcontext, suppress
from functools import partial
from itertools import islice
from pathlib import Path
from types import FrameType
from typing import TYPE_CHECKING, Any, NoReturn
from unittest.mock import patch

import torch
from torch import nn
from torch.utils._pytree import tree_map_only

from opgraph.errors import OptionError
from opgraph.ops.losses import IGNORED
from opgraph.training.step import LABELS, LOSS
from shardtune.pytorch.trainers.accelerate import LastBatch, last_batch, note_draws
from shardtune.pytorch.trainers.trl import balancing_all_ranks, is_trl

if TYPE_CHECKING:
    from shardtune.pytorch.module import Parallelized

PRIVATE = (
    "_get_dataloader",
    "_get_num_items_in_batch",
    "_load_from_checkpoint",
    "_load_optimizer_and_scheduler",
    "_prepare_inputs",
    "_save",
    "_save_optimizer_and_scheduler",
)
_CHECKPOINT = "shardtune"
"""The folder in each of the trainer's checkpoints that holds ours."""
_COUNT = "num_items_in_batch"
_LAST = "shardtune_last_batch"
"""The key under which a `LastBatch` travels with TRL's batch, as far as `compute_loss`."""
_SAMPLED_BATCHES = 32
"""The largest of so many batches is the one for which memory is planned."""
_KERNEL_HINTS = ("cu_seq_lens_q", "cu_seq_lens_k", "max_length_q", "max_length_k")
"""With packing, these tell flash attention what `position_ids` say of one rank's documents."""


class HintThatRanksCannotJoin(str):
    """Takes the place of a hint. A model that does read the hint then fails to be captured."""

    __slots__ = ()


def without_kernel_hints(kwargs: Mapping[str, Any]) -> Mapping[str, Any]:
    if kwargs.get("position_ids") is None:
        return kwargs
    hints = [name for name in _KERNEL_HINTS if kwargs.get(name) is not None]
    return {**kwargs, **{name: HintThatRanksCannotJoin(name) for name in hints}}


def pad_token(model: nn.Module) -> int:
    """A classifier finds the end of a text by this token. Not every config has a valid one."""
    config: Any = getattr(model, "config", None)
    config = config.get_text_config() if hasattr(config, "get_text_config") else config
    token = getattr(config, "pad_token_id", None)
    return token if isinstance(token, int) and 0 <= token < getattr(config, "vocab_size", 0) else 0


def is_trainer(item: object) -> bool:
    library = sys.modules.get("transformers.trainer")
    return library is not None and isinstance(item, library.Trainer)


def refuse_stock_trainer() -> None:
    """A stock trainer multiplies the loss by the number of ranks, and saves on only one."""
    frame: FrameType | None = sys._getframe(1) if "transformers.trainer" in sys.modules else None
    while frame:
        if frame.f_code.co_name in ("training_step", "prediction_step"):
            caller = frame.f_locals.get("self")
            if is_trainer(caller) and not isinstance(caller, _Parallelized):
                raise OptionError(
                    f"this {type(caller).__name__} was given a parallelized model. Give it the "
                    "plain model, and then call shardtune.parallelize(trainer)."
                )
        frame = frame.f_back


def check_arguments(trainer: Any) -> None:
    args = trainer.args
    clashes = {
        "fsdp": trainer.is_fsdp_enabled,
        "deepspeed": trainer.is_deepspeed_enabled,
        "parallelism_config": trainer.accelerator.parallelism_config is not None,
        "torch_compile": args.torch_compile,
        "use_liger_kernel": args.use_liger_kernel,
        "auto_find_batch_size": args.auto_find_batch_size,
        "model_init": trainer.model_init is not None,
    }
    for name, is_on in clashes.items():
        if is_on:
            raise OptionError(
                f"the trainer's `{name}` cannot be combined with `parallelize`, which shards and "
                "runs the model itself. Leave it out. To compile, pass compile=True."
            )
    if args.n_gpu > 1:
        raise OptionError("the trainer has several GPUs in one process. Start it with torchrun.")


def settings_of(trainer: Any) -> dict[str, Any]:
    """The options of `parallelize` that follow from the trainer's own."""
    optimizer = trainer.optimizer or (trainer.optimizer_cls_and_kwargs or [None])[0]
    name = f"{getattr(optimizer, '__name__', type(optimizer).__name__)}" if optimizer else ""
    is_sgd = "sgd" in (name or str(trainer.args.optim)).lower()
    precision = {"dtype": "bfloat16"} if trainer.args.bf16 else {}
    return {"optimizer": "momentum" if is_sgd else "adamw", **precision}


def needs_only_the_loss(trainer: Any) -> bool:
    """Whether training reads no other output of the model, so that logits can be left out."""
    stock = sys.modules["transformers.trainer"].Trainer
    has_own_loss = trainer.label_smoother is not None or trainer.compute_loss_func is not None
    kinds = [kind for kind in type(trainer).__mro__ if kind not in (stock, _Parallelized)]
    return not has_own_loss and not any("compute_loss" in vars(kind) for kind in kinds)


class _Called(BaseException):
    """Carries a call's arguments out of the trainer's code, past its handlers."""


def sample_call(trainer: Any, planned: nn.Module) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """The arguments with which the trainer calls `planned` for a large batch of its own data."""
    if trainer.train_dataset is None:
        raise OptionError("the trainer has no train_dataset, from which a plan could be made.")
    trainer.args.average_tokens_across_devices = True  # A step is the same as in one process.
    _as_in_training(trainer)

    def stop(*args: Any, **kwargs: Any) -> NoReturn:
        raise _Called(args, kwargs)

    with torch.random.fork_rng(devices=[]):
        loader = trainer.get_train_dataloader()
        batches = iter(loader)
        batch = max(islice(batches, _SAMPLED_BATCHES), key=_elements)
        with suppress(AttributeError):  # Accelerate would take the loader for one that still runs.
            loader.end()
    count = trainer._get_num_items_in_batch([batch], trainer.args.device)
    try:
        with patch.object(planned, "forward", stop):
            trainer.compute_loss(trainer.model, trainer._prepare_inputs(batch), **{_COUNT: count})
    except _Called as called:
        return called.args[0], called.args[1]
    raise OptionError(f"the trainer's compute_loss never calls the {type(planned).__name__}.")


def _elements(batch: Any) -> int:
    return sum(x.numel() for x in batch.values() if torch.is_tensor(x))


def _rows(batch: Mapping[str, Any]) -> int:
    return next((len(x) for x in batch.values() if torch.is_tensor(x) and x.ndim), 0)


def _with_more_rows(count: int, x: torch.Tensor) -> torch.Tensor:
    return torch.cat([x, x.new_zeros(count, *x.shape[1:])]) if x.ndim else x


def _is_of_pairs(batch: Mapping[str, Any], examples: int) -> bool:
    """Whether a batch has the chosen texts of all examples, and then the rejected ones."""
    is_text = all(torch.is_tensor(x) and x.ndim in (1, 2) for x in batch.values())
    has_others = not {LABELS, "pixel_values"}.isdisjoint(batch)
    return is_text and not has_others and _rows(batch) == 2 * examples


def _examples(batch: Mapping[str, Any], examples: int, run: slice) -> dict[str, Any]:
    return {n: x.unflatten(0, (-1, examples))[:, run].flatten(0, 1) for n, x in batch.items()}


def _as_in_training(trainer: Any) -> None:
    """Make now the changes that `train` makes to the model, so that one capture serves both."""
    library, model, args = sys.modules["transformers.trainer"], trainer.model, trainer.args
    model.train()
    if args.activation_checkpointing and hasattr(model, "activation_checkpointing_enable"):
        options = dict(args.activation_checkpointing_kwargs or {})
        own = {name: options.pop(name) for name in ("every_n_layers", "offload") if name in options}
        model.activation_checkpointing_enable(
            activation_checkpointing_kwargs=options or None, **own
        )
    tokenizers = library.PreTrainedTokenizerBase | library.ProcessorMixin
    if isinstance(trainer.processing_class, tokenizers) and hasattr(model, "config"):
        library.align_special_tokens(model, trainer.processing_class)


def attach(trainer: Any, parallelized: Parallelized) -> None:
    kind = type(trainer)
    if not isinstance(trainer, _Parallelized):
        trainer.__class__ = type(kind.__name__, (_Parallelized, kind), {})
    trainer.parallelized, trainer.latest_draws = parallelized, {}
    if parallelized.planned is trainer.model:
        trainer.model.register_forward_hook(_share_of_one_rank, with_kwargs=True)


def _share_of_one_rank(model: Any, args: Any, kwargs: Any, result: Any) -> Any:
    """Given a count of all ranks' labels, a model's loss is this rank's share under DDP, and the
    trainer multiplies it by the number of ranks. Ours is the whole batch's already."""
    if kwargs.get(_COUNT) is None or kwargs.get(LABELS) is None:
        return None
    ranks = torch.distributed.get_world_size() if torch.distributed.is_initialized() else 1
    if isinstance(result, dict):
        result[LOSS] = result[LOSS] / ranks
        return result
    return result[0] / ranks, *result[1:]


if TYPE_CHECKING:
    from transformers import Trainer as _Base
else:
    _Base = object


class _Parallelized(_Base):
    """Stands before the trainer's own class."""

    parallelized: Parallelized
    latest_draws: dict[int, list[int]]

    def autocast_smart_context_manager(self, *_: Any, **__: Any) -> AbstractContextManager[None]:
        """Accelerate adds its autocast only to a model that it prepares."""
        return self.accelerator.autocast()

    def get_batch_samples(self, epoch_iterator: Iterator[Any], *args: Any, **kwargs: Any) -> Any:
        rows = self.args.train_batch_size
        batches = (self._without_repeats(each, rows) for each in epoch_iterator)
        return super().get_batch_samples(batches, *args, **kwargs)

    def compute_loss(self, model: nn.Module, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        """TRL's evaluation would give each rank's tokens another weight than one process does."""
        last = inputs.get(_LAST) if isinstance(inputs, Mapping) else None
        if last:
            inputs = {name: x for name, x in inputs.items() if name != _LAST}
        if not model.training and len(args) < 2 and kwargs.get(_COUNT) is None:
            kwargs[_COUNT] = self._get_num_items_in_batch([inputs], self.args.device)
        compute, ranks = super().compute_loss, self.accelerator.num_processes
        wants_outputs = args[0] if args else kwargs.get("return_outputs")
        is_by_rounds = last and not wants_outputs and _is_of_pairs(inputs, last.rows)
        is_balanced = ranks > 1 and getattr(self, "aux_loss_enabled", False)
        rows = last.kept if last and LABELS in inputs else None
        with balancing_all_ranks(rows) if is_balanced else nullcontext():
            if not (last and is_by_rounds):
                return compute(model, inputs, *args, **kwargs)
            # The trainer needs equally many rows on all ranks, and gives only their mean loss.
            return sum(
                ranks * share * compute(model, _examples(inputs, last.rows, run), *args, **kwargs)
                for run, share in last.rounds()
            )

    def prediction_step(self, model: nn.Module, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        rows = self.args.eval_batch_size
        fewer = self._without_repeats(inputs, rows)
        loss, *rest = super().prediction_step(model, fewer, *args, **kwargs)
        if loss is not None and (LABELS in inputs or _LAST in fewer):
            loss = self.accelerator.reduce(loss, "mean")
        # The trainer gathers equally many rows from all ranks, and then drops the repeated ones.
        if missing := _rows(inputs) - _rows(fewer):
            rest = tree_map_only(torch.Tensor, partial(_with_more_rows, missing), rest)
        return loss, *rest

    def _get_dataloader(self, *args: Any, **kwargs: Any) -> Any:
        loader = super()._get_dataloader(*args, **kwargs)
        note_draws(loader, self.latest_draws)
        return loader

    def _without_repeats(self, batch: Any, rows: int) -> Any:
        """A batch without the rows by which Accelerate has filled it up."""
        if self.accelerator.split_batches:
            rows //= self.accelerator.num_processes
        last = last_batch(self.accelerator, rows)
        if not last or not isinstance(batch, Mapping):
            return batch
        fewer = batch if last.kept == rows else self._new_rows(batch, last)
        return {**fewer, _LAST: last} if is_trl(self) else fewer

    def _new_rows(self, batch: Mapping[str, Any], last: LastBatch) -> Mapping[str, Any]:
        """A loss outside the model may need rows on every rank, so there the tokens' labels are
        ignored instead."""
        rows, kept = last.rows, last.kept
        if needs_only_the_loss(self) and _rows(batch) == rows:
            return {n: x[:kept] if _rows({n: x}) == rows else x for n, x in batch.items()}
        labels, ids = batch.get(LABELS), batch.get("input_ids")
        if not (torch.is_tensor(labels) and torch.is_tensor(ids) and labels.shape == ids.shape):
            return batch
        if len(labels) == rows or not kept:
            labels = labels.clone()
            labels[kept:] = IGNORED
            return {**batch, LABELS: labels}
        # Packing has made one row of them all, so the new ones are packed again.
        loader = self.accelerator.gradient_state.active_dataloader
        drawn = self.latest_draws.get(id(loader.dataset), [])[:kept]
        if not drawn:
            return batch
        return self._prepare_inputs(loader.collate_fn([loader.dataset[index] for index in drawn]))

    def _save(self, output_dir: str | None = None, state_dict: Any = None) -> None:
        with self.parallelized.gathered_for_saving(state_dict) as state:
            if state is not None:
                super()._save(output_dir, state)

    def _save_optimizer_and_scheduler(self, output_dir: str) -> None:
        extra = self.lr_scheduler.state_dict()
        self.parallelized.save(Path(output_dir, _CHECKPOINT), self._own_optimizer(), extra)

    def _load_from_checkpoint(self, resume_from_checkpoint: str, *args: Any) -> None:
        """Our checkpoint has the weights too, and each rank reads only its part of them."""
        if not Path(resume_from_checkpoint, _CHECKPOINT).exists():
            super()._load_from_checkpoint(resume_from_checkpoint, *args)

    def _load_optimizer_and_scheduler(self, checkpoint: str | None) -> None:
        if checkpoint is None or not Path(checkpoint, _CHECKPOINT).exists():
            super()._load_optimizer_and_scheduler(checkpoint)
            return
        extra = self.parallelized.load(Path(checkpoint, _CHECKPOINT), self._own_optimizer())
        self.lr_scheduler.load_state_dict(extra)

    def _own_optimizer(self) -> torch.optim.Optimizer:
        """Without Accelerate's wrapper."""
        optimizer: Any = self.optimizer
        return getattr(optimizer, "optimizer", optimizer)
