"""Trains a tiny Llama under each framework, on the tests' ranks or in one plain process.

Two ranks take 2 rows each, and one process takes the 4 together. Rows have unequal lengths, and two
batches make one step. Each function gives the logged numbers and the final weights.
"""

import functools
import operator
import os
import warnings
from contextlib import contextmanager
from pathlib import Path
from unittest import mock

import torch
import torch.distributed as dist
import transformers
from torch.utils.data import DataLoader, DistributedSampler

import shardtune
from shardtune.trials.calibration import layout_of
from tests.support import experts, torch_models
from tests.support.habits import whole
from tests.support.torch_models import IGNORED, VOCABULARY

ROWS = 4
"""Of one batch, on all ranks together."""


def ranks():
    return dist.get_world_size() if dist.is_initialized() else 1


@contextmanager
def as_under_torchrun(cache):
    """Frameworks read the launcher's variables, and keep what they found in singletons.

    Planning takes default hardware figures and writes no report. Other tests cover the real ones.
    """
    from accelerate.state import AcceleratorState, GradientState

    variables = {"XDG_CACHE_HOME": str(cache)}
    if ranks() > 1:
        variables |= dict.fromkeys(("RANK", "LOCAL_RANK"), str(dist.get_rank()))
        variables |= dict.fromkeys(("WORLD_SIZE", "LOCAL_WORLD_SIZE"), str(ranks()))
        variables |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "1", "OMP_NUM_THREADS": "1"}
    with (
        mock.patch.dict(os.environ, variables),
        mock.patch("shardtune.pytorch.planning.here.calibrate", layout_of),
        mock.patch("shardtune.api.write_report"),
        warnings.catch_warnings(action="ignore"),
    ):
        try:
            yield
        finally:
            AcceleratorState._reset_state(reset_partial_state=True)
            GradientState._reset_state()


def texts(count, seed=0):
    generator = torch.Generator().manual_seed(seed)
    lengths = torch.randint(3, 11, (count,), generator=generator).tolist()
    return [torch.randint(3, VOCABULARY, (n,), generator=generator).tolist() for n in lengths]


def collate(rows):
    ids = [torch.tensor(row["input_ids"]) for row in rows]
    ids = torch.nn.utils.rnn.pad_sequence(ids, batch_first=True)
    labels = ids.masked_fill(ids == 0, IGNORED)
    return {"input_ids": ids, "attention_mask": (ids != 0).long(), "labels": labels}


def rows_of(count, seed=0):
    return [{"input_ids": text} for text in texts(count, seed)]


def weights_of(model):
    return {name: whole(x) for name, x in model.state_dict().items()}


def tokenizer():
    from tokenizers import Tokenizer, models, pre_tokenizers

    words = ["<pad>", "<s>", "</s>", *map(str, range(3, VOCABULARY))]
    inner = Tokenizer(models.WordLevel({word: n for n, word in enumerate(words)}, "<pad>"))
    inner.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    special = {"pad_token": "<pad>", "bos_token": "<s>", "eos_token": "</s>"}
    return transformers.PreTrainedTokenizerFast(tokenizer_object=inner, **special)


def arguments(folder, **others):
    usual = {"output_dir": str(folder), "use_cpu": True, "bf16": False, "report_to": []}
    usual |= dict.fromkeys(
        ("per_device_train_batch_size", "per_device_eval_batch_size"), ROWS // ranks()
    )
    usual |= {"gradient_accumulation_steps": 2, "max_grad_norm": 0.5, "num_train_epochs": 1}
    usual |= {"learning_rate": 3e-3, "adam_epsilon": 1e-3, "weight_decay": 0.1}
    usual |= {"logging_steps": 1, "save_steps": 2, "disable_tqdm": True}
    return usual | others


def accuracy(prediction):
    counted = prediction.label_ids[:, 1:] != IGNORED
    chosen = prediction.predictions[:, :-1].argmax(-1)
    return {"accuracy": (chosen == prediction.label_ids[:, 1:])[counted].mean()}


def language_model(family):
    return (
        experts.build(family, layers=2, vocab_size=VOCABULARY)
        if family
        else torch_models.build("llama", layers=2)
    )


def stock_trainer(folder, family=None, **others):
    """Its 22 rows and its 7 rows for evaluation leave last batches that Accelerate fills up."""
    model = language_model(family)
    if family:
        model.config.output_router_logits = True
    return transformers.Trainer(
        model,
        transformers.TrainingArguments(**arguments(folder, **others)),
        collate,
        rows_of(22),
        rows_of(7, seed=1),
        compute_metrics=None if family else accuracy,
    )


def classifier_trainer(folder, **others):
    """Its padding token is not 0, and its last batches leave one rank without a row."""

    def labelled(rows):
        ids = collate(rows)["input_ids"]
        ids = ids.masked_fill(ids == 0, 2)
        return {"input_ids": ids, "attention_mask": (ids != 2).long(), "labels": ids[:, 0] % 2}

    config = torch_models.build("llama").config
    config.pad_token_id = 2
    torch.manual_seed(0)
    best = {"eval_strategy": "steps", "eval_steps": 2, "load_best_model_at_end": True}
    return transformers.Trainer(
        transformers.LlamaForSequenceClassification(config),
        transformers.TrainingArguments(**arguments(folder, **best, **others)),
        labelled,
        rows_of(13),
        rows_of(5, seed=1),
        compute_metrics=lambda prediction: {"accuracy": prediction.predictions.sum().item()},
    )


