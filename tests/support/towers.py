"""Tiny models that see or hear, files to send them, and the answers of transformers and PEFT."""

import base64
from io import BytesIO

import numpy as np
import soundfile
import tiny
import torch
import transformers
from peft import LoraConfig, PeftModel, get_peft_model
from PIL import Image

from lorafleet.models.media.placeholders import expand, locate

FAMILIES = ("qwen2_vl", "qwen2_5_vl", "qwen2_audio")
PLACEHOLDER = 312
OTHER_PROCESSOR = {
    "qwen2_5_vl": {"max_pixels": 50 * 784, "image_std": [0.5, 0.4, 0.3]},
    "qwen2_audio": {"n_fft": 512},
}
TEMPLATE = (
    "{% for m in messages %}<turn>{{ m.role }}\n{% if m.content is string %}{{ m.content }}"
    "{% else %}{% for p in m.content %}{{ p.text if p.type == 'text' else '[<media>]' }}"
    "{% endfor %}{% endif %}</s>{% endfor %}<turn>assistant\n"
)


def _config(family, **fields):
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
    names = ("Qwen2VL", "Qwen2_5_VL", "Qwen2Audio")
    name = names[FAMILIES.index(config.model_type)]
    return getattr(transformers, f"{name}ForConditionalGeneration")


@torch.no_grad()
def make_base(folder, family, **fields):
    """Save a random base that hears two seconds, or sees up to 40 tokens."""
    torch.manual_seed(0)
    config = _config(family, **fields)
    model = _class(config)(config)
    for weight in model.parameters():
        if weight.ndim == 1:
            weight += 0.2 * torch.randn_like(weight)
        else:
            weight.normal_(std=weight[0].numel() ** -0.5 * 1.3)
    model.to(torch.bfloat16).save_pretrained(folder)
    tokenizer = tiny.make_tokenizer()
    tokenizer.add_tokens([f"<spare{n}>" for n in range(len(tokenizer), PLACEHOLDER)])
    tokenizer.add_tokens(["<media>"], special_tokens=True)
    tokenizer.chat_template = TEMPLATE
    tokenizer.save_pretrained(folder)
    return save_processor(folder, family)


def save_processor(folder, family, **fields):
    """Save the base's processor in `folder`, with `fields` changed."""
    if family == "qwen2_audio":
        kind, usual = transformers.WhisperFeatureExtractor, {"feature_size": 40, "chunk_length": 2}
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


def _inputs(base, files):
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
    return inputs, (inputs["image_grid_thw"].prod(1) // 4).tolist()


@torch.no_grad()
def logprobs(model, ids, files, answer):
    """The log-probability of each of the answer's tokens, after that prompt and its files."""
    inputs, counts = _inputs(model.folder, files) if files else ({}, [])
    prompt = []
    for token in ids:
        prompt += [token] * (counts.pop(0) if token == PLACEHOLDER else 1)
    tokens = torch.tensor([prompt + list(answer)])
    if "pixel_values" in inputs:
        inputs["mm_token_type_ids"] = (tokens == PLACEHOLDER).int()
    table = model(input_ids=tokens, **inputs).logits[0, len(prompt) - 1 : -1].log_softmax(-1)
    return table.gather(1, tokens[0, len(prompt) :, None]).flatten().tolist()
