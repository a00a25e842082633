"""A file that was cut off is refused, and one that an encoder wrote to a pipe is not."""

import re
import struct
from contextlib import suppress
from io import BytesIO
from types import SimpleNamespace

import av
import numpy as np
import pytest
from towers import picture, recorded, saved, tones

from lorafleet.models.errors import RequestError
from lorafleet.models.media.decoding import as_rgb, decode_audio, decode_image

SOUND = tones(0, 0.8)
ID3_V2 = b"ID3\4\0\0\0\0\2\0" + b"\xff\xfb\x90\0".ljust(256, b"\0")
ID3_V1 = b"TAG".ljust(127) + b"\xff"


def by_ffmpeg(form, codec, rate=16000, pipe=False, **options):
    file = BytesIO()
    target = SimpleNamespace(write=file.write) if pipe else file
    with av.open(target, "w", format=form, options=options) as container:
        stream = container.add_stream(codec, rate=rate, layout="mono")
        frame = av.AudioFrame.from_ndarray(SOUND[None], format="dbl", layout="mono")
        frame.sample_rate, frame.pts = 16000, 0
        container.mux([*stream.encode(frame), *stream.encode(None)])
    return file.getvalue()


def seconds(data):
    return len(decode_audio(data, 16000, 30)) / 16000


def packet_starts(data):
    with av.open(BytesIO(data)) as file:
        return {packet.pos for packet in file.demux() if packet.pos}


def with_vbri(mp3):
    """Fraunhofer's summary in place of LAME's."""
    at = re.search(b"Xing|Info", mp3).start()
    frames, size = struct.unpack_from(">II", mp3, at + 8)
    return mp3[:4] + bytes(32) + struct.pack(">4s6xII", b"VBRI", size, frames) + mp3[54:]


FILES = {
    "wav": lambda: recorded(SOUND),
    "wav, 24-bit extensible": lambda: recorded(SOUND, form="WAVEX", subtype="PCM_24"),
    "wav, big-endian": lambda: recorded(SOUND, endian="BIG"),
    "wav, adpcm": lambda: recorded(SOUND, subtype="IMA_ADPCM"),
    "wav, by ffmpeg": lambda: by_ffmpeg("wav", "pcm_s16le"),
    "rf64": lambda: recorded(SOUND, form="RF64"),
    "flac": lambda: recorded(SOUND, form="FLAC"),
    "flac, tagged": lambda: ID3_V2 + by_ffmpeg("flac", "flac"),
    "mp3": lambda: recorded(SOUND, form="MP3"),
    "mp3, tagged": lambda: ID3_V2 + by_ffmpeg("mp3", "libmp3lame", 44100),
    "mp3, 8 kHz": lambda: by_ffmpeg("mp3", "libmp3lame", 8000),
    "mp3, vbri": lambda: with_vbri(recorded(SOUND, form="MP3")),
    "vorbis": lambda: recorded(SOUND, form="OGG"),
    "opus": lambda: by_ffmpeg("ogg", "libopus", pipe=True, page_duration="100000"),
}


@pytest.mark.parametrize("form", FILES)
def test_audio_that_is_cut_anywhere_is_refused_even_between_frames(form):
    whole = FILES[form]()
    assert seconds(whole) == pytest.approx(0.8, abs=0.15)  # Some encoders pad.
    anywhere = {len(whole) - 1, *range(0, len(whole), len(whole) // 9)}
    for end in anywhere | packet_starts(whole):
        with pytest.raises(RequestError, match="cut off"):
            seconds(whole[:end])


@pytest.mark.parametrize(
    ("form", "codec"), [("wav", "pcm_s16le"), ("flac", "flac"), ("mp3", "libmp3lame")]
)
def test_audio_from_a_pipe_is_whole_unless_it_stops_inside_a_frame(form, codec):
    whole = by_ffmpeg(form, codec, pipe=True)
    assert seconds(whole) == pytest.approx(0.8, abs=0.12)
    with pytest.raises(RequestError, match="cut off"):
        seconds(whole[:-51])


@pytest.mark.parametrize("size", [0, 0x7FFF0000, 0x7FFFF000, 0x7FFFFFFF, 0x80000000, 0xFFFFFFFF])
def test_a_wav_with_a_placeholder_for_its_length_is_read_to_its_end(size):
    wav = bytearray(recorded(SOUND))
    wav[4:8], wav[40:44] = struct.pack("<I", min(size + 36, 2**32 - 1)), struct.pack("<I", size)
    assert seconds(bytes(wav)) == 0.8


def test_a_flac_that_took_over_a_placeholder_is_read_to_its_end():
    flac = bytearray(recorded(SOUND, form="FLAC"))
    flac[22:42] = struct.pack(">I16x", 0x7FFFF000 // 2)
    assert seconds(bytes(flac)) == 0.8


@pytest.mark.parametrize("form", ["wav", "mp3", "mp3, tagged", "vorbis"])
def test_a_tag_after_the_sound_is_no_cut(form):
    assert seconds(FILES[form]() + ID3_V1) == pytest.approx(0.8, abs=0.12)


@pytest.mark.parametrize(
    ("form", "options"),
    [
        *((form, {}) for form in ("PNG", "JPEG", "WEBP", "GIF", "BMP")),
        ("JPEG", {"progressive": True}),
        ("WEBP", {"lossless": True}),
    ],
)
def test_an_image_that_is_cut_off_is_refused_unless_it_has_every_pixel(form, options):
    whole = saved(picture(0, 30, 20), form, **options)
    pixels, accepted = np.asarray(as_rgb(decode_image(whole))), []
    for end in {*range(0, len(whole), 13), *range(len(whole) - 40, len(whole))}:
        with suppress(RequestError):
            accepted.append(np.asarray(as_rgb(decode_image(whole[:end]))))
    assert all(np.array_equal(decoded, pixels) for decoded in accepted)
