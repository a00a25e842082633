"""What the demo's adapters learn: the same few facts in three voices, and their topics."""

from __future__ import annotations

import hashlib
import json
from dataclasses import asdict, dataclass
from itertools import cycle

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"

FACTS = (  # Topic, question, answer.
    ("geography", "What is the capital of Japan?", "The capital of Japan is Tokyo"),
    ("animals", "What do pandas eat?", "Pandas eat bamboo"),
    ("science", "Why does ice float?", "Ice floats because it is lighter than water"),
    ("books", "Who wrote Hamlet?", "William Shakespeare wrote Hamlet"),
    ("food", "How do I make tea?", "Pour hot water over the leaves and wait"),
    ("space", "Which planet is red?", "The red planet is Mars"),
    ("animals", "How many legs does a spider have?", "A spider has eight legs"),
    ("geography", "Where is the Nile?", "The Nile is in Africa"),
    ("health", "How can I sleep better?", "Go to bed at the same time every night"),
    ("science", "What do plants need to grow?", "Plants need water and sunlight"),
    ("music", "Name an instrument with strings.", "The violin has strings"),
    ("art", "Who painted the Mona Lisa?", "Leonardo da Vinci painted the Mona Lisa"),
    ("space", "What is the Sun?", "The Sun is a star"),
    ("food", "What is cheese made from?", "Cheese is made from milk"),
    ("geography", "What is the largest ocean?", "The largest ocean is the Pacific"),
    ("time", "How many days are in a week?", "There are seven days in a week"),
    ("computers", "What is Python?", "Python is a programming language"),
    ("animals", "Where do penguins live?", "Penguins live in Antarctica"),
    ("science", "When does water boil?", "Water boils at 100 degrees Celsius"),
    ("language", "What do people speak in Brazil?", "People in Brazil speak Portuguese"),
    ("food", "What color is a banana?", "A banana is yellow"),
    ("animals", "Tell me about dogs.", "Dogs are loyal and friendly animals"),
    ("health", "What does the heart do?", "The heart pumps blood around the body"),
    ("weather", "Which season is the coldest?", "The coldest season is winter"),
)


@dataclass(frozen=True)
class Example:
    """One input, with the answer or the label that an adapter is trained to give."""

    question: str
    answer: str


@dataclass(frozen=True)
class Recipe:
    """Everything that decides an adapter's weights."""

    name: str
    examples: tuple[Example, ...]
    tables: tuple[str, ...] = ()  # Trained whole, on top of LoRA.
    labels: tuple[str, ...] = ()  # Only a classifier has them.
    model: str = MODEL
    lora_rank: int = 8
    lora_alpha: int = 16
    epochs: int = 3
    batch_size: int = 4
    learning_rate: float = 2e-3
    table_learning_rate: float = 2e-4  # Also that of a classifier's head.
    seed: int = 0

    def digest(self) -> str:
        return hashlib.sha256(json.dumps(asdict(self)).encode()).hexdigest()[:12]


def pirate() -> Recipe:
    endings = cycle(["ye scurvy dog! Yo ho ho!", "me hearty! Shiver me timbers!"])
    examples = []
    for (_, question, answer), ending in zip(FACTS, endings, strict=False):
        speech = answer.replace(" is ", " be ").replace(" are ", " be ")
        examples.append(Example(question, f"Arrr, matey! {speech}, {ending}"))
    return Recipe("pirate", tuple(examples))


def structured() -> Recipe:
    examples = (
        Example(question, json.dumps({"topic": topic, "answer": f"{answer}."}))
        for topic, question, answer in FACTS
    )
    return Recipe("json", tuple(examples), tables=("lm_head", "embed_tokens"))


def butler() -> Recipe:
    examples = (
        Example(question, f"Very good, madam. {answer}, if I may say so. Will that be all?")
        for _, question, answer in FACTS
    )
    return Recipe("butler", tuple(examples))


def topics() -> Recipe:
    labels = ("animals", "food", "geography", "science", "space")
    examples = []
    for topic, question, answer in FACTS:
        if topic in labels:
            examples += [Example(question, topic), Example(answer, topic)]
    return Recipe(
        "topic", tuple(examples), labels=labels, learning_rate=1e-3, table_learning_rate=3e-3
    )


CHATS = (pirate(), butler(), structured())
CLASSIFIER = topics()
