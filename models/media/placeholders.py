"""A prompt's images and clips: the tokens that stand for them, and those tokens' positions."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

import numpy as np

from ...kernels.batch import Floats, Ints, Overlay
from ..errors import RequestError

if TYPE_CHECKING:
    from .modality import Modality


@dataclass(frozen=True)
class Item:
    """An image or a clip that has been checked and measured.

    The file stays encoded, so that a long queue takes little memory.
    """

    digest: str
    """The hash of the file and of its processor's settings."""
    data: bytes = field(repr=False, compare=False)
    modality: "Modality" = field(repr=False, compare=False)
    tokens: int
    """The number of placeholder tokens that the image or clip takes in the prompt."""
    grid: tuple[int, int] | None = None
    """An image's rows and columns of cells. Under M-RoPE, each cell is one token."""


@dataclass(frozen=True)
class Span:
    """The run of a prompt's tokens that stands for one item."""

    start: int
    item: Item
    embeddings: Floats | None = field(default=None, compare=False)
    """The tower's output, or None until the tower has run.

    It is [tokens, hidden], followed in each row by as much again for each of its `deep_layers`.
    """

    @property
    def end(self) -> int:
        return self.start + self.item.tokens


def expand(ids: Sequence[int], placeholder: int, items: Sequence[Item]) -> tuple[int, ...]:
    """Repeat each placeholder token in `ids` as many times as its image or clip has tokens."""
    found = ids.count(placeholder)
    if found != len(items):
        raise RequestError(
            f"The messages have {len(items)} media parts, but their prompt has {found} "
            "placeholders: the chat template leaves parts out, or a text holds that token.",
            "messages",
        )
    counts = np.ones(len(ids), int)
    counts[np.equal(ids, placeholder)] = [item.tokens for item in items]
    return tuple(np.repeat(ids, counts).tolist())


def locate(
    expanded: Sequence[int], placeholder: int, items: Sequence[Item], first: int = 0
) -> tuple[Span, ...]:
    """Find each item's span in a prompt that `expand` has made, and that starts at `first`."""
    spans, end = [], 0
    for item in items:
        start = expanded.index(placeholder, end)
        spans.append(Span(first + start, item))
        end = start + item.tokens
    return tuple(spans)


def uncut_span(spans: Sequence[Span], position: int) -> Span | None:
    """The image that forbids a chunk or a reused prefix to end at `position`, if there is one.

    An image whose tokens see each other both ways must be computed in one step.
    """
    for span in spans:
        if span.start < position < span.end and span.item.modality.spec.bidirectional_tokens:
            return span
    return None


def overlay(spans: Sequence[Span], start: int, end: int, mrope: bool = True) -> Overlay | None:
    """Build the `Overlay` for a sequence's tokens from `start` to `end`.

    The result is None if no image or clip changes those tokens. Without `mrope`, an image's tokens
    take the positions that text would.
    """
    earlier = [span for span in spans if span.start < end]
    if not earlier:
        return None
    embeddings = []
    for span in earlier:
        assert span.embeddings is not None
        if start < span.end:
            rows = span.embeddings[max(start - span.start, 0) : end - span.start]
            embeddings.append((max(span.start - start, 0), rows))
    if mrope and spans[0].item.modality.spec.rotary_axes:
        return Overlay(tuple(embeddings), _axes(earlier, start, end))
    return Overlay(tuple(embeddings), None) if embeddings else None


def _axes(images: Sequence[Span], start: int, end: int) -> Ints:
    """The M-RoPE positions of the tokens from `start` to `end`, [tokens, 3].

    The tokens of an image at position p take (p, p + row, p + column). The text after the image
    resumes at p + max(rows, columns).
    """
    index = np.arange(start, end)
    axes, skipped = np.repeat(index[:, None], 3, 1), 0
    for image in images:
        assert image.item.grid is not None
        if start < image.end:
            inside = (image.start <= index) & (index < image.end)
            row, column = np.divmod(index[inside] - image.start, image.item.grid[1])
            axes[inside] = image.start - skipped + np.stack([np.zeros_like(row), row, column], 1)
        saved = image.item.tokens - max(image.item.grid)
        axes[max(image.end - start, 0) :] -= saved
        skipped += saved
    return axes.astype(np.int32)
