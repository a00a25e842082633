"""The device on which the Triton back end runs, implemented for Triton's interpreter.

The interpreter uses host memory. `cuda.py` subclasses `Device` for a GPU, and all other code is the
same on both.
"""

import threading
import warnings
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

import torch
from numpy.typing import NDArray
from torch import Tensor

from ..interface import Download
from .tuning import Architecture, Target, Tiles
from .winners import find_winners

Work = Callable[[], None]
"""A function that launches some kernels."""

COMPILER_OPTIONS = {"enable_fp_fusion": True}
"""Options for every kernel. From 3.10 on, Triton fuses a multiply and an add only if asked to."""


class Copy:
    """A handle on a copy to the device that runs concurrently with the kernels.

    In the interpreter, a copy is done at once.
    """

    def done(self) -> bool:
        return True

    def precede(self) -> None:
        """Make later kernels wait for the copy. The host waits at most until it is queued."""


class Device:
    """The interpreter's device, and the base class of a GPU's."""

    name = "interpreted"
    architecture: Architecture = "interpreter"
    place = torch.device("cpu")
    fast_dtype = torch.float16
    """The type that a dtype of `auto` selects. The interpreter multiplies bfloat16 wrongly."""
    capability = 0
    """An NVIDIA GPU's compute capability, such as 90. Any other device has 0, and runs no PTX."""
    processors = 132
    """The number of multiprocessors.

    The interpreter takes an H100's number, so that it launches the same grids as a GPU.
    """

    _interpreter = threading.Lock()  # The interpreter keeps a launch's state in globals.

    def __init__(self) -> None:
        from triton.runtime.interpreter import interpreter_builder as builder

        # The interpreter would spend a fifth of its time on checks whose results it ignores.
        builder.options = replace(builder.options, sanitize_overflow=False)

    def tiles(self, dtype: torch.dtype) -> Tiles:
        """The kernels' tiles for activations of this type, with any winners of a sweep."""
        if dtype.itemsize not in self._tiles:
            target = Target(self.architecture, self.processors, dtype.itemsize)
            self._tiles[dtype.itemsize] = Tiles(target, find_winners(self.name, dtype.itemsize))
        return self._tiles[dtype.itemsize]

    @cached_property
    def _tiles(self) -> dict[int, Tiles]:
        return {}

    def side_by_side(self, main: Work, side: Work) -> None:
        """Launch two independent works, which a GPU runs at once. Later launches follow both.

        `side` must allocate nothing: its memory could be reused by `main` while it still runs.
        """
        side()
        main()

    def launch_present(self, main: Work | None, side: Work | None) -> None:
        """Launch the works that are not None, side by side if both are there."""
        if main and side:
            self.side_by_side(main, side)
        elif work := main or side:
            work()

    def launch(
        self, kernel: Any, grid: tuple[int, ...], *arguments: object, **named: object
    ) -> None:
        with self._interpreter, warnings.catch_warnings():
            warnings.simplefilter("ignore", RuntimeWarning)  # NumPy warns about masked lanes.
            kernel[grid](*arguments, **named)

    def matmul(self, x: Tensor, weight: Tensor, out: Tensor) -> None:
        """out = x @ weight.T, added up in float32. On a GPU, cuBLAS computes it.

        x and weight have one type of 16 bits. `out` has that type or float32.
        """
        if out.dtype == x.dtype:
            torch.mm(x, weight.T, out=out)
        elif out.is_cpu:  # Only cuBLAS widens the product itself.
            torch.mm(x.float(), weight.float().T, out=out)
        else:
            torch.mm(x, weight.T, out_dtype=out.dtype, out=out)

    def free_bytes(self) -> int | None:
        """The device's free memory, or None where it has no memory of its own."""
        return None

    def staging(self, size: int) -> Tensor:
        """Allocate host memory from which the device can copy asynchronously. Thread-safe."""
        return torch.empty(size, dtype=torch.uint8)

    def upload(self, values: NDArray[Any], into: Tensor | None = None) -> Tensor:
        """Copy values to the device, in order with the kernels and without waiting for them."""
        host = torch.from_numpy(values)
        staged = self.staging(host.nbytes).view(host.dtype).view(host.shape).copy_(host)
        into = torch.empty_like(host, device=self.place) if into is None else into
        return into.copy_(staged, non_blocking=True)

    def download(self, values: Tensor) -> NDArray[Any]:
        """Copy values to the host, once the kernels so far have run."""
        return self.download_later(values).wait()

    def download_later(self, values: Tensor) -> Download:
        """Queue a copy to the host, behind the kernels so far. It does not wait for them."""
        return Download(values.clone())

    def copy_aside(self, pairs: Sequence[tuple[Tensor, Tensor]]) -> Copy:
        """Start a copy for each (target, source) pair, which runs concurrently with the kernels.

        Both are vectors of bytes, and the source is in ordinary host memory. The copy follows the
        kernels so far, and all earlier copies.
        """
        for target, source in pairs:
            target.copy_(source, non_blocking=True)
        return Copy()

    def warm_up(self, work: Work) -> None:
        """Compile what `work` launches, so that no request waits for that."""

    def capture(self, work: Work) -> Work:
        """Return a function that replays `work`. On a GPU, it replays a captured CUDA graph.

        `work` must launch the same kernels each time, and never wait for the device.
        """
        return work

    def close(self) -> None:
        """Release the device memory of all tensors that have been dropped."""
