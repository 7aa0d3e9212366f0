"""Tiny PyTorch models with random weights, and padded batches for them.

`build("llama")` gives a module as people have it: in train mode, with `use_cache` on and the loss
inside. `batch("llama")` gives the keyword arguments of its `forward`. Sizes are chosen so that
they do not divide evenly by 2, 3 and 4 at once.
"""

from collections.abc import Callable

import torch
import transformers
from torch import nn

VOCABULARY = 61
CLASSES = 5
IGNORED = -100
_DECODER = {
    "vocab_size": VOCABULARY,
    "hidden_size": 32,
    "intermediate_size": 44,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 64,
}


class Encoder(nn.Module):
    """Classifies tokens with `nn.TransformerEncoderLayer`, and returns its loss."""

    def __init__(self, layers: int, dropout: float) -> None:
        super().__init__()
        self.embedding = nn.Embedding(VOCABULARY, 32, padding_idx=0)
        self.layers = nn.ModuleList(
            nn.TransformerEncoderLayer(32, 4, 44, dropout, batch_first=True) for _ in range(layers)
        )
        self.head = nn.Linear(32, VOCABULARY)

    def forward(
        self, input_ids: torch.Tensor, attention_mask: torch.Tensor, labels: torch.Tensor
    ) -> torch.Tensor:
        x = self.embedding(input_ids)
        for layer in self.layers:
            x = layer(x, src_key_padding_mask=attention_mask == 0)
        return nn.functional.cross_entropy(self.head(x).flatten(0, 1), labels.flatten())


def _llama(layers: int, dropout: float) -> nn.Module:
    config = transformers.LlamaConfig(
        **_DECODER, num_hidden_layers=layers, attention_dropout=dropout, pad_token_id=0
    )
    return transformers.LlamaForCausalLM(config)


def _qwen3(layers: int, dropout: float) -> nn.Module:
    config = transformers.Qwen3Config(
        **_DECODER,
        num_hidden_layers=layers,
        head_dim=12,
        attention_dropout=dropout,
        tie_word_embeddings=True,
    )
    return transformers.Qwen3ForCausalLM(config)


def _gpt2(layers: int, dropout: float) -> nn.Module:
    config = transformers.GPT2Config(
        vocab_size=VOCABULARY,
        n_positions=64,
        n_embd=32,
        n_layer=layers,
        n_head=4,
        bos_token_id=1,
        eos_token_id=2,
        **dict.fromkeys(("resid_pdrop", "embd_pdrop", "attn_pdrop"), dropout),
    )
    return transformers.GPT2LMHeadModel(config)


def _encoder_options(layers: int, dropout: float) -> dict:
    return {
        "hidden_size": 32,
        "intermediate_size": 44,
        "num_attention_heads": 4,
        "num_hidden_layers": layers,
        "hidden_dropout_prob": dropout,
        "attention_probs_dropout_prob": dropout,
    }


def _bert(layers: int, dropout: float) -> nn.Module:
    config = transformers.BertConfig(
        vocab_size=VOCABULARY, max_position_embeddings=64, **_encoder_options(layers, dropout)
    )
    return transformers.BertForMaskedLM(config)


def _t5(layers: int, dropout: float) -> nn.Module:
    config = transformers.T5Config(
        vocab_size=VOCABULARY,
        d_model=32,
        d_kv=8,
        d_ff=44,
        num_layers=layers,
        num_heads=4,
        relative_attention_num_buckets=8,
        relative_attention_max_distance=16,
        dropout_rate=dropout,
        decoder_start_token_id=0,
    )
    return transformers.T5ForConditionalGeneration(config)


def _vit(layers: int, dropout: float) -> nn.Module:
    config = transformers.ViTConfig(
        image_size=16, patch_size=4, num_labels=CLASSES, **_encoder_options(layers, dropout)
    )
    return transformers.ViTForImageClassification(config)


def _resnet(layers: int, dropout: float) -> nn.Module:
    config = transformers.ResNetConfig(
        embedding_size=8,
        hidden_sizes=[8, 12][:layers],
        depths=[1, 1][:layers],
        layer_type="basic",
        num_labels=CLASSES,
    )
    return transformers.ResNetForImageClassification(config)


MODELS: dict[str, Callable[[int, float], nn.Module]] = {
    "llama": _llama,
    "qwen3": _qwen3,
    "gpt2": _gpt2,
    "bert": _bert,
    "t5": _t5,
    "vit": _vit,
    "resnet": _resnet,
    "encoder": Encoder,
}


IMAGE_TOKEN = VOCABULARY - 1
_VISION = {
    "hidden_size": 16,
    "intermediate_size": 20,
    "num_attention_heads": 2,
    "image_size": 8,
    "patch_size": 4,
}


def _llava(layers: int, dropout: float) -> nn.Module:
    config = transformers.LlavaConfig(
        vision_config=transformers.CLIPVisionConfig(**_VISION, num_hidden_layers=layers),
        text_config=transformers.LlamaConfig(
            **_DECODER, num_hidden_layers=layers, attention_dropout=dropout
        ),
        image_token_index=IMAGE_TOKEN,
        vision_feature_layer=-1,
    )
    return transformers.LlavaForConditionalGeneration(config)


def _gemma3(layers: int, dropout: float) -> nn.Module:
    config = transformers.Gemma3Config(
        vision_config=transformers.SiglipVisionConfig(
            **_VISION, num_hidden_layers=layers, vision_use_head=False
        ),
        text_config=transformers.Gemma3TextConfig(
            **_DECODER,
            num_hidden_layers=layers,
            head_dim=8,
            sliding_window=6,
            attention_dropout=dropout,
        ),
        image_token_index=IMAGE_TOKEN,
        mm_tokens_per_image=4,
    )
    return transformers.Gemma3ForConditionalGeneration(config)