def lora():
    import peft

    torch.manual_seed(0)
    return peft.LoraConfig(r=2, target_modules=["q_proj", "down_proj"], init_lora_weights=False)


def sft_trainer(folder, with_lora=False, family=None, rows=22, **others):
    import datasets
    import trl

    return trl.SFTTrainer(
        language_model(family),
        trl.SFTConfig(**arguments(folder, **others)),
        train_dataset=datasets.Dataset.from_list(rows_of(rows)),
        eval_dataset=datasets.Dataset.from_list(rows_of(7, seed=1)),
        processing_class=tokenizer(),
        peft_config=lora() if with_lora else None,
    )


def dpo_trainer(folder, **others):
    """Of its last batch of 3 examples, the second rank has one and a repeat."""
    import datasets
    import trl

    columns = {
        name: [" " + " ".join(map(str, text)) for text in texts(15, seed)]
        for seed, name in enumerate(("prompt", "chosen", "rejected"))
    }
    return trl.DPOTrainer(
        torch_models.build("llama"),
        args=trl.DPOConfig(**arguments(folder, **others)),
        train_dataset=datasets.Dataset.from_dict(columns),
        eval_dataset=datasets.Dataset.from_dict(columns).select(range(5)),
        processing_class=tokenizer(),
        peft_config=lora(),
    )


class Kill(transformers.TrainerCallback):
    """Ends the training as a kill would: after a checkpoint, in the middle of the next step."""

    def on_substep_end(self, args, state, control, **kwargs):
        if state.global_step == 2:
            raise InterruptedError


def with_trainer(make, folder, options=None, settings=None, event=None):
    """`options` are those of `parallelize`, and None for a plain process."""
    with as_under_torchrun(Path(folder).parent / "cache"):
        trainer = make(folder, **settings or {})
        trainer.remove_callback(transformers.PrinterCallback)
        if options is not None:
            assert shardtune.parallelize(trainer, **options) is trainer
        if event == "kill":
            trainer.add_callback(Kill())
        try:
            trainer.train(resume_from_checkpoint=event == "resume")
        except InterruptedError:
            return None
        if trainer.eval_dataset is not None:
            trainer.evaluate()
        trainer.save_model(str(Path(folder, "final")))
        names = ("loss", "grad_norm", "eval_loss", "eval_accuracy")
        logged = [[entry[n] for n in names if n in entry] for entry in trainer.state.log_history]
        return torch.tensor(functools.reduce(operator.iadd, logged, [])), weights_of(trainer.model)


def optimizer_of(model):
    return torch.optim.AdamW(model.parameters(), lr=3e-3, eps=1e-3)


def with_accelerate(folder, options=None):
    from accelerate import Accelerator

    with as_under_torchrun(Path(folder).parent / "cache"):
        accelerator = Accelerator(cpu=True, gradient_accumulation_steps=2)
        model, losses = torch_models.build("llama"), []
        loader = DataLoader(rows_of(16), ROWS // ranks(), collate_fn=collate)
        if options is not None:
            shardtune.parallelize(model, inputs=next(iter(loader)), **options)
        model, optimizer, loader = accelerator.prepare(model, optimizer_of(model), loader)
        for batch in loader:
            with accelerator.accumulate(model):
                losses.append(model(**batch).loss)
                accelerator.backward(losses[-1])
                if accelerator.sync_gradients:
                    accelerator.clip_grad_norm_(model.parameters(), 0.5)
                optimizer.step()
                optimizer.zero_grad()
        return torch.stack(losses).detach(), weights_of(model)


def own_rows_loader(count):
    rows = rows_of(count)
    sampler = DistributedSampler(rows, shuffle=False) if ranks() > 1 else None
    return DataLoader(rows, ROWS // ranks(), sampler=sampler, collate_fn=collate)


def with_lightning(folder, options=None):
    import lightning
    from lightning.pytorch.strategies import ModelParallelStrategy

    loader, losses = own_rows_loader(16), []

    class Task(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.model = torch_models.build("llama")

        def configure_model(self):
            if options is not None:
                shardtune.parallelize(self.model, inputs=next(iter(loader)), **options)

        def training_step(self, batch):
            losses.append(self.model(**batch).loss)
            return losses[-1]

        def configure_optimizers(self):
            return optimizer_of(self)

    strategy = ModelParallelStrategy(ranks(), 1) if ranks() > 1 else "auto"
    quiet = dict.fromkeys(("logger", "enable_progress_bar", "enable_model_summary"), False)
    how = {"accumulate_grad_batches": 2, "gradient_clip_val": 0.5, "max_epochs": 1}
    with as_under_torchrun(Path(folder).parent / "cache"):
        trainer = lightning.Trainer(
            accelerator="cpu",
            devices=ranks(),
            strategy=strategy,
            default_root_dir=folder,
            **quiet,
            **how,
        )
        trainer.fit(task := Task(), loader)
    return torch.stack(losses).detach(), weights_of(task.model)


def assert_alike(results, wanted):
    for found in results:
        assert isinstance(found, tuple), found
        torch.testing.assert_close(found, wanted, rtol=1e-4, atol=2e-5)
