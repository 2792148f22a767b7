"""from_pretrained: transformers builds and loads the model, all but its experts, which the engine reads itself."""

import inspect
import os
import re
import tempfile
from collections import defaultdict
from pathlib import Path
from typing import Any

import huggingface_hub
import torch
import transformers
from torch import nn
from transformers import AutoConfig, GenerationConfig, PreTrainedConfig, PreTrainedModel

from . import _gguf, _rest
from ._blocks import accelerate, layer_number
from ._library import UNSUPPORTED, EngineError
from ._packed import Checkpoint, PackedExperts, Runner

_DOWNLOAD_OPTIONS = ("revision", "token", "cache_dir", "local_files_only", "force_download")
_NAME_THE_BASE = "name the model's original folder as base=, for the tensors other than the experts"


def from_pretrained(
    path: str | os.PathLike[str],
    *,
    base: str | os.PathLike[str] | None = None,
    gguf_file: str | None = None,
    experts_memory: int | None = None,
    host_memory: int | None = None,
    **kwargs: Any,
) -> PreTrainedModel:
    """Loads a transformers model whose experts stay as the checkpoint stores them.

    Quantized experts stay packed in the engine, and the other quantized tensors are expanded for transformers. A floating-point
    checkpoint that fits its device becomes an ordinary model, accelerated.

    Args:
        path: a checkpoint folder, a GGUF file, or a repository of the Hugging Face Hub.
        base: beside a GGUF, the original model's folder or repository, which then gives all but the experts.
        gguf_file: the GGUF's name, if `path` is a folder or a repository.
        experts_memory: the most bytes of each GPU that the experts take; those that do not fit are offloaded. By default it is
            nearly all that is free.
        host_memory: the most bytes of host memory that the experts take; the others are read from the checkpoint when they are
            chosen. By default there is a bound only if they outgrow what the process can use.
        kwargs: for transformers' from_pretrained, such as dtype and device_map.
    """
    for name, budget in (("experts_memory", experts_memory), ("host_memory", host_memory)):
        if budget is not None and not (isinstance(budget, int | float) and 1 <= budget < 1 << 63):
            raise ValueError(f"{name} is {budget!r}, want a number of bytes")
    budgets = int(experts_memory or 0), int(host_memory or 0)
    download = {key: kwargs.pop(key) for key in _DOWNLOAD_OPTIONS if key in kwargs}
    if "torch_dtype" in kwargs:
        kwargs.setdefault("dtype", kwargs.pop("torch_dtype"))
    source = _locate(path, gguf_file, download)

    if source.is_dir():
        if base is not None:
            raise ValueError(f"base= goes with a GGUF file, but {source} is a folder")
        config = _config(source, kwargs)
        if not _rest.is_quantized(source) and not any(budgets) and _fits(source, kwargs.get("device_map")):
            return accelerate(_model_class(config).from_pretrained(source, config=config, **kwargs))
        checkpoint = Checkpoint(source, *budgets)
        return _from_folder(checkpoint, source, config, kwargs)

    checkpoint = Checkpoint(source, *budgets)
    if base is None:
        return _from_gguf(checkpoint, kwargs)
    folder = _locate(base, None, {key: value for key, value in download.items() if key != "revision"})
    return _from_folder(checkpoint, folder, _config(folder, kwargs), kwargs)


def _locate(path: str | os.PathLike[str], gguf_file: str | None, download: dict[str, Any]) -> Path:
    local = Path(path).expanduser()
    if not local.exists():
        if not isinstance(path, str) or not re.fullmatch(r"\w[\w.-]*/[\w.-]+(?<!\.gguf)", path):
            raise FileNotFoundError(f"{path} is neither a folder, a file nor the name of a repository")
        patterns = [re.sub(r"\d{5}(?=-of-\d{5}\.gguf$)", "*", gguf_file)] if gguf_file else ["*.json", "model*.safetensors"]
        local = Path(huggingface_hub.snapshot_download(path, allow_patterns=patterns, **download))
    return (local / gguf_file if gguf_file else local).absolute()


def _config(folder: Path, kwargs: dict[str, Any]) -> PreTrainedConfig:
    """Reads a config. As in transformers, the keywords that name its settings change them; they are taken out of kwargs."""
    if "config" in kwargs:
        return kwargs.pop("config")
    config = AutoConfig.from_pretrained(folder, trust_remote_code=False)
    for key in [key for key in kwargs if key not in ("dtype", "quantization_config") and hasattr(config, key)]:
        setattr(config, key, kwargs.pop(key))
    return config


def _fits(folder: Path, device_map: Any) -> bool:
    """Whether a checkpoint fits the GPUs that it is meant for, with room to run."""
    places = set(device_map.values()) if isinstance(device_map, dict) else {device_map}
    if places & {"auto", "balanced", "balanced_low_0", "sequential"}:
        gpus = [torch.device("cuda", n) for n in range(torch.cuda.device_count())]
    else:
        gpus = [gpu for gpu in map(torch.device, places - {None, "disk"}) if gpu.type == "cuda"]
    size = sum(shard.stat().st_size for shard in _rest.shards(folder))
    return not gpus or bool(places & {"cpu", "disk"}) or size < 0.9 * sum(torch.cuda.mem_get_info(gpu)[0] for gpu in gpus)


def _model_class(config: PreTrainedConfig) -> type[PreTrainedModel]:
    for name in config.architectures or ():
        if hasattr(transformers, name):
            return getattr(transformers, name)
    for mapping in (transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING, transformers.MODEL_FOR_CAUSAL_LM_MAPPING):
        if type(config) in mapping:
            return mapping[type(config)]
    raise ValueError(f"transformers has no class that generates text for {config.model_type}")


