"""Records the experts that the routers of an accelerated model choose, and replays such a choice."""

import contextlib
from collections import defaultdict
from collections.abc import Iterator

import torch
from torch import nn

from ._blocks import BlockBinding, is_accelerated
from ._operation import MaybeTensor


class Slots:
    """What `record` has seen. Tokens are in the order of the calls, and within a call in that of the flattened batch."""

    def __init__(self) -> None:
        self._calls: defaultdict[int, list[tuple[torch.Tensor, torch.Tensor]]] = defaultdict(list)

    @property
    def ids(self) -> torch.Tensor:
        """int32 [tokens, MoE layers, slots], on the CPU. -1 is a slot that was dropped."""
        return self._joined(0)

    @property
    def weights(self) -> torch.Tensor:
        """float32, of the same shape."""
        return self._joined(1)

    def _joined(self, which: int) -> torch.Tensor:
        if not self._calls:
            raise ValueError("no call has been recorded")
        return torch.stack([torch.cat([call[which] for call in calls]).cpu() for _, calls in sorted(self._calls.items())], dim=1)


class _Tape:
    """Runs one block while it records, replays or both."""

    def __init__(self, index: int) -> None:
        self.index = index
        self.recording: Slots | None = None
        self.replaying: tuple[torch.Tensor, MaybeTensor] | None = None
        self.position = 0

    @torch.compiler.disable
    def attempt(self, binding: BlockBinding, block: nn.Module, x: torch.Tensor, types: MaybeTensor, token_ids: MaybeTensor) -> MaybeTensor:
        reason = binding.obstacle(block, binding.parts.live(), x)
        if not (reason or binding.refusal):
            binding.settle(block)
        binding.reason = binding.refusal or reason
        if binding.reason or binding.layer is None:
            return None

        layer, tokens = binding.layer, x.numel() // x.shape[-1]
        ids, weights = self._next(tokens)
        shape = tokens, layer.top_k if ids is None else ids.shape[1]
        chosen = x.new_empty(shape, dtype=torch.int32), x.new_empty(shape, dtype=torch.float32)
        y = layer.forward(x, types, token_ids, ids, weights, chosen)
        layer.device.sync()  # a GPU reports a bad id only now
        if self.recording is not None:
            self.recording._calls[self.index].append(chosen)
        return y

    def _next(self, tokens: int) -> tuple[MaybeTensor, MaybeTensor]:
        if self.replaying is None:
            return None, None
        ids, weights = self.replaying
        rows = slice(self.position, self.position + tokens)
        if rows.stop > len(ids):
            raise ValueError(f"replay has slots for {len(ids)} tokens, but the model has been given {rows.stop}")
        self.position = rows.stop
        return ids[rows], None if weights is None else weights[rows]


@contextlib.contextmanager
def _tapes(model: nn.Module, field: str) -> Iterator[list[_Tape]]:
    """Gives each block a tape, and afterwards clears one of its fields."""
    blocks = [module._moe_settings for module in model.modules() if is_accelerated(module)]
    if not blocks:
        raise ValueError("the model has no accelerated block: call moe_torch.accelerate first")
    if any(getattr(settings.tape, field, None) is not None for settings in blocks):
        raise ValueError(f"the model is already {field}")
    for index, settings in enumerate(blocks):
        settings.tape = settings.tape or _Tape(index)
    try:
        yield [settings.tape for settings in blocks]
    finally:
        for settings in blocks:
            setattr(settings.tape, field, None)
            if settings.tape.recording is None and settings.tape.replaying is None:
                settings.tape = None


@contextlib.contextmanager
def record(model: nn.Module) -> Iterator[Slots]:
    """Collects the slots of every call of an accelerated model."""
    slots = Slots()
    with _tapes(model, "recording") as tapes:
        for tape in tapes:
            tape.recording = slots
        yield slots


@contextlib.contextmanager
def replay(model: nn.Module, ids: torch.Tensor, weights: MaybeTensor = None) -> Iterator[None]:
    """Makes an accelerated model use these slots, [tokens, MoE layers, slots], instead of its routers' choice.

    Each call takes the next tokens' rows. An id of -1 skips a slot. Without weights, the routers weight the given ids.
    """
    ids, weights = torch.as_tensor(ids), None if weights is None else torch.as_tensor(weights)
    with _tapes(model, "replaying") as tapes:
        if ids.dim() != 3 or ids.shape[1] != len(tapes) or ids.is_floating_point():
            raise ValueError(f"the ids are {ids.dtype} {list(ids.shape)}, want integers [tokens, {len(tapes)}, slots]")
        if weights is not None and weights.shape != ids.shape:
            raise ValueError(f"the weights are {list(weights.shape)}, but the ids are {list(ids.shape)}")
        ids = ids.long().clamp(-(1 << 31), (1 << 31) - 1)  # a huge id must stay wrong in 32 bits
        for tape in tapes:
            tape.replaying, tape.position = (ids[:, tape.index], None if weights is None else weights[:, tape.index]), 0
        yield
