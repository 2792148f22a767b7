"""Gives transformers the rest of a GGUF: every tensor but the experts'."""

import contextlib
import functools
import math
import mmap
import re
import struct
from pathlib import Path
from unittest import mock

from transformers.integrations.gguf import GGUF_CONFIG_ARCHS

_UINT32, _STRING = 4, 8  # types of values
_SCALAR_BYTES = {0: 1, 1: 1, 2: 2, 3: 2, 4: 4, 5: 4, 6: 4, 7: 1, 10: 8, 11: 8, 12: 8}
_VOCABULARY = tuple(b"tokenizer.ggml." + name for name in (b"tokens", b"merges", b"scores", b"token_type"))


class _File:
    """A GGUF that the engine has already checked. The gguf package's reader takes many seconds over a large vocabulary."""

    def __init__(self, path: Path) -> None:
        from gguf import GGML_QUANT_SIZES, GGMLQuantizationType

        with path.open("rb") as file:
            self.data = memoryview(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ))
        self.at = 8  # past the magic number and the version
        tensor_count, field_count = self.take("<QQ")

        self.fields: dict[bytes, bytes] = {}  # the type and the value of each key, as they are stored
        for _ in range(field_count):
            key, start = self.text(), self.at
            self.skip(*self.take("<I"))
            self.fields[key] = bytes(self.data[start : self.at])
        self.alignment = int.from_bytes(self.fields.get(b"general.alignment", b"")[4:], "little") or 32

        entries = []
        for _ in range(tensor_count):
            start, name = self.at, self.text()
            *shape, kind, offset = self.take(f"<{self.take('<I')[0]}QIQ")
            weights, size = GGML_QUANT_SIZES[GGMLQuantizationType(kind)]
            entries.append((name, self.data[start : self.at - 8], offset, math.prod(shape) // weights * size))
        first = self.at + -self.at % self.alignment
        # Each is a name, the stored entry up to its offset, and the data.
        self.tensors = [(name, entry, self.data[first + offset :][:size]) for name, entry, offset, size in entries]

    def take(self, layout: str) -> tuple[int, ...]:
        values = struct.unpack_from(layout, self.data, self.at)
        self.at += struct.calcsize(layout)
        return values

    def text(self) -> bytes:
        (length,) = self.take("<Q")
        self.at += length
        return bytes(self.data[self.at - length : self.at])

    def skip(self, kind: int, count: int = 1) -> None:
        if kind in _SCALAR_BYTES:
            self.at += count * _SCALAR_BYTES[kind]
            return
        for _ in range(count):
            if kind == _STRING:
                self.text()
            else:
                self.skip(*self.take("<IQ"))


def write_rest(source: Path, target: Path) -> None:
    """Copies a GGUF, with all of its parts if it is split, and leaves out what transformers would be slow over.

    That is the experts, which it would expand, and the vocabulary, of which a model needs only the size.
    """
    paths = [source]
    if split := re.fullmatch(r"(.*)-\d{5}-of-(\d{5})\.gguf", source.name):
        paths = [source.with_name(f"{split[1]}-{n + 1:05}-of-{split[2]}.gguf") for n in range(int(split[2]))]
    parts = [_File(path) for path in paths]
    kept = [(entry, data) for part in parts for name, entry, data in part.tensors if b"_exps" not in name]
    first, alignment = parts[0], parts[0].alignment
    fields, architecture = first.fields, first.fields[b"general.architecture"][12:]
    if _VOCABULARY[0] in fields and architecture.decode() not in GGUF_CONFIG_ARCHS:  # for those, transformers has a fast reader
        _, _, count = struct.unpack_from("<IIQ", fields[_VOCABULARY[0]])
        fields = {key: value for key, value in fields.items() if key not in _VOCABULARY}
        fields.setdefault(architecture + b".vocab_size", struct.pack("<II", _UINT32, count))

    with target.open("wb") as file:
        file.write(bytes(first.data[:8]) + struct.pack("<QQ", len(kept), len(fields)))
        file.writelines(struct.pack("<Q", len(key)) + key + value for key, value in fields.items())
        offset = 0
        for entry, data in kept:
            file.write(bytes(entry) + struct.pack("<Q", offset))
            offset += len(data) + -len(data) % alignment
        for _, data in kept:
            file.write(bytes(-file.tell() % alignment))
            file.write(data)
        file.write(bytes(-file.tell() % alignment))


def shared_name_maps() -> contextlib.AbstractContextManager[object]:
    """transformers builds the same table of tensor names anew for each module, which takes half a minute for 48 layers."""
    import gguf

    return mock.patch.object(gguf, "get_tensor_name_map", functools.cache(gguf.get_tensor_name_map))
