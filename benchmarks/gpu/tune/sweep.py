"""Searches for the fastest tiles, one field of one tile at a time.

- It runs steps of a few layers as a server would, and sees which cases their launchers ask for.
- A candidate is timed in the graph of the whole step. So weights pass through the L2 cache as they
  do in service, and kernels that run side by side compete as they do there.
- A candidate runs only if it neither spills nor overflows shared memory, and is timed only if the
  step's results are right. It wins only if it beats the incumbent in nearly every round, and if
  it loses less than that in a *contrast*: a step of the same size, with other adapters or contexts.
- Winners are saved at once, so a sweep that is cut short loses nothing.
"""

import math
import statistics
from collections.abc import Callable
from contextlib import closing, contextmanager, suppress
from functools import partial
from itertools import count
from typing import NamedTuple

import torch

from lorafleet.kernels.triton.winners import add_winners, cache_path

from ..checking import CheckedModel, WatchedTriton
from ..devices import open_device, race
from ..draws import Draws, Sampler
from ..isolation import Starting, Trying, summary
from ..precompile import Precompiler, Variant
from ..workload import Model, open_backend

_ROUNDS = 9
_LEAST_GAIN = 0.002
"""The share of the step's time that a winner must save, in all rounds but one."""
_ERROR_GROWTH = 2
"""How many times the first tiles' error a candidate may have."""
_LEAST_WEIGHT_BYTES = 240e6
_CHECKED_LAYERS = 2
"""These are few, since rounding errors grow with each layer and would hide a fault."""


class Turn(NamedTuple):
    """One visit to a `Load` or to `Draws`. A pass tunes each case only once."""

    number: int
    load: object

    def __str__(self):
        return f"pass {self.number}: {self.load}"


class Subject(NamedTuple):
    """What a visit runs."""

    run: Callable
    checker: Callable
    """Returns a function that runs the subject, and gives its error against the reference."""
    most_error: float
    run_contrast: Callable | None = None

    @staticmethod
    def of(model, checked, load):
        run, run_contrast = (
            partial(model.step, model.batch(each)) for each in (load, contrast(load))
        )
        return Subject(run, partial(checked.checker, load), checked.most_error, run_contrast)


def contrast(load):
    """A step with the same cases, in which all tokens share an adapter and contexts differ."""
    context = 512 if load.context > 512 else load.context * (8 if load.decoding <= 32 else 1)
    return load._replace(adapters=min(load.adapters, 1), context=context)


class Ask(NamedTuple):
    """A launcher's request for a tile."""

    tunable: object
    case: tuple

    def __str__(self):
        fields = ", ".join(f"{name}={value}" for name, value in self.case._asdict().items())
        return f"{self.tunable.name}({fields})"

    @property
    def key(self):
        return self.tunable.name, self.case[1:]


def tune(source, loads, lora_rank, dtype, turns, history):
    """The sweep as a session for `run_isolated`. The model has room for any of `loads`."""
    torch.manual_seed(0)
    device, loads = open_device(), [*loads, *map(contrast, loads)]
    with closing(Precompiler(device)) as compiler:
        base = source.open(_CHECKED_LAYERS)
        model = checked = CheckedModel(device, base, loads, source.quantization, dtype)
        if (timed_layers := _timed_layers(source)) > len(base.spec.layers):
            base = source.open(timed_layers)
            backend = open_backend(device, base, loads, dtype, WatchedTriton)
            model = Model(backend, base, loads, source.quantization)
            backend.fill_caches(std=1)
        sweep = Sweep(device, device.tiles(model.backend.cache_dtype), compiler, history)
        for turn in turns:
            yield Starting(turn)
            if isinstance(turn.load, Draws):
                sampler = Sampler(device, model.backend, turn.load)
                subject = Subject(sampler.run, sampler.checker, sampler.most_error)
            else:
                model.install(lora_rank, turn.load.adapted)
                checked.install(lora_rank, turn.load.adapted)
                subject = Subject.of(model, checked, turn.load)
            yield from sweep.visit(turn, subject)


