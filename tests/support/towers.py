"""Tiny models that see or hear, files to send them, and the answers of transformers and PEFT."""

import ast
import base64
import math
from copy import deepcopy
from io import BytesIO
from pathlib import Path

import numpy as np
import soundfile
import tiny
import torch
import transformers
from engines import driving
from peft import LoraConfig, PeftModel, get_peft_model
from PIL import Image
from torch.nn.utils.rnn import pad_sequence

from lorafleet.models.media.placeholders import expand, locate

FAMILIES = ("qwen2_vl", "qwen2_5_vl", "qwen2_audio")
PLACEHOLDER, BEGIN, END = 312, 313, 314
ONE = [1, 9, PLACEHOLDER, 30, 31]
SEVERAL = [PLACEHOLDER, 7, 8, PLACEHOLDER, 9, PLACEHOLDER, *range(40, 52)]
NO_PLACEHOLDER = {PLACEHOLDER: -100, 319: -100}
OTHER_PROCESSOR = {
    "qwen2_5_vl": {"max_pixels": 50 * 784, "image_std": [0.5, 0.4, 0.3]},
    "qwen2_audio": {"n_fft": 512},
}
TEMPLATE = (
    "{% for m in messages %}<turn>{{ m.role }}\n{% if m.content is string %}{{ m.content }}"
    "{% else %}{% for p in m.content %}{{ p.text if p.type == 'text' else '[<media>]' }}"
    "{% endfor %}{% endif %}</s>{% endfor %}<turn>assistant\n"
)

_MROPE = {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [4, 3, 1]}
_QWEN3 = {"head_dim": 16, "num_hidden_layers": 3, "rope_parameters": _MROPE}
_EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
_IGNORED = {"norm_topk_prob": False, "sliding_window": 6}  # By transformers' Qwen3-VL.
_QWEN3_5 = _QWEN3 | {
    "head_dim": 32,
    "rope_parameters": _MROPE | {"partial_rotary_factor": 0.5},
    "layer_types": ["linear_attention", "full_attention", "full_attention"],
    **dict.fromkeys(("linear_key_head_dim", "linear_value_head_dim"), 16),
    **dict.fromkeys(("linear_num_key_heads", "linear_num_value_heads"), 2),
}
_QWEN3_TOWER = {"depth": 3, "num_heads": 2, "hidden_size": 32, "intermediate_size": 40}
_QWEN3_TOWER |= {"out_hidden_size": 64, "patch_size": 14, "num_position_embeddings": 25}
_DEEP_TOWER = _QWEN3_TOWER | {"deepstack_visual_indexes": [2, 0, 1]}
_GEMMA = {"head_dim": 16, "sliding_window": 20, "num_hidden_layers": 4}
_GEMMA["layer_types"] = ["sliding_attention", "full_attention"] * 2
_GEMMA4 = _GEMMA | {"global_head_dim": 32, "use_bidirectional_attention": "vision"}
_GEMMA_TOWER = {"hidden_size": 32, "intermediate_size": 40, "patch_size": 4}
_GEMMA_TOWER |= {"num_hidden_layers": 1, "num_attention_heads": 2}
_GEMMA4_TOWER = _GEMMA_TOWER | {"num_key_value_heads": 2, "head_dim": 16}
_GEMMA4_TOWER |= {"position_embedding_size": 60, "standardize": True, "use_clipped_linears": True}
_PER_LAYER = {"hidden_size_per_layer_input": 16, "vocab_size_per_layer_input": tiny.VOCAB_SIZE}
_CELLS = {"patch_size": 4, "mm_embed_dim": 32, "output_proj_dims": 32, "mm_posemb_size": 70}
IMAGE_FAMILIES = {
    "qwen3_vl": (_QWEN3, _DEEP_TOWER),
    "qwen3_vl_moe": (_QWEN3 | _EXPERTS | _IGNORED, _DEEP_TOWER),
    "qwen3_5": (_QWEN3_5, _QWEN3_TOWER),
    "qwen3_5_moe": (_QWEN3_5 | _EXPERTS | {"shared_expert_intermediate_size": 32}, _QWEN3_TOWER),
    "gemma3": (_GEMMA, _GEMMA_TOWER | {"image_size": 48}),
    "gemma4": (_GEMMA4 | _PER_LAYER | {"num_kv_shared_layers": 2}, _GEMMA4_TOWER),
    "gemma4_unified": (_GEMMA4 | {"sliding_window": 70}, _CELLS),
}
"""The text and vision fields of the families whose base may also serve text alone."""


