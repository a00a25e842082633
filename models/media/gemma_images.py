"""The image modalities of Gemma 3 and Gemma 4."""

import math
from collections.abc import Callable, Mapping, Sequence
from copy import deepcopy
from typing import Any

import transformers
from PIL import Image
from pydantic import PositiveInt
from torch import Tensor, nn

from ..errors import RequestError
from .decoding import decode_image
from .images import Images, PixelFields
from .placeholders import Item

_BUDGETS = (70, 140, 280, 560, 1120)
"""The values of max_soft_tokens that Gemma 4 was trained with."""


class _Gemma3Fields(PixelFields):
    """do_pan_and_scan is not among these: transformers' Gemma3Processor ignores the saved value."""

    size: PositiveInt | dict[str, int | None] | None = None


class Gemma3Images(Images):
    """Scales every image to SigLIP's one square, whose patches are pooled into a fixed grid."""

    processor_fields = _Gemma3Fields
    processor_classes = ("Gemma3ImageProcessor", "Gemma3ImageProcessorPil")
    scales_down = False

    def _open_processor(self, fields: dict[str, Any]) -> Any:
        return transformers.Gemma3ImageProcessorPil(**fields)

    def _effective_settings(self) -> Mapping[str, Any]:
        size = self._processor.size
        return {**super()._effective_settings(), "size": (size.height, size.width)}

    def _needed_settings(self) -> Mapping[str, Any]:
        return {"size": (self._cell, self._cell)}

    def network(self) -> nn.ModuleDict:
        from transformers.models.gemma3.modeling_gemma3 import Gemma3MultiModalProjector

        config = deepcopy(self.spec.config.vision_config)
        config.vision_use_head = False  # Gemma never reads that head's output.
        tower = transformers.SiglipVisionModel(config)
        projector = Gemma3MultiModalProjector(self.spec.config)
        return nn.ModuleDict({"vision_tower": tower, "multi_modal_projector": projector})

    @property
    def _cell(self) -> int:
        return int(self.spec.config.vision_config.image_size)

    def frame(self, prompt: str, pieces: Callable[[Sequence[int]], list[str]]) -> str:
        config = self.spec.config
        begin, image, end = pieces(
            [config.boi_token_id, self.spec.placeholder, config.eoi_token_id]
        )
        return prompt.replace(begin, f"\n\n{begin}{image}{end}\n\n") if begin else prompt

    def _measure(self, data: bytes, most_tokens: int | None) -> Item:
        tokens = self.spec.config.mm_tokens_per_image
        if most_tokens and most_tokens < tokens:
            raise RequestError(
                f"Every image takes {tokens} tokens in this model, and --max-image-tokens is "
                f"{most_tokens}."
            )
        decode_image(data)
        return self._item(data, tokens, (1, 1))

    def _run(self, network: nn.ModuleDict, inputs: Any, item: Item) -> Tensor:
        patches = network["vision_tower"](inputs.pixel_values).last_hidden_state
        embeddings: Tensor = network["multi_modal_projector"](patches)[0]
        return embeddings


class _Gemma4Fields(PixelFields):
    patch_size: PositiveInt | None = None
    pooling_kernel_size: PositiveInt | None = None
    max_soft_tokens: PositiveInt | None = None


