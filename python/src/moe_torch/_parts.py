"""What a module consists of, and whether anybody is watching its parts."""

import inspect
import operator
from types import NoneType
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
    Every eager call runs them too, so what they read is kept in parallel lists, which `map` goes through without running Python.
    """

    def __init__(self, root: nn.Module, only: tuple[str, ...] = ()) -> None:
        """`only` names the children that count, if not all do."""
        self.root_keys, self.root_values = list(_settings(root)), list(_settings(root).values())
        self.root_parameters = id(root._parameters)
        entries: list[tuple[dict[str, Any], str, Any]] = []  # of tables, with the values that they had
        tensors: dict[str, tuple[dict[str, Any], str]] = {}
        self.children: list[dict[str, Any]] = []
        self.hooks: list[dict[int, Any]] = []
        self.patched = ""  # a part whose forward somebody has replaced

        for name, module in root.named_modules():
            if only and name and name.partition(".")[0] not in only:
                continue
            entries += _read_from_config(module)
            entries += [(module._modules, key, child) for key, child in module._modules.items()]
            self.children.append(module._modules)
            for table in (module._parameters, module._buffers):
                for key, tensor in table.items():
                    if tensor is None:
                        entries.append((table, key, None))
                    else:
                        tensors[f"{name}.{key}".removeprefix(".")] = table, key
            if module is not root:
                own = vars(module)
                entries += [(own, key, value) for key, value in _settings(module).items()]
                self.hooks += [module._forward_hooks, module._forward_pre_hooks]
                if "forward" not in own:
                    entries.append((own, "forward", None))
                elif "_hf_hook" not in own:  # device_map's only moves tensors, and the caller checks where they are
                    self.patched = name
        self.tables, self.keys, self.values = ([entry[n] for entry in entries] for n in range(3))
        self.tensor_names = list(tensors)
        self.tensor_tables, self.tensor_keys = ([place[n] for place in tensors.values()] for n in range(2))
        self.child_count = sum(map(len, self.children))

    def live(self) -> list[torch.Tensor]:
        return list(map(operator.getitem, self.tensor_tables, self.tensor_keys))

    def named(self) -> dict[str, torch.Tensor]:
        return dict(zip(self.tensor_names, self.live(), strict=True))

    def changed(self, root: nn.Module) -> bool:
        return (
            list(map(dict.get, self.tables, self.keys)) != self.values
            or list(map(root.__dict__.get, self.root_keys)) != self.root_values
            or sum(map(len, self.children)) != self.child_count
            or NoneType in map(type, map(dict.get, self.tensor_tables, self.tensor_keys))
            # A shallow copy of a module, such as DataParallel makes, shares this object but has tables of its own.
            or id(root._parameters) != self.root_parameters
        )

    def changed_while_tracing(self, root: nn.Module) -> bool:
        """Is `changed`, in a form from which torch.compile makes guards."""
        for key, value in zip(self.root_keys, self.root_values, strict=True):
            if getattr(root, key, None) != value:
                return True
        for table, key, value in zip(self.tables, self.keys, self.values, strict=True):
            if (table.get(key) is not value) if value is None or isinstance(value, nn.Module) else table.get(key) != value:
                return True
        for table, key in zip(self.tensor_tables, self.tensor_keys, strict=True):
            if table.get(key) is None:
                return True
        return sum([len(table) for table in self.children]) != self.child_count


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