def _image_config(family, **text_fields):
    text, vision = IMAGE_FAMILIES[family]
    fields = {"image_token_id": PLACEHOLDER, "video_token_id": 319}
    if family == "gemma3":
        tokens = {"image_token": PLACEHOLDER, "boi_token": BEGIN, "eoi_token": END}
        fields = {f"{name}_index": token for name, token in tokens.items()}
        fields["mm_tokens_per_image"] = 36
    elif family.startswith("gemma4"):
        fields |= {"boi_token_id": BEGIN, "eoi_token_id": END, "audio_token_id": 319}
    parts = deepcopy({"text_config": tiny.SIZES | text | text_fields, "vision_config": vision})
    return transformers.AutoConfig.for_model(family, **parts, **fields)


def _config(family, **fields):
    if family in IMAGE_FAMILIES:
        return _image_config(family, **fields)
    if family == "qwen2_audio":
        tower = {"d_model": 32, "encoder_attention_heads": 2, "encoder_ffn_dim": 48}
        tower |= {"encoder_layers": 2, "max_source_positions": 100, "num_mel_bins": 40}
        text = tiny.SIZES | {"model_type": "qwen2"}
        fields |= {"audio_config": tower, "audio_token_index": PLACEHOLDER}
    else:
        tower = {"depth": 2, "num_heads": 2}
        if family == "qwen2_vl":
            tower |= {"embed_dim": 32, "hidden_size": 64, "mlp_ratio": 2}
        else:
            tower |= {"hidden_size": 32, "out_hidden_size": 64, "intermediate_size": 40}
            tower |= {"window_size": 56, "fullatt_block_indexes": [1]}
        rope = {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [2, 3, 3]}
        text = tiny.SIZES | {"rope_parameters": rope}
        fields |= {"vision_config": tower, "image_token_id": PLACEHOLDER, "video_token_id": 319}
    return transformers.AutoConfig.for_model(family, text_config=text, **fields)


def _class(config):
    name = type(config).__name__.removesuffix("Config")
    return getattr(transformers, f"{name}ForConditionalGeneration")


@torch.no_grad()
def make_base(folder, family, **fields):
    """Save a random base that hears two seconds, or sees up to 40 tokens, or Gemma 4's 70."""
    torch.manual_seed(0)
    config = _config(family, **fields)
    model = _class(config)(config)
    for weight in model.parameters():
        if weight.ndim == 1:
            weight += 0.2 * torch.randn_like(weight)
        else:
            weight.normal_(std=weight[0].numel() ** -0.5 * 1.3)
    for name, values in model.named_buffers():
        if name.endswith(("put_min", "put_max")):  # Gemma 4's clamps, tight enough to matter.
            values.fill_(1.5 if name.endswith("max") else -1.5)
        elif name.endswith(("std_bias", "std_scale")):
            values.uniform_(0.5, 2)
    model.to(torch.bfloat16).save_pretrained(folder)
    tokenizer = tiny.make_tokenizer()
    tokenizer.add_tokens([f"<spare{n}>" for n in range(len(tokenizer), PLACEHOLDER)])
    tokenizer.add_tokens(["<media>", "<begin>", "<end>"], special_tokens=True)
    tokenizer.chat_template = TEMPLATE
    tokenizer.save_pretrained(folder)
    return save_processor(folder, family)


