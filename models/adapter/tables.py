"""Reads an adapter's tables, which are its embedding and its head.

Each is kept in the cheapest form that is exact:

- A saved table that equals the base's costs nothing.
- One that differs in few rows is kept as those rows, as are rows that were trained by index. Such
  rows are final: the table's own LoRA and DoRA are already applied to them.
- Any other is kept whole, under a digest by which adapters share it.

Both tables have one vocabulary size. On a tied base, what PEFT writes into the shared weight
reaches both of them, and what it trains as a copy reaches only one.

A base may have a third table, the embedding of its layers' own inputs. PEFT does not save that when
the vocabulary grows, so the new rows that an adapter lacks are the mean of the base's, as
`resize_token_embeddings` makes them.

The *virtual tokens* of prompt tuning are rows of the embedding alone, with ids far beyond any
vocabulary. So no caller can send one, no head can draw one, and the last tensor rank holds them.
"""

import hashlib
from bisect import bisect_left
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace

import torch
from torch import Tensor
from torch.nn.functional import pad

from ...kernels.weights import EVERY, Table, TableChange, Update, floats
from ..checkpoint.base import BaseCheckpoint, changed_rows
from ..errors import AdapterError
from ..sites import Module
from .config import AdapterConfig
from .gains import if_trained
from .keys import Field, Saved
from .lowrank import Piece, read_pair, runs_of_rows, select_outputs, with_magnitude_in_pieces

# A table with more than this share of its rows changed is cheaper to keep whole.
_ROWS_SHARE = 0.25
_EMBEDDING_FIELDS: tuple[Field, ...] = ("a", "b", "magnitude", "rows", "weight")
_FIRST_VIRTUAL_ID = 2**30


@dataclass(frozen=True)
class Tables:
    """What an adapter does to the embeddings and the head."""

    vocab_size: int
    embedding: TableChange
    head: TableChange
    layer_embedding: TableChange
    updates: dict[int, Update]
    """The LoRA pairs and the gains on the tables, by site."""
    mean_rows: int
    """How many rows of the layers' embedding were not saved, and are the mean of the base's."""


@dataclass
class _Side:
    """The tensors that an adapter saved for one table: an embedding or its head.

    PEFT applies a whole saved table first, then trained rows, then LoRA.
    """

    base: BaseCheckpoint
    module: Module
    saved: Saved
    whole: Tensor | None
    trained: dict[int, Tensor]
    """The rows of trainable_token_indices, by token id."""

    def pieces(self, vocab_size: int) -> Iterator[Piece]:
        """The table before LoRA, in runs of tokens: the saved or the base's, with trained rows.

        As a linear layer, the head has the tokens as its outputs, and an embedding as its inputs.
        """
        table = self.base.stored(self.module) if self.whole is None else self.whole
        ids = sorted(self.trained)
        for tokens in runs_of_rows(vocab_size, self.module.shape[1]):
            values = torch.zeros(tokens.stop - tokens.start, self.module.shape[1])
            held = floats(table, tokens)
            values[: len(held)] = held
            for token in ids[bisect_left(ids, tokens.start) : bisect_left(ids, tokens.stop)]:
                values[token - tokens.start] = self.trained[token]
            is_head = self.module.kind == "head"
            yield Piece(tokens, EVERY, values) if is_head else Piece(EVERY, tokens, values.T)

    def paired_tokens(self) -> int | None:
        """The vocabulary size that the shapes of the table's LoRA pair imply.

        The result is None if there is no pair, or if the pair has another hidden size.
        """
        a, b = self.saved.tensors.get("a"), self.saved.tensors.get("b")
        if a is None or b is None:
            return None
        outputs, inputs = len(b), a.shape[-1]
        tokens, hidden = (outputs, inputs) if self.module.kind == "head" else (inputs, outputs)
        return tokens if hidden == self.module.shape[1] else None


def virtual_ids(count: int) -> range:
    """The ids of an adapter's `count` virtual tokens."""
    return range(_FIRST_VIRTUAL_ID, _FIRST_VIRTUAL_ID + count)


def table_names(base: BaseCheckpoint) -> list[str]:
    """The names of the modules that `read_tables` reads."""
    site_map = base.site_map
    tables = (site_map.embedding, site_map.layer_embedding, site_map.head)
    return [table.name for table in tables if table]


