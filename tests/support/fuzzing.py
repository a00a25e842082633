"""Strategies that spoil sound files."""

from typing import NamedTuple

from hypothesis import strategies as st

_WORDS = ["", "(", ".*", "a" * 5000, "\0", "\ud800", "lm_head", "embed_tokens", "q_proj", "</s>"]
_NUMBERS = [-1, 0, 1, 2, 319, 320, 2**31, 2**63, 10**400, 1e308, 1e-320]
_texts = st.sampled_from(_WORDS) | st.text(max_size=5)
json_values = st.recursive(
    st.none() | st.booleans() | st.sampled_from(_NUMBERS) | st.integers() | st.floats() | _texts,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(_texts, inner, max_size=3),
    max_leaves=5,
)


@st.composite
def paths_in(draw, value):
    """The keys and indexes that lead to some part of a JSON value."""
    path = []
    while isinstance(value, dict | list) and value and (not path or draw(st.booleans())):
        keys = sorted(value) if isinstance(value, dict) else range(len(value))
        path.append(draw(st.sampled_from(keys)))
        value = value[path[-1]]
    return path


def replaced_at(value, path, new):
    if not path:
        return new
    copy = value.copy()
    copy[path[0]] = replaced_at(value[path[0]], path[1:], new)
    return copy


class Damage(NamedTuple):
    splices: list
    """Each is a position, how many bytes go there, and what comes; None keeps the length."""

    def to(self, sound):
        data = bytearray(sound)
        for position, length, new in self.splices:
            start = position % (len(data) + 1)
            data[start : start + (len(new) if length is None else length)] = new
        return bytes(data)


_EDGES = [b"\0" * 4, b"\xff" * 2, b"\xff" * 4, b"\xff" * 8, b"\xff\xff\xff\x7f", b"-1", b"9" * 11]
_splices = st.tuples(
    st.integers(-400, 1200) | st.integers(0, 2**20),  # Headers lie near either end.
    st.sampled_from([None, None, None, 0, 1, 512, 2**30]),
    st.binary(max_size=4) | st.sampled_from(_EDGES),
)
damages = st.builds(Damage, st.lists(_splices, min_size=1, max_size=3))
