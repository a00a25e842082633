"""Series for each adapter stay few, however many adapters there are."""

import asyncio
import logging
from pathlib import Path
from unittest.mock import AsyncMock, Mock

import prometheus_client
from prometheus_client.parser import text_string_to_metric_families

from lorafleet.cluster.metrics.counts import Counts
from lorafleet.cluster.metrics.gauges import vllm_gauges
from lorafleet.cluster.metrics.labels import BASE, HIDDEN, OTHER, Labels
from lorafleet.cluster.metrics.request_log import RequestRecord, log_request
from lorafleet.cluster.metrics.scrape import Scraper, labelled_by_gateway
from lorafleet.cluster.metrics.series import Histogram, labelled_gauge, page
from lorafleet.models.limits import LIMITS
from lorafleet.worker.engine.request import AdapterRef
from lorafleet.worker.engine.stats import Event


def serve(counts, name):
    ref = AdapterRef(name, Path(), 0, 0, name, 1)
    counts.events({Event("load", 0.1, ref): 1, Event("host_eviction", adapter=ref): 1})
    counts.request(RequestRecord("", model=name, adapter=ref, outcome="ok"))


def parsed(text):
    families = text_string_to_metric_families(text.decode())
    return [sample for family in families for sample in family.samples]


def samples(counts, names=True):
    return parsed(page(counts.families(names)))


def requests(counts, names=True):
    found = (
        sample
        for sample in samples(counts, names)
        if sample.name == "lorafleet_adapter_requests_total"
    )
    return {sample.labels["adapter"]: sample.value for sample in found}


def test_thousands_of_adapters_add_no_series_and_a_busy_newcomer_gets_its_own():
    named = LIMITS.gateway.adapters_in_metrics
    counts = Counts()
    for number in range(named):
        serve(counts, f"a{number}")
    full = len(samples(counts))
    for number in range(5000):
        serve(counts, f"b{number}")
    assert len(samples(counts)) == full
    assert sum(requests(counts).values()) == named + 5000 and requests(counts)[OTHER] == 5000
    for _ in range(20):
        serve(counts, "late")
    assert len(samples(counts)) == full and requests(counts)["late"] > 10


def test_equally_busy_adapters_keep_their_places_until_they_fall_idle():
    named = LIMITS.gateway.adapters_in_metrics
    labels, names = Labels(), [f"a{number}" for number in range(2 * named)]
    assert {labels.use(name, "", now) for now in range(300) for name in names} == {None}
    losers = {labels.use(name, "", now) for now in range(300, 900) for name in names[named:]}
    assert losers == {None, *names[:named]} and set(labels.digests) == set(names[named:])


def test_without_names_adapters_count_together_and_their_total_never_falls():
    named = LIMITS.gateway.adapters_in_metrics
    counts = Counts()
    counts.request(RequestRecord("", model="base", outcome="ok"))
    for name in (*(f"secret{number}" for number in range(named)), *["secret"] * 20):
        serve(counts, name)
    assert sum(requests(counts).values()) < 1 + named + 20  # One has lost its series.
    assert requests(counts, names=False) == {BASE: 1, HIDDEN: named + 20}
    assert "secret" not in str(samples(counts, names=False))
    assert {s.name for s in samples(counts, names=False)} == {s.name for s in samples(counts)}


def test_a_histogram_has_the_samples_of_prometheus_clients_own():
    ours = Histogram("gap", "", (0.5, 1, 4))
    theirs = prometheus_client.Histogram("gap", "", buckets=(0.5, 1, 4), registry=None)
    for value, times in (0, 1), (0.5, 3), (0.75, 2), (4, 1), (9, 5):
        ours.observe(value, times)
        for _ in range(times):
            theirs.observe(value)
    wanted = parsed(prometheus_client.generate_latest(theirs))
    assert parsed(page([ours.family()])) == [s for s in wanted if s.name != "gap_created"]


def test_the_caches_usage_is_that_of_its_pages_or_of_its_states_whichever_is_larger():
    def usage(states_used, states_total):
        pages = {"pages_used": 10, "pages_total": 100, "running": 1, "waiting": 0, "slots_total": 1}
        engine = Mock(**pages, states_used=states_used, states_total=states_total)
        gauges = parsed(page(vllm_gauges([Mock(engine=engine)] * 2, "base", names=False)))
        return next(gauge.value for gauge in gauges if "usage" in gauge.name)

    assert [usage(0, 0), usage(1, 20), usage(6, 8)] == [0.1, 0.1, 0.75]


def test_a_label_may_hold_any_text():
    name = 'C:\\models\\new "zo\u00eb",x="y"}\n# HELP'
    (sample,) = parsed(page([labelled_gauge("up", "Up.", ("model",), [((name,), True)])]))
    assert (sample.labels, sample.value) == ({"model": name}, 1)


def test_gateways_that_count_for_themselves_each_have_every_series():
    counts = Counts()
    serve(counts, "a")
    merged = page(labelled_by_gateway(dict.fromkeys("xy", counts.families(True))))
    found = [(sample.name, sample.labels, sample.value) for sample in parsed(merged)]
    for gateway in "xy":
        wanted = [(s.name, s.labels | {"gateway": gateway}, s.value) for s in samples(counts)]
        assert [sample for sample in found if sample[1]["gateway"] == gateway] == wanted
    assert merged.count(b"# TYPE lorafleet_requests_total ") == 1


def test_scrapes_that_come_together_share_a_poll_but_none_gets_one_that_began_before_it():
    async def scrape():
        began, may_end = asyncio.Event(), asyncio.Event()

        async def statuses():
            began.set()
            await may_end.wait()
            return []

        registry = Mock(count=AsyncMock(side_effect=range(1, 100)))
        scraper = Scraper(Counts(), Mock(statuses=statuses), registry, "base")
        first = asyncio.create_task(scraper.text(False))
        await began.wait()
        later = [asyncio.create_task(scraper.text(False)) for _ in range(20)]
        await asyncio.sleep(0)
        later.pop().cancel()
        may_end.set()
        await first
        return await asyncio.gather(*later), registry.count.await_count

    pages, polls = asyncio.run(scrape())
    assert polls == 2 and all(b"\nlorafleet_adapters 2.0\n" in text for text in pages)


def test_token_gaps_are_counted_without_a_call_for_each_token():
    counts = Counts()
    counts.events({Event("token_gap", 0.5): 10**12})
    found = {sample.name: sample.value for sample in samples(counts)}
    assert found["lorafleet_time_between_tokens_seconds_count"] == 10**12
    assert not [name for name in found if name.endswith("_created")]


def test_lines_differ_in_their_line_id_even_if_a_caller_repeats_its_own_ids(caplog):
    with caplog.at_level(logging.INFO, "lorafleet.cluster.metrics.request_log"):
        for _ in range(2):
            log_request(RequestRecord("same", completion_id="cmpl-same"))
    assert len({record.fields["line_id"] for record in caplog.records}) == 2