def read_tables(
    modules: Mapping[str, Saved],
    virtual_embeddings: Tensor | None,
    config: AdapterConfig,
    base: BaseCheckpoint,
    has_head: bool,
) -> Tables:
    """Read an adapter's changes to the tables, from what it saved for them, by module name.

    A classifier or an embedder has no head over the vocabulary, so it needs no rows for one.
    """
    site_map = base.site_map
    embedding = _read_side(modules, site_map.embedding, config, base, [])
    head = _read_head(modules, embedding, config, base) if has_head else None
    per_layer = None
    if site_map.layer_embedding:
        per_layer = _read_side(modules, site_map.layer_embedding, config, base, [])
        per_layer.saved.allow_only(*_EMBEDDING_FIELDS)
    embedding.saved.allow_only(*_EMBEDDING_FIELDS)
    has_rows = any(side.trained for side in (embedding, head, per_layer) if side)
    if config.trainable_token_indices and not has_rows:
        raise AdapterError("It sets trainable_token_indices, but their rows are missing.")

    vocab_size = _vocab_size(*filter(None, (embedding, head)))
    embedding_change, embedding_update = _change(embedding, vocab_size, config)
    if virtual_embeddings is not None:
        # PEFT does not scale these, and the lookup scales every row.
        rows = virtual_embeddings.float() / base.spec.embedding_scale
        embedding_change = _with_virtual_rows(embedding_change, rows)
    pairs, head_change = [(embedding, embedding_update)], TableChange()
    if head:
        head_change, head_update = _change(head, vocab_size, config)
        pairs.append((head, head_update))
    layer_change, mean_rows = TableChange(), 0
    if per_layer:
        mean_rows = _add_mean_rows(per_layer, vocab_size)
        size = _layer_table_size(per_layer, vocab_size)
        layer_change, layer_update = _change(per_layer, size, config)
        pairs.append((per_layer, layer_update))
    updates = {
        side.module.sites[0].number: u for side, u in pairs if u.a is not None or u.gain is not None
    }
    return Tables(vocab_size, embedding_change, head_change, layer_change, updates, mean_rows)


def _with_virtual_rows(change: TableChange, rows: Tensor) -> TableChange:
    """An embedding's change, with the virtual tokens' rows after its own."""
    ids = torch.cat([change.row_ids, torch.tensor(virtual_ids(len(rows)), dtype=torch.int32)])
    own = change.rows.reshape(-1, rows.shape[1])
    return TableChange(change.whole, ids, torch.cat([own, rows]), torch.zeros(len(ids)))


def _read_head(
    modules: Mapping[str, Saved], embedding: _Side, config: AdapterConfig, base: BaseCheckpoint
) -> _Side:
    # A tied head's rows may be saved again, though the config lists them for the embedding only.
    shared = config.trained_tokens(embedding.saved.name) if base.tied else []
    head = _read_side(modules, base.site_map.head, config, base, shared)
    head.saved.allow_only(*_EMBEDDING_FIELDS, "b_bias", "output_gain", "input_gain")
    if base.tied:
        _tie(embedding, head, config)
    return head


def _add_mean_rows(side: _Side, vocab_size: int) -> int:
    """Give the base's mean row to each added token that has none, and return their number."""
    added = range(side.module.shape[0], vocab_size) if side.whole is None else ()
    lacking = [token for token in added if token not in side.trained]
    side.trained |= {token: side.base.mean_row(side.module) for token in lacking}
    return len(lacking)


def _layer_table_size(side: _Side, vocab_size: int) -> int:
    """The rows of the layers' embedding, which may be more than the vocabulary needs."""
    if side.whole is None and side.paired_tokens() == vocab_size:  # It shrank with the others.
        return vocab_size
    size = _vocab_size(side)
    if size < vocab_size:
        raise AdapterError(
            f"Its {side.saved.name} has {size} rows, and its vocabulary has {vocab_size} tokens. "
            "Resize the model with resize_token_embeddings before training, which resizes both."
        )
    return size


def _read_side(
    modules: Mapping[str, Saved],
    module: Module,
    config: AdapterConfig,
    base: BaseCheckpoint,
    tied_ids: list[int],
) -> _Side:
    """Read the tensors that were saved for one table.

    `tied_ids` gives the token ids of the trained rows if the config lists none for this table.
    """
    saved, hidden = modules.get(module.name) or Saved(module.name), module.shape[1]
    whole = saved.expect("weight", len(saved.tensors.get("weight", ())), hidden)
    if whole is None and config.saves_copy_of(saved.name):
        raise AdapterError(f"Its modules_to_save name {saved.name}, but its weight is missing.")
    trained = {}
    rows = saved.tensors.get("rows")
    if rows is not None:
        ids = config.trained_tokens(saved.name) or tied_ids
        if len(ids) != len(rows):
            raise AdapterError(
                f"{saved.keys['rows']} has {len(rows)} rows, but trainable_token_indices lists "
                f"{len(ids)} tokens for it."
            )
        saved.expect("rows", len(ids), hidden)
        trained = dict(zip(ids, rows.float(), strict=True))
    return _Side(base, module, saved, whole, trained)


def _tie(embedding: _Side, head: _Side, config: AdapterConfig) -> None:
    """On a tied base, apply to both tables what PEFT wrote into the weight that they share."""
    for source, other in ((embedding, head), (head, embedding)):
        copied = source.saved.copied_in or config.saves_copy_of(source.saved.name)
        if other.whole is None and "weight" in source.saved.tensors and not copied:
            other.whole = source.whole
    if not head.trained and not config.saves_copy_of(head.saved.name):
        head.trained = embedding.trained


