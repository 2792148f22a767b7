"""accelerate: the engine computes whole MoE blocks. It knows their families, and reads them from the model's config and tensors."""

import dataclasses
import functools
import inspect
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from ctypes import c_int32
from typing import Any, TypeVar

import torch
from torch import nn
from transformers import PreTrainedConfig, PreTrainedModel

from . import _branch, _experts
from ._binding import ATTRIBUTE, Binding, Declined, bind, swap_axes, take_shortcut
from ._copies import Passes
from ._engine import Device, Layer, Model
from ._library import FORKED, Choice, EngineError
from ._packed import PackedExperts

M = TypeVar("M", bound=nn.Module)

_ARGUMENTS = {"moe_mm_token_type_ids": "types", "input_ids": "token_ids"}  # of blocks, beside the hidden states
_MOST_COPIED_BYTES = 64 << 20  # of one block: every call compares them
_PROBE_TOKENS = 16


@dataclasses.dataclass(frozen=True)
class Controls:
    top_k: int = 0
    banned: tuple[int, ...] = ()
    min_share: float = 0
    min_slots: int = 0


@dataclasses.dataclass
class Settings:
    """What an accelerated block knows of its place in the model."""

    name: str
    layer: int
    config: PreTrainedConfig
    controls: Controls
    beside: dict[str, nn.Module]  # a shared expert that is the block's sibling: the family reads it, and the decoder runs it
    is_branch: bool = False  # the module is a decoder layer, and the block is a branch of it
    arguments: tuple[str, ...] = ()  # the names of those of its own code
    passes: Passes = dataclasses.field(default_factory=Passes)
    position: int = 0  # among the model's blocks
    tape: Any = None  # set by record and replay