def _timed_layers(source):
    """How many layers to time, so that they have far more weights than the L2 cache holds."""
    base = source.open()
    layers = base.spec.layers
    weights = sum(math.prod(site.shape) * (site.experts or 1) for site in layers[0].sites())
    is_packed = base.is_quantized or source.quantization != "none"
    timed = math.ceil(_LEAST_WEIGHT_BYTES / (weights * (0.5 if is_packed else 2)))
    return min(timed, len(layers))


class Sweep:
    """The search for a device's tiles. `history` has this sweep's records from before a crash."""

    def __init__(self, device, tiles, compiler, history=()):
        self._device, self._tiles, self._compiler = device, tiles, compiler
        self._tuned = {(record["pass"], record["ask"]) for record in history if "kept" in record}
        # A value that has crashed one case would probably crash the others.
        self._banned = [record["suspect"] for record in history if record.get("suspect")]

    def visit(self, turn, subject):
        """Tune the cases that a load asks for. Yields a record for each trial and for each case."""
        step = _Step(self._device, self._tiles, subject, self._compiler)
        if step.error > subject.most_error:
            raise ArithmeticError(f"the present tiles are wrong, with an error of {step.error:.3g}")
        about = {"case": str(turn), "pass": turn.number}
        # A winner may lead to other cases, as when a product moves from cuBLAS to our kernel.
        while asks := [ask for ask in step.asks() if (turn.number, str(ask)) not in self._tuned]:
            for axis in count():
                # All cases go along their axes together, which gives the compilers enough work.
                fields = {ask: list(ask.tunable.choices(ask.case))[axis:][:1] for ask in asks}
                if not any(fields.values()):
                    break
                for message in self._search(step, fields):
                    yield about | message if isinstance(message, dict) else message
            for ask in asks:
                self._tuned.add((turn.number, str(ask)))
                tile, guess = (
                    self._tiles.choose(*ask),
                    ask.tunable.guess(self._tiles.target, ask.case),
                )
                self._keep(ask, tile)
                yield about | {"ask": str(ask), "kept": tile._asdict(), "guess": guess._asdict()}
        yield about | {"error_before": step.error, "speedup": step.speedup()}

    def _search(self, step, fields):
        """Try each value of one field for each ask, and keep those that win."""
        trials = [
            (ask, field, value)
            for ask, some in fields.items()
            for field in some
            for value in ask.tunable.choices(ask.case)[field]
            if value != getattr(self._tiles.choose(*ask), field)
            and [ask.tunable.name, field, value] not in self._banned
        ]
        for ask, field, value in trials:
            step.prepare(ask, self._tiles.choose(*ask)._replace(**{field: value}))
        for ask, field, value in trials:
            tile = self._tiles.choose(*ask)._replace(**{field: value})
            yield Trying([ask.tunable.name, field, value])
            outcome = step.judge(ask, tile)
            yield Trying(None)
            if outcome.get("won"):
                self._keep(ask, tile)
            yield {"ask": str(ask), "tile": tile._asdict()} | outcome

    def _keep(self, ask, tile):
        """Use and save a tile. A guess is saved too, so that it does not lose to a neighbour's."""
        by_rows = {ask.case[0]: _fields(ask, tile)}
        self._tiles.winners.setdefault(ask.key, {}).update(by_rows)
        name, itemsize = self._device.name, self._tiles.target.itemsize
        add_winners(cache_path(name), name, itemsize, {ask.key: by_rows})


def _fields(ask, tile):
    return {field: getattr(tile, field) for field in ask.tunable.choices(ask.case)}