def save_processor(folder, family, **fields):
    """Save the base's processor in `folder`, with `fields` changed."""
    if family == "qwen2_audio":
        kind, usual = transformers.WhisperFeatureExtractor, {"feature_size": 40, "chunk_length": 2}
    elif family == "gemma3":
        kind, usual = transformers.Gemma3ImageProcessorPil, {"size": {"height": 48, "width": 48}}
    elif family.startswith("gemma4"):
        kind, usual = transformers.Gemma4ImageProcessorPil, {"patch_size": 4, "max_soft_tokens": 70}
    else:
        kind = transformers.Qwen2VLImageProcessorPil
        usual = {"min_pixels": 3136, "max_pixels": 40 * 784}
    kind(**usual | fields).save_pretrained(folder)
    return folder


def oracle(base, adapter=None, processor=None):
    """The model in transformers and PEFT. `processor` is a folder with another processor."""
    kind = _class(transformers.AutoConfig.from_pretrained(base))
    model = kind.from_pretrained(base, dtype=torch.float32, attn_implementation="eager")
    model = (PeftModel.from_pretrained(model, adapter) if adapter else model).eval()
    model.folder = processor or base
    return model


@torch.no_grad()
def make_adapter(folder, base, seed=0, noise=0.06, **options):
    torch.manual_seed(seed)
    defaults = {"r": 4, "lora_alpha": 8, "target_modules": "all-linear"}
    model = get_peft_model(oracle(base), LoraConfig(**defaults | options))
    for weight in model.parameters():
        if weight.requires_grad:
            weight += noise * torch.randn_like(weight)
    model.save_pretrained(folder)
    return folder


def picture(seed, width=100, height=62):
    colours = np.random.default_rng(seed).integers(256, size=(5, 7, 3), dtype=np.uint8)
    return Image.fromarray(colours).resize((width, height))


def saved(image, form="PNG", **options):
    image.save(file := BytesIO(), form, **options)
    return file.getvalue()


def tones(seed, seconds=0.5, rate=16000):
    times = np.arange(round(seconds * rate)) / rate
    pitches = np.random.default_rng(seed).uniform(200, 3000, (4, 1))
    return np.sin(2 * np.pi * pitches * times * (1 + times / 4)).mean(0) * 0.8


def recorded(samples, rate=16000, form="WAV", **options):
    soundfile.write(file := BytesIO(), samples, rate, format=form, **options)
    return file.getvalue()


def some_file(family, seed, size=0):
    """A clip or an image. `size` 0 is ordinary, 1 is at or past the limit, and 2 is tiny."""
    if family == "qwen2_audio":
        return recorded(tones(seed, (0.507, 2, 0.03)[size]))
    return saved(picture(seed, *((140, 62), (190, 400), (9, 20))[size]))


def part(data):
    """The part of a chat message that carries the file."""
    text = base64.b64encode(data).decode()
    if data.startswith(b"RIFF") and data[8:12] == b"WAVE":
        return {"type": "input_audio", "input_audio": {"data": text, "format": "wav"}}
    return {"type": "image_url", "image_url": {"url": f"data:image/png;base64,{text}"}}


def request(driver, ids, files, count=5, adapter=None, **fields):
    """An engine request for the prompt `ids`, which has one placeholder for each file."""
    items = [driver.base.modality.inspect(data, None) for data in files]
    prompt = expand(ids, PLACEHOLDER, items)
    media = locate(prompt, PLACEHOLDER, items)
    return driver.request(prompt, count, adapter, media=media, **fields)


