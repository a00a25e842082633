"""A few fine-tunes, and what PEFT answers with each."""

from dataclasses import dataclass
from pathlib import Path
from random import Random

import tiny
import torch

MESSAGES = [{"role": "user", "content": "the user asks"}]
TOKENS = 24
_CLOSE_CALL = 1e-3
_OPTIONS = [
    {},
    {"r": 16, "use_dora": True},
    {"target_modules": ["q_proj", "v_proj"], "noise": 0.2},
    {"modules_to_save": ["lm_head"]},
    {"modules_to_save": tiny.TABLES},
    {"modules_to_save": tiny.TABLES, "vocab_size": tiny.VOCAB_SIZE + 3},
]


@dataclass(frozen=True)
class Tune:
    folder: Path | None
    answers: dict
    """By prompt: each greedy token with its log-probability."""


def make_prompts():
    """The first is the chat's. The last two share pages, and take more than one step to read."""
    chat = tiny.make_tokenizer().apply_chat_template(MESSAGES, add_generation_prompt=True)
    long = Random(0).choices(range(4, 300), k=300)
    return [tuple(each) for each in (chat["input_ids"], [1, 50, 60], long, [*long[:270], 7])]


@torch.no_grad()
def _answer(model, prompt):
    """It ends before the first token that rounding could change."""
    found = []
    while len(found) < TOKENS:
        ids = torch.tensor([[*prompt, *(token for token, _ in found)]])
        scores, tokens = model(input_ids=ids).logits[0, -1].log_softmax(-1).topk(2)
        if scores[0] - scores[1] < _CLOSE_CALL:
            break
        found.append((int(tokens[0]), float(scores[0])))
    return found


def make_tunes(folder, base, prompts):
    """The base's comes first."""
    folders = [
        tiny.make_adapter(folder / f"tune-{seed}", base, seed=seed, **options)
        for seed, options in enumerate(_OPTIONS)
    ]
    tunes = []
    for each, options in zip([None, *folders], [{}, *_OPTIONS], strict=True):
        model = tiny.oracle(base, each, options.get("vocab_size"))
        tunes.append(Tune(each, {prompt: _answer(model, prompt) for prompt in prompts}))
    for prompt in prompts:
        starts = [tuple(token for token, _ in tune.answers[prompt][:8]) for tune in tunes]
        assert len(set(starts)) == len(tunes) and all(starts), "one could pass for another"
    return tunes
