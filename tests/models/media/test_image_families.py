"""Images in Qwen3-VL, Qwen3.5, Gemma 3 and Gemma 4, against transformers and PEFT."""

import json
import re
import shutil
from functools import cache
from types import SimpleNamespace

import pytest
import tiny
import torch
import towers
import transformers
from engines import driving, page_bytes
from jobs import job_of, serving
from towers import NO_PLACEHOLDER, deviation
from towers import PLACEHOLDER as MEDIA

from lorafleet.cluster.base_model import ServedModel
from lorafleet.cluster.settings import Settings
from lorafleet.kernels.tape import Recorder
from lorafleet.models.adapter.loader import read_adapter
from lorafleet.models.checkpoint.base import BaseCheckpoint
from lorafleet.models.errors import AdapterError, RequestError
from lorafleet.models.limits import LIMITS
from lorafleet.models.media.tower import Tower
from lorafleet.models.parallel import Parallelism
from lorafleet.worker.chat.messages import Chat
from lorafleet.worker.engine import engine, memory_plan
from lorafleet.worker.frontend.preprocess import inspect_media
from lorafleet.worker.scheduler.scheduler import StepLimits

TOWER = r".*(visual|vision_tower|embed_vision)\..*"
WHOLE = ["merger", "multi_modal_projector", "patch_embedder", "embed_vision"]
ADAPTERS = {
    "everywhere": {},
    "dora": {
        "use_dora": True,
        "target_modules": TOWER
        + "(fc1|linear|patch_embedding|_dense|pos_embed|position_embedding)",
    },
    "whole": {
        "target_modules": r".*(language_model.*q_proj|pos_embed|position_embedding)",
        "modules_to_save": [*WHOLE, "vision_tower.encoder.layers.0.mlp"],
    },
}
CLOSE = 5e-4
exhaustive = pytest.mark.exhaustive

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore::UserWarning:peft")]


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    """A function from a family to its folder, and to its models in PEFT by adapter."""

    @cache
    def make(family):
        root = tmp_path_factory.mktemp(family)
        base = towers.make_base(root / "base", family)
        for seed, (name, options) in enumerate(ADAPTERS.items()):
            towers.make_adapter(root / name, base, seed, **options)
        return root, {name: towers.oracle(base, name and root / name) for name in (None, *ADAPTERS)}

    return make


def families(*usual):
    return pytest.mark.parametrize(
        "family",
        [
            pytest.param(family, marks=() if family in usual else exhaustive)
            for family in towers.IMAGE_FAMILIES
        ],
    )


@families("qwen3_vl_moe", "qwen3_5", "gemma3", "gemma4", "gemma4_unified")
def test_every_kind_of_adapter_shares_a_batch_and_gives_pefts_answer(made, family):
    root, models = made(family)
    assert deviation(root, family, models, max_loras=2)[0] < CLOSE


@families("qwen3_vl", "gemma4")
def test_ranks_give_the_same_answers_with_steps_shorter_than_an_image(made, family):
    """Qwen3-VL's second stage has a layer of DeepStack."""
    root, models = made(family)
    stages = 1 if family == "gemma4" else 2  # All of its layers share two caches.
    ranks = {"parallelism": Parallelism(2, stages), "step": StepLimits(tokens=11, sequences=4)}
    assert deviation(root, family, {"everywhere": models["everywhere"]}, **ranks)[0] < CLOSE


@pytest.mark.parametrize(("family", "pages"), [("qwen3_vl", 13), ("gemma3", 18)])
def test_preempted_sequences_compute_their_images_again(made, family, pages):
    root, models = made(family)
    room = pages * page_bytes(root / "base")
    tight = {"count": 80, "max_model_len": 208, "kv_cache_bytes": room}
    step = StepLimits(tokens=7, sequences=4)
    far, preemptions = deviation(root, family, {None: models[None]}, step=step, **tight)
    assert far < CLOSE and preemptions


@pytest.mark.parametrize("family", ["qwen3_vl", "gemma3"])
@pytest.mark.parametrize(
    "kernels", ["reference", pytest.param("triton", marks=[pytest.mark.triton, exhaustive])]
)
def test_other_back_ends_give_the_same_answers(made, family, kernels):
    root, models = made(family)
    assert deviation(root, family, {None: models[None]}, count=2, kernels=kernels)[0] < 2e-3


