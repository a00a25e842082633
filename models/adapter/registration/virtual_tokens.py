"""The check at registration that an adapter's virtual tokens suit this server."""

import torch

from ....kernels.weights import AdapterWeights, DType
from ...errors import AdapterError
from ...spec import DecoderSpec


def refuse_unfit_virtual_tokens(
    count: int, weights: AdapterWeights, spec: DecoderSpec, dtype: DType, context: int | None
) -> None:
    """Refuse `count` virtual tokens if they fill the context, or are infinite in float16.

    `context` is the server's limit on a sequence's length, if that is known.
    """
    if not count:
        return
    context = context or spec.max_length
    if count + 2 > context:  # The shortest prompt, and one token of an answer.
        raise AdapterError(
            f"Its {count} virtual tokens leave no room for a request in the context of {context} "
            "tokens."
        )
    peak = weights.embedding.rows[-count:].abs().max().item() * spec.embedding_scale
    if dtype == "float16" and peak > (most := torch.finfo(torch.float16).max):
        raise AdapterError(
            f"Its virtual tokens hold values up to {peak:.3g}, and this server's float16 ends at "
            f"{most:.0f}; serve it with --dtype bfloat16."
        )