def _from_folder(checkpoint: Checkpoint, folder: Path, config: PreTrainedConfig, kwargs: dict[str, Any]) -> PreTrainedModel:
    for part in (config, config.get_text_config()):
        vars(part).pop("quantization_config", None)  # transformers gets floats
    if kwargs.get("dtype", "auto") == "auto":
        kwargs["dtype"] = config.dtype or torch.bfloat16
    generation = kwargs.pop("generation_config", None)
    if generation is None and (folder / "generation_config.json").exists():
        generation = GenerationConfig.from_pretrained(folder)
    kwargs["generation_config"] = generation or GenerationConfig.from_model_config(config)
    return _load(checkpoint, config, None, state_dict=_rest.of_folder(folder), **kwargs)


def _from_gguf(checkpoint: Checkpoint, kwargs: dict[str, Any]) -> PreTrainedModel:
    if kwargs.get("dtype", "auto") == "auto":
        kwargs["dtype"] = torch.bfloat16
    with tempfile.TemporaryDirectory() as folder, _gguf.shared_name_maps():
        _gguf.write_rest(checkpoint.path, Path(folder, "rest.gguf"))
        try:
            config = kwargs.pop("config", None) or AutoConfig.from_pretrained(folder, gguf_file="rest.gguf")
            return _load(checkpoint, config, folder, gguf_file="rest.gguf", **kwargs)
        except (ValueError, KeyError, NotImplementedError) as error:
            raise ValueError(f"transformers cannot read {checkpoint.path}: {error}; {_NAME_THE_BASE}") from error


def _load(checkpoint: Checkpoint, config: PreTrainedConfig, folder: str | None, **kwargs: Any) -> PreTrainedModel:
    plain = _model_class(config)

    def build(model: PreTrainedModel, *args: Any, **options: Any) -> None:
        plain.__init__(model, *args, **options)
        names = _pack(model, checkpoint)
        ignored = [re.escape(name.partition(".layers.")[2] or name) for name in names] + [r"\.switch_mlp"]
        model._keys_to_ignore_on_load_unexpected = {*(model._keys_to_ignore_on_load_unexpected or ()), *ignored}

    # transformers looks a class up by its name and module, so the subclass has the same ones.
    loading = type(plain.__name__, (plain,), {"__init__": build, "__module__": plain.__module__})
    wants_report = kwargs.pop("output_loading_info", False)
    try:
        model, report = loading.from_pretrained(folder, config=config, output_loading_info=True, **kwargs)  # type: ignore[attr-defined]
    finally:
        del loading.__init__  # type: ignore[misc]  # transformers' caches keep the class, which must not keep the checkpoint open
    if missing := sorted(report["missing_keys"]):
        raise ValueError(f"the checkpoint lacks {missing[0]} and {len(missing) - 1} more tensors, which would be left random")
    model.__class__ = plain
    model.name_or_path = model.config.name_or_path = os.fspath(checkpoint.path)
    model.save_pretrained = _refuse_to_save

    runners = []
    for block in model.modules():
        for experts in block.children():
            if isinstance(experts, PackedExperts):
                place = next(block.parameters()).device
                experts.runner.move(torch.device("cpu") if place.type == "meta" else place)
                runners.append(experts.runner)
    for place in {runner.place for runner in runners}:
        checkpoint.load(place)
    return (model, report) if wants_report else model


def _refuse_to_save(*_: Any, **__: Any) -> None:
    raise RuntimeError(
        "this model's experts are packed in the engine, and save_pretrained would leave them out: keep the checkpoint instead"
    )


def _pack(model: PreTrainedModel, checkpoint: Checkpoint) -> list[str]:
    """Replaces the experts modules of a model that has no weights yet, and returns their names."""
    decoder = set(model.get_decoder().modules())  # vision towers may have experts too
    found: defaultdict[int | None, list[str]] = defaultdict(list)
    for name, module in model.named_modules():
        if name.endswith(".experts") and module in decoder:
            found[layer_number(name)].append(name)
    layers = checkpoint.model.describe()["layers"]
    if list(found) != layers:
        raise ValueError(
            f"{checkpoint.path} has experts in layers {layers}, but {type(model).__name__} has modules for them in {list(found)}"
        )

    for number in layers:
        layer = checkpoint.model.describe_layer(number)
        if len(found[number]) != len(layer["banks"]):
            raise ValueError(
                f"layer {number} of {checkpoint.path} has {len(layer['banks'])} banks of experts, but the model has {found[number]}"
            )
        for index, (name, bank) in enumerate(zip(found[number], layer["banks"], strict=True)):
            block = model.get_submodule(name.removesuffix(".experts"))
            if (count := getattr(block.experts, "num_experts", None)) != bank["experts"]:
                raise ValueError(f"{name} has {count} experts, but that layer of {checkpoint.path} has {bank['experts']}")
            if type(block).__name__ == "Llama4TextMoe":
                block.__class__ = type(type(block).__name__, (type(block),), {"forward": _llama4_forward})
            elif len(inspect.signature(block.experts.forward).parameters) != 3:
                raise EngineError(f"{name} is not called with ids and weights, so packed experts cannot replace it", UNSUPPORTED)
            block._is_hf_initialized = True  # some models would otherwise reach into the experts, to give them random weights
            block.experts = PackedExperts(Runner(checkpoint, number, index, bank["bytes"], torch.device("cpu")), count)
    return [name for names in found.values() for name in names]


def _llama4_forward(block: nn.Module, hidden_states: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Llama 4's own block gives every token to every expert, with a score of 0 for most, and so passes no ids."""
    x = hidden_states.flatten(0, -2)
    scores, logits = block.router(x)
    ids = logits.topk(block.top_k).indices
    return block.experts(x, ids, scores.gather(1, ids)) + block.shared_expert(x), logits
