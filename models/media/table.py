"""The table of all modalities. A base that takes only text never imports it, nor its libraries."""

from collections.abc import Mapping

from .audio import Audio
from .gemma_images import Gemma3Images, Gemma4Images, Gemma4UnifiedImages
from .modality import Modality
from .qwen_images import TOWER_CLASSES, QwenImages

MODALITIES: Mapping[str, type[Modality]] = {
    **dict.fromkeys(TOWER_CLASSES, QwenImages),
    "qwen2_audio": Audio,
    "gemma3": Gemma3Images,
    "gemma4": Gemma4Images,
    "gemma4_unified": Gemma4UnifiedImages,
}
"""The modality of each family that has a tower, by its `model_type`."""
