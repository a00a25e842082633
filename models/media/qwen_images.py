"""The image modality of Qwen2-VL, Qwen2.5-VL, Qwen3-VL and Qwen3.5, which share a processor."""

from collections.abc import Mapping
from importlib import import_module
from typing import Any

import torch
import transformers
from pydantic import PositiveInt
from torch import Tensor, nn

from ..errors import RequestError
from ..limits import LIMITS
from .decoding import decode_image
from .images import Images, PixelFields
from .modality import Misfit
from .placeholders import Item

TOWER_CLASSES = {
    "qwen2_vl": "Qwen2VisionTransformerPretrainedModel",
    "qwen2_5_vl": "Qwen2_5_VisionTransformerPretrainedModel",
    "qwen3_vl": "Qwen3VLVisionModel",
    "qwen3_vl_moe": "Qwen3VLMoeVisionModel",
    "qwen3_5": "Qwen3_5VisionModel",
    "qwen3_5_moe": "Qwen3_5MoeVisionModel",
}
"""The name of each family's tower in transformers."""


class _Fields(PixelFields):
    patch_size: PositiveInt | None = None
    temporal_patch_size: PositiveInt | None = None
    merge_size: PositiveInt | None = None
    min_pixels: int | None = None
    max_pixels: int | None = None
    size: dict[str, int | None] | None = None


class QwenImages(Images):
    """Scales an image to the nearest grid of tokens whose area is within the processor's bounds."""

    processor_fields = _Fields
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

    def _needed_settings(self) -> Mapping[str, Any]:
        tower = self.spec.config.vision_config
        return {
            "patch_size": tower.patch_size,
            "temporal_patch_size": tower.temporal_patch_size,
            "merge_size": tower.spatial_merge_size,
        }

    def _require_fit(self) -> None:
        super()._require_fit()
        if self._processor.size.shortest_edge > LIMITS.media.image_pixels:
            raise Misfit(
                f"its min_pixels is above the {LIMITS.media.image_pixels:,} that an image may have"
            )

    def network(self) -> nn.ModuleDict:
        config, family = self.spec.config, self.spec.config.model_type
        modeling = import_module(f"transformers.models.{family}.modeling_{family}")
        tower = getattr(modeling, TOWER_CLASSES[family])(config.vision_config)
        return nn.ModuleDict({"visual": tower})

    def _layer_sizes(self) -> tuple[int, int]:
        if self.spec.config.model_type != "qwen2_vl":
            return super()._layer_sizes()
        tower = self.spec.config.vision_config
        return tower.embed_dim, int(tower.embed_dim * tower.mlp_ratio)

    @property
    def _cell(self) -> int:
        return int(self._processor.patch_size * self._processor.merge_size)

    def _measure(self, data: bytes, most_tokens: int | None) -> Item:
        from transformers.models.qwen2_vl.image_processing_pil_qwen2_vl import smart_resize

        width, height = decode_image(data).size
        cell, areas = self._cell, self._processor.size
        if max(width, height) > LIMITS.media.image_aspect_ratio * min(width, height):
            raise RequestError(
                f"The image is {width} by {height} pixels, and one side may be at most "
                f"{LIMITS.media.image_aspect_ratio} times the other."
            )
        least, most = areas.shortest_edge, areas.longest_edge
        if self._keeps_size(width, height):
            least = most = width * height
        if most_tokens:
            # The operator's bound replaces the base's, but never raises one that an adapter saved.
            most = min(most, most_tokens * cell**2) if self._base else most_tokens * cell**2
        sides = smart_resize(height, width, cell, min(least, most), most)
        rows, columns = (side // cell for side in sides)
        return self._item(data, rows * columns, (rows, columns))

    def _run(self, network: nn.ModuleDict, inputs: Any, item: Item) -> Tensor:
        output = network["visual"](inputs.pixel_values, inputs.image_grid_thw)
        deep = output.get("deepstack_features", [])[: self.spec.deep_layers]
        return torch.cat([output.pooler_output, *deep], 1)