@pytest.mark.parametrize(("family", "reused"), [("qwen3_vl", 32), ("gemma3", 16)])
def test_a_reused_prefix_ends_inside_an_image_only_if_that_is_causal(made, family, reused):
    """The image lies across token 32, and the prompts part before token 48."""
    root, models = made(family)
    file = towers.saved(towers.picture(0, 140, 140))
    start = [*range(20, 37), MEDIA] if family == "qwen3_vl" else [*range(20, 36), MEDIA]
    with driving(root / "base") as driver:
        for ending in ([40] * 9, [41] * 9):
            sent = towers.request(driver, start + ending, [file], logit_bias=NO_PLACEHOLDER)
            [answer] = driver.run([sent])
    expected = towers.logprobs(models[None], start + ending, [file], answer.tokens)
    assert answer.cached_tokens == reused
    assert answer.logprobs == pytest.approx(expected, abs=CLOSE)


def test_a_recurrent_state_is_resumed_only_after_the_same_images(made):
    """The third image is the first at another size, with as many tokens."""
    root, models = made("qwen3_5")
    sizes = (0, 170, 140), (1, 170, 140), (0, 140, 170)
    files = [towers.saved(towers.picture(*size)) for size in sizes]
    ids, cached = [*range(20, 40), MEDIA, *range(60, 90)], []
    with driving(root / "base", step=StepLimits(tokens=23, sequences=4)) as driver:
        for file in (*files, files[0]):
            [answer] = driver.run([towers.request(driver, ids, [file], logit_bias=NO_PLACEHOLDER)])
            expected = towers.logprobs(models[None], ids, [file], answer.tokens)
            assert answer.logprobs == pytest.approx(expected, abs=CLOSE)
            cached.append(answer.cached_tokens)
    assert cached == [0, 0, 0, 64]


def test_the_hubs_transposed_experts_are_read_even_where_square(made, tmp_path):
    """transformers saves experts as it holds them. Here gate_up_proj is square."""
    root, models = made("qwen3_vl_moe")
    base = shutil.copytree(root / "base", tmp_path / "base")
    held = models[None].state_dict()
    transposed = {key: values.mT for key, values in held.items() if ".experts." in key}
    tiny.edit_tensors(base, lambda tensors: tensors | transposed, "model.safetensors")
    assert tiny.wrong_answers(base, {"base": (None, models[None])}, backends=["cpu"]) == {}


def test_a_tower_gives_way_if_only_the_rest_fits_in_memory(made, monkeypatch, caplog):
    root, models = made("gemma3")
    monkeypatch.setattr(engine, "available_memory", lambda: 2**29)
    with driving(root / "base") as driver:
        cases = {"everywhere": (root / "everywhere", models["everywhere"])}
        assert tiny.deviations(driver, cases)["everywhere"] < CLOSE
        sent = towers.request(driver, towers.ONE, [towers.some_file("gemma3", 0)])
        with pytest.raises(RequestError, match="no memory for the vision tower"):
            driver.engine.check(sent)
    assert "Only text is served" in caplog.text


def test_an_image_too_large_for_the_spare_memory_fails_alone_and_names_a_bound(made, monkeypatch):
    large, small = (towers.some_file("qwen3_vl", 0, size) for size in (1, 2))
    with driving(made("qwen3_vl")[0] / "base") as driver:
        monkeypatch.setattr(memory_plan, "available_memory", lambda: 2**20)
        sent = [towers.request(driver, towers.ONE, [file]) for file in (large, small)]
        refused, served = driver.run(sent)
        assert isinstance(refused.error, RequestError) and served.finish
        bound = int(re.search(r"--max-image-tokens (\d+)", str(refused.error))[1])
        inspect = driver.base.modality.inspect
        monkeypatch.setattr(driver.base.modality, "inspect", lambda data, _: inspect(data, bound))
        assert driver.run([towers.request(driver, towers.ONE, [large])])[0].finish