class BlockBinding(Binding):
    def __init__(self, block: nn.Module) -> None:
        self.settings: Settings = block._moe_settings
        super().__init__(block, _branch.PARTS if self.settings.is_branch else ())
        self.passes, self.position = self.settings.passes, self.settings.position
        self.controlled = self.settings.controls != Controls()
        self.flat = False  # the block returns [T, H] for [B, S, H]
        self.results = 0  # the length of the tuple that the block returns, if it returns one
        for module in block.modules():
            if _experts.uses_interface(module) and module.is_transposed:
                swap_axes(_experts.stacks_of(module))

    def obstacle(self, module: nn.Module, tensors: list[torch.Tensor], x: torch.Tensor | None) -> str:
        reason = super().obstacle(module, tensors, x)
        if not reason and module.training:
            return "the model is in training mode, in which routers may add noise"
        return reason

    def load(self, device: Device, controls: Controls | None = None) -> tuple[Layer, list[torch.Tensor]]:
        settings, controls = self.settings, controls or self.settings.controls
        own = {f"{settings.name}.{name}": t for name, t in self.parts.named().items()}
        beside = {f"{name}.{key}": t for name, module in settings.beside.items() for key, t in module.named_parameters()}
        if any(t.device != device.place or t.dtype != next(iter(beside.values())).dtype or not t.is_contiguous() for t in beside.values()):
            raise Declined("the shared expert beside it is on another device, or not dense")
        config = settings.config.to_json_string(use_diff=False)

        def describe() -> tuple[Model, list[torch.Tensor]]:
            model = Model.borrow(device, config, own | beside)
            layer = model.describe_layer(settings.layer)
            return model, [t for name, t in own.items() if name in layer["tensors"] and name not in layer["borrowed"]]

        try:
            model, copied = describe()
            if stacks := [t for t in copied if t.dim() == 3 and t.is_contiguous()]:  # input-major, in a module that does not say so
                swap_axes(stacks)
                model, copied = describe()
            if sum(t.nbytes for t in copied) > _MOST_COPIED_BYTES:
                raise Declined("the engine would have to copy its experts")
            banned = (c_int32 * len(controls.banned))(*controls.banned)
            choice = Choice(settings.layer, 0, bool(beside), controls.top_k, controls.min_share, controls.min_slots, banned, len(banned))
            return model.load(device, choice), copied
        except EngineError as error:
            if error.code == FORKED:
                raise
            raise Declined(str(error)) from None

    def verify(self, module: nn.Module) -> None:
        """Runs the block's own code and the engine on a few tokens, since a module need not be what its config says."""
        if any(isinstance(part, PackedExperts) for part in module.modules()):
            raise Declined("its experts are packed, and only they run on the engine")
        if adapted := [name.partition(".base_layer.")[0] for name in self.parts.tensors if ".base_layer." in name]:
            raise Declined(f"{adapted[0]} has an adapter that is not merged")
        if unknown := [name for name in self.settings.arguments[1:] if name not in _ARGUMENTS]:
            raise Declined(f"it takes {unknown[0]}, which the engine does not")
        device = self.device()
        layer, _ = self.load(device, Controls())
        dtype = max(self.parts.live(), key=lambda t: (t.is_floating_point(), t.dim(), t.numel())).dtype
        generator = torch.Generator().manual_seed(0)
        x = torch.randn(1, _PROBE_TOKENS, layer.hidden, generator=generator, device="cpu", dtype=torch.float32).to(device.place, dtype)
        extras = {name: torch.arange(_PROBE_TOKENS, device=device.place)[None] % 2 for name in self.settings.arguments[1:]}
        with torch.autocast(device.place.type, enabled=False):
            want = _own_code(module)(module, x.clone(), **extras)
        if isinstance(want, tuple):
            self.results, want = len(want), want[0]
        if self.results > 1:  # the engine returns no logits, and a hook on the block would see that
            self.parts.hooks.append(module._forward_hooks)
        self.flat = want.dim() == 2

        got = layer.forward(x, **{_ARGUMENTS[name]: value for name, value in extras.items()})
        got, want = got.float().reshape(_PROBE_TOKENS, -1), want.float().reshape(_PROBE_TOKENS, -1)
        errors = ((got - want).norm(dim=1) / want.norm(dim=1).clamp(min=1e-30)).sort().values
        # One token may meet a near-tie. In 16 bits many do, because transformers then rounds the logits.
        error, limit = (errors[-2], 1e-3) if dtype == torch.float32 else (errors[_PROBE_TOKENS // 4], 4e-2)
        if not error <= limit:
            raise Declined(f"its own code and the engine's reading of its config differ by {error:.1e}")


def _own_code(block: nn.Module) -> Callable[..., Any]:
    return _branch.forward if block._moe_settings.is_branch else block._moe_base.forward


def _forward(block: nn.Module, *args: Any, **kwargs: Any) -> Any:
    settings = block._moe_settings
    if len(args) == 1 and not kwargs:
        x, types, token_ids = args[0], None, None
    else:
        given = dict(zip(settings.arguments, args, strict=False)) | kwargs
        x, types, token_ids = given[settings.arguments[0]], given.get("moe_mm_token_type_ids"), given.get("input_ids")
    tape = settings.tape
    y = take_shortcut(block, x, types, token_ids, None, None) if tape is None else None
    binding = bind(block, BlockBinding) if y is None else block._moe_binding
    if y is None:
        y = binding.attempt(block, x, types, token_ids) if tape is None else tape.attempt(binding, block, x, types, token_ids)
    if y is None:
        if binding.controlled or tape is not None:
            raise RuntimeError(f"{settings.name} has routing controls, which only the engine applies, but {binding.reason}")
        return _own_code(block)(block, *args, **kwargs)
    if binding.flat:
        y = y.flatten(0, -2)
    return (y, *[None] * (binding.results - 1)) if binding.results else y


def _forward_around_branch(layer: nn.Module, *args: Any, **kwargs: Any) -> Any:
    return layer._moe_base.forward(_branch.StandIn(layer, _forward), *args, **kwargs)


def _new_block(base: type, is_branch: bool) -> nn.Module:
    return object.__new__(_accelerated(base, is_branch))


@functools.cache
def _accelerated(base: type, is_branch: bool) -> type:
    """A subclass with the same name, parameters and state. Unlike a forward method on the instance, it forms no cycle of references."""
    members = {
        "forward": _forward_around_branch if is_branch else _forward,
        "_moe_base": base,
        "__module__": base.__module__,
        "__reduce_ex__": lambda self, _: (_new_block, (base, is_branch), self.__getstate__()),
    }
    return type(base.__name__, (base,), members)


def is_accelerated(module: nn.Module) -> bool:
    return "_moe_settings" in vars(module)


def layer_number(name: str) -> int | None:
    numbers = re.findall(r"(?:^|\.)(\d+)(?=\.|$)", name)
    return int(numbers[0]) if numbers else None


def _blocks(module: nn.Module, name: str, config: PreTrainedConfig | None) -> Iterator[tuple[nn.Module, Settings]]:
    """Finds the modules that hold a router and experts."""
    config = module.config if isinstance(module, PreTrainedModel) else config
    children = {f"{name}.{key}".removeprefix("."): child for key, child in module.named_children()}
    for path, child in children.items():
        layer = layer_number(path)
        holds_experts = any(key in child._modules for key in ("experts", "text_moe", "router"))
        if _branch.holds_branch(child) and layer is not None and config is not None:
            yield child, Settings(path, layer, config, Controls(), {}, is_branch=True)
        elif holds_experts and layer is not None and config is not None and not path.rpartition(".")[2].isdigit():
            beside = {other: sibling for other, sibling in children.items() if other.endswith(".shared_mlp")}
            yield child, Settings(path, layer, config, Controls(), beside)
        else:
            yield from _blocks(child, path, config)


def accelerate(
    model: M,
    *,
    top_k: int | None = None,
    banned: Iterable[int] | Mapping[int, Iterable[int]] = (),
    min_share: float = 0,
    min_slots: int = 0,
) -> M:
    """Makes each MoE block of a transformers model run on the engine, with its router and its shared expert. It works in place.

    A block that the engine cannot compute keeps its own code, with experts_implementation="moe"; `paths` says why.
    Each call replaces the routing controls of the one before.

    Args:
        top_k: the number of slots of each token, in place of the model's.
        banned: ids that are never chosen, in every layer or, as a mapping, in the layers with those numbers.
        min_share: drops the slots whose weight is below this share of the token's largest.
        min_slots: how many of a token's first slots min_share never drops.
    """
    blocks = list(_blocks(model, "", None))
    if not blocks and not any(_experts.uses_interface(m) or isinstance(m, PackedExperts) for m in model.modules()):
        raise ValueError(f"{type(model).__name__} is not a transformers model with MoE blocks")
    layers = [settings.layer for _, settings in blocks]
    bans = {n: tuple(map(int, ids)) for n, ids in (banned if isinstance(banned, Mapping) else dict.fromkeys(layers, tuple(banned))).items()}
    if strays := [n for n in bans if n not in layers]:
        raise ValueError(f"banned names layer {strays[0]!r}, but the MoE layers are {layers}")
    if top_k is not None and top_k < 1:
        raise ValueError(f"top_k is {top_k}, want at least 1")
    if large := [n for n in (top_k or 0, min_slots, *(n for ids in bans.values() for n in ids)) if abs(n) >= 1 << 31]:
        raise ValueError(f"{large[0]} is out of range")
    if not blocks and (top_k or banned or min_share):
        raise ValueError(f"the routers of {type(model).__name__} are in no block of their own, so routing controls cannot apply")

    # The controls are tried on every block before the model changes.
    for block, settings in blocks:
        settings.controls = Controls(top_k or 0, bans.get(settings.layer, ()), min_share, min_slots)
        if settings.controls != Controls():
            _try_controls(block, settings)
    for module in model.modules():
        if _experts.uses_interface(module):
            module.config._experts_implementation_internal = _experts.NAME
    passes = Passes()
    for position, (block, settings) in enumerate(blocks):
        settings.passes, settings.position = passes, position
        _install(block, settings)
        if binding := getattr(block, ATTRIBUTE, None):
            binding.outdated = True
    return model


def _install(block: nn.Module, settings: Settings) -> None:
    if not is_accelerated(block):
        block.__class__ = _accelerated(block.__class__, settings.is_branch)
        if "_old_forward" in vars(block):  # device_map's hook calls this
            block._old_forward = type(block).forward.__get__(block)
    block._moe_settings = settings
    settings.arguments = tuple(inspect.signature(_own_code(block)).parameters)[1:]


def _try_controls(block: nn.Module, settings: Settings) -> None:
    trial = object.__new__(type(block))
    vars(trial).update(vars(block))
    _install(trial, settings)
    binding = BlockBinding(trial)
    try:
        if any(isinstance(part, PackedExperts) for part in block.modules()):
            raise Declined("its experts are packed")
        binding.load(binding.device())
    except Declined as declined:
        raise ValueError(f"the routing controls cannot apply to {settings.name}: {declined}") from None
