"""Makes the files that `onnx_downloads.py` tries: downloads, exports and optimized copies.

    python experiments/accuracy/onnx_exports.py FOLDER [NAME ...]

Writes NAME.onnx and NAME.inputs.npz for each name that FOLDER lacks. A name that ends in `-legacy`
comes from PyTorch's TorchScript exporter, which wrote most of the files on model hubs. DETR needs
`pip install timm`.
"""

import argparse
import shutil
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers
from huggingface_hub import hf_hub_download
from torch import nn

Arrays = dict[str, np.ndarray]


class UNet(nn.Module):
    """Three levels. One goes up by a transposed convolution, and one by bilinear resizing."""

    def __init__(self, width: int = 16) -> None:
        super().__init__()
        self.down = nn.ModuleList(
            self._block(*pair) for pair in ((3, width), (width, 2 * width), (2 * width, 4 * width))
        )
        self.transposed = nn.ConvTranspose2d(4 * width, 2 * width, 2, 2)
        self.up = nn.ModuleList([self._block(4 * width, 2 * width), self._block(3 * width, width)])
        self.head = nn.Conv2d(width, 2, 1)

    @staticmethod
    def _block(inputs: int, outputs: int) -> nn.Module:
        first, second = (nn.Conv2d(n, outputs, 3, padding=1) for n in (inputs, outputs))
        return nn.Sequential(first, nn.BatchNorm2d(outputs), nn.ReLU(), second, nn.ReLU())

    def forward(self, pixel_values: torch.Tensor) -> dict[str, torch.Tensor]:
        fine = self.down[0](pixel_values)
        middle = self.down[1](nn.functional.max_pool2d(fine, 2))
        x = self.transposed(self.down[2](nn.functional.max_pool2d(middle, 2)))
        x = self.up[0](torch.cat([x, middle], 1))
        x = nn.functional.interpolate(x, scale_factor=2, mode="bilinear")
        return {"logits": self.head(self.up[1](torch.cat([x, fine], 1)))}


class _Positional(nn.Module):
    """Gives a model positional inputs and a tuple of outputs."""

    def __init__(self, model: nn.Module, inputs: list[str], outputs: list[str]) -> None:
        super().__init__()
        self.model, self.inputs, self.outputs = model, inputs, outputs

    def forward(self, *tensors: torch.Tensor) -> tuple[torch.Tensor, ...]:
        results = self.model(**dict(zip(self.inputs, tensors, strict=True)))
        return tuple(results[name] for name in self.outputs)


def _tokens(*names: str) -> Arrays:
    """Two rows of 32 tokens. The second is padded from its 20th on."""
    ids = np.random.default_rng(0).integers(1000, 20000, (2, 32))
    mask = (np.arange(32) < [[32], [20]]).astype("int64")
    arrays = {"input_ids": ids, "attention_mask": mask, "token_type_ids": np.zeros_like(ids)}
    return {name: arrays[name] for name in ("input_ids", "attention_mask", *names)}


def _noise(name: str, *shape: int) -> Arrays:
    return {name: np.random.default_rng(0).standard_normal(shape, "float32")}


def _pretrained(kind: str, repository: str) -> Callable[[], nn.Module]:
    def load() -> nn.Module:
        model = getattr(transformers, kind).from_pretrained(repository, dtype=torch.float32)
        model.config.use_cache = False
        return model

    return load


def _export(load: Callable[[], nn.Module], outputs: list[str], inputs: Arrays, path: Path) -> None:
    torch.manual_seed(0)
    module = _Positional(load(), list(inputs), outputs).eval()
    options: dict[str, Any] = {"verbose": False, "input_names": [*inputs], "output_names": outputs}
    if path.stem.endswith("-legacy"):
        axes = {0: "batch", 1: "sequence"} if "input_ids" in inputs else {0: "batch"}
        options |= {"dynamo": False, "dynamic_axes": dict.fromkeys(inputs, axes)}
    torch.onnx.export(module, tuple(map(torch.from_numpy, inputs.values())), path, **options)


def _download(file: str, inputs: Arrays, path: Path) -> None:
    shutil.copyfile(hf_hub_download("Xenova/all-MiniLM-L6-v2", f"onnx/{file}"), path)


def _optimize(source: str, kind: str, heads: int, width: int, inputs: Arrays, path: Path) -> None:
    from onnxruntime.transformers.optimizer import optimize_model

    optimize_model(str(make(source, path.parent)), kind, heads, width).save_model_to_file(str(path))


def _four_bits(source: str, inputs: Arrays, path: Path) -> None:
    from onnxruntime.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer

    quantizer = MatMulNBitsQuantizer(str(make(source, path.parent)), block_size=32)
    quantizer.process()
    quantizer.model.save_model_to_file(str(path))


_TEXT, _IMAGE = _tokens("token_type_ids"), _noise("pixel_values", 1, 3, 224, 224)
_EXPORTS: dict[str, tuple[Callable[[], nn.Module], list[str], Arrays]] = {
    "dinov2": (_pretrained("AutoModel", "facebook/dinov2-small"), ["last_hidden_state"], _IMAGE),
    "detr": (
        _pretrained("DetrForObjectDetection", "facebook/detr-resnet-50"),
        ["logits", "pred_boxes"],
        _IMAGE,
    ),
    "wav2vec2": (
        _pretrained("Wav2Vec2ForCTC", "facebook/wav2vec2-base-960h"),
        ["logits"],
        _noise("input_values", 1, 16000),
    ),
    "unet": (UNet, ["logits"], _noise("pixel_values", 1, 3, 128, 128)),
    "distilgpt2": (
        _pretrained("AutoModelForCausalLM", "distilbert/distilgpt2"),
        ["logits"],
        _tokens(),
    ),
}
FILES: dict[str, tuple[Callable[[Arrays, Path], None], Arrays]] = {
    "minilm": (partial(_download, "model.onnx"), _TEXT),
    "minilm-quantized": (partial(_download, "model_quantized.onnx"), _TEXT),
    "minilm-optimized": (partial(_optimize, "minilm", "bert", 12, 384), _TEXT),
    "minilm-4-bits": (partial(_four_bits, "minilm"), _TEXT),
    **{
        name + exporter: (partial(_export, load, outputs), inputs)
        for name, (load, outputs, inputs) in _EXPORTS.items()
        for exporter in ("", "-legacy")
    },
    "distilgpt2-optimized": (partial(_optimize, "distilgpt2-legacy", "gpt2", 12, 768), _tokens()),
}


def make(name: str, folder: Path) -> Path:
    (write, inputs), path = FILES[name], folder / f"{name}.onnx"
    if not path.exists():
        write(inputs, path)
        np.savez(path.with_suffix(".inputs.npz"), **inputs)  # type: ignore[arg-type]
    return path


def main() -> None:
    parser = argparse.ArgumentParser(description="Make ONNX files of real models.")
    parser.add_argument("folder", type=Path)
    parser.add_argument("names", nargs="*", default=[*FILES], help=f"of {', '.join(FILES)}")
    arguments = parser.parse_args()
    arguments.folder.mkdir(parents=True, exist_ok=True)
    for name in arguments.names:
        print(make(name, arguments.folder), flush=True)


if __name__ == "__main__":
    main()
