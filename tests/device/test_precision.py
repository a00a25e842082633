"""Replayed 16-bit steps against transformers in float32, on weights with a real model's outliers.

A GPU runs four layers of Mistral 7B's width. The interpreter runs two narrow ones, in float16.
Pages are scattered, and whatever the kernels must not read is NaN.
"""

from contextlib import closing
from typing import NamedTuple

import numpy as np
import pytest
import torch
from kernel_cases import Chunk, batch_of, poison_scratch
from transformers import AutoConfig, AutoModelForCausalLM

from benchmarks.random_model import MISTRAL_7B, RandomBase
from lorafleet.kernels.batch import BASE_SLOT, PAGE_SIZE
from lorafleet.kernels.select import Sizes, choose_backend
from lorafleet.kernels.weights import EVERY, AdapterWeights, Update
from lorafleet.models.decoder.decoder import Decoder
from lorafleet.models.parallel import Parallelism

pytestmark = pytest.mark.triton

# A step gives each text's number of new tokens. Every text runs in all three slots at once.
if torch.cuda.is_available():
    PLACE, DTYPES = "cuda", ["bfloat16", "float16"]
    CONFIG = MISTRAL_7B | {"num_hidden_layers": 4}
    STEPS = [[600], [560, 30, 30], [1, 1, 1, 9], [1] * 4 + [40] * 7, *[[1] * 11] * 4, *[[1]] * 4]
else:
    PLACE, DTYPES = "cpu", ["float16"]
    CONFIG = MISTRAL_7B | {"num_hidden_layers": 2, "num_attention_heads": 4, "vocab_size": 256}
    CONFIG |= {"hidden_size": 256, "intermediate_size": 384, "num_key_value_heads": 1}
    STEPS = [[20, 14], [1, 1, 6, 5], [1] * 4, [1] * 4]

SLOTS = BASE, WEAK, STRONG = BASE_SLOT, 0, 1
ROLES = "q", "k", "v", "o", "gate", "up", "down"
OUTLIERS = [5, 77, 200]
SCORED = 4
"""Logits are compared at this many of each chunk's last tokens."""


class Weights(RandomBase):
    """A base and two adapters, whose values the 16-bit type holds exactly.

    A few channels of the residual stream, and of each MLP, are 1,000 times as large as the others.
    The weak adapter changes a layer's outputs by a few units of their last place.
    """

    def __init__(self, dtype):
        super().__init__(CONFIG)
        torch.manual_seed(0)
        self.dtype, modules = dtype, self.site_map.modules.values()
        self.tensors = {module.weight_name: self._tensor(module) for module in modules}
        strengths = {WEAK: 2 * torch.finfo(dtype).eps, STRONG: 0.3}
        sites = [site for site in self.site_map.sites.values() if site.spec.role in ROLES]
        self.updates = {
            slot: {site.number: self._update(site, strength) for site in sites}
            for slot, strength in strengths.items()
        }

    def _tensor(self, module):
        if module.kind == "norm":  # As in trained models, the gains make up for the outliers.
            gains = 1 + 0.2 * torch.randn(module.shape)
            gains[OUTLIERS] *= 0.005
            return (gains * 800 * (len(OUTLIERS) / len(gains)) ** 0.5).to(self.dtype)
        role = module.sites[0].spec.role
        if role != "embedding":
            # The outliers fix the norms' divisors, so only small outputs keep the stream bounded.
            size = 0.5 if role in ("o", "down") else 1
            return self._matrix(module.shape, role == "up", role == "down", size)
        values = torch.randn(module.shape)
        values[:, OUTLIERS] = 1000 + 50 * values[:, OUTLIERS]
        return values.to(self.dtype)

    def _matrix(self, shape, makes_outliers, reads_outliers, size=1):
        values = torch.randn(shape, device=PLACE) * size * shape[1] ** -0.5
        if makes_outliers:
            values[OUTLIERS] *= 1000
        if reads_outliers:
            values[:, OUTLIERS] /= 1000
        return values.to("cpu", self.dtype)

    def _update(self, site, strength):
        (outputs, inputs), role = site.spec.shape, site.spec.role
        a = self._matrix((16, inputs), False, role == "down")
        return Update(a, self._matrix((outputs, 16), role == "up", False), strength)

    def stored(self, module, outputs=EVERY, inputs=EVERY):
        tensor = self.tensors[module.weight_name]
        return tensor if module.kind == "norm" else tensor[outputs, inputs]

    def only(self, slot, roles):
        """The updates of a slot's adapter at the sites of some roles."""
        sites = [site for site in self.site_map.sites.values() if site.spec.role in roles]
        return {site.number: self.updates[slot][site.number] for site in sites}


