"""Models with a tower, against transformers and PEFT."""

import json
import re
import shutil

import pytest
import tiny
import towers
from engines import page_bytes
from towers import deviation

from benchmarks import quantizers
from lorafleet.cluster.base_model import ServedModel
from lorafleet.cluster.settings import Settings
from lorafleet.models.checkpoint.base import BaseCheckpoint
from lorafleet.models.errors import AdapterError, ModelError
from lorafleet.models.parallel import Parallelism
from lorafleet.worker.scheduler.scheduler import StepLimits

ADAPTERS = {
    "everywhere": {},
    "language": {"target_modules": r".*language_model.*_proj", "modules_to_save": tiny.TABLES},
    "dora": {"use_dora": True, "target_modules": r".*(qkv|\.proj|fc1|v_proj)"},
    "biases": {"lora_bias": True, "bias": "all"},
    "projector": {
        "target_modules": ["o_proj"],
        "bias": "all",
        "modules_to_save": ["merger", "multi_modal_projector", "norm1", "conv1"],
    },
}

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore::UserWarning:peft")]


@pytest.fixture(scope="module", params=towers.FAMILIES)
def family(request):
    return request.param


@pytest.fixture(scope="module")
def root(family, tmp_path_factory):
    root = tmp_path_factory.mktemp(family)
    tied = {"tie_word_embeddings": True} if family == "qwen2_vl" else {}
    towers.make_base(root / "base", family, **tied)
    for seed, (name, options) in enumerate(ADAPTERS.items()):
        towers.make_adapter(root / name, root / "base", seed, **options)
    return root


@pytest.fixture(scope="module")
def models(root):
    return {name: towers.oracle(root / "base", name and root / name) for name in (None, *ADAPTERS)}


def only(models, *names):
    return {name: models[name] for name in names}


def test_every_kind_of_adapter_shares_a_batch_and_gives_pefts_answer(root, family, models):
    assert deviation(root, family, models, max_loras=2)[0] < 3e-4


def test_positions_hold_through_small_chunks_and_preemption(root, family, models):
    room = 10 * page_bytes(root / "base")
    tight = {"step": StepLimits(tokens=7), "max_model_len": 160, "kv_cache_bytes": room}
    far, preemptions = deviation(root, family, only(models, None, "dora"), count=80, **tight)
    assert far < 3e-4 and preemptions


def test_ranks_give_the_same_answers(root, family, models):
    ranks = {"parallelism": Parallelism(2, 2), "step": StepLimits(tokens=30)}
    assert deviation(root, family, only(models, "everywhere", "language"), **ranks)[0] < 3e-4


@pytest.mark.parametrize("kernels", ["reference", pytest.param("triton", marks=pytest.mark.triton)])
@pytest.mark.parametrize("family", ["qwen2_5_vl"], indirect=True)
def test_other_back_ends_give_the_same_answers(root, family, models, kernels):
    assert deviation(root, family, only(models, "dora"), count=3, kernels=kernels)[0] < 2e-3


@pytest.mark.parametrize("form", [quantizers.fp8(), quantizers.nf4()], ids=["fp8", "nf4"])
@pytest.mark.parametrize("family", ["qwen2_5_vl"], indirect=True)
def test_a_quantized_decoder_and_tower_keep_their_values(root, family, form, tmp_path):
    base, twin = tmp_path / "base", tmp_path / "twin"
    quantizers.write(root / "base", base, form, twin=twin)
    tiny.edit_json(base / "config.json", quantization_config=form.config | {"ignore": ["lm_head"]})
    models = {name: towers.oracle(twin, name and root / name) for name in (None, "everywhere")}
    assert deviation(root, family, models, base)[0] < 3e-4


def rename(folder, file, pairs):
    def renamed(key):
        for old, new in pairs:
            key = re.sub(old, new, key)
        return key

    before = (folder / file).read_bytes()
    tiny.edit_tensors(folder, lambda tensors: {renamed(k): v for k, v in tensors.items()}, file)
    assert (folder / file).read_bytes() != before