def _inputs(base, config, files):
    """The model's inputs, and the number of each file's tokens."""
    if files[0].startswith(b"RIFF"):
        extractor = transformers.AutoFeatureExtractor.from_pretrained(base)
        clips = [soundfile.read(BytesIO(data))[0] for data in files]
        rate = soundfile.info(BytesIO(files[0])).samplerate
        got = extractor(clips, sampling_rate=rate, return_attention_mask=True, return_tensors="pt")
        mask = got.attention_mask
        inputs = {"input_features": got.input_features, "feature_attention_mask": mask}
        return inputs, (((mask.sum(1) - 1) // 2 + 1) // 2).tolist()
    processor = transformers.AutoImageProcessor.from_pretrained(base, backend="pil")
    inputs = dict(processor([Image.open(BytesIO(data)) for data in files], return_tensors="pt"))
    if config.model_type == "gemma3":
        return {"pixel_values": inputs["pixel_values"]}, [config.mm_tokens_per_image] * len(files)
    if config.model_type.startswith("gemma4"):
        counts = inputs.pop("num_soft_tokens_per_image").tolist()
        return (inputs if config.model_type == "gemma4" else _merged(inputs, counts)), counts
    return inputs, (inputs["image_grid_thw"].prod(1) // 4).tolist()


def _merged(inputs, counts):
    """Gemma 4's inputs as the 12B's, by the one function of its processor that is torch alone."""
    path = Path(transformers.__file__).parent / "models/gemma4_unified"
    source = ast.parse((path / "image_processing_gemma4_unified.py").read_text())
    [function] = (node for node in source.body if getattr(node, "name", "") == "patches_merge")
    exec(ast.unparse(function), scope := {"torch": torch, "math": math})
    images = zip(inputs["pixel_values"], inputs["image_position_ids"], counts, strict=True)
    merged = [scope["patches_merge"](*(part[: 9 * n] for part in parts), n) for *parts, n in images]
    cells, positions = zip(*merged, strict=True)
    return {
        "pixel_values": pad_sequence(cells, batch_first=True),
        "image_position_ids": pad_sequence(positions, batch_first=True, padding_value=-1),
    }


def model_inputs(model, ids, files, answer=()):
    """The expanded prompt, and what transformers needs beside the ids of that and the answer."""
    inputs, counts = _inputs(model.folder, model.config, files) if files else ({}, [])
    prompt = []
    for token in ids:
        prompt += [token] * (counts.pop(0) if token == PLACEHOLDER else 1)
    tokens = torch.tensor([prompt + list(answer)])
    if "pixel_values" in inputs:
        types = "token_type_ids" if model.config.model_type == "gemma3" else "mm_token_type_ids"
        inputs[types] = (tokens == PLACEHOLDER).int()
    return prompt, inputs


@torch.no_grad()
def logprobs(model, ids, files, answer):
    """The log-probability of each of the answer's tokens, after that prompt and its files."""
    prompt, inputs = model_inputs(model, ids, files, answer)
    tokens = torch.tensor([prompt + list(answer)])
    table = model(input_ids=tokens, **inputs).logits[0, len(prompt) - 1 : -1].log_softmax(-1)
    return table.gather(1, tokens[0, len(prompt) :, None]).flatten().tolist()


def deviation(root, family, models, base=None, count=6, **settings):
    """The worst, with every model's media and text in one batch. Also the preemptions."""
    files = [some_file(family, size, size) for size in range(3)]
    prompts = [(ONE, files[:1]), (SEVERAL, files), (list(range(5, 25)), [])]
    cases = [(name, *prompt) for name in models for prompt in prompts]
    with driving(base or root / "base", **{"threads": 1} | settings) as driver:
        refs = {name: name and driver.ref(root / name) for name in models}
        if "kv_cache_bytes" in settings:  # To compete for pages, none may wait for the tower.
            for name, ids, sent in cases:
                driver.run([request(driver, [7, *ids], sent, 1, refs[name])])
        requests = [
            request(driver, ids, sent, count, refs[name], logit_bias=NO_PLACEHOLDER)
            for name, ids, sent in cases
        ]
        answers, preemptions = driver.run(requests), driver.engine.status().preemptions
    far = []
    for (name, ids, sent), answer in zip(cases, answers, strict=True):
        assert len(answer.tokens) == count, answer.error
        expected = logprobs(models[name], ids, sent, answer.tokens)
        far.append(torch.tensor(answer.logprobs) - torch.tensor(expected))
    return torch.cat(far).abs().max().item(), preemptions