class Schedule:
    """The texts of STEPS, and the tokens at which logits are compared."""

    def __init__(self):
        self.lengths, self.steps, decoded = [0] * max(map(len, STEPS)), [], []
        for counts in STEPS:
            self.steps.append([(text, self.lengths[text], n) for text, n in enumerate(counts)])
            for text, count in enumerate(counts):
                self.lengths[text] += count
                decoded += [max(counts) == 1] * min(count, SCORED)
        self.kinds = {"decoding": torch.tensor(decoded), "mixed": ~torch.tensor(decoded)}
        random = np.random.default_rng(0)
        self.texts = [random.integers(CONFIG["vocab_size"], size=n).tolist() for n in self.lengths]

    def scored(self, step):
        """The text and position of each token of a step whose logits are compared."""
        return [
            (text, position)
            for text, past, count in step
            for position in range(past, past + count)[-SCORED:]
        ]


@torch.no_grad()
def transformers_logits(weights, schedule, dtype, adapters):
    """The logits for each of `adapters`, whose updates are added as PEFT adds them."""
    with torch.device(PLACE):
        model = AutoModelForCausalLM.from_config(AutoConfig.for_model(**CONFIG), dtype=dtype)
    model.eval().load_state_dict(weights.tensors)
    names = {site.number: site.modules[0] for site in weights.site_map.sites.values()}
    scored = [token for step in schedule.steps for token in schedule.scored(step)]

    def hook(number, update):
        a, b = update.a.to(PLACE, dtype), update.b.to(PLACE, dtype)
        module = model.get_submodule(names[number])
        return module.register_forward_hook(lambda _, x, y: y + x[0] @ a.T @ b.T * update.scale)

    def logits(updates):
        hooks = [hook(number, update) for number, update in updates.items()]
        found = [model(torch.tensor([text], device=PLACE)).logits[0] for text in schedule.texts]
        for handle in hooks:
            handle.remove()
        return torch.stack([found[text][position] for text, position in scored]).double().cpu()

    return {name: logits(updates) for name, updates in adapters.items()}


def our_logits(weights, schedule, adapters, monkeypatch):
    """The logits for each slot, from steps that replay the decoder's graphs."""
    tokens, texts = len(SLOTS) * max(map(sum, STEPS)), schedule.texts
    sizes = Sizes(2, len(weights.site_map.sites), 1, tokens, len(SLOTS) * len(texts))
    dtype, vocab_size = str(weights.dtype).removeprefix("torch."), CONFIG["vocab_size"]
    poison_scratch(monkeypatch)
    with closing(choose_backend("triton", "auto", dtype, sizes)) as backend:
        buffers, allocate = [], backend.buffer

        def buffer(*arguments, **named):
            buffers.append(allocate(*arguments, **named))
            return buffers[-1]

        with monkeypatch.context() as patch:
            patch.setattr(backend, "buffer", buffer)
            shard = Parallelism().shard(weights.spec, 0)
            decoder = Decoder(weights, backend, "none", tokens, shard, None)
        each = max(schedule.lengths) // PAGE_SIZE + 1
        block_table = torch.randperm(sizes.sequences * each).int().to(backend.device)
        forward = decoder.bind(len(block_table), block_table[None])
        for slot in WEAK, STRONG:
            backend.install(slot, backend.pack_adapter(AdapterWeights(adapters[slot], vocab_size)))

        found = []
        for step in schedule.steps:
            members = [(slot, *chunk) for slot in SLOTS for chunk in step]
            batch = batch_of(
                [Chunk(texts[t][past : past + n], past, slot=slot) for slot, t, past, n in members]
            )
            batch.chunks[:, 3] = [((slot + 1) * len(texts) + t) * each for slot, t, _, _ in members]
            for stale in buffers:
                stale.fill_(torch.nan)
            forward(batch)
            rows = [range(first, first + n)[-SCORED:] for first, n, _, _ in batch.chunks.tolist()]
            rows = [row for chunk in rows for row in chunk]
            pieces = (rows[first : first + 32] for first in range(0, len(rows), 32))
            logits = [decoder.logits(batch, piece)[:, :vocab_size].double() for piece in pieces]
            found.append(torch.cat(logits).cpu().view(len(SLOTS), -1, vocab_size))
    return dict(zip(SLOTS, torch.cat(found, 1), strict=True))


