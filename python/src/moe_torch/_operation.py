"""The PyTorch operation by which torch.compile places a layer in a graph."""

import itertools
import weakref
from typing import Protocol, TypeAlias

import torch

MaybeTensor: TypeAlias = torch.Tensor | None


class Runner(Protocol):
    def run(self, x: torch.Tensor, types: MaybeTensor, token_ids: MaybeTensor, ids: MaybeTensor, weights: MaybeTensor) -> torch.Tensor: ...


_runners: weakref.WeakValueDictionary[str, Runner] = weakref.WeakValueDictionary()
_numbers = itertools.count()


def new_key(runner: Runner) -> str:
    """Returns a name by which the operation finds a runner. It is text because torch.compile guards text, but generalises numbers."""
    key = f"layer {next(_numbers)}"
    _runners[key] = runner
    return key


def _run(
    x: torch.Tensor, types: MaybeTensor, token_ids: MaybeTensor, ids: MaybeTensor, weights: MaybeTensor, _: list[torch.Tensor], key: str
) -> torch.Tensor:
    runner = _runners.get(key)
    if runner is None:
        raise RuntimeError(
            "this graph calls an MoE layer of a model that is gone: a graph works only beside the model that it was traced from"
        )
    return runner.run(x, types, token_ids, ids, weights)


def _result(x: torch.Tensor, *_: object) -> torch.Tensor:
    return x.new_empty(x.shape)


# The runner reads its module's parameters itself. They are arguments so that a compiled graph depends on them, and is
# recorded again when they move. The low-level calls below cost a fraction of torch.library.custom_op's time in each call.
_namespace = torch.library.Library("moe", "DEF")
_namespace.define(
    "forward(Tensor x, Tensor? types, Tensor? token_ids, Tensor? ids, Tensor? weights, Tensor[] parameters, str key) -> Tensor"
)
_namespace.impl("forward", _run, "CompositeExplicitAutograd")
torch.library.register_fake("moe::forward", _result, lib=_namespace)

forward = torch.ops.moe.forward.default


def is_observed(x: torch.Tensor) -> bool:
    """Whether something traces or intercepts operations. Otherwise a call may leave out the dispatcher, which costs as much as a launch."""
    return bool(
        torch.compiler.is_dynamo_compiling()
        or type(x) is not torch.Tensor
        or torch._C._len_torch_dispatch_stack()
        or torch._C._is_tracing()
        or torch._C._are_functorch_transforms_active()
    )