def _vocab_size(*sides: _Side) -> int:
    """The adapter's vocabulary size. Raises AdapterError if its tensors disagree on the size."""
    sizes = {len(side.whole) for side in sides if side.whole is not None}
    if len(sizes) > 1:
        raise AdapterError(f"Its embedding and its head differ in size: {sorted(sizes)} rows.")
    original = sides[0].module.shape[0]
    # Trained rows alone can grow a table, if they leave no new row unknown.
    new_rows = [sum(token >= original for token in side.trained) for side in sides]
    size = sizes.pop() if sizes else original + max(new_rows)
    for side, count in zip(sides, new_rows, strict=True):
        for token in side.trained:
            if not 0 <= token < size:
                raise AdapterError(
                    f"Its trainable_token_indices name token {token}, outside the saved "
                    f"vocabulary. {_advice_on_resizing(*sides)}"
                )
        if side.whole is None and size > original + count:
            raise AdapterError(
                f"It grows the vocabulary size from {original} to {size}, but does not hold the "
                f"new rows of {side.module.name}. {_advice_on_resizing(*sides)}"
            )
        tokens = side.paired_tokens()
        if tokens not in (None, size):
            raise AdapterError(
                f"Its pair for {side.saved.name} has the shape of a vocabulary of {tokens} tokens, "
                f"and the table has {size}. It was made for another base, or its resized tables "
                f"were not saved. {_advice_on_resizing(*sides)}"
            )
    return size


def _advice_on_resizing(*sides: _Side) -> str:
    advice = "Save a resized model with save_pretrained(..., save_embedding_layers=True)."
    bare = [side for side in sides if "a" not in side.saved.tensors]
    if len(bare) == 1 and bare[0].whole is None and not bare[0].base.tied:
        return (
            f"{advice} Beside LoRA on one table, PEFT saves the other only from modules_to_save, "
            f"so train it with {bare[0].module.name} there."
        )
    return advice


def _change(side: _Side, vocab_size: int, config: AdapterConfig) -> tuple[TableChange, Update]:
    """Return a table's change, as single rows or whole, whichever is cheaper, and its LoRA."""
    saved, hidden, is_head = side.saved, side.module.shape[1], side.module.kind == "head"
    if is_head:
        borrowed = side.base.tied and config.ensure_weight_tying
        update = read_pair(saved, config, saved.name, vocab_size, hidden, any_rank=borrowed)
        update = replace(update, gain=if_trained(saved.expect("output_gain", vocab_size)))
    else:
        update = read_pair(saved, config, saved.name, hidden, vocab_size)
    update = with_magnitude_in_pieces(update, saved, side.pieces(vocab_size))

    whole, rows = None, dict(side.trained)
    if side.whole is not None:
        changed = changed_rows(side.whole, side.base.stored(side.module)).nonzero().flatten()
        if len(changed) > _ROWS_SHARE * vocab_size:
            whole = _table(side.whole)
        else:
            rows = dict(zip(changed.tolist(), side.whole[changed].float(), strict=True)) | rows
    change = _final_rows(rows, update, is_head) if rows else TableChange()
    if is_head and whole is None:
        update = _fit_outputs(update, side.module.shape[0])
    return replace(change, whole=whole), update


def _final_rows(rows: dict[int, Tensor], update: Update, is_head: bool) -> TableChange:
    """Build the `TableChange` that replaces these rows, with `update` already applied to them."""
    ids = torch.tensor(sorted(rows), dtype=torch.int32)
    values, bias = torch.stack([rows[token] for token in ids.tolist()]), torch.zeros(len(ids))
    applied = select_outputs(update, ids) if is_head else update
    if applied.a is not None and applied.b is not None:
        a, b = applied.a.float(), applied.b.float()
        values += applied.scale * (b @ a if is_head else (b @ a[:, ids]).T)
    if applied.gain is not None:
        values *= applied.gain[:, None] if is_head else applied.gain
    return TableChange(None, ids, values, bias if applied.bias is None else applied.bias)


def _fit_outputs(update: Update, outputs: int) -> Update:
    """Cut or pad a head's update to `outputs` rows, to match the base's head that it adds to."""

    def fit(values: Tensor | None) -> Tensor | None:
        if values is None:
            return None
        return pad(values, (0, 0) * (values.ndim - 1) + (0, outputs - len(values)))

    return replace(update, b=fit(update.b), gain=fit(update.gain), bias=fit(update.bias))


def _table(values: Tensor) -> Table:
    """Make a `Table` in the narrowest type that is exact, so that equal values get one digest."""
    for dtype in (torch.bfloat16, torch.float16, torch.float32):
        if values.dtype == dtype or all((v.to(dtype) == v).all() for v in values.split(1024)):
            break
    values = values.to(dtype).contiguous()
    digest = hashlib.sha256(f"{dtype} {len(values)}".encode())
    digest.update(values.view(torch.uint8).numpy().data)
    return Table(digest.hexdigest(), values)
