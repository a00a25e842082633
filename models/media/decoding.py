"""Decodes the image and audio files in requests, within limits. A bad file raises RequestError."""

from collections.abc import Iterator
from contextlib import suppress
from io import BytesIO
from itertools import chain

import av
import numpy as np
from PIL import ExifTags, Image, UnidentifiedImageError

from ...kernels.batch import Floats
from ..errors import RequestError
from ..limits import LIMITS
from .containers import is_cut_off

_IMAGE_FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP")
# Formats are whitelisted because FFmpeg also reads playlists, which name other files.
_AUDIO_OPTIONS = {"format_whitelist": "wav,flac,mp3,ogg", "protocol_whitelist": "none"}
_UPRIGHT = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}


def decode_image(data: bytes) -> Image.Image:
    """The image, turned upright by its EXIF tag. An animation gives its first frame."""
    too_large = f"The image has more than {LIMITS.media.image_pixels:,} pixels."
    try:
        image = Image.open(BytesIO(data), formats=_IMAGE_FORMATS)
        fits = image.width * image.height <= LIMITS.media.image_pixels
        if fits:
            image.load()
    except Image.DecompressionBombError as cause:
        raise RequestError(too_large) from cause
    except UnidentifiedImageError as cause:
        known = ", ".join(_IMAGE_FORMATS)
        raise RequestError(f"The image is broken, or in none of these formats: {known}.") from cause
    except Exception as cause:  # Each of Pillow's decoders has errors of its own.
        raise RequestError(f"The image is broken: {str(cause).rstrip('.')}.") from cause
    if not fits:
        raise RequestError(too_large)
    # Pillow's exif_transpose would fail on any odd tag, which viewers ignore.
    turn = None
    with suppress(Exception):
        turn = _UPRIGHT.get(image.getexif()[ExifTags.Base.Orientation])
    return image if turn is None else image.transpose(turn)


def as_rgb(image: Image.Image) -> Image.Image:
    """Convert the image to 8-bit RGB, with a white background behind transparent parts."""
    if image.mode.startswith("I"):  # Pillow would clip 16-bit greys, and not scale them.
        image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
    if not image.has_transparency_data:
        return image.convert("RGB")
    white, clear = Image.new("RGB", image.size, "white"), image.convert("RGBA")
    white.paste(clear, mask=clear)
    return white


def decode_audio(data: bytes, rate: int, most_seconds: int) -> Floats:
    """Decode a clip to mono samples at `rate`. A clip that is too long or cut off is refused."""
    pieces, room = [np.empty(0, np.float32)], most_seconds * rate
    try:
        for piece in _resampled(data, rate):
            if not (np.abs(piece) < 2**16).all():
                raise RequestError("The audio's samples are not finite, or far out of range.")
            pieces.append(piece.mean(0))
            room -= piece.shape[1]
            if room < 0:
                raise RequestError(
                    f"The audio is longer than the {most_seconds} seconds that this model hears "
                    "at once. Send it as several parts."
                )
    except RequestError:
        raise
    except (av.FFmpegError, ValueError, LookupError, OSError) as cause:
        message = "The audio is broken or cut off, or is not WAV, FLAC, MP3 or Ogg."
        raise RequestError(message) from cause
    return np.concatenate(pieces)


def _resampled(data: bytes, rate: int) -> Iterator[Floats]:
    """Yield the clip at `rate`, in pieces of [channels, samples]."""
    options, resampler = dict(_AUDIO_OPTIONS), av.AudioResampler("flt", rate=rate)
    with av.open(BytesIO(data), "r", container_options=options, metadata_errors="ignore") as file:
        samples = 0
        for frame in chain(file.decode(audio=0), [None]):
            if frame is not None:
                _check_format(frame.layout.nb_channels, frame.sample_rate)
                samples += frame.samples
            for piece in resampler.resample(frame):
                yield np.asarray(piece.to_ndarray(), np.float32).reshape(piece.samples, -1).T
        if is_cut_off(file.format.name, data, samples):
            raise RequestError(
                "The audio is cut off: the file stops before its end. Send the whole file, or "
                "encode this part again as a file of its own."
            )


def _check_format(channels: int, rate: int) -> None:
    most_channels = LIMITS.media.audio_channels
    lowest, highest = LIMITS.media.lowest_audio_hertz, LIMITS.media.highest_audio_hertz
    if channels > most_channels or not lowest <= rate <= highest:
        raise RequestError(
            f"The audio has {channels} channels at {rate:,} Hz. Up to {most_channels} are read, "
            f"at {lowest:,} to {highest:,} Hz."
        )
