"""Tiny random models and adapters, written by transformers and PEFT, and their own answers."""

import json
import random
from pathlib import Path

import torch
from engines import driving
from peft import LoraConfig, PeftModel, get_peft_model
from safetensors.torch import load, save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors, trainers
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

VOCAB_SIZE = 320
BOS, EOS = 1, 2
CHAT_TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}<turn>{{ m.role }}\n{{ m.content }}{{ eos_token }}"
    "{% endfor %}{% if add_generation_prompt %}<turn>assistant\n{% endif %}"
)
SIZES = {
    "vocab_size": VOCAB_SIZE,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 512,
    "pad_token_id": 0,
    "bos_token_id": BOS,
    "eos_token_id": EOS,
}
TABLES = ["embed_tokens", "lm_head"]


def make_tokenizer():
    """Byte-level BPE that adds a BOS, with a few spare ids below VOCAB_SIZE."""
    core = Tokenizer(models.BPE())
    core.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    core.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=VOCAB_SIZE - 8,
        special_tokens=["<pad>", "<s>", "</s>", "<turn>"],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    text = "the user asks and the assistant answers, while many adapters share one base model"
    core.train_from_iterator([text], trainer)
    core.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", BOS)])
    names = {"pad_token": "<pad>", "bos_token": "<s>", "eos_token": "</s>"}
    return PreTrainedTokenizerFast(tokenizer_object=core, chat_template=CHAT_TEMPLATE, **names)


@torch.no_grad()
def make_base(folder, family="llama", *, seed=0, dtype=torch.bfloat16, shard=None, **fields):
    """Save a random base of that family, with a tokenizer. `fields` go into its config.

    Its weights are large enough that a dropped or misplaced one moves the answer far.
    """
    torch.manual_seed(seed)
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(family, **SIZES | fields))
    for weight in model.parameters():
        if weight.ndim == 1:
            weight += 0.2 * torch.randn_like(weight)
        else:
            weight.normal_(std=weight.shape[-1] ** -0.5 * 1.3)
    model.to(dtype).save_pretrained(folder, max_shard_size=shard or "1GB")
    make_tokenizer().save_pretrained(folder)
    return folder


def load_model(base, vocab_size=None):
    model = AutoModelForCausalLM.from_pretrained(
        base, dtype=torch.float32, attn_implementation="eager"
    )
    if vocab_size:
        model.resize_token_embeddings(vocab_size, mean_resizing=False)
    return model.eval()


@torch.no_grad()
def make_adapter(folder, base, *, seed=0, vocab_size=None, noise=0.06, **options):
    """Save an adapter with noise in every weight that PEFT trains. `options` go to LoraConfig."""
    torch.manual_seed(seed)
    defaults = {"r": 4, "lora_alpha": 8, "target_modules": "all-linear", "task_type": "CAUSAL_LM"}
    model = get_peft_model(load_model(base, vocab_size), LoraConfig(**defaults | options))
    for weight in model.parameters():
        if weight.requires_grad:
            weight += noise * torch.randn_like(weight)
    # PEFT adds to a model card that exists. A new one takes a quarter of this function's time.
    Path(folder).mkdir(parents=True, exist_ok=True)
    Path(folder, "README.md").write_text("---\nlibrary_name: peft\n---\n")
    model.save_pretrained(folder)
    return folder


def oracle(base, adapter=None, vocab_size=None):
    """The model as a user of PEFT would load it."""
    model = load_model(base, vocab_size)
    return PeftModel.from_pretrained(model, adapter).eval() if adapter else model


@torch.no_grad()
def logprobs(model, ids):
    """The log-probability of each token after the first."""
    ids = torch.tensor([ids])
    table = model(input_ids=ids).logits[0, :-1].float().log_softmax(-1)
    return table.gather(1, ids[0, 1:, None]).flatten().tolist()


@torch.no_grad()
def greedy(model, ids, count):
    """The next `count` tokens that the model finds likeliest."""
    ids = list(ids)
    for _ in range(count):
        ids.append(int(model(input_ids=torch.tensor([ids])).logits[0, -1].argmax()))
    return ids[-count:]


def edit_json(path, *dropped, **fields):
    """Rewrite a JSON file without the `dropped` keys, and with `fields` set."""
    kept = {k: v for k, v in json.loads(path.read_text()).items() if k not in dropped}
    path.write_text(json.dumps(kept | fields))


def edit_tensors(folder, edit, name="adapter_model.safetensors"):
    """Rewrite a safetensors file. `edit` takes its tensors by key, and returns the new ones."""
    tensors = edit(load((folder / name).read_bytes()))
    copies = {key: tensor.contiguous().clone() for key, tensor in tensors.items()}
    save_file(copies, folder / name, {"format": "pt"})


def deviations(driver, cases, length=21, count=4):
    """How far each case's log-probabilities are from its model's, with all in one batch.

    `cases` maps a name to an adapter's folder, or None for the base, and a model that has its
    answers. The prompt ends in the tokens that tests add or train.
    """
    requests = []
    for index, (folder, model) in enumerate(cases.values()):
        size = model.get_output_embeddings().weight.shape[0]
        prompt = random.Random(index).choices(range(size), k=length - 5)
        prompt += [5, 9, size - 1, 200, size - 2]
        adapter = driver.ref(folder) if folder else None
        requests.append(driver.request(prompt, count, adapter, score_prompt=True))
    found = {}
    for name, request, answer in zip(cases, requests, driver.run(requests), strict=True):
        assert answer.error is None, name
        expected = logprobs(cases[name][1], [*request.prompt, *answer.tokens])
        found[name] = (torch.tensor(answer.logprobs) - torch.tensor(expected)).abs().max().item()
    return found


def wrong_answers(
    base, cases, backends=("cpu", "reference"), tolerance=3e-4, length=21, **settings
):
    """The cases that are too far from their models on some back end, with how far."""
    wrong = {}
    for kernels in backends:
        sizes = {"max_loras": len(cases), "max_heads": len(cases), "threads": 1}
        with driving(base, kernels=kernels, kv_cache_bytes=2**24, **sizes | settings) as driver:
            found = deviations(driver, cases, length)
        wrong |= {(name, kernels): far for name, far in found.items() if not far < tolerance}
    return wrong
