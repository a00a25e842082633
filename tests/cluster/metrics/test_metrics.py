"""Series for each adapter stay few, however many adapters there are."""

from pathlib import Path

from lorafleet.cluster.metrics.counts import Counts, shown
from lorafleet.cluster.metrics.labels import BASE, HIDDEN, MAX_NAMED, OTHER, Labels
from lorafleet.cluster.metrics.request_log import RequestRecord
from lorafleet.worker.engine.request import AdapterRef
from lorafleet.worker.engine.stats import Event


def serve(counts, name):
    ref = AdapterRef(name, Path(), 0, 0, name, 1)
    counts.events({Event("load", 0.1, ref): 1, Event("host_eviction", adapter=ref): 1})
    counts.request(RequestRecord("", model=name, adapter=ref, outcome="ok"))


def samples(counts, names=True):
    return [sample for family in shown(counts.families(), names) for sample in family.samples]


def requests(counts, names=True):
    own = (
        each for each in samples(counts, names) if each.name == "lorafleet_adapter_requests_total"
    )
    return {each.labels["adapter"]: each.value for each in own}


def test_thousands_of_adapters_add_no_series_and_a_busy_newcomer_gets_its_own():
    counts = Counts()
    for number in range(MAX_NAMED):
        serve(counts, f"a{number}")
    full = len(samples(counts))
    for number in range(5000):
        serve(counts, f"b{number}")
    assert len(samples(counts)) == full
    assert sum(requests(counts).values()) == MAX_NAMED + 5000 and requests(counts)[OTHER] == 5000
    for _ in range(20):
        serve(counts, "late")
    assert len(samples(counts)) == full and requests(counts)["late"] > 10


def test_equally_busy_adapters_keep_their_places_until_they_fall_idle():
    labels, names = Labels(), [f"a{number}" for number in range(2 * MAX_NAMED)]
    assert {labels.use(name, "", now) for now in range(300) for name in names} == {None}
    losers = {labels.use(name, "", now) for now in range(300, 900) for name in names[MAX_NAMED:]}
    assert losers == {None, *names[:MAX_NAMED]} and set(labels.digests) == set(names[MAX_NAMED:])


def test_without_names_adapters_count_together_and_their_total_never_falls():
    counts = Counts()
    counts.request(RequestRecord("", model="base", outcome="ok"))
    for name in (*(f"secret{number}" for number in range(MAX_NAMED)), *["secret"] * 20):
        serve(counts, name)
    assert sum(requests(counts).values()) < 1 + MAX_NAMED + 20  # One has lost its series.
    assert requests(counts, names=False) == {BASE: 1, HIDDEN: MAX_NAMED + 20}
    assert "secret" not in str(samples(counts, names=False))
    assert {s.name for s in samples(counts, names=False)} == {s.name for s in samples(counts)}
