"""experts_implementation="moe": the engine computes the routed experts, and the model's own code routes."""

import torch
from torch import nn
from transformers.integrations.finegrained_fp8 import ALL_FP8_EXPERTS_FUNCTIONS
from transformers.integrations.moe import ALL_EXPERTS_FUNCTIONS

from . import _activation, _library
from ._binding import Binding, Declined, bind, swap_axes, take_shortcut
from ._engine import FLOAT_TYPES, Device, Layer
from ._library import UNSUPPORTED, EngineError

NAME = "moe"


def register() -> None:
    ALL_EXPERTS_FUNCTIONS.register(NAME, forward)
    ALL_FP8_EXPERTS_FUNCTIONS.register(NAME, forward)  # which always falls back, but would otherwise refuse the name


def uses_interface(module: nn.Module) -> bool:
    """Whether a module is experts that go by config._experts_implementation."""
    return "has_gate" in vars(module) and "is_transposed" in vars(module)


def stacks_of(module: nn.Module) -> list[torch.Tensor]:
    return [p for name, p in module._parameters.items() if name in ("gate_up_proj", "up_proj", "down_proj") and p is not None]


class ExpertsBinding(Binding):
    def __init__(self, module: nn.Module) -> None:
        super().__init__(module)
        self.layout = _activation.layout_of(module)
        self.names = "gate_up_proj" if module.has_gate else "up_proj", "down_proj"
        self.transposed, self.biased = module.is_transposed, module.has_bias
        self.activation = _library.Activation()
        if self.transposed:
            swap_axes(stacks_of(module))  # even if this call needs gradients: an optimizer's state must get the same layout

    def verify(self, module: nn.Module) -> None:
        if getattr(module, "has_post_expert_norm", False):
            raise Declined("it has a norm after each expert, which only accelerate runs")
        if "_apply_gate" in vars(module):
            raise Declined("its _apply_gate has been replaced")
        place = self.device().place
        self.activation = _activation.find(module, self.stacks()[1].shape[2], place)

    def stacks(self) -> list[torch.Tensor]:
        """Returns gate and up, [E, 2W, H], and down, [E, H, W], and then their biases if there are any."""
        tensors = self.parts.named()
        names = [*self.names, *(f"{name}_bias" for name in self.names if self.biased)]
        if missing := [name for name in names if name not in tensors]:
            raise Declined(f"{missing[0]} is computed in each call, as under an adapter that is not merged")
        up, down, *biases = (tensors[name] for name in names)
        if self.transposed:
            swap_axes([up, down])
            up, down = up.mT, down.mT
        if up.dtype not in FLOAT_TYPES or down.dtype != up.dtype or not (up.is_contiguous() and down.is_contiguous()) or down.dim() != 3:
            raise Declined("its weights are not dense stacks of one floating-point type")
        count, hidden, width = down.shape
        rows = width if self.layout == _library.UNGATED else 2 * width
        # LongCat has unused gate and up matrices for its identity experts in some releases of transformers.
        fits = up.shape[0] >= count and up.shape[1:] == (rows, hidden)
        if not fits or biases and (biases[0].shape, biases[1].shape) != ((count, rows), (count, hidden)):
            raise Declined("the shapes of its weights do not fit each other")
        return [up, down, *biases]

    def load(self, device: Device) -> tuple[Layer, list[torch.Tensor]]:
        up, down, *biases = self.stacks()
        on_host = [bias.detach().to("cpu", torch.float32).contiguous() for bias in biases]
        addresses = [t.data_ptr() for t in (up, down, *on_host)]
        experts = _library.Experts(*down.shape, FLOAT_TYPES[up.dtype], self.layout, self.activation, *addresses)
        try:
            return Layer.of_experts(device, experts), biases
        except EngineError as error:
            if error.code != UNSUPPORTED:
                raise
            raise Declined(str(error)) from None


def engine_ids(ids: torch.Tensor, count: int) -> torch.Tensor:
    """transformers skips an id at or above the number of experts, and the engine skips -1."""
    return ids.masked_fill(ids >= count, -1).to(torch.int32)


def ids_and_weights(first: torch.Tensor, second: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Tells them apart by type, since models differ in the keywords under which they pass them."""
    return (second, first) if first.is_floating_point() else (first, second)


def forward(module: nn.Module, hidden_states: torch.Tensor, *slots: torch.Tensor, **named_slots: torch.Tensor) -> torch.Tensor:
    ids, weights = ids_and_weights(*slots, *named_slots.values())
    arguments = hidden_states, None, None, engine_ids(ids, module.num_experts), weights.float()
    y = take_shortcut(module, *arguments)
    if y is not None:
        return y
    binding = bind(module, ExpertsBinding)
    y = binding.attempt(module, *arguments)
    if y is not None:
        return y
    # grouped_mm trains fastest on a GPU, and can be compiled. The eager code takes every dtype and layout.
    if hidden_states.is_cuda and hidden_states.dtype == torch.bfloat16 and not binding.refusal:
        return ALL_EXPERTS_FUNCTIONS["grouped_mm"](module, hidden_states, ids, weights)
    return type(module).forward.__wrapped__(module, hidden_states, ids, weights)