def test_a_base_and_its_adapters_may_each_use_either_layout_of_names(
    root, family, models, tmp_path
):
    """transformers saves the older names, and PEFT the newer."""
    base = shutil.copytree(root / "base", tmp_path / "base")
    adapter = shutil.copytree(root / "everywhere", tmp_path / "everywhere")
    text = "language_model.model." if family == "qwen2_audio" else "model."
    tower = "(visual|audio_tower|multi_modal_projector)"
    newer = [(f"^{text}", "model.language_model."), (f"^{tower}", r"model.\1")]
    rename(base, "model.safetensors", [*newer, ("^language_model.lm_head", "lm_head")])
    older = [(r"model\.language_model\.", text), (rf"model\.{tower}", r"\1")]
    rename(adapter, "adapter_model.safetensors", older)
    assert deviation(tmp_path, family, only(models, "everywhere"))[0] < 3e-4


def served(base):
    return ServedModel.open(Settings(model="base"), base)


def test_only_trained_tensors_count_as_a_change_to_the_tower(root, tmp_path):
    def untrain(tensors):
        return {k: v * ("lora_A" in k or "language_model" in k) for k, v in tensors.items()}

    tiny.edit_tensors(idle := shutil.copytree(root / "everywhere", tmp_path / "idle"), untrain)
    trained, untrained = map(served(root / "base").inspect, (root / "everywhere", idle))
    assert (trained.features, untrained.features) == (("lora", "tower"), ("lora",))
    assert trained.memory_bytes > untrained.memory_bytes


def test_a_tower_tensor_that_does_not_fit_is_refused_by_name(root, tmp_path):
    adapter = shutil.copytree(root / "everywhere", tmp_path / "adapter")

    def narrow(tensors):
        key = min(k for k in tensors if "lora_A" in k and "language_model" not in k)
        return tensors | {key: tensors[key][:, 1:]}

    tiny.edit_tensors(adapter, narrow)
    with pytest.raises(AdapterError, match=r"another base: .*(visual|audio_tower).*lora_A"):
        served(root / "base").inspect(adapter)


def test_processor_settings_are_read_from_either_file_and_never_guessed(root, family, tmp_path):
    base = shutil.copytree(root / "base", tmp_path / "base")
    data, apart = towers.some_file(family, 0, 1), base / "preprocessor_config.json"
    key = "feature_extractor" if family == "qwen2_audio" else "image_processor"
    nested = json.dumps({key: json.loads(apart.read_text())}, indent=1)
    apart.unlink()
    with pytest.raises(ModelError, match=r"preprocessor_config\.json"):
        BaseCheckpoint(base)
    (base / "processor_config.json").write_text(nested, "utf-8-sig", newline="\r\n")
    assert BaseCheckpoint(base).modality.inspect(data, None) == BaseCheckpoint(
        root / "base"
    ).modality.inspect(data, None)


@pytest.mark.parametrize("family", ["qwen2_audio"], indirect=True)
def test_a_tokenizers_template_for_text_never_hides_the_processors(root, tmp_path):
    base = shutil.copytree(root / "base", tmp_path / "base")
    (base / "chat_template.jinja").unlink()
    tiny.edit_json(base / "tokenizer_config.json", chat_template=tiny.CHAT_TEMPLATE)
    (adapter := tmp_path / "adapter").mkdir()
    (adapter / "chat_template.jinja").write_text(tiny.CHAT_TEMPLATE)
    tokenizers = served(base).tokenizers
    assert "<|AUDIO|>" in tokenizers.base.chat_template
    assert tokenizers.for_adapter(adapter).chat_template == tokenizers.base.chat_template
    tiny.edit_json(base / "tokenizer_config.json", chat_template="Hear <|AUDIO|>")
    assert served(base).tokenizers.base.chat_template == "Hear <|AUDIO|>"
    tiny.edit_json(base / "tokenizer_config.json", chat_template="You explain audio formats.")
    assert served(base).tokenizers.base.chat_template == tokenizers.base.chat_template


@pytest.mark.parametrize("family", ["qwen2_vl"], indirect=True)
def test_every_spelling_of_the_bound_on_pixels_scales_an_image_alike(root, family, tmp_path):
    base, data = shutil.copytree(root / "base", tmp_path / "base"), towers.some_file(family, 0, 1)
    bounds = {"min_pixels": 784, "max_pixels": 8 * 784}
    grids = [BaseCheckpoint(base).modality.inspect(data, 8).grid]
    for fields in (bounds, {"size": bounds}):
        (base / "preprocessor_config.json").write_text(json.dumps(fields))
        grids.append(BaseCheckpoint(base).modality.inspect(data, None).grid)
    assert grids == [(4, 1)] * 3
