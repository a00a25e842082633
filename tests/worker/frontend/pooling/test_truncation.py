"""A long input keeps the tokens that transformers' own truncation keeps."""

from itertools import product

import pytest
import tiny
from tokenizers import processors

from lorafleet.models.errors import RequestError
from lorafleet.worker.frontend.pooling.truncation import truncate

SPECIAL = [("<s>", tiny.BOS), ("</s>", tiny.EOS)]


@pytest.mark.parametrize("side", ["left", "right"])
@pytest.mark.parametrize(
    "framing",
    [
        processors.ByteLevel(),
        processors.TemplateProcessing("<s> $A </s>", "<s> $A </s> $B:1 </s>", SPECIAL),
        processors.TemplateProcessing("$A </s>", "$B:1 <s> $A", SPECIAL),
    ],
    ids=["bare", "framed", "swapped"],
)
def test_texts_and_pairs_are_cut_as_transformers_cuts_them(framing, side):
    tokenizer = tiny.make_tokenizer()
    tokenizer.backend_tokenizer.post_processor, tokenizer.truncation_side = framing, side
    firsts, seconds = ["0", "0123", "01234", "0123456789"], [None, "A", "ABCDE", "ABCDEFGHIJKL"]
    for first, second, length in product(firsts, seconds, [5, 8, 9, 12]):
        whole = tokenizer(first, second)
        expected = tokenizer(first, second, truncation=True, max_length=length).input_ids
        found = truncate(whole.input_ids, whole.sequence_ids(), length, side)
        assert list(found) == expected, (first, second, length)


def test_a_length_that_leaves_only_special_tokens_is_refused():
    with pytest.raises(RequestError, match="no room beside the tokenizer's special tokens"):
        truncate([1, 7, 2], [None, 0, None], 2, "right")
