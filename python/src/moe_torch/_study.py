"""A model whose MoE blocks run on engine layers that come straight from its checkpoint, so that a study can change them freely."""

import inspect
import os
from collections.abc import Callable, Iterator
from ctypes import c_int32
from pathlib import Path
from typing import Any

import torch
from torch import nn
from transformers import AutoTokenizer

from ._blocks import Settings, _blocks
from ._engine import Device, Handle, Layer, _opened
from ._library import Batch, Choice, check, library
from ._operation import MaybeTensor
from ._packed import PackedExperts
from ._pretrained import from_pretrained

_PIECE = 1 << 16  # characters that are tokenized at a time
_PROBE_TOKENS = 16

# A runner gets a layer's number, its input, and the ids of the tokens if the block takes them.
Runner = Callable[[int, torch.Tensor, MaybeTensor], torch.Tensor]


class Study:
    """It runs on the CPU. The experts stay mapped as the checkpoint stores them, and only the other weights take `dtype`."""

    def __init__(self, path: str, base: str | None, dtype: torch.dtype) -> None:
        if path.lower().endswith(".gguf") and base is None:
            raise ValueError("a GGUF needs --base, the original model, for its tokenizer and its tensors other than the experts")
        self.model = from_pretrained(path, base=base, dtype=dtype, experts_memory=(1 << 63) - 1)  # any budget keeps the experts packed
        self.tokenizer = AutoTokenizer.from_pretrained(base or path)
        packed = next(module for module in self.model.modules() if isinstance(module, PackedExperts))
        self.checkpoint = packed.runner.checkpoint.model
        self.device = Device.of(torch.device("cpu"))

        # Beside a GGUF, a block's own code has the original's shared expert, and the engine has the quantized one.
        limit = 0.25 if base else 1e-3 if dtype == torch.float32 else 4e-2
        found = [(block, s) for block, s in _blocks(self.model, "", None) if any(isinstance(m, PackedExperts) for m in block.modules())]
        if [s.layer for _, s in found] != self.checkpoint.describe()["layers"] or any(s.is_branch for _, s in found):
            raise ValueError(f"the routers of {type(self.model).__name__} are in no block of their own, so the engine cannot run them")
        self.blocks = {s.layer: _Block(block, s, limit) for block, s in found}
        self.unchanged = self.load(Choice)
        self.run(torch.arange(_PROBE_TOKENS) + 3, self.forward_unchanged, logits=False)

    def forward_unchanged(self, number: int, x: torch.Tensor, token_ids: MaybeTensor) -> torch.Tensor:
        return self.unchanged[number].forward(x, token_ids=token_ids)

    def load(self, choose: Callable[[int], Choice]) -> dict[int, Layer]:
        """Loads every MoE layer, as `choose` changes the one of each number."""
        layers = {}
        for number, block in self.blocks.items():
            choice = choose(number)
            choice.without_shared = bool(block.settings.beside)
            layers[number] = self.checkpoint.load(self.device, choice)
        return layers

    @torch.no_grad()
    def run(self, tokens: torch.Tensor, runner: Runner, logits: bool) -> torch.Tensor:
        """Passes one window through the model, and returns its logits or else its last hidden states."""
        for block in self.blocks.values():
            block.runner = runner
        return (self.model if logits else self.model.base_model)(input_ids=tokens[None], use_cache=False)[0][0]

    def windows(self, text: Path, size: int, most: int | None) -> Iterator[torch.Tensor]:
        """Cuts a text into windows of `size` tokens, and stops after `most` tokens. A model that has a start token gets it in each."""
        start = [n for n in self.tokenizer("a").input_ids[:1] if n == self.tokenizer.bos_token_id]
        waiting: list[int] = []
        pieces = _pieces(text)
        while True:
            room = min(size, size if most is None else most) - len(start)
            while len(waiting) < room and (piece := next(pieces, "")):
                waiting += self.tokenizer(piece, add_special_tokens=False, split_special_tokens=True, verbose=False).input_ids
            if room < 1 or not waiting:
                return
            window, waiting = start + waiting[:room], waiting[room:]
            most = None if most is None else most - len(window)
            yield torch.tensor(window)


def _pieces(text: Path) -> Iterator[str]:
    """Reads a text in pieces, which end at the end of a line unless that is very long."""
    try:
        with text.open(encoding="utf-8-sig") as file:
            while piece := file.read(_PIECE):
                yield piece + file.readline(_PIECE)
    except UnicodeDecodeError as error:
        raise ValueError(f"{text} is not UTF-8 text: {error.reason}") from None


class _Block:
    """Takes over a block's forward method. Its first call also runs the block's own code, which must agree."""

    runner: Runner

    def __init__(self, module: nn.Module, settings: Settings, limit: float) -> None:
        self.settings, self.limit, self.own = settings, limit, module.forward
        self.arguments = list(inspect.signature(self.own).parameters)
        self.flat: bool | None = None  # the block returns [T, H] for [B, S, H]; None before the first call
        self.results = 0  # the length of the tuple that the block returns, if it returns one
        module.forward = self.forward

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        given = dict(zip(self.arguments, args, strict=False)) | kwargs
        y = self.runner(self.settings.layer, given[self.arguments[0]], given.get("input_ids"))
        if self.flat is None:
            self._compare(y, self.own(*args, **kwargs))
        y = y.flatten(0, -2) if self.flat else y
        return (y, *[None] * (self.results - 1)) if self.results else y

    def _compare(self, got: torch.Tensor, want: Any) -> None:
        if isinstance(want, tuple):
            self.results, want = len(want), want[0]
        self.flat, want = want.dim() == 2, want.float().view_as(got)
        error = ((got - want).norm(dim=-1) / want.norm(dim=-1).clamp(min=1e-30)).median()  # which passes over near-ties
        if not error <= self.limit:
            raise ValueError(f"{self.settings.name}: its own code and the engine's reading of the checkpoint differ by {error:.1e}")


class Capture(Handle):
    """A capture that is being written. Without `commit` it leaves nothing."""

    def __init__(self, path: Path, hidden_states: bool) -> None:
        super().__init__(_opened(library().moe_capture_create, os.fsencode(path), hidden_states))

    def add(self, study: Study, window: torch.Tensor) -> None:
        ids = (c_int32 * len(window))(*window.tolist())
        check(library().moe_capture_tokens(self.handle, ids, len(ids)))

        def record(number: int, x: torch.Tensor, token_ids: MaybeTensor) -> torch.Tensor:
            def call(layer: int, stream: int, batch: Batch) -> int | None:
                return library().moe_capture_forward(self.handle, number, layer, stream, batch)

            return study.unchanged[number].forward(x, token_ids=token_ids, call=call)

        study.run(window, record, logits=False)

    def commit(self) -> None:
        check(library().moe_capture_commit(self.handle))
