"""What a module consists of, and whether anybody is watching its parts."""

import inspect
from typing import Any

import torch
from torch import nn
from transformers import PreTrainedConfig
from transformers.utils import output_capturing

_OUTSIDE_BLOCKS = ("hidden_states", "attentions", "cross_attentions")


def _settings(module: nn.Module | PreTrainedConfig) -> dict[str, Any]:
    plain = {key: value for key, value in vars(module).items() if isinstance(value, int | float | str | None) and value == value}  # not NaN
    return {key: value for key, value in plain.items() if key[0] != "_" and key != "training"}


def _read_from_config(module: nn.Module) -> list[tuple[dict[str, Any], str, Any]]:
    """Returns the settings that a module's forward method looks up in its config in each call."""
    config, code = vars(module).get("config"), getattr(inspect.unwrap(type(module).forward), "__code__", None)
    if not isinstance(config, PreTrainedConfig) or code is None or "config" not in code.co_names:
        return []
    return [(vars(config), key, value) for key, value in _settings(config).items() if key in code.co_names]


class Parts:
    """A module's submodules, settings and tensors, as they were at one time.

    It refers to the module's tables and never to the module itself, which can therefore own it and still be freed without
    the garbage collector. It holds no tensor either, so tensors that are replaced are freed. torch.compile traces its methods.
    """

    def __init__(self, root: nn.Module, only: tuple[str, ...] = ()) -> None:
        """`only` names the children that count, if not all do."""
        self.root_settings = list(_settings(root).items())
        self.root_parameters = id(root._parameters)
        self.entries: list[tuple[dict[str, Any], str, Any]] = []  # of tables, with the values that they had
        self.settings: list[tuple[dict[str, Any], str, Any]] = []
        self.sizes: list[tuple[dict[str, Any], int]] = []
        self.tensors: dict[str, tuple[dict[str, Any], str]] = {}
        self.hooks: list[dict[int, Any]] = [nn.modules.module._global_forward_hooks, nn.modules.module._global_forward_pre_hooks]
        self.patched = ""  # a part whose forward somebody has replaced

        for name, module in root.named_modules():
            if only and name and name.partition(".")[0] not in only:
                continue
            self.settings += _read_from_config(module)
            self.entries += [(module._modules, key, child) for key, child in module._modules.items()]
            self.sizes.append((module._modules, len(module._modules)))
            for table in (module._parameters, module._buffers):
                for key, tensor in table.items():
                    if tensor is None:
                        self.entries.append((table, key, None))
                    else:
                        self.tensors[f"{name}.{key}".removeprefix(".")] = table, key
            if module is not root:
                own = vars(module)
                self.settings += [(own, key, value) for key, value in _settings(module).items()]
                self.hooks += [module._forward_hooks, module._forward_pre_hooks]
                if "forward" not in own:
                    self.entries.append((own, "forward", None))
                elif "_hf_hook" not in own:  # device_map's only moves tensors, and the caller checks where they are
                    self.patched = name
        self.places = list(self.tensors.values())

    def live(self) -> list[torch.Tensor]:
        return [table[key] for table, key in self.places]

    def named(self) -> dict[str, torch.Tensor]:
        return dict(zip(self.tensors, self.live(), strict=True))

    def changed(self, root: nn.Module) -> bool:
        for key, value in self.root_settings:
            if getattr(root, key, None) != value:
                return True
        for table, key, value in self.entries:
            if table.get(key) is not value:
                return True
        for table, key, value in self.settings:
            if table.get(key) != value:
                return True
        for table, size in self.sizes:
            if len(table) != size:
                return True
        for table, key in self.places:
            if table.get(key) is None:
                return True
        # A shallow copy of a module, such as DataParallel makes, shares this object but has tables of its own.
        return not torch.compiler.is_dynamo_compiling() and id(root._parameters) != self.root_parameters


def watcher(hooks: list[dict[int, Any]]) -> str:
    """Says who would miss the calls of the modules that have these tables of hooks, or returns ""."""
    for table in hooks:
        if not table:
            continue
        for hook in table.values():
            # transformers installs its hooks for good when any output is first asked for. They act only while a call collects.
            if getattr(hook, "__name__", "") != "output_capturing_hook":
                return "a part of it has a hook"
            for key in output_capturing._active_collector.get() or ():
                if key not in _OUTSIDE_BLOCKS and key[0] != "_":
                    return f"output_{key} is set"
    return ""
