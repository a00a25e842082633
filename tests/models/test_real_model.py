"""A real model against PEFT."""

import asyncio

import pytest
import tiny
import torch
from engines import driving
from transformers import AutoTokenizer

from lorafleet.models.checkpoint.hub import locate_model
from lorafleet.models.text.tokenizer import Tokenizers

pytestmark = pytest.mark.slow

CHAT = [
    {"role": "user", "content": "Why is the sky blue?"},
    {
        "role": "assistant",
        "content": "Sunlight is scattered by the molecules of the air, and blue light is scattered "
        "more than red light because its wavelength is shorter.",
    },
]


@pytest.fixture(scope="module")
def smol(tmp_path_factory):
    """The base, a prompt, and each adapter's folder with PEFT's tokens and log-probabilities."""
    base, root = (
        locate_model("HuggingFaceTB/SmolLM2-135M-Instruct"),
        tmp_path_factory.mktemp("smol"),
    )
    prompt = AutoTokenizer.from_pretrained(base).apply_chat_template(CHAT)["input_ids"]
    folders = [
        None,
        tiny.make_adapter(root / "plain", base, noise=0.04),
        tiny.make_adapter(root / "head", base, seed=1, noise=0.04, modules_to_save=["lm_head"]),
    ]
    expected = []
    for folder in folders:
        model = tiny.oracle(base, folder)
        tokens = tiny.greedy(model, prompt, 3)
        expected.append((tokens, torch.tensor(tiny.logprobs(model, prompt + tokens))))
    return base, prompt, folders, expected


def run(smol, **settings):
    base, prompt, folders, _ = smol
    with driving(base, max_model_len=256, **settings) as driver:
        adapters = [folder and driver.ref(folder) for folder in folders]
        return driver.run([driver.request(prompt, 3, a, score_prompt=True) for a in adapters])


def test_chat_is_tokenized_as_transformers_does(smol):
    tokenizer = Tokenizers(smol[0]).base
    text = asyncio.run(tokenizer.render_async(CHAT, {"add_generation_prompt": False}))
    assert tokenizer.encode(text, add_special_tokens=False) == smol[1]


@pytest.mark.parametrize("kernels", ["cpu", "reference"])
def test_float32_gives_pefts_answers(smol, kernels):
    for answer, (tokens, logprobs) in zip(run(smol, kernels=kernels), smol[3], strict=True):
        assert answer.tokens == tokens
        assert answer.logprobs == pytest.approx(logprobs.tolist(), abs=1e-3)


@pytest.mark.parametrize(
    ("quantization", "limit"),
    [pytest.param("int8", 0.2, marks=pytest.mark.exhaustive), ("int4", 1.4)],
)
def test_quantized_answers_stay_close_to_pefts(smol, quantization, limit):
    scored = len(smol[1]) - 1
    expected = torch.stack([logprobs[:scored] for _, logprobs in smol[3]])
    for index, answer in enumerate(run(smol, dtype="auto", quantization=quantization)):
        errors = (expected - torch.tensor(answer.logprobs[:scored])).abs().mean(1)
        assert errors.argmin() == index, "it is closer to another adapter's answer"
        assert errors[index] < limit
