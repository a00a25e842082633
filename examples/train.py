"""Train the demo's adapters with PEFT, on the CPU, and keep them in a cache."""

from __future__ import annotations

import random
import tempfile
import time
import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import cast

import torch
from peft import LoraConfig, PeftModel, get_peft_model
from torch import Tensor
from transformers import (
    AutoModelForCausalLM,
    AutoModelForSequenceClassification,
    AutoTokenizer,
    PreTrainedModel,
    PreTrainedTokenizerBase,
)
from transformers.utils import logging

from .recipes import Example, Recipe

FILES = ("adapter_config.json", "adapter_model.safetensors", "config.json")


@dataclass(frozen=True)
class Tokens:
    """One training example as token ids."""

    prompt: list[int]
    answer: list[int]  # With the end token.


def tokenize(tokenizer: PreTrainedTokenizerBase, example: Example) -> Tokens:
    messages = [{"role": "user", "content": example.question}]
    prompt = tokenizer.apply_chat_template(messages, add_generation_prompt=True, tokenize=False)
    texts = str(prompt), f"{example.answer}{tokenizer.eos_token}"
    return Tokens(*(tokenizer.encode(text, add_special_tokens=False) for text in texts))


def shared_prefix(batch: Sequence[Tokens]) -> int:
    """Count the tokens that all prompts start with, short of a whole prompt."""
    columns = list(zip(*(example.prompt for example in batch), strict=False))
    return next((i for i, ids in enumerate(columns) if len(set(ids)) > 1), len(columns) - 1)


def answer_loss(model: PeftModel, batch: Sequence[Tokens]) -> Tensor:
    """Mean cross-entropy of the answers' tokens.

    The template's system prompt is half of each example, so the batch is one row that holds it
    once. A mask lets each example see that prefix and itself alone.
    """
    shared = shared_prefix(batch)
    ids, positions, owners = batch[0].prompt[:shared], list(range(shared)), [0] * shared
    scored: list[int] = []
    for number, example in enumerate(batch, 1):
        tail = (example.prompt + example.answer)[shared:-1]
        ids += tail
        positions += range(shared, shared + len(tail))
        owners += [number] * len(tail)
        scored += range(len(ids) - len(example.answer), len(ids))
    owner = torch.tensor(owners)
    visible = ((owner == owner[:, None]) | (owner == 0)).tril()
    logits = model(
        input_ids=torch.tensor([ids]),
        position_ids=torch.tensor([positions]),
        attention_mask=visible[None, None],
        logits_to_keep=torch.tensor(scored),
        use_cache=False,
    ).logits[0]
    targets = torch.tensor([token for example in batch for token in example.answer])
    return torch.nn.functional.cross_entropy(logits, targets)


def label_loss(
    model: PeftModel, tokenizer: PreTrainedTokenizerBase, batch: Sequence[Example]
) -> Tensor:
    """Mean cross-entropy of the examples' labels."""
    inputs = tokenizer([example.question for example in batch], padding=True, return_tensors="pt")
    labels = torch.tensor([model.config.label2id[example.answer] for example in batch])
    return torch.nn.functional.cross_entropy(model(**inputs).logits, labels)


def load_base(recipe: Recipe) -> PreTrainedModel:
    logging.disable_progress_bar()
    if not recipe.labels:
        return AutoModelForCausalLM.from_pretrained(recipe.model, dtype=torch.float32)
    logging.set_verbosity_error()  # It would warn that the classifier's head is new.
    base = AutoModelForSequenceClassification.from_pretrained(
        recipe.model,
        dtype=torch.float32,
        id2label=dict(enumerate(recipe.labels)),
        label2id={label: index for index, label in enumerate(recipe.labels)},
    )
    torch.nn.init.zeros_(base.score.weight)  # So few steps would not undo a random start.
    return base


def untrained(recipe: Recipe) -> PeftModel:
    base = load_base(recipe)
    config = LoraConfig(
        task_type="SEQ_CLS" if recipe.labels else "CAUSAL_LM",
        r=recipe.lora_rank,
        lora_alpha=recipe.lora_alpha,
        target_modules="all-linear",
        modules_to_save=list(recipe.tables) or None,
    )
    torch.manual_seed(recipe.seed)
    with warnings.catch_warnings():
        # The base ties its two tables, and we mean to train them apart.
        warnings.filterwarnings("ignore", message=".*tie_word_embeddings")
        return cast(PeftModel, get_peft_model(base, config))


def train(recipe: Recipe) -> PeftModel:
    model = untrained(recipe)
    tokenizer = AutoTokenizer.from_pretrained(recipe.model)
    examples = list(recipe.examples)
    trained = [(name, weight) for name, weight in model.named_parameters() if weight.requires_grad]
    lora = [weight for name, weight in trained if ".lora_" in name]
    whole = [weight for name, weight in trained if ".lora_" not in name]  # Tables, or a head.
    rates = [(lora, recipe.learning_rate), (whole, recipe.table_learning_rate)]
    optimizer = torch.optim.Adam([{"params": part, "lr": rate} for part, rate in rates], fused=True)
    starts = range(0, len(examples), recipe.batch_size)
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0.1, recipe.epochs * len(starts))
    rng, began = random.Random(recipe.seed), time.monotonic()
    for epoch in range(1, recipe.epochs + 1):
        rng.shuffle(examples)
        total = 0.0
        for start in starts:
            batch = examples[start : start + recipe.batch_size]
            if recipe.labels:
                loss = label_loss(model, tokenizer, batch)
            else:
                loss = answer_loss(model, [tokenize(tokenizer, example) for example in batch])
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            schedule.step()
            total += loss.item()
        figures = f"loss {total / len(starts):.2f}, {time.monotonic() - began:.0f} s"
        print(f"  epoch {epoch}/{recipe.epochs}: {figures}", flush=True)
    return model


def adapter_folder(recipe: Recipe, cache: Path) -> Path:
    """Return the folder of the recipe's adapter, training it unless the cache has it."""
    folder = cache / f"{recipe.name}-{recipe.digest()}"
    if folder.is_dir():
        print(f"Using {recipe.name} from {folder}", flush=True)
        return folder
    parts = " + ".join([f"rank-{recipe.lora_rank} LoRA", *recipe.tables])
    if recipe.labels:
        parts += f" + a head of {len(recipe.labels)} labels"
    print(f"Training {recipe.name} ({parts}) on {len(recipe.examples)} examples", flush=True)
    cache.mkdir(parents=True, exist_ok=True)
    model = train(recipe)
    # One rename publishes the folder, so an interrupted run leaves no half of an adapter.
    with tempfile.TemporaryDirectory(dir=cache, prefix=".saving-") as scratch:
        staged = Path(scratch) / folder.name
        model.save_pretrained(str(staged), save_embedding_layers=False)
        if recipe.labels:
            model.config.save_pretrained(staged)  # PEFT itself saves no label names.
        for file in staged.iterdir():
            if file.name not in FILES:
                file.unlink()
        try:
            staged.rename(folder)
        except OSError:
            if not folder.is_dir():  # Otherwise another run got there first.
                raise
    return folder
