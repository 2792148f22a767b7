"""Gives transformers the rest of a checkpoint folder: every tensor but the experts'."""

import json
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open

from ._engine import Model

_PLAIN = ("F64", "F32", "F16", "BF16")


class _Dequantized:
    """A linear module's weights. Like a slice of a safetensors file, they are read only if transformers indexes them."""

    def __init__(self, model: Model, module: str) -> None:
        self.model, self.module = model, module

    def __getitem__(self, index: Any) -> torch.Tensor:
        return self.model.matrix(self.module)[index]


def shards(folder: Path) -> list[Path]:
    index = folder / "model.safetensors.index.json"
    if index.exists():
        return sorted({folder / name for name in json.loads(index.read_bytes())["weight_map"].values()})
    return [folder / "model.safetensors"] if (folder / "model.safetensors").exists() else sorted(folder.glob("*.safetensors"))


def _stored(folder: Path) -> dict[str, Any]:
    tensors: dict[str, Any] = {}
    for path in shards(folder):
        file = safe_open(path, framework="pt")
        tensors |= {name: file.get_slice(name) for name in file.keys()}  # noqa: SIM118 (it is no dict)
    return tensors


def _holds_codes(name: str, tensor: Any) -> bool:
    return name.endswith(("weight", "weight_packed", "_proj", "_blocks")) and tensor.get_dtype() not in _PLAIN


def is_quantized(folder: Path) -> bool:
    """The tensors tell, since some exporters say nothing in the config, and transformers would then take codes for weights."""
    return any(_holds_codes(name, tensor) for name, tensor in _stored(folder).items())


def of_folder(folder: Path) -> dict[str, Any]:
    """Returns a state dict whose values are not read yet, and in which each quantized linear module has plain weights."""
    tensors = _stored(folder)
    quantized = {
        name.rpartition(".")[0]
        for name, tensor in tensors.items()
        if name.endswith((".weight", ".weight_packed", ".qweight")) and _holds_codes(name, tensor)
    }
    if not quantized:
        return tensors
    model = Model.open(folder)
    kept = {name: t for name, t in tensors.items() if name.rpartition(".")[0] not in quantized or name.endswith(".bias")}
    return kept | {f"{module}.weight": _Dequantized(model, module) for module in quantized}
