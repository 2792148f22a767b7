"""Sees changes to the small tensors that the engine copies: routers, biases and norms.

A tensor's version does not count writes through `.data`, as PEFT's merging and some optimizers make, so this compares contents.
On the CPU it does so in every call. On a GPU a comparison waits for the device, so it is made only when there is cause:

- PyTorch has been asked for the tensor's memory in order to write. To learn of that, the storage is marked as copy-on-write.
  A write through any view clears the mark as it is queued, and since nothing shares the storage, nothing is copied or moved.
- A pass through the model begins. That finds what was written without PyTorch's knowledge, as by the replay of a CUDA graph.
"""

import contextlib
import ctypes
import itertools
import threading
import weakref
from collections.abc import Iterable
from typing import Any

import torch

_is_marked = torch._C._is_cow_tensor
storage_address = torch._C._data_address  # unlike data_ptr, it does not count as a write
_memcmp = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_void_p, ctypes.c_void_p, ctypes.c_size_t)(("memcmp", ctypes.CDLL(None)))


class Copies:
    """The contents of some tensors, as they were when a layer was loaded. `position` is the layer's place in a pass."""

    def __init__(self, tensors: Iterable[torch.Tensor], passes: "Passes", position: int) -> None:
        # Each tensor is dense, whatever its order of axes, and its elements are whole 16-bit words.
        self.views = [t.detach().as_strided([t.numel()], [1]).view(torch.int16) for t in tensors]
        self.kept = torch.cat(self.views)
        self.starts = list(itertools.accumulate((view.nbytes for view in self.views), initial=self.kept.data_ptr()))
        self.gpu = self.views[0].get_device()  # -1 for the CPU
        self.passes, self.position = passes, position
        self.differ = False
        self.compared_in = -1  # the number of a pass
        if self.gpu >= 0:
            with passes.lock:
                passes.layers[position] = weakref.ref(self)

    def stale(self) -> bool:
        """Tells whether any tensor has changed. It is called before each run of the layer."""
        if self.gpu < 0:
            return any(_memcmp(view.data_ptr(), kept, view.nbytes) for view, kept in zip(self.views, self.starts, strict=False))
        with self.passes.lock:
            layers = self.passes.due(self, 0)
            if layers and not torch.equal(*_joined(layers)):
                for copies in layers:
                    copies.differ = not torch.equal(*_joined([copies]))
        return self.differ

    def spoil_if_stale(self, capture: int, y: torch.Tensor, keep: list[object]) -> None:
        """Captures the comparison in a CUDA graph. A replay runs no Python and cannot load a layer again, so it fills y with NaN."""
        with self.passes.lock:
            layers = self.passes.due(self, capture)
        if layers:
            keep += layers
            y.masked_fill_(torch.ne(*_joined(layers)).any(), torch.nan)

    def mark(self) -> None:
        for view in itertools.filterfalse(_is_marked, self.views):
            with contextlib.suppress(RuntimeError):  # memory that another library or process owns is then compared in every call
                torch._lazy_clone(view)


class Passes:
    """Follows the layers of one model, so that one comparison serves them all.

    A pass begins when a layer runs that does not come after the one before, and when the capture of a CUDA graph begins or ends.
    """

    def __init__(self) -> None:
        self.lock = threading.Lock()
        self.layers: dict[int, weakref.ref[Copies]] = {}  # by position
        self.number = 0
        self.position = -1  # of the latest layer that ran
        self.capture = 0  # the id of the capture that the pass is in, or 0

    def __reduce__(self) -> tuple[Any, ...]:
        return Passes, ()

    def due(self, copies: Copies, capture: int) -> list[Copies]:
        """Notes that a layer runs. If it must be compared, this returns it with the later layers on its GPU."""
        if copies.position <= self.position or capture != self.capture:
            self.number, self.capture = self.number + 1, capture
        self.position, number = copies.position, self.number
        marked = all(map(_is_marked, copies.views))
        if marked and copies.compared_in == number:
            return []
        later = [reference() for position, reference in self.layers.items() if position > copies.position]
        layers = [copies, *(other for other in later if other and other.gpu == copies.gpu and not other.differ)]
        for other in layers:
            other.compared_in = number
            if not marked:  # what has written to one layer has probably written to the others
                other.mark()
        return layers


def _joined(layers: list[Copies]) -> tuple[torch.Tensor, torch.Tensor]:
    """Returns the present contents and the earlier ones.

    The second is not kept for the next pass: torch.compile's CUDA graphs refuse an operation that holds on to memory it allocated.
    """
    return torch.cat([view for copies in layers for view in copies.views]), torch.cat([copies.kept for copies in layers])
