"""Tells what each MoE module last ran on."""

from torch import nn

from . import _experts
from ._binding import ATTRIBUTE
from ._blocks import is_accelerated
from ._packed import PackedExperts

NOT_RUN = "not run yet"


def _last(module: nn.Module) -> str:
    if isinstance(module, PackedExperts):
        return module.runner.path.decode() or NOT_RUN
    if not is_accelerated(module) and module.config._experts_implementation != _experts.NAME:
        return f"transformers: experts_implementation is {module.config._experts_implementation!r}"
    binding = getattr(module, ATTRIBUTE, None)
    if binding is None:
        return NOT_RUN
    return f"transformers: {binding.reason}" if binding.reason else binding.layer and binding.layer.path.decode() or NOT_RUN


def _is_experts(module: nn.Module) -> bool:
    return isinstance(module, PackedExperts) or _experts.uses_interface(module)


def paths(model: nn.Module) -> dict[str, str]:
    """Maps each MoE module's name to the path that it last ran, such as `cpu/avx2`, or to `transformers:` and the reason.

    The modules are the accelerated blocks, and the experts outside them.
    """
    found: dict[str, str] = {}
    inside: set[nn.Module] = set()
    for name, module in model.named_modules():
        if is_accelerated(module):
            found[name] = _last(module)
            inside.update(module.modules())
            inner = [path for path in map(_last, filter(_is_experts, module.modules())) if "/" in path.partition(" ")[0]]
            if inner and found[name].startswith("transformers:"):
                found[name] += f"; its experts ran on {inner[0]}"
        elif _is_experts(module) and module not in inside:
            found[name] = _last(module)
    return found
