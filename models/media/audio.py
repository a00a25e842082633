"""The audio modality, for Qwen2-Audio."""

import math
from collections.abc import Mapping
from typing import Any, Literal

import numpy as np
import transformers
from jinja2 import TemplateError
from pydantic import BaseModel, Field, PositiveInt
from torch import Tensor, nn

from ...kernels.batch import Floats
from ..errors import RequestError
from ..limits import LIMITS
from ..text.template_process import outline
from .decoding import decode_audio
from .modality import Misfit, Modality
from .placeholders import Item


class _Fields(BaseModel, allow_inf_nan=False):
    """The feature extractor's settings, with Whisper's defaults.

    The bounds limit the memory that a saved processor can ask for.
    """

    feature_size: int = Field(80, gt=0, le=512)
    sampling_rate: int = Field(16000, ge=LIMITS.media.lowest_audio_hertz, le=96_000)
    hop_length: PositiveInt = 160
    chunk_length: int = Field(30, gt=0, le=120)
    n_fft: int = Field(400, gt=1, le=4096)
    padding_side: Literal["left", "right"] = "right"
    padding_value: float = 0.0
    dither: float = 0.0


class Audio(Modality):
    """Turns a clip into a Whisper spectrogram, and that into the decoder's embeddings."""

    processor_keys, processor_fields = ("feature_extractor", "audio_processor"), _Fields
    processor_classes = ("WhisperFeatureExtractor",)

    def _open_processor(self, fields: dict[str, Any]) -> Any:
        return transformers.WhisperFeatureExtractor(**fields)

    def _effective_settings(self) -> Mapping[str, Any]:
        return {name: getattr(self._processor, name) for name in _Fields.model_fields}

    def _require_fit(self) -> None:
        processor, tower = self._processor, self.spec.config.audio_config
        bins = processor.feature_size
        if bins != tower.num_mel_bins:
            raise Misfit(f"its feature_size is {bins}, and the tower takes {tower.num_mel_bins}")
        # With an odd n_fft, one window fewer fits in the chunk.
        frames = (processor.n_samples - processor.n_fft % 2) // processor.hop_length
        if frames != 2 * tower.max_source_positions:
            raise Misfit(
                f"its chunk_length, sampling_rate, hop_length and n_fft give {frames} frames, and "
                f"the tower takes {2 * tower.max_source_positions}"
            )
        if not self._features(np.zeros(1, np.float32)).isfinite().all():
            raise Misfit("its padding_value or dither is far out of range")

    def network(self) -> nn.ModuleDict:
        from transformers.models.qwen2_audio import modeling_qwen2_audio as modeling

        tower = modeling.Qwen2AudioEncoder(self.spec.config.audio_config)
        projector = modeling.Qwen2AudioMultiModalProjector(self.spec.config)
        return nn.ModuleDict({"audio_tower": tower, "multi_modal_projector": projector})

    def chat_template(self, from_tokenizer: str | None) -> str:
        """The tokenizer's chat template if it handles audio, or else the processor's default."""
        if from_tokenizer and _knows_audio(from_tokenizer):
            return from_tokenizer
        return str(vars(transformers.Qwen2AudioProcessor)["default_chat_template"].fget(None))

    def _samples(self, data: bytes) -> Floats:
        return decode_audio(data, self._processor.sampling_rate, self._processor.chunk_length)

    def _positions(self, samples: Floats) -> int:
        """The number of positions that the clip takes in the tower.

        A position covers two spectrogram frames, and a token covers two positions.
        """
        processor = self._processor
        hop, frames = int(processor.hop_length), int(processor.nb_max_frames)
        if processor.padding_side == "left":
            frames -= math.ceil((processor.n_samples - len(samples)) / hop)
        else:
            frames = min(frames, math.ceil(len(samples) / hop))
        return math.ceil(max(frames, 0) / 2)

    def _features(self, samples: Floats) -> Tensor:
        """The spectrogram of the clip, padded to the processor's `chunk_length`."""
        rate = self._processor.sampling_rate
        padded: Tensor = self._processor(
            samples, sampling_rate=rate, return_tensors="pt"
        ).input_features
        return padded

    def _measure(self, data: bytes, most_tokens: int | None) -> Item:
        tokens = self._positions(self._samples(data)) // 2
        if not tokens:
            raise RequestError("The audio is empty, or too short to fill one token.")
        return self._item(data, tokens)

    def embed(self, network: nn.ModuleDict, item: Item) -> Tensor:
        tower: Any = network["audio_tower"]
        samples = self._samples(item.data)

        def drop_padding(_: nn.Module, inputs: tuple[Any, ...]) -> tuple[Any, ...]:
            """Cut off the padding. That equals masking it, and makes a short clip cheaper."""
            return inputs[0][:, : self._positions(samples)], *inputs[1:]

        with tower.layers[0].register_forward_pre_hook(drop_padding):
            states = tower(self._features(samples)).last_hidden_state[0]
        embeddings: Tensor = network["multi_modal_projector"](states)
        return embeddings


def _knows_audio(template: str) -> bool:
    """Whether the base's template looks for audio parts, or writes their placeholder."""
    try:
        found = outline(template)
    except TemplateError:
        return True  # Keep the invalid template, so that its error is reported later.
    names = (*found.variables, *found.keys, *found.values)
    return "<|AUDIO|>" in found.literals or any("audio" in name for name in names)