class Gemma4Images(Images):
    """Scales an image, up or down, to the largest grid of its shape within a budget of tokens."""

    processor_fields = _Gemma4Fields
    processor_classes: tuple[str, ...] = ("Gemma4ImageProcessor", "Gemma4ImageProcessorPil")

    def _open_processor(self, fields: dict[str, Any]) -> Any:
        return transformers.Gemma4ImageProcessorPil(**fields)

    def _needed_settings(self) -> Mapping[str, Any]:
        tower = self.spec.config.vision_config
        return {"patch_size": tower.patch_size, "pooling_kernel_size": tower.pooling_kernel_size}

    def network(self) -> nn.ModuleDict:
        from transformers.models.gemma4 import modeling_gemma4 as modeling

        config = self.spec.config
        tower = modeling.Gemma4VisionModel(config.vision_config)
        projector = modeling.Gemma4MultimodalEmbedder(config.vision_config, config.text_config)
        return nn.ModuleDict({"vision_tower": tower, "embed_vision": projector})

    @property
    def _cell(self) -> int:
        return int(self._processor.patch_size * self._processor.pooling_kernel_size)

    def frame(self, prompt: str, pieces: Callable[[Sequence[int]], list[str]]) -> str:
        config = self.spec.config
        begin, image, end = pieces(
            [config.boi_token_id, self.spec.placeholder, config.eoi_token_id]
        )
        return prompt.replace(image, begin + image + end) if image else prompt

    def _measure(self, data: bytes, most_tokens: int | None) -> Item:
        from transformers.models.gemma4.image_processing_pil_gemma4 import (
            get_aspect_ratio_preserving_size,
        )

        (width, height), processor = decode_image(data).size, self._processor
        budget, cell, pool = processor.max_soft_tokens, self._cell, processor.pooling_kernel_size
        if most_tokens and most_tokens < budget:
            budget = max((size for size in _BUDGETS if size <= most_tokens), default=most_tokens)
        sides = height, width
        if not self._keeps_size(width, height) or width * height > budget * cell**2:
            scaled = height, width, processor.patch_size, budget * pool**2, pool
            try:
                sides = get_aspect_ratio_preserving_size(*scaled)
            except ValueError:  # With a budget of one token, rounding may leave no whole cell.
                sides = cell, cell
        grid = sides[0] // cell, sides[1] // cell
        self._require_served(grid)
        return self._item(data, math.prod(grid), grid)

    def _require_served(self, grid: tuple[int, int]) -> None:
        tower = self.spec.config.vision_config
        _require_positions(grid, tower.position_embedding_size // tower.pooling_kernel_size)

    def _run(self, network: nn.ModuleDict, inputs: Any, item: Item) -> Tensor:
        # Cutting off the processor's padding equals masking it, and is cheaper.
        patches = item.tokens * self._processor.pooling_kernel_size**2
        pixels, positions = inputs.pixel_values[:, :patches], inputs.image_position_ids[:, :patches]
        pooled = network["vision_tower"](pixels, positions).last_hidden_state
        embeddings: Tensor = network["embed_vision"](pooled)
        return embeddings


class Gemma4UnifiedImages(Gemma4Images):
    """The 12B's images: scaled as Gemma 4's, with one projection of each cell for a tower."""

    processor_classes = ("Gemma4UnifiedImageProcessor",)

    def network(self) -> nn.ModuleDict:
        from transformers.models.gemma4_unified import modeling_gemma4_unified as modeling

        config = self.spec.config
        embedder = modeling.Gemma4UnifiedVisionEmbedder(config.vision_config, config.text_config)
        return nn.ModuleDict({"embed_vision": embedder})

    def _layer_sizes(self) -> tuple[int, int]:
        return 0, 0  # It has no layers.

    def _require_served(self, grid: tuple[int, int]) -> None:
        config = self.spec.config
        _require_positions(grid, config.vision_config.mm_posemb_size)
        # Here an image's tokens see each other even beyond the window, which `attend` cannot do.
        window = config.text_config.sliding_window
        if self.spec.bidirectional_tokens and math.prod(grid) > window:
            raise RequestError(
                f"The image takes {math.prod(grid)} tokens, more than this model's sliding window. "
                f"Start the server with --max-image-tokens {window}."
            )

    def _inputs(self, image: Image.Image) -> Any:
        # Its own processor needs torchvision. That one's merged patches are Gemma 4's patches of a
        # whole cell.
        cells = {"patch_size": self._cell, "pooling_kernel_size": 1}
        return self._processor([image], do_resize=False, return_tensors="pt", **cells)

    def _run(self, network: nn.ModuleDict, inputs: Any, item: Item) -> Tensor:
        cells, positions = inputs.pixel_values[0], inputs.image_position_ids[0]
        output = network["embed_vision"](cells[: item.tokens], positions[: item.tokens])
        embeddings: Tensor = output.pooler_output
        return embeddings


def _require_positions(grid: tuple[int, int], longest: int) -> None:
    """Refuse a grid with a longer side than the tower's table of positions covers."""
    if max(grid) > longest:
        raise RequestError(
            f"The image is too narrow: it becomes {grid[1]} by {grid[0]} tokens, and this model "
            f"takes at most {longest} along a side."
        )
