"""What all image modalities share: an image is scaled with Pillow, and then cut up by a processor.

Each processor is transformers' own, in the form that needs no torchvision.
"""

import math
from abc import abstractmethod
from collections.abc import Mapping
from typing import Any

import numpy as np
from PIL import Image
from pydantic import BaseModel, Field, PositiveFloat
from torch import Tensor, nn

from .decoding import as_rgb, decode_image
from .modality import Misfit, Modality
from .placeholders import Item

_MAX_VALUE = 2**15
"""The bound on a normalized pixel, since the tower may compute in float16."""
_PIXEL_VALUES = 12  # A pixel's three colours, in the copies that the processor and the tower make.


class PixelFields(BaseModel, allow_inf_nan=False):
    """The settings of every image processor. One that is left out takes transformers' default."""

    resample: int | None = Field(None, ge=0, le=5)
    rescale_factor: float | None = None
    image_mean: float | tuple[float, float, float] | None = None
    image_std: PositiveFloat | tuple[PositiveFloat, PositiveFloat, PositiveFloat] | None = None
    do_resize: bool | None = None
    do_rescale: bool | None = None
    do_normalize: bool | None = None


class Images(Modality):
    """Scales an image to the size that was measured, and runs its pixels through a tower."""

    processor_keys = ("image_processor",)
    scales_down = True

    @property
    @abstractmethod
    def _cell(self) -> int:
        """The side, in pixels, of the square that is one entry of an `Item.grid`."""

    @abstractmethod
    def _needed_settings(self) -> Mapping[str, Any]:
        """The processor's settings that the tower leaves no choice in."""

    @abstractmethod
    def _run(self, network: nn.ModuleDict, inputs: Any, item: Item) -> Tensor:
        """Run the processor's output through `network`, and return what `embed` does."""

    def _layer_sizes(self) -> tuple[int, int]:
        """The hidden size and the MLP's inner size of the tower's layers."""
        tower = self.spec.config.vision_config
        return tower.hidden_size, tower.intermediate_size

    def activation_bytes(self, item: Item) -> int:
        """Estimate the pixels, one layer's activations, and the output with a copy of it.

        This counts float32, which RoPE and the positions use in a 16-bit tower too.
        """
        assert item.grid is not None
        pixels = math.prod(item.grid) * self._cell**2
        patches: int = pixels // self.spec.config.vision_config.patch_size**2
        hidden, inner = self._layer_sizes()
        values = _PIXEL_VALUES * pixels + patches * (6 * hidden + 2 * inner)
        return 4 * values + 2 * super().activation_bytes(item)

    def _effective_settings(self) -> Mapping[str, Any]:
        return {name: getattr(self._processor, name) for name in self.processor_fields.model_fields}

    def _require_fit(self) -> None:
        settings = self._effective_settings()
        for name, value in self._needed_settings().items():
            if settings[name] != value:
                raise Misfit(f"its {name} is {settings[name]}, and the tower takes {value}")
        for colour in ("black", "white"):
            with np.errstate(all="ignore"):
                inputs = self._inputs(Image.new("RGB", (self._cell, self._cell), colour))
            if not inputs.pixel_values.abs().max() < _MAX_VALUE:
                raise Misfit(
                    "its rescale_factor, image_mean and image_std put pixels far out of range"
                )

    def _keeps_size(self, width: int, height: int) -> bool:
        """Whether an image is left as it is: without do_resize, if it is made of whole cells.

        transformers fails on any other image, and here such an image is scaled.
        """
        return not (self._processor.do_resize or width % self._cell or height % self._cell)

    def _inputs(self, image: Image.Image) -> Any:
        return self._processor([image], do_resize=False, return_tensors="pt")

    def embed(self, network: nn.ModuleDict, item: Item) -> Tensor:
        assert item.grid is not None
        height, width = (count * self._cell for count in item.grid)
        image = as_rgb(decode_image(item.data)).resize((width, height), self._processor.resample)
        inputs = self._inputs(image).to(next(network.parameters()).device)
        return self._run(network, inputs, item)