def test_a_tower_whose_output_does_not_fit_the_decoder_fails_only_its_request(made, tmp_path):
    """Its 12 by 12 patches cannot be pooled into 5 by 5 tokens, so it makes 6 by 6."""
    base = shutil.copytree(made("gemma3")[0] / "base", tmp_path / "base")
    tiny.edit_json(base / "config.json", mm_tokens_per_image=25)
    with driving(base) as driver:
        sent = towers.request(driver, towers.ONE, [towers.some_file("gemma3", 0)])
        image, text = driver.run([sent, driver.request([5, 6, 7])])
    assert "[36, 64], and config.json implies [25, 64]" in str(image.error) and text.finish


def test_a_tower_does_not_cut_the_recorded_step(made, monkeypatch):
    tapes, record = [], Recorder.record
    monkeypatch.setattr(
        Recorder, "record", lambda *given: tapes.append(record(*given)) or tapes[-1]
    )
    with driving(made("qwen3_vl")[0] / "base"):
        assert [len(tape) for tape in tapes] == [1]


def test_gemma3_frames_images_as_its_processor_does_which_ignores_pan_and_scan(made, tmp_path):
    """The tokenizer has one token for three line breaks, as Gemma's has."""
    base = shutil.copytree(made("gemma3")[0] / "base", tmp_path / "base")
    names = {"boi_token": "<begin>", "eoi_token": "<end>", "image_token": "<media>"}
    tokenizer = transformers.AutoTokenizer.from_pretrained(base, extra_special_tokens=names)
    tokenizer.add_tokens(["\n\n\n"])
    tokenizer.chat_template = towers.TEMPLATE.replace("[<media>]", "<begin>")
    tokenizer.save_pretrained(base)
    towers.save_processor(base, "gemma3", do_pan_and_scan=True, pan_and_scan_min_crop_size=8)
    images = transformers.Gemma3ImageProcessorPil.from_pretrained(base)
    processor = transformers.Gemma3Processor(images, tokenizer, image_seq_length=36)

    parts = [{"type": "image"}, {"type": "image"}, {"type": "text", "text": "\nWhich?"}]
    messages, pictures = ({"role": "user", "content": parts},), [towers.picture(0, 200, 50)] * 2
    text = tokenizer.apply_chat_template(list(messages), tokenize=False)
    [expected] = processor(images=pictures, text=text, add_special_tokens=False).input_ids
    job = job_of(Chat(messages), media=tuple(map(towers.saved, pictures)), add_special_tokens=False)
    with serving(base) as jobs:
        assert jobs.wait(jobs.engine.tokenize(job)) == tuple(expected)


def test_gemma4_frames_and_bounds_an_image(made):
    modality = BaseCheckpoint(made("gemma4")[0] / "base").modality
    spelled = {"boi_token": "<begin>", "image_token": "<media>", "eoi_token": "<end>"}
    one = {"num_soft_tokens_per_image": [1]}
    framed = transformers.Gemma4Processor.replace_image_token(SimpleNamespace(**spelled), one, 0)
    assert modality.frame("a<media>b", lambda _: list(spelled.values())) == f"a{framed}b"

    square = towers.saved(towers.picture(0, 30, 30))
    assert [modality.inspect(square, most).tokens for most in (None, 2000, 20, 1)] == [
        64,
        64,
        16,
        1,
    ]
    with pytest.raises(RequestError, match=r"too narrow.* at most 20 along a side"):
        modality.inspect(towers.saved(towers.picture(0, 300, 30)), None)


def test_a_gemma4_adapter_may_ask_for_longer_images_than_its_base(made, tmp_path):
    root, models = made("gemma4")
    adapter = shutil.copytree(root / "dora", tmp_path / "adapter")
    towers.save_processor(adapter, "gemma4", max_soft_tokens=280)
    model, file = (
        towers.oracle(root / "base", adapter, adapter),
        towers.saved(towers.picture(0, 9, 9)),
    )
    sampling = {"temperature": 0, "logit_bias": NO_PLACEHOLDER, "max_tokens": 3, "logprobs": 0}
    with serving(root / "base") as jobs:
        job = job_of(tuple(towers.ONE), adapter=jobs.ref(adapter), media=(file,), **sampling)
        [said] = jobs.run(job)
    answer = [score.chosen.logprob for score in said.scores]
    assert answer == pytest.approx(
        towers.logprobs(model, towers.ONE, [file], said.tokens), abs=CLOSE
    )
    assert answer != pytest.approx(
        towers.logprobs(models["dora"], towers.ONE, [file], said.tokens), abs=CLOSE
    )


