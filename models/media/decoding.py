"""Decodes callers' files, within limits. Anything wrong with one is a RequestError."""

from io import BytesIO

import numpy as np
import soundfile
import soxr
from PIL import Image, ImageOps, UnidentifiedImageError

from ...kernels.batch import Floats
from ..errors import RequestError

MAX_PIXELS = 2**26
MAX_RATE, MAX_CHANNELS = 384_000, 8
_IMAGE_FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP")


def decode_image(data: bytes) -> Image.Image:
    """As a viewer shows it: upright, on white, and the first frame of an animation."""
    too_large = RequestError(f"The image has more than {MAX_PIXELS:,} pixels.")
    try:
        file = Image.open(BytesIO(data), formats=_IMAGE_FORMATS)
        if file.width * file.height > MAX_PIXELS:
            raise too_large
        return _as_rgb(ImageOps.exif_transpose(file))
    except RequestError:
        raise
    except Image.DecompressionBombError as cause:
        raise too_large from cause
    except UnidentifiedImageError as cause:
        formats = ", ".join(_IMAGE_FORMATS)
        raise RequestError(
            f"The image is broken, or in none of these formats: {formats}."
        ) from cause
    except Exception as cause:  # Each of Pillow's decoders has errors of its own.
        raise RequestError(f"The image is broken: {str(cause).rstrip('.')}.") from cause


def _as_rgb(image: Image.Image) -> Image.Image:
    if image.mode.startswith("I"):  # Pillow would clip 16-bit greys, and not scale them.
        image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image.convert("RGB")


def decode_audio(data: bytes, rate: int, most_seconds: int) -> Floats:
    """One channel, at that rate."""
    try:
        with soundfile.SoundFile(BytesIO(data)) as file:
            own_rate = file.samplerate
            if own_rate > MAX_RATE or file.channels > MAX_CHANNELS:
                raise RequestError(
                    f"The audio has {file.channels} channels at {own_rate:,} Hz, and the most is "
                    f"{MAX_CHANNELS} at {MAX_RATE:,} Hz."
                )
            frames = file.read(most_seconds * own_rate + 1, "float32", always_2d=True)
    except soundfile.LibsndfileError as cause:
        raise RequestError(
            f"The audio is broken, or is not WAV, FLAC, MP3 or Ogg: {cause.error_string}"
        ) from cause
    if len(frames) > most_seconds * own_rate:
        raise RequestError(
            f"The audio is longer than the {most_seconds} seconds that this model hears at once. "
            "Send it as several parts."
        )
    if not (np.abs(frames) < 2**16).all():
        raise RequestError("The audio is broken: its samples are not finite, or far out of range.")
    mono: Floats = frames.mean(1)
    return mono if own_rate == rate else soxr.resample(mono, own_rate, rate)[: most_seconds * rate]
