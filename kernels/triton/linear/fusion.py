"""A pass over a step's recorded ops, which joins each projection with the row-wise ops after it.

A joined projection need not write its own buffer: `Backend.project` says when that is allowed.
A norm that follows no projection takes in the sum before it, or the gate after it.
Ops in any other order, or on other buffers, stay as they are.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import takewhile
from typing import cast

from torch import Tensor

from ..device_batch import DeviceBatch, Op
from ..rowwise import Activate, Add, Gate, Normalize, Rotate, WritePages
from .epilogues import Epilogue, Gated, Heads, Normalized
from .projection import Projection

_LONGEST_EPILOGUE = 5  # Three norms, RoPE and the write.


@dataclass(frozen=True, eq=False)
class Project:
    """The op of `Backend.project`, with the ops that have been joined to it."""

    projection: Projection
    x: Tensor
    out: Tensor
    epilogue: Epilogue | None = None

    def __call__(self, batch: DeviceBatch) -> None:
        self.projection.run(self.x, self.out, batch, self.epilogue)


def fuse(ops: Sequence[Op]) -> list[Op]:
    """Return ops that do the same in fewer launches."""
    fused: list[Op] = []
    index = 0
    while index < len(ops):
        op, following = ops[index], ops[index + 1 : index + 1 + _LONGEST_EPILOGUE]
        index += 1
        if isinstance(op, Project) and (epilogue := _epilogue(op, following)):
            op, index = replace(op, epilogue=epilogue), index + len(epilogue.ops)
        elif following and (norm := _joined_norm(op, following[0])):
            op, index = norm, index + 1
        fused.append(op)
    return fused


def _joined_norm(first: Op, second: Op) -> Normalize | None:
    """A norm that also does the sum before it or the gate after it, if the ops are such a pair."""
    match first, second:
        case Add() as add, Normalize(add=None) as norm if _same(add.x, norm.x):
            return replace(norm, add=add.y, scale=add.scale)
        case Normalize() as norm, Gate() as gate if _same(gate.x, norm.out):
            if gate.gates.shape == gate.x.shape and not _overlap(gate.gates, norm.x, norm.out):
                return replace(norm, gate=gate)
    return None


def _epilogue(project: Project, following: Sequence[Op]) -> Epilogue | None:
    """The epilogue that stands for the first of the following ops, if there is one."""
    outputs = project.projection.outputs
    y = project.out[:, : sum(outputs)]
    norms = list(takewhile(lambda op: isinstance(op, Normalize), following))
    match following[len(norms) :]:
        case [Rotate() as rotate, *rest]:
            write = rest[0] if rest and isinstance(rest[0], WritePages) else None
            if heads := _heads(y, outputs, cast(list[Normalize], norms), rotate, write):
                return heads
    match following:
        case [Activate() as activate, *_]:
            if _same(activate.x, y) and outputs == [activate.out.shape[1]] * 2:
                return Gated(activate)
        case [Normalize() as normalize, *_]:
            takes_y = _same(normalize.x if normalize.add is None else normalize.add, y)
            if takes_y and outputs == [len(normalize.norm.weight)]:
                return Normalized(normalize)
    return None


def _heads(
    y: Tensor, outputs: list[int], norms: list[Normalize], rotate: Rotate, write: WritePages | None
) -> Heads | None:
    """The epilogue of attention's first projection, if the ops are one of the forms of `Heads`."""
    size, parts = rotate.head_size, y.split(outputs, 1)
    if size % 2 or any(count % size for count in outputs):
        return None
    if not _same(rotate.x, y[:, : sum(outputs[:2])]):
        return None
    if write is None:
        heads = parts if len(parts) == 1 else ()
    else:
        keys = write.attention.kv_heads * size
        heads = write.qkv.tensor_split([write.attention.query_width, -keys], 1)
        if write.attention.head_size != size or len(parts) < 2:
            return None
    if not heads or not all(map(_same, parts, heads)):
        return None

    expected = [(part, part) for part in heads]
    if len(parts) < len(heads):  # The values are a norm of the keys, which comes first.
        norms, expected[-1] = [*norms[1:], *norms[:1]], (heads[1], heads[2])
        if len(norms) != len(heads):
            return None
    if len(norms) > len(heads):
        return None
    for op, (x, out) in zip(norms, expected, strict=False):
        is_expected = op.add is None and _same(op.x, x) and _same(op.out, out)
        if not is_expected or (len(op.norm.weight), op.norm.epsilon) != (
            size,
            norms[0].norm.epsilon,
        ):
            return None
    return Heads(len(parts), norms, rotate, write)


def _overlap(one: Tensor, *others: Tensor) -> bool:
    """Whether a buffer may share memory with any of the others."""
    return any(one.untyped_storage() == other.untyped_storage() for other in others)


def _same(one: Tensor, other: Tensor) -> bool:
    """Whether two buffers are the same columns of the same memory."""

    def place(x: Tensor) -> tuple[object, ...]:
        return x.untyped_storage(), x.storage_offset(), x.shape[1], x.stride(), x.dtype

    return place(one) == place(other)