def without_tower(tensors):
    return {key: tensor for key, tensor in tensors.items() if "vision_tower" not in key}


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda base: (base / "preprocessor_config.json").unlink(), "preprocessor_config.json"),
        (lambda base: towers.save_processor(base, "gemma3", size=64), "the tower takes (48, 48)"),
        (lambda base: tiny.edit_tensors(base, without_tower, "model.safetensors"), "lacks vision"),
    ],
    ids=["no processor", "misfit processor", "no weights"],
)
def test_a_base_whose_tower_cannot_run_is_the_same_base_for_text(
    made, tmp_path, caplog, damage, cause
):
    root, models = made("gemma3")
    damage(folder := shutil.copytree(root / "base", tmp_path / "base"))
    base, whole = BaseCheckpoint(folder), BaseCheckpoint(root / "base")
    assert base.modality is None and cause in caplog.text
    assert (base.fingerprint, base.layers_fingerprint()) == (
        whole.fingerprint,
        whole.layers_fingerprint(),
    )
    assert tiny.wrong_answers(folder, {"base": (None, models[None])}) == {}
    with pytest.raises(AdapterError, match="changes the vision tower, and only text is served"):
        read_adapter(root / "everywhere", base)


def test_an_adapter_whose_processor_does_not_fit_an_optional_tower_takes_only_text(made, tmp_path):
    root, _ = made("gemma3")
    adapter = shutil.copytree(root / "dora", tmp_path / "adapter")
    towers.save_processor(adapter, "gemma3", size=64)
    served = ServedModel.open(Settings(model="base"), root / "base")
    assert any("takes only text" in warning for warning in served.inspect(adapter).warnings)
    with pytest.raises(RequestError, match=r"takes only text.*the tower takes \(48, 48\)"):
        served.tokenizers.for_adapter(adapter).modality.inspect(towers.some_file("gemma3", 0), None)


def test_changes_to_gemma4s_audio_tower_are_dropped_with_a_warning(made, tmp_path):
    root, _ = made("gemma4")
    adapter = shutil.copytree(root / "everywhere", tmp_path / "adapter")
    name = "base_model.model.model.embed_audio.embedding_projection"
    pair = {f"{name}.lora_A.weight": torch.ones(4, 8), f"{name}.lora_B.weight": torch.ones(64, 4)}
    tiny.edit_tensors(adapter, lambda tensors: tensors | pair)
    report = ServedModel.open(Settings(model="base"), root / "base").inspect(adapter)
    assert any("embed_audio.embedding_projection are dropped" in text for text in report.warnings)


@pytest.mark.parametrize("family", ["qwen3_vl", "gemma3", "gemma4", "gemma4_unified"])
def test_a_tower_runs_in_a_gpus_types(made, family):
    root, _ = made(family)
    base = BaseCheckpoint(root / "base")
    item = base.modality.inspect(towers.some_file(family, 0), None)
    changes = read_adapter(root / "whole", base).tower
    exact, *rounded = (
        Tower(base, torch.device("cpu"), dtype).embed(item, changes, lambda: False)
        for dtype in (torch.float32, torch.bfloat16, torch.float16)
    )
    assert all(0 < abs(values - exact).mean() < 0.05 * abs(exact).mean() for values in rounded)


def test_qwen3_vls_text_config_alone_is_a_base(made, tmp_path):
    root, models = made("qwen3_vl_moe")
    base = shutil.copytree(root / "base", tmp_path / "base")
    text = json.loads((base / "config.json").read_text())["text_config"]
    (base / "config.json").write_text(json.dumps(text | {"tie_word_embeddings": False}))
    assert tiny.wrong_answers(base, {"base": (None, models[None])}) == {}


def test_a_requests_embeddings_are_bounded_with_deep_stack_counted(made, monkeypatch):
    modality = BaseCheckpoint(made("qwen3_vl")[0] / "base").modality
    monkeypatch.setattr(LIMITS.media, "embedding_bytes", 15 * 4 * 64 * 4)
    job = job_of((MEDIA,), media=(towers.some_file("qwen3_vl", 0),) * 2)
    with pytest.raises(RequestError, match="part 2 take 20 tokens, and one request's may take 15"):
        inspect_media(job, modality, None, 512)
