"""Detects audio files that were cut off, which FFmpeg decodes without complaint.

An encoder that writes to a pipe cannot go back to fill in the length, and leaves zero or a huge
number there. Such a file counts as whole unless it stops inside a sample, a frame or a page.
"""

import re
from itertools import islice
from typing import Literal

# A length in a header at or above these is a placeholder: no clip that is short enough to be read
# comes near them.
_PLACEHOLDER_BYTES, _PLACEHOLDER_SAMPLES = 2**30, 2**25
_MOST_TRIES = 256  # How many tags, chunks or false frame headers may come before the sound.

_OGG_HEADER, _OGG_LAST_PAGE = 27, 0x04

_MPEG_SYNC = re.compile(rb"\xff(?=[\xe0-\xff])")
_MPEG_1, _LAYER_2, _LAYER_3 = 3, 2, 1  # As a frame's header spells them.
_MPEG_RATES = {3: (44100, 48000, 32000), 2: (22050, 24000, 16000), 0: (11025, 12000, 8000)}
_MPEG_1_KILOBITS = {
    _LAYER_2: (32, 48, 56, 64, 80, 96, 112, 128, 160, 192, 224, 256, 320, 384),
    _LAYER_3: (32, 40, 48, 56, 64, 80, 96, 112, 128, 160, 192, 224, 256, 320),
}
_MPEG_2_KILOBITS = (8, 16, 24, 32, 40, 48, 56, 64, 80, 96, 112, 128, 144, 160)


def is_cut_off(container: str, data: bytes, samples: int) -> bool:
    """Whether the audio file stops before its end.

    `container` is FFmpeg's name for the format, and `samples` is how many FFmpeg has decoded.
    """
    data = data[_after_tags(data) :]
    if container == "wav":
        return _wav_is_cut(data)
    if container == "flac":
        return _flac_is_cut(data, samples)
    if container == "ogg":
        return _ogg_is_cut(data)
    return _mp3_is_cut(data)


def _after_tags(data: bytes) -> int:
    """The offset after the ID3v2 tags, which may come before MP3 and FLAC."""
    at = 0
    for _ in range(_MOST_TRIES):
        header = data[at : at + 10]
        if len(header) < 10 or not header.startswith(b"ID3"):
            break
        size = sum(byte << shift for byte, shift in zip(header[6:], (21, 14, 7, 0), strict=True))
        footer = 10 if header[5] & 0x10 else 0
        at += len(header) + size + footer
    return at


def _wav_is_cut(data: bytes) -> bool:
    """Whether the data chunk is shorter than its header says, or stops inside a sample."""
    order: Literal["big", "little"] = "big" if data.startswith(b"RIFX") else "little"
    at, long_size, block = 12, None, 1
    for _ in range(_MOST_TRIES):
        name, size, at = data[at : at + 4], int.from_bytes(data[at + 4 : at + 8], order), at + 8
        if name == b"ds64":  # RF64 keeps the data's size here.
            long_size = int.from_bytes(data[at + 8 : at + 16], order)
        elif name == b"fmt ":
            block = int.from_bytes(data[at + 12 : at + 14], order)
        elif name == b"data":
            promised, held = long_size or size, len(data) - at
            if 0 < promised < _PLACEHOLDER_BYTES:
                return held < promised
            # Tags may follow the samples, but they take an even number of bytes.
            return block % 2 == 0 and held % 2 == 1
        at += size + size % 2
    return False


def _flac_is_cut(data: bytes, samples: int) -> bool:
    """Whether fewer samples were decoded than the FLAC header says.

    A cut inside a frame needs no check here, because the decoder fails on it.
    """
    promised, checksum = int.from_bytes(data[21:26]) % 2**36, data[26:42]
    if promised >= _PLACEHOLDER_SAMPLES and not any(checksum):
        return False
    return samples < promised


def _ogg_is_cut(data: bytes) -> bool:
    """Whether the last page is incomplete, or is not marked as the last. Ogg has no length."""
    page = data[data.rfind(b"OggS\0") :]
    if len(page) < _OGG_HEADER or not page[5] & _OGG_LAST_PAGE:
        return True
    body = _OGG_HEADER + page[_OGG_HEADER - 1]
    return len(page) < body + sum(page[_OGG_HEADER:body])


def _mp3_is_cut(data: bytes) -> bool:
    """Whether the file stops inside a frame, or before what its first frame promises."""
    start = _first_frame(data)
    if start is None:
        return False
    at, frames = start, 0
    while size := _frame_bytes(data, at):
        at, frames = at + size, frames + 1
    if at > len(data) or (len(data) - at < 4 and data.startswith(b"\xff", at)):
        return True
    promised_frames, promised_bytes = _mp3_summary(data[start : start + 64])
    # Encoders differ on whether the summary's own frame counts, and on whether tags do.
    if frames == promised_frames:
        return len(data) - start < promised_bytes
    return frames < promised_frames


def _first_frame(data: bytes) -> int | None:
    """The offset of the first MPEG frame that another frame follows. Junk may come before it."""
    for sync in islice(_MPEG_SYNC.finditer(data), _MOST_TRIES):
        size = _frame_bytes(data, sync.start())
        if size and _frame_bytes(data, sync.start() + size):
            return sync.start()
    return None


def _frame_bytes(data: bytes, at: int) -> int:
    """The length of the MPEG frame that starts at offset `at`, or zero if none does."""
    header = int.from_bytes(data[at : at + 4])
    version, layer = header >> 19 & 3, header >> 17 & 3
    bitrate, rate, padding = header >> 12 & 15, header >> 10 & 3, header >> 9 & 1
    known = version in _MPEG_RATES and layer in _MPEG_1_KILOBITS and 0 < bitrate < 15 and rate < 3
    if header >> 21 != 0x7FF or not known:
        return 0
    kilobits = (_MPEG_1_KILOBITS[layer] if version == _MPEG_1 else _MPEG_2_KILOBITS)[bitrate - 1]
    samples = 576 if layer == _LAYER_3 and version != _MPEG_1 else 1152
    return samples * kilobits * 125 // _MPEG_RATES[version][rate] + padding


def _mp3_summary(frame: bytes) -> tuple[int, int]:
    """The MP3 file's numbers of frames and bytes, from a Xing, Info or VBRI tag in its first frame.

    A number that the frame does not give is zero.
    """
    if frame[36:40] == b"VBRI":
        return int.from_bytes(frame[50:54]), int.from_bytes(frame[46:50])
    for at in (13, 21, 36):  # After the side information, whose length varies.
        flags = int.from_bytes(frame[at + 4 : at + 8])
        if frame[at : at + 4] in (b"Xing", b"Info") and flags & 1:
            frames, size = (int.from_bytes(frame[at + n : at + n + 4]) for n in (8, 12))
            if frames < _PLACEHOLDER_SAMPLES:
                return frames, size if flags & 2 else 0
    return 0, 0
