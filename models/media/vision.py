"""The image modality, for Qwen2-VL and Qwen2.5-VL."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import transformers
from PIL import Image
from pydantic import BaseModel, Field, PositiveFloat, PositiveInt
from torch import Tensor, nn

from ..errors import RequestError
from ..limits import LIMITS
from .decoding import as_rgb, decode_image
from .modality import Misfit, Modality
from .placeholders import Item

_MAX_VALUE = 2**15
"""The bound on a normalized pixel, since the tower may compute in float16."""


class _Fields(BaseModel, allow_inf_nan=False):
    """The image processor's settings. One that is left out takes transformers' default."""

    patch_size: PositiveInt | None = None
    temporal_patch_size: PositiveInt | None = None
    merge_size: PositiveInt | None = None
    min_pixels: int | None = None
    max_pixels: int | None = None
    size: dict[str, int | None] | None = None
    resample: int | None = Field(None, ge=0, le=5)
    rescale_factor: float | None = None
    image_mean: float | tuple[float, float, float] | None = None
    image_std: PositiveFloat | tuple[PositiveFloat, PositiveFloat, PositiveFloat] | None = None
    do_resize: bool | None = None
    do_rescale: bool | None = None
    do_normalize: bool | None = None


class Vision(Modality):
    """Scales an image to a grid of tokens, and turns its patches into the decoder's embeddings."""

    processor_keys, processor_fields = ("image_processor",), _Fields
    processor_classes = (
        "Qwen2VLImageProcessor",
        "Qwen2VLImageProcessorPil",
        "Qwen2_5_VLImageProcessor",
    )

    def _open_processor(self, fields: dict[str, Any]) -> Any:
        bounds = {k: v for k, v in (fields.get("size") or {}).items() if k.endswith("_pixels")}
        processor: Any = transformers.Qwen2VLImageProcessorPil(**bounds | fields)
        if not 0 < (processor.size.shortest_edge or 0) <= (processor.size.longest_edge or 0):
            raise ValueError("min_pixels must be above 0, and at most max_pixels.")
        return processor

    def _effective_settings(self) -> Mapping[str, Any]:
        processor = self._processor
        settings = {name: getattr(processor, name, None) for name in _Fields.model_fields}
        areas = processor.size.shortest_edge, processor.size.longest_edge
        return settings | {"size": areas, "min_pixels": None, "max_pixels": None}

    def _require_fit(self) -> None:
        processor, tower = self._processor, self.spec.config.vision_config
        needed = {
            "patch_size": tower.patch_size,
            "temporal_patch_size": tower.temporal_patch_size,
            "merge_size": tower.spatial_merge_size,
        }
        for name, value in needed.items():
            saved = getattr(processor, name)
            if saved != value:
                raise Misfit(f"its {name} is {saved}, and the tower takes {value}")
        if processor.size.shortest_edge > LIMITS.media.image_pixels:
            raise Misfit(
                f"its min_pixels is above the {LIMITS.media.image_pixels:,} that an image may have"
            )
        for colour in ("black", "white"):
            with np.errstate(all="ignore"):
                inputs = self._inputs(Image.new("RGB", (self._cell, self._cell), colour))
            if not inputs.pixel_values.abs().max() < _MAX_VALUE:
                raise Misfit(
                    "its rescale_factor, image_mean and image_std put pixels far out of range"
                )

    def network(self) -> nn.ModuleDict:
        from transformers.models.qwen2_5_vl import modeling_qwen2_5_vl
        from transformers.models.qwen2_vl import modeling_qwen2_vl

        towers = {
            "qwen2_vl": modeling_qwen2_vl.Qwen2VisionTransformerPretrainedModel,
            "qwen2_5_vl": modeling_qwen2_5_vl.Qwen2_5_VisionTransformerPretrainedModel,
        }
        config = self.spec.config
        return nn.ModuleDict({"visual": towers[config.model_type](config.vision_config)})

    @property
    def _cell(self) -> int:
        """The side, in pixels, of the square of an image that becomes one token."""
        return int(self._processor.patch_size * self._processor.merge_size)

    def inspect(self, data: bytes, most_tokens: int | None) -> Item:
        from transformers.models.qwen2_vl.image_processing_pil_qwen2_vl import smart_resize

        width, height = decode_image(data).size
        cell, areas = self._cell, self._processor.size
        if max(width, height) > LIMITS.media.image_aspect_ratio * min(width, height):
            raise RequestError(
                f"The image is {width} by {height} pixels, and one side may be at most "
                f"{LIMITS.media.image_aspect_ratio} times the other."
            )
        least, most = areas.shortest_edge, areas.longest_edge
        # Without do_resize, an image keeps its size if both sides are multiples of `cell`.
        # transformers fails on any other image, and here such an image is scaled.
        if not (self._processor.do_resize or width % cell or height % cell):
            least = most = width * height
        if most_tokens:
            # The operator's bound replaces the base's, but never raises one that an adapter saved.
            most = min(most, most_tokens * cell**2) if self._base else most_tokens * cell**2
        sides = smart_resize(height, width, cell, min(least, most), most)
        rows, columns = (side // cell for side in sides)
        return self._item(data, rows * columns, (rows, columns))

    def _inputs(self, image: Image.Image) -> Any:
        return self._processor([image], do_resize=False, return_tensors="pt")

    def embed(self, network: nn.ModuleDict, item: Item) -> Tensor:
        assert item.grid is not None
        tower: Any = network["visual"]
        height, width = (count * self._cell for count in item.grid)
        image = as_rgb(decode_image(item.data)).resize((width, height), self._processor.resample)
        inputs = self._inputs(image).to(tower.device)
        embeddings: Tensor = tower(inputs.pixel_values, inputs.image_grid_thw).pooler_output
        return embeddings
