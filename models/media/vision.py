"""Images, for Qwen2-VL and Qwen2.5-VL."""

from typing import Any

import transformers
from pydantic import BaseModel, Field, PositiveFloat, PositiveInt
from torch import Tensor, nn

from ..errors import RequestError
from .decoding import as_rgb, decode_image
from .medium import Medium, make_item
from .prompt import Item

_MAX_ASPECT = 200  # The processor's.


class _Fields(BaseModel, extra="allow", allow_inf_nan=False):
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
    do_rescale: bool | None = None
    do_normalize: bool | None = None


class Vision(Medium):
    processor_key, processor_fields = "image_processor", _Fields

    def _open_processor(self, fields: dict[str, Any]) -> Any:
        bounds = {k: v for k, v in (fields.get("size") or {}).items() if k.endswith("_pixels")}
        processor: Any = transformers.Qwen2VLImageProcessorPil(**bounds | fields)
        if not 0 < processor.size.shortest_edge <= processor.size.longest_edge:
            raise ValueError("min_pixels must be above 0, and at most max_pixels.")
        return processor

    def network(self) -> nn.ModuleDict:
        from transformers.models.qwen2_5_vl import modeling_qwen2_5_vl as newer
        from transformers.models.qwen2_vl import modeling_qwen2_vl as older

        towers = {
            "qwen2_vl": older.Qwen2VisionTransformerPretrainedModel,
            "qwen2_5_vl": newer.Qwen2_5_VisionTransformerPretrainedModel,
        }
        config = self.spec.config
        return nn.ModuleDict({"visual": towers[config.model_type](config.vision_config)})

    @property
    def _cell(self) -> int:
        """The side of a token, in pixels."""
        return int(self._processor.patch_size * self._processor.merge_size)

    def inspect(self, data: bytes, most_tokens: int | None) -> Item:
        from transformers.models.qwen2_vl.image_processing_pil_qwen2_vl import smart_resize

        (width, height), cell, areas = decode_image(data).size, self._cell, self._processor.size
        if max(width, height) > _MAX_ASPECT * min(width, height):
            raise RequestError(
                f"The image is {width} by {height} pixels, and one side may be at most "
                f"{_MAX_ASPECT} times the other."
            )
        most = most_tokens * cell**2 if most_tokens else areas.longest_edge
        sides = smart_resize(height, width, cell, min(areas.shortest_edge, most), most)
        rows, columns = (side // cell for side in sides)
        return make_item(data, rows * columns, (rows, columns))

    def embed(self, network: nn.ModuleDict, item: Item) -> Tensor:
        assert item.grid is not None
        tower: Any = network["visual"]
        height, width = (count * self._cell for count in item.grid)
        image = as_rgb(decode_image(item.data)).resize((width, height), self._processor.resample)
        inputs = self._processor([image], do_resize=False, return_tensors="pt").to(tower.device)
        embeddings: Tensor = tower(inputs.pixel_values, inputs.image_grid_thw).pooler_output
        return embeddings
