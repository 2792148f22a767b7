"""Experts that stay in the engine as their checkpoint stores them, in place of a model's experts module."""

import os
import threading
import weakref
from concurrent.futures import Future, wait
from pathlib import Path
from typing import Any

import torch
from torch import nn
from transformers.utils import logging

from . import _operation
from ._engine import DEVICE_TYPES, Device, Layer, Model
from ._experts import engine_ids, ids_and_weights
from ._library import Choice
from ._operation import MaybeTensor


class Checkpoint:
    """An open checkpoint. It loads all of its experts that belong on one device together, since they share a budget there."""

    def __init__(self, path: Path, memory: int, host_memory: int) -> None:
        self.path, self.memory, self.host_memory = path, memory, host_memory
        self.model = Model.open(path)
        self.runners: weakref.WeakSet[Runner] = weakref.WeakSet()
        self.lock = threading.Lock()

    def __reduce__(self) -> tuple[Any, ...]:
        return Checkpoint, (self.path, self.memory, self.host_memory)

    def load(self, place: torch.device) -> None:
        if place.type not in DEVICE_TYPES:
            raise RuntimeError(f"packed experts run on {' and '.join(DEVICE_TYPES)}, not on {place}")
        with self.lock:
            runners = sorted((r for r in self.runners if r.place == place and r.layer is None), key=lambda r: (r.number, r.bank))
            if not runners:
                return
            if place.type == "cuda":
                torch.cuda.empty_cache()  # the engine sees PyTorch's spare blocks as taken
            choices = [Choice(r.number, r.bank + 1) for r in runners]
            layers, offloaded = self._load_with_progress(Device.of(place), choices, sum(r.bytes for r in runners))
            for runner, layer in zip(runners, layers, strict=True):
                runner.layer, runner.offloaded = layer, offloaded

    def _load_with_progress(self, device: Device, choices: list[Choice], total: int) -> tuple[list[Layer], bool]:
        """The engine works in another thread, so that this one can draw a bar and take Ctrl-C."""
        result: Future[tuple[list[Layer], bool]] = Future()
        model, budgets = self.model, (0 if device.gpu is None else self.memory, self.host_memory)

        def work() -> None:
            try:
                result.set_result(model.load_within(device, choices, *budgets))
            except Exception as error:
                if not result.cancelled():
                    result.set_exception(error)

        start = device.loaded_bytes()
        threading.Thread(target=work, daemon=True).start()
        try:
            if wait([result], timeout=0.5).not_done:
                with logging.tqdm(total=total, desc="Loading experts", unit="B", unit_scale=True) as bar:
                    shown = 0
                    while wait([result], timeout=0.1).not_done:
                        done = min(device.loaded_bytes() - start, total)
                        bar.update(done - shown)
                        shown = done
                    bar.update(total - shown)
            return result.result()
        finally:
            result.cancel()


class Runner:
    """One bank of one layer of a checkpoint, and the device that it belongs on."""

    def __init__(self, checkpoint: Checkpoint, number: int, bank: int, size: int, place: torch.device) -> None:
        self.checkpoint, self.number, self.bank, self.bytes, self.place = checkpoint, number, bank, size, place
        self.key = _operation.new_key(self)
        self.layer: Layer | None = None
        self.offloaded = False
        self.path = b""
        self.captured: set[Layer] = set()  # CUDA graphs point into these
        checkpoint.runners.add(self)

    def __reduce__(self) -> tuple[Any, ...]:
        return Runner, (self.checkpoint, self.number, self.bank, self.bytes, self.place)

    def move(self, place: torch.device) -> None:
        if place != self.place:
            self.place, self.layer, self.key = place, None, _operation.new_key(self)

    def run(self, x: torch.Tensor, types: MaybeTensor, token_ids: MaybeTensor, ids: MaybeTensor, weights: MaybeTensor) -> torch.Tensor:
        self.move(x.device)
        if self.layer is None:
            self.checkpoint.load(self.place)
        layer = self.layer
        assert layer is not None
        y = layer.forward(x, ids=ids, weights=weights)
        self.path = layer.path
        if x.is_cuda and torch.cuda.is_current_stream_capturing():
            self.captured.add(layer)
        return y


class _NoGradient(torch.autograd.Function):
    """Lets a model be called without torch.no_grad, and fails only when gradients are asked for."""

    @staticmethod
    def forward(ctx: Any, y: torch.Tensor, *inputs: torch.Tensor) -> torch.Tensor:
        return y.clone()

    @staticmethod
    def backward(ctx: Any, *gradients: torch.Tensor) -> None:
        raise RuntimeError("gradients cannot pass through packed experts: to train, load floating-point experts with transformers")


class PackedExperts(nn.Module):
    """It is called as transformers' experts modules are, and has no parameters."""

    def __init__(self, runner: Runner, count: int) -> None:
        super().__init__()
        self.runner, self.num_experts = runner, count

    def extra_repr(self) -> str:
        return f"{self.num_experts} experts of layer {self.runner.number} of {os.fspath(self.runner.checkpoint.path)}"

    def _apply(self, fn: Any, recurse: bool = True) -> "PackedExperts":
        self.runner.move(fn(torch.empty(0, device=self.runner.place)).device)  # follows .to(), which frees the old device
        return self

    def forward(self, hidden_states: torch.Tensor, *slots: torch.Tensor, **named_slots: torch.Tensor) -> torch.Tensor:
        ids, weights = ids_and_weights(*slots, *named_slots.values())
        run = _run_outside_graphs if self.runner.offloaded or self.runner.layer is None else _run
        y = run(self.runner, hidden_states.detach(), engine_ids(ids, self.num_experts), weights.detach().float())
        if torch.is_grad_enabled() and (hidden_states.requires_grad or weights.requires_grad):
            return _without_gradient(y, hidden_states, weights)
        return y


def _run(runner: Runner, x: torch.Tensor, ids: torch.Tensor, weights: torch.Tensor) -> torch.Tensor:
    if _operation.is_observed(x):
        return _operation.forward(x, None, None, ids, weights, [], runner.key)
    return runner.run(x, None, None, ids, weights)


_run_outside_graphs = torch.compiler.disable(_run)  # an offloaded layer waits for its ids, which a CUDA graph cannot do
_without_gradient = torch.compiler.disable(_NoGradient.apply)
