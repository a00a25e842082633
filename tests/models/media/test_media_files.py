"""Files as people have them."""

import random
import struct
from contextlib import suppress
from io import BytesIO

import numpy as np
import pytest
from PIL import ExifTags, Image, ImageOps
from towers import picture, recorded, saved, tones

from lorafleet.models.errors import RequestError
from lorafleet.models.media.decoding import as_rgb, decode_audio, decode_image

PICTURE = picture(0)


def distance(data, expected):
    return np.abs(np.asarray(as_rgb(decode_image(data)), float) - expected.convert("RGB")).mean()


@pytest.mark.parametrize("orientation", range(10))
def test_a_photo_is_turned_upright(orientation):
    (exif := Image.Exif())[ExifTags.Base.Orientation] = orientation
    data = saved(PICTURE, "JPEG", exif=exif)
    assert distance(data, ImageOps.exif_transpose(Image.open(BytesIO(data)))) == 0


@pytest.mark.filterwarnings("ignore")
def test_odd_exif_data_does_not_refuse_a_picture():
    tags = (ExifTags.Base.Orientation, 3, 1, b"\6"), (ExifTags.Base.XResolution, 2, 3, b"72")
    exif = b"Exif\0\0II*\0\x08\0\0\0\2\0" + b"".join(struct.pack("<HHI4s", *tag) for tag in tags)
    assert decode_image(saved(PICTURE, "JPEG", exif=exif + bytes(4))).size == PICTURE.size[::-1]
    assert distance(saved(PICTURE, exif=b"Exif\0\0junk"), PICTURE) == 0


@pytest.mark.parametrize(
    ("mode", "form"),
    [
        *((mode, "PNG") for mode in ("P", "L", "LA", "1", "RGBA")),
        *[("L", "JPEG"), ("CMYK", "JPEG"), ("RGB", "WEBP"), ("P", "GIF"), ("RGB", "BMP")],
    ],
)
def test_every_usual_mode_and_format_gives_the_picture(mode, form):
    image = PICTURE.convert(mode)
    assert distance(saved(image, form, quality=98, subsampling=0, lossless=True), image) < 2


def test_sixteen_bit_greys_are_scaled():
    grey = PICTURE.convert("L")
    assert distance(saved(Image.fromarray(np.asarray(grey).astype(np.uint16) * 257)), grey) == 0


def test_what_is_transparent_is_white():
    clear = [saved(Image.new("RGBA", (9, 9))), saved(Image.new("P", (9, 9)), transparency=0)]
    assert [distance(data, Image.new("RGB", (9, 9), "white")) for data in clear] == [0, 0]


@pytest.mark.parametrize(
    ("form", "subtype", "rate"),
    [
        ("WAV", "PCM_16", 8000),
        ("WAV", "PCM_24", 48000),
        ("WAV", "FLOAT", 22050),
        ("FLAC", "PCM_16", 96000),
        ("MP3", "MPEG_LAYER_III", 44100),
        ("OGG", "VORBIS", 16000),
    ],
)
def test_stereo_at_any_rate_gives_the_same_sound(form, subtype, rate):
    sound, other = tones(0, rate=rate), tones(1, rate=rate) / 5
    data = recorded(np.stack([sound + other, sound - other], 1), rate, form, subtype=subtype)
    heard = decode_audio(data, 16000, 30)
    assert np.abs(heard[:8000] - tones(0)).mean() < 0.02
    assert len(heard) <= (8256 if form == "OGG" else 8000)  # Vorbis fills its last block.


def test_audio_is_read_to_its_end_when_an_encoder_could_not_write_its_length():
    sound = np.r_[np.random.default_rng(0).uniform(-0.8, 0.8, 22050), tones(0, 2.5, 44100) / 9]
    mp3 = recorded(sound, 44100, "MP3", bitrate_mode="VARIABLE", compression_level=0.3)
    headless = mp3[mp3.index(b"\xff\xfb", mp3.index(b"LAME") + 36) :]
    flac, wav = (bytearray(recorded(sound, 44100, form)) for form in ("FLAC", "WAV"))
    flac[22:42], wav[4:8], wav[40:44] = bytes(20), b"\xff" * 4, b"\xff" * 4
    seconds = [len(decode_audio(bytes(data), 16000, 30)) / 16000 for data in (headless, flac, wav)]
    assert seconds == pytest.approx([3, 3, 3], abs=0.1)


def test_a_clip_of_exactly_the_limit_is_read():
    assert len(decode_audio(recorded(tones(0, 2, 44100), 44100), 16000, 2)) == 32000


@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda: b"", "none of these formats"),
        (lambda: saved(PICTURE, "TIFF"), "none of these formats"),
        (lambda: saved(PICTURE)[:-200], "broken.*truncated"),
        (lambda: saved(PICTURE, "JPEG")[:-200], "broken.*truncated"),
        (lambda: saved(Image.new("1", (9000, 9000))), "more than 67,108,864 pixels"),
        (lambda: saved(Image.new("1", (14000, 14000))), "more than 67,108,864 pixels"),
    ],
)
def test_a_bad_image_is_refused_with_the_cause(make, cause):
    with pytest.raises(RequestError, match=cause):
        decode_image(make())


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda: saved(PICTURE), "is not WAV"),
        (lambda: recorded(tones(0), form="FLAC")[:-3000], "broken"),
        (lambda: recorded(np.zeros(8000 * 2 + 1), 8000), "longer than the 2 seconds"),
        (lambda: recorded(np.full(999, np.nan), subtype="FLOAT"), "not finite"),
        (lambda: recorded(np.zeros((9, 9))), "9 channels"),
        (lambda: recorded(np.zeros(9), 10**6), "1,000,000 Hz"),
        (lambda: recorded(np.zeros(9), 1), "at 1 Hz"),
        (lambda: recorded(tones(0), form="AIFF"), "is not WAV"),
        (lambda: b"", "is not WAV"),
    ],
)
def test_bad_audio_is_refused_with_the_cause(make, cause):
    with pytest.raises(RequestError, match=cause):
        decode_audio(make(), 16000, 2)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("form", ["PNG", "JPEG", "WEBP", "GIF", "WAV", "FLAC", "MP3"])
def test_a_damaged_file_is_decoded_or_refused(form):
    is_audio, rng = form in ("WAV", "FLAC", "MP3"), random.Random(0)
    whole = recorded(tones(0, 0.2), form=form) if is_audio else saved(PICTURE, form)
    for _ in range(60):
        data = bytearray(whole[: rng.choice([len(whole), rng.randrange(200, len(whole))])])
        data[rng.randrange(rng.choice([60, 200]))] = rng.randrange(256)
        with suppress(RequestError):
            if is_audio:
                assert np.isfinite(decode_audio(bytes(data), 16000, 2)).all()
            else:
                assert as_rgb(decode_image(bytes(data))).mode == "RGB"