class Judge(NamedTuple):
    """transformers' logits in float32 and in the 16-bit type, by slot.

    `exact` also has them for each role of the weak adapter alone.
    """

    weights: Weights
    schedule: Schedule
    exact: dict
    narrow: dict

    def error_ratios(self, ours):
        """Our error over transformers', for each slot and for each adapter's change to the base."""

        def errors(logits):
            by_slot = {slot: logits[slot] - self.exact[slot] for slot in SLOTS}
            return by_slot | {
                (slot, BASE): by_slot[slot] - by_slot[BASE] for slot in (WEAK, STRONG)
            }

        theirs = errors(self.narrow)
        return {
            (kind, name): float(error[rows].norm() / theirs[name][rows].norm())
            for kind, rows in self.schedule.kinds.items()
            for name, error in errors(ours).items()
        }

    def shares(self, ours):
        """How much of each role's true effect is in the weak adapter's change to our logits.

        A least-squares fit finds an effect that is far below the rounding, which no norm would.
        """
        effects = torch.stack([self.exact[role] - self.exact[BASE] for role in ROLES], -1)
        change, shares = ours[WEAK] - ours[BASE], {}
        for kind, rows in self.schedule.kinds.items():
            fit = torch.linalg.lstsq(effects[rows].flatten(0, 1), change[rows].flatten()).solution
            shares |= {(kind, role): float(share) for role, share in zip(ROLES, fit, strict=True)}
        return shares

    def faults(self, ours):
        ratios = {key: ratio for key, ratio in self.error_ratios(ours).items() if not ratio <= 1.5}
        return ratios or {key: s for key, s in self.shares(ours).items() if not 0.7 < s < 1.3}


@pytest.fixture(scope="module", params=DTYPES)
def judge(request):
    weights, schedule = Weights(getattr(torch, request.param)), Schedule()
    adapters = {BASE: {}} | weights.updates
    by_role = {role: weights.only(WEAK, [role]) for role in ROLES}
    exact = transformers_logits(weights, schedule, torch.float32, adapters | by_role)
    narrow = transformers_logits(weights, schedule, weights.dtype, adapters)
    return Judge(weights, schedule, exact, narrow)


def test_graphs_are_as_exact_as_transformers_and_keep_a_weak_adapter(judge, monkeypatch):
    ours = our_logits(judge.weights, judge.schedule, judge.weights.updates, monkeypatch)
    assert judge.faults(ours) == {}


def test_the_judge_faults_twice_the_error_and_one_dropped_role_of_a_weak_adapter(judge):
    exact, narrow = judge.exact, judge.narrow
    doubled = {slot: 2 * narrow[slot] - exact[slot] for slot in SLOTS}
    assert judge.faults(doubled) == pytest.approx(dict.fromkeys(judge.error_ratios(narrow), 2))
    dropped = exact | {WEAK: exact[WEAK] - (exact["k"] - exact[BASE])}
    assert set(judge.faults(dropped)) == {("decoding", "k"), ("mixed", "k")}