class _Step:
    """One load's step, on which candidates are compiled, checked and timed."""

    def __init__(self, device, tiles, subject, compiler):
        self._device, self._tiles, self._compiler, self._subject = device, tiles, compiler, subject
        device.replayed = []  # From now on the tiles change, so no work may replay an old graph.
        with device.dry_run() as launches:
            self._works = self._works_of(subject.run)
        self._present = compiler.submit(launches)
        self._check = subject.checker()  # The reference runs while the compilers do.
        self._compiler.faults(self._present)
        self.error = self._check()
        self._first = self._graph(self._works)
        self._most_error = min(_ERROR_GROWTH * self.error + 1e-5, subject.most_error)

    def asks(self, works=None):
        """What the launchers ask for now, in order and each once."""
        asked, choose = {}, self._tiles.choose

        def noting(tunable, case):
            asked[Ask(tunable, case)] = None
            return choose(tunable, case)

        with self._choosing(noting), self._device.dry_run():
            _run(works or self._works)
        return list(asked)

    def prepare(self, ask, tile):
        """Start compiling a candidate. One that raises is left to `judge`."""
        with suppress(Exception), self._using(ask, tile):
            self._compiler.submit(self._launches())

    def judge(self, ask, tile):
        """Compile, check and time a candidate, and say how far it came."""
        try:
            with self._using(ask, tile):
                launches = self._launches()
        except Exception as cause:
            return {"dropped": summary(cause)}
        if _described(launches) == _described(self._launches()):
            return {"same": True}  # The field has no effect beside the tile's other fields.
        if faults := self._compiler.faults(self._compiler.submit(launches) - self._present):
            return {"dropped": faults[0]}
        works = [work for work in self._works if ask in self.asks([work])]
        try:
            with self._using(ask, tile):
                error = self._check()
                candidate = self._graph(works) if error <= self._most_error else None
        except Exception as cause:
            self._device.synchronize()  # If the device is ruined, this ends the process.
            error, candidate = summary(cause), None
        if candidate is None:
            if self._check() > self._most_error:  # This also clears the NaN that it has left.
                raise ArithmeticError("a candidate has damaged the back end's state")
            return {"wrong": error} if isinstance(error, float) else {"dropped": error}
        outcome = self._contest(self._graph(works), candidate)
        if outcome["won"] and self._subject.run_contrast:
            ratio = self._ratio_in_contrast(ask, tile)
            outcome |= {"won": ratio + outcome["time_ratio"] < 2, "contrast_ratio": ratio}
        return outcome

    def _contest(self, incumbent, candidate):
        ratios = []
        for old, new in race(self._device, [incumbent, candidate], _ROUNDS):
            ratios.append(new / old)
            if sum(ratio > 1 - _LEAST_GAIN for ratio in ratios) > 1:
                return {"won": False, "time_ratio": statistics.median(ratios)}
        return {"won": True, "time_ratio": statistics.median(ratios)}

    def _ratio_in_contrast(self, ask, tile):
        works = self._works_of(self._subject.run_contrast)
        with self._using(ask, tile):
            candidate = self._graph(works)
        ratio = self._time_ratio(self._graph(works), candidate)
        self._subject.run()  # Graphs read the batch that ran last.
        return ratio

    def speedup(self):
        """How many times as fast the step has become since the visit began."""
        return 1 / self._time_ratio(self._first, self._graph(self._works))

    def _time_ratio(self, old, new):
        return statistics.median(
            after / before for before, after in race(self._device, [old, new], 5)
        )

    def _works_of(self, run):
        """Run a step, and return the works that a server would replay as graphs."""
        works = self._device.replayed = []
        run()
        self._device.replayed = []
        return works

    def _launches(self):
        with self._device.dry_run() as launches:
            _run(self._works)
        return launches

    def _graph(self, works):
        return self._device.graph(lambda: _run(works))

    def _using(self, ask, tile):
        choose = self._tiles.choose
        return self._choosing(lambda *asked: tile if asked == ask else choose(*asked))

    @contextmanager
    def _choosing(self, choose):
        self._tiles.choose = choose
        try:
            yield
        finally:
            del self._tiles.choose


def _described(launches):
    return [(Variant.of(launch), launch.grid) for launch in launches]


def _run(works):
    for work in works:
        work()
