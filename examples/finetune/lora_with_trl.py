r"""A LoRA fine-tune of SmolLM2 with TRL. Without its two lines that name shardtune, it is stock.

    torchrun --nproc-per-node 2 --master-addr 127.0.0.1 lora_with_trl.py \
        --text FILE --output_dir adapter

It takes every option of `SFTConfig`. Without a GPU, add `--use_cpu --bf16 false`. The adapter then
loads with `peft.AutoPeftModelForCausalLM.from_pretrained("adapter")`.
"""

from dataclasses import dataclass
from pathlib import Path

from datasets import Dataset
from peft import LoraConfig
from transformers import HfArgumentParser
from trl import SFTConfig, SFTTrainer

import shardtune


@dataclass
class Sources:
    text: str
    """A file whose paragraphs are the examples."""
    model: str = "HuggingFaceTB/SmolLM2-135M-Instruct"


sources, settings = HfArgumentParser([Sources, SFTConfig]).parse_args_into_dataclasses()
paragraphs = Path(sources.text).read_text(encoding="utf-8").strip().split("\n\n")
trainer = SFTTrainer(
    sources.model,
    settings,
    train_dataset=Dataset.from_dict({"text": paragraphs}),
    peft_config=LoraConfig(r=16, target_modules="all-linear", task_type="CAUSAL_LM"),
)
shardtune.parallelize(trainer)
trainer.train()
trainer.save_model()
