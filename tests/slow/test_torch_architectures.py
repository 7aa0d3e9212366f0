"""Imports tiny Hugging Face models of many architectures, and compares each with PyTorch.

Each model is taken in train mode with its dropout at 0. Its loss, gradients and buffers after one
step must be PyTorch's. A dynamic import is compared at other sizes than those of its sample.
"""

import pytest
import torch
import transformers

from opgraph.training.step import Training
from tests.support import torch_models
from tests.support.torch_oracle import assert_same_step, imported

TEXT = {
    "vocab_size": torch_models.VOCABULARY,
    "hidden_size": 32,
    "intermediate_size": 44,
    "num_hidden_layers": 1,
    "num_attention_heads": 4,
    "max_position_embeddings": 64,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
GROUPED = {**TEXT, "num_key_value_heads": 2, "head_dim": 8}
PAIR = {
    **{k: v for k, v in TEXT.items() if k.endswith(("_id", "vocab_size"))},
    "d_model": 32,
    "decoder_start_token_id": 1,
    **{
        f"{side}_{key}": size
        for side in ("encoder", "decoder")
        for key, size in (("layers", 1), ("attention_heads", 4), ("ffn_dim", 44))
    },
}
IMAGE = {"image_size": 16, "num_labels": torch_models.CLASSES}
PATCHES = {**IMAGE, "patch_size": 4, "hidden_size": 32, "num_attention_heads": 4}
PATCHES |= {"num_hidden_layers": 1, "intermediate_size": 44}
EXPERTS = {"num_experts_per_tok": 2}
FALCON = {k: v for k, v in TEXT.items() if k != "intermediate_size"}

MODELS = {
    "AlbertForMaskedLM": {**TEXT, "embedding_size": 16},
    "BartForConditionalGeneration": PAIR,
    "BeitForImageClassification": {**PATCHES, "use_relative_position_bias": True},
    "BertForSequenceClassification": {**TEXT, "num_labels": torch_models.CLASSES},
    "BloomForCausalLM": TEXT,
    "CLIPModel": {"text_config": TEXT, "vision_config": PATCHES, "projection_dim": 8},
    "CohereForCausalLM": GROUPED,
    "ConvNextForImageClassification": {**IMAGE, "num_stages": 2, "hidden_sizes": [8, 12]}
    | {"depths": [1, 1]},
    "DebertaV2ForMaskedLM": {**TEXT, "relative_attention": True, "position_buckets": 8}
    | {"pos_att_type": ["p2c", "c2p"]},
    "Dinov2ForImageClassification": PATCHES,
    "DistilBertForMaskedLM": {**TEXT, "hidden_dim": 44},
    "ElectraForMaskedLM": {**TEXT, "embedding_size": 16},
    "FalconForCausalLM": FALCON,
    "GPT2ForSequenceClassification": {**TEXT, "num_labels": torch_models.CLASSES},
    "GPTBigCodeForCausalLM": TEXT,
    "GPTJForCausalLM": {**TEXT, "rotary_dim": 4},
    "GPTNeoForCausalLM": {**TEXT, "attention_types": [[["local"], 1]], "window_size": 4},
    "GPTNeoXForCausalLM": TEXT,
    "Gemma2ForCausalLM": {**GROUPED, "sliding_window": 4},
    "Gemma3ForCausalLM": {**GROUPED, "sliding_window": 4},
    "GemmaForCausalLM": GROUPED,
    "MPNetForMaskedLM": TEXT,
    "MarianMTModel": PAIR,
    "MistralForCausalLM": {**GROUPED, "sliding_window": 4},
    "MixtralForCausalLM": {**GROUPED, **EXPERTS, "num_local_experts": 4},
    "MobileNetV2ForImageClassification": {**IMAGE, "depth_multiplier": 0.1},
    "ModernBertForMaskedLM": {**TEXT, "cls_token_id": 1, "sep_token_id": 2},
    "MptForCausalLM": TEXT,
    "OPTForCausalLM": {**TEXT, "ffn_dim": 44, "word_embed_proj_dim": 32},
    "Olmo2ForCausalLM": GROUPED,
    "Phi3ForCausalLM": GROUPED,
    "PhiForCausalLM": GROUPED,
    "Qwen2ForCausalLM": GROUPED,
    "Qwen3MoeForCausalLM": {**GROUPED, **EXPERTS, "num_experts": 4, "moe_intermediate_size": 12},
    "RegNetForImageClassification": {**IMAGE, "embedding_size": 8, "hidden_sizes": [8, 16]}
    | {"depths": [1, 1], "groups_width": 4},
    "RobertaForMaskedLM": TEXT,
    "StableLmForCausalLM": GROUPED,
    "SwinForImageClassification": {**IMAGE, "patch_size": 2, "embed_dim": 8, "window_size": 4}
    | {"depths": [2, 1], "num_heads": [2, 2]},
    "WhisperForConditionalGeneration": {**PAIR, "num_mel_bins": 5, "max_source_positions": 7},
}


def build(name: str) -> torch.nn.Module:
    kind = getattr(transformers, name)
    config = kind.config_class(**MODELS[name])
    for key, value in config.to_dict().items():
        if "drop" in key and isinstance(value, float):
            setattr(config, key, 0.0)
    torch.manual_seed(0)
    return kind(config).train()


def batch(name: str, rows: int, length: int) -> dict:
    text = torch_models.batch("llama", rows=rows, length=length)
    images = torch_models.batch("vit", rows=rows)
    if "Image" in name:
        return images
    if "Sequence" in name:
        return text | {"labels": images["labels"]}
    if "Whisper" in name:
        return {"input_features": torch.randn(rows, 5, 14), "labels": text["labels"]}
    if "CLIP" in name:
        return {k: v for k, v in (text | images).items() if k != "labels"} | {"return_loss": True}
    return text


@pytest.mark.parametrize("dynamic", [False, True], ids=["static", "dynamic"])
@pytest.mark.parametrize("name", MODELS)
def test_a_step_is_that_of_pytorch(name, dynamic):
    model, sample = build(name), batch(name, 6, 10)
    later = batch(name, 5, 13) if dynamic else sample
    if "MobileNet" in name:  # fifty batch norms of a few values each amplify float32's rounding
        model, later = model.double(), later | {"pixel_values": later["pixel_values"].double()}
    sizes = ["batch"] if "Image" in name else ["batch", "sequence"]
    graph = imported(model, sample, Training(), sizes if dynamic else ())
    assert_same_step(graph, model, later)
