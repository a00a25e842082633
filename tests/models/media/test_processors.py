"""An adapter's processor file reads its requests' media, as it does in transformers."""

import json
import shutil

import pytest
import tiny
import towers
import transformers
from jobs import job_of, serving
from towers import PLACEHOLDER as MEDIA

from lorafleet.models.adapter.folder import adapter_files
from lorafleet.models.adapter.report import inspect_adapter
from lorafleet.models.checkpoint.base import BaseCheckpoint
from lorafleet.models.errors import AdapterError
from lorafleet.models.text.tokenizer import Tokenizers
from lorafleet.worker.local import LLM

IMAGE, AUDIO = "qwen2_vl", "qwen2_audio"
APART, TOGETHER = "preprocessor_config.json", "processor_config.json"
IDS = (1, 9, MEDIA, *range(30, 50))  # More than a page follows the media.
OWN = {
    IMAGE: {
        "fewer pixels": {"max_pixels": 6 * 784},
        "more pixels": {"min_pixels": 50 * 784, "max_pixels": 70 * 784},
        "other colours": {"image_mean": [0.5, 0.5, 0.5], "image_std": [0.5, 0.2, 0.5]},
        "other filter": {"resample": 0},
        "not normalized": {"do_normalize": False},
    },
    AUDIO: {
        "other window": {"n_fft": 512},
        "other padding": {"padding_value": 0.5},
        "padded in front": {"padding_side": "left"},
    },
}

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft")


@pytest.fixture(scope="module")
def roots(tmp_path_factory):
    """The adapters leave the tower alone, so they would share the base's embeddings."""
    roots = {family: tmp_path_factory.mktemp(family) for family in OWN}
    for family, root in roots.items():
        base = towers.make_base(root / "base", family)
        towers.make_adapter(root / "plain", base, target_modules=r".*language_model.*_proj")
    return roots


def saving(root, folder, **fields):
    family = json.loads((root / "base/config.json").read_text())["model_type"]
    return towers.save_processor(shutil.copytree(root / "plain", folder), family, **fields)


def features(root, folder):
    base = BaseCheckpoint(root / "base")
    tokenizers = Tokenizers(base.folder, modality=base.modality)
    return inspect_adapter(folder, base, "base", tokenizers, "float32").features


@pytest.mark.parametrize("family", OWN)
def test_each_adapter_gets_its_own_reading_of_one_file(roots, family, tmp_path):
    root, data = roots[family], towers.some_file(family, 0, 1 if family == IMAGE else 0)
    adapters = [saving(root, tmp_path / name, **fields) for name, fields in OWN[family].items()]
    model, answers = towers.oracle(root / "base", root / "plain"), set()
    sampling = {"temperature": 0, "logit_bias": {MEDIA: -100, 319: -100}}
    with serving(root / "base") as jobs:
        for folder in (root / "plain", *adapters):
            fields = {"media": (data,), "max_tokens": 3, "logprobs": 0}
            [said] = jobs.run(job_of(IDS, adapter=jobs.ref(folder), **sampling, **fields))
            model.folder = folder if folder in adapters else root / "base"
            answer = [score.chosen.logprob for score in said.scores]
            expected = towers.logprobs(model, IDS, [data], said.tokens)
            assert answer == pytest.approx(expected, abs=2e-4), folder.name
            answers.add(round(sum(answer), 3))
    assert len(answers) == 1 + len(adapters)


@pytest.mark.parametrize("family", OWN)
def test_only_a_processor_that_differs_from_the_bases_is_a_feature(roots, family, tmp_path):
    root, changed = roots[family], next(iter(OWN[family].values()))
    copy, custom = saving(root, tmp_path / "copy"), saving(root, tmp_path / "own", **changed)
    tiny.edit_json(copy / APART, processor_class="Another", note="Changes nothing.")
    assert custom / APART in adapter_files(custom)
    assert ["processor" in features(root, folder) for folder in (copy, custom)] == [False, True]

    # transformers 5 nests the settings, and reads those first.
    key = "image_processor" if family == IMAGE else "feature_extractor"
    (copy / TOGETHER).write_text(json.dumps({key: json.loads((custom / APART).read_text())}))
    (custom / TOGETHER).write_text(json.dumps({"processor_class": "Another"}))
    assert all("processor" in features(root, folder) for folder in (copy, custom))


def test_a_template_in_the_processors_file_comes_first(roots, tmp_path):
    base = BaseCheckpoint(roots[IMAGE] / "base")
    (tmp_path / "chat_template.jinja").write_text("The tokenizer's")
    (tmp_path / TOGETHER).write_text(json.dumps({"chat_template": "The processor's"}))
    saved, _ = transformers.ProcessorMixin.get_processor_dict(tmp_path)
    custom = Tokenizers(base.folder, modality=base.modality).for_adapter(tmp_path)
    assert custom.chat_template == saved["chat_template"] == "The processor's"


def test_the_operators_bound_lowers_an_adapters_and_never_raises_it(roots, tmp_path):
    base, data = (
        BaseCheckpoint(roots[IMAGE] / "base").modality,
        towers.saved(towers.picture(0, 280, 280)),
    )
    custom = base.for_adapter(towers.save_processor(tmp_path, IMAGE, max_pixels=16 * 784))
    assert [custom.inspect(data, most).tokens for most in (None, 9, 64)] == [16, 9, 16]
    assert base.inspect(data, 64).tokens == 64


@pytest.mark.parametrize(
    ("family", "fields", "cause"),
    [
        (IMAGE, {"patch_size": 16}, "patch_size is 16, and the tower takes 14"),
        (IMAGE, {"image_processor_type": "CLIPImageProcessor"}, "is CLIPImageProcessor"),
        (IMAGE, {"image_std": 1e-9}, "out of range"),
        (IMAGE, {"min_pixels": 2**27, "max_pixels": 2**28}, "min_pixels is above"),
        (IMAGE, {"min_pixels": 10**6}, "at most max_pixels"),
        (IMAGE, {"max_pixels": "1280*28*28"}, f"{APART}: max_pixels"),
        (AUDIO, {"feature_size": 80}, "feature_size is 80, and the tower takes 40"),
        (AUDIO, {"chunk_length": 30}, "give 3000 frames, and the tower takes 200"),
    ],
)
def test_a_processor_that_cannot_feed_the_tower_is_refused(roots, family, fields, cause, tmp_path):
    tiny.edit_json(towers.save_processor(tmp_path, family) / APART, **fields)
    with pytest.raises(AdapterError, match=cause):
        BaseCheckpoint(roots[family] / "base").modality.for_adapter(tmp_path)


def test_llm_checks_a_processor_as_registration_does(roots, tmp_path):
    root = roots[IMAGE]
    custom = saving(root, tmp_path / "own", max_pixels=6 * 784)
    with LLM(root / "base", {"own": custom}, kv_cache_gib=0.01, threads=1) as llm:
        assert llm.generate("Hello", "own", max_tokens=1)[0].token_ids
        with pytest.raises(ValueError, match="merge_size is 1"):
            llm.add_adapter("misfit", saving(root, tmp_path / "misfit", merge_size=1))


def test_a_base_without_a_tower_ignores_the_file(folder, untied_base):
    (folder / APART).write_text("Not even JSON.")
    report = inspect_adapter(
        folder, BaseCheckpoint(untied_base), "base", Tokenizers(untied_base), "float32"
    )
    assert "processor" not in report.features
