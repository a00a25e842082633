"""Audio, for Qwen2-Audio."""

from typing import Any

import transformers
from pydantic import BaseModel, PositiveInt
from torch import Tensor, nn

from ...kernels.batch import Floats
from ..errors import RequestError
from .decoding import decode_audio
from .medium import Medium, make_item
from .prompt import Item


class _Fields(BaseModel, extra="allow", allow_inf_nan=False):
    """The defaults are Whisper's."""

    feature_size: PositiveInt = 80
    sampling_rate: PositiveInt = 16000
    hop_length: PositiveInt = 160
    chunk_length: PositiveInt = 30
    n_fft: PositiveInt = 400
    padding_value: float = 0.0
    dither: float = 0.0


class Audio(Medium):
    processor_key, processor_fields = "feature_extractor", _Fields

    def _open_processor(self, fields: dict[str, Any]) -> Any:
        return transformers.WhisperFeatureExtractor(**fields)

    def network(self) -> nn.ModuleDict:
        from transformers.models.qwen2_audio import modeling_qwen2_audio as modeling

        tower = modeling.Qwen2AudioEncoder(self.spec.config.audio_config)
        projector = modeling.Qwen2AudioMultiModalProjector(self.spec.config)
        return nn.ModuleDict({"audio_tower": tower, "multi_modal_projector": projector})

    def chat_template(self, tokenizers: str | None) -> str:
        """The processor's own replaces one that knows only text."""
        if tokenizers and "audio" in tokenizers.lower():
            return tokenizers
        return str(vars(transformers.Qwen2AudioProcessor)["default_chat_template"].fget(None))

    def _samples(self, data: bytes) -> Floats:
        return decode_audio(data, self._processor.sampling_rate, self._processor.chunk_length)

    def _positions(self, samples: Floats) -> int:
        """In the tower: one for two frames of the spectrogram, and two for a token."""
        return -(-len(samples) // (2 * int(self._processor.hop_length)))

    def inspect(self, data: bytes, most_tokens: int | None) -> Item:
        if not (tokens := self._positions(self._samples(data)) // 2):
            raise RequestError("The audio is empty, or too short to fill one token.")
        return make_item(data, tokens)

    def embed(self, network: nn.ModuleDict, item: Item) -> Tensor:
        tower: Any = network["audio_tower"]
        samples, rate = self._samples(item.data), self._processor.sampling_rate
        padded = self._processor(samples, sampling_rate=rate, return_tensors="pt").input_features

        def drop_padding(_: nn.Module, inputs: tuple[Any, ...]) -> tuple[Any, ...]:
            """It equals masking, and a short clip then costs only its own length."""
            return inputs[0][:, : self._positions(samples)], *inputs[1:]

        with tower.layers[0].register_forward_pre_hook(drop_padding):
            states = tower(padded).last_hidden_state[0]
        embeddings: Tensor = network["multi_modal_projector"](states)
        return embeddings