class Denoiser(nn.Module):
    """A UNet of diffusers, with the loss for which it draws its own noise and timesteps."""

    def __init__(self, layers: int, dropout: float) -> None:
        import diffusers

        super().__init__()
        self.scheduler = diffusers.DDPMScheduler(num_train_timesteps=50)
        self.unet = diffusers.UNet2DModel(
            block_out_channels=(8, 8),
            down_block_types=("DownBlock2D", "DownBlock2D"),
            up_block_types=("UpBlock2D", "UpBlock2D"),
            layers_per_block=layers,
            norm_num_groups=2,
            attention_head_dim=4,
            dropout=dropout,
        )

    def forward(self, pixel_values: torch.Tensor) -> torch.Tensor:
        noise = torch.randn_like(pixel_values)
        timesteps = torch.randint(50, pixel_values.shape[:1])
        noisy = self.scheduler.add_noise(pixel_values, noise, timesteps)
        return nn.functional.mse_loss(self.unet(noisy, timesteps).sample, noise)


class ShrinkingResNet(nn.Module):
    """Like timm's `test_resnet` on a small image, it ends on a feature map of one pixel. It adds
    and activates in place, and its shortcuts are average pools."""

    def __init__(self, layers: int, dropout: float) -> None:
        super().__init__()

        def normed(inputs: int, size: int, stride: int) -> list[nn.Module]:
            return [nn.Conv2d(inputs, 6, size, stride, size // 2, bias=False), nn.BatchNorm2d(6)]

        pool = nn.AvgPool2d(2, 2, ceil_mode=True, count_include_pad=False)
        self.stem = nn.Sequential(*normed(3, 3, 2), nn.ReLU(inplace=True), nn.MaxPool2d(3, 2, 1))
        self.paths = nn.ModuleList(nn.Sequential(*normed(6, 3, 2)) for _ in range(layers + 1))
        self.shortcuts = nn.ModuleList(nn.Sequential(pool, *normed(6, 1, 1)) for _ in self.paths)
        self.head = nn.Sequential(
            nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Dropout(dropout), nn.Linear(6, CLASSES)
        )

    def forward(self, pixel_values: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
        x = self.stem(pixel_values)
        for path, shortcut in zip(self.paths, self.shortcuts, strict=True):
            x = path(x).add_(shortcut(x)).relu_()
        return nn.functional.cross_entropy(self.head(x), labels)


IMAGE_MODELS: dict[str, Callable[[int, float], nn.Module]] = {
    "llava": _llava,
    "gemma3": _gemma3,
    "unet": Denoiser,
    "shrinking_resnet": ShrinkingResNet,
}
"""`build` and `batch` take these too. They are apart because the sweeps over MODELS skip them."""


def build(name: str, *, layers: int = 1, dropout: float = 0.0, seed: int = 0) -> nn.Module:
    """The same weights for the same seed, in any process."""
    with torch.random.fork_rng():
        torch.manual_seed(seed)
        model = (MODELS | IMAGE_MODELS)[name](layers, dropout)
        # Zero biases and unit scales would hide a bias that is added twice or a lost scale.
        with torch.no_grad():
            for parameter in model.parameters():
                parameter += 0.05 * torch.randn_like(parameter)
    return model.train()


def batch(name: str, *, rows: int = 6, length: int = 10, seed: int = 0) -> dict[str, torch.Tensor]:
    """Images, or sequences that are padded to `length`, with labels that ignore the padding."""
    generator = torch.Generator().manual_seed(seed)
    if name == "unet":
        return {"pixel_values": torch.randn(rows, 3, 4, 4, generator=generator)}
    if name in ("llava", "gemma3"):
        return _texts_with_images(name, rows, length, generator)
    if name in ("vit", "resnet", "shrinking_resnet"):
        return {
            "pixel_values": torch.randn(rows, 3, 16, 16, generator=generator),
            "labels": torch.randint(CLASSES, (rows,), generator=generator),
        }
    tokens = torch.randint(1, VOCABULARY, (rows, length), generator=generator)
    lengths = torch.randint(2, length + 1, (rows, 1), generator=generator)
    mask = torch.arange(length) < lengths
    if name == "qwen3":  # padding on the left leaves causal attention with fully masked rows
        mask = mask.flip(1)
    return {
        "input_ids": tokens * mask,
        "attention_mask": mask.long(),
        "labels": tokens.masked_fill(~mask, IGNORED),
    }


def _texts_with_images(
    name: str, rows: int, length: int, generator: torch.Generator
) -> dict[str, torch.Tensor]:
    """Each text has the four tokens of one image, at a place of its own."""
    tokens = torch.randint(1, IMAGE_TOKEN, (rows, length), generator=generator)
    places = torch.arange(length) - torch.randint(length - 4, (rows, 1), generator=generator)
    is_image = (places >= 0) & (places < 4)
    return {
        "input_ids": tokens.masked_fill(is_image, IMAGE_TOKEN),
        "pixel_values": torch.randn(rows, 3, 8, 8, generator=generator),
        "labels": tokens.masked_fill(is_image, IGNORED),
        **({"token_type_ids": is_image.long()} if name == "gemma3" else {}),
    }


def loss_of(result: object) -> torch.Tensor:
    """The loss in what a model's `forward` returned."""
    return result if isinstance(result, torch.Tensor) else result["loss"]  # type: ignore[index]
