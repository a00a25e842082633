"""deploy/serve.yaml under the real `serve deploy`, watched by a real Prometheus."""

import json
import math
import re
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from itertools import cycle

import deployments
import pytest
from clusters import wait_for
from deployments import DEPLOY

pytestmark = pytest.mark.cluster

NAMES = ["a", "b", "c", "d"]
ADMIN, TENANT = "admin-6d1f0c", "tenant-93be27"


@pytest.fixture(scope="module")
def args(base, root, new_adapter, redis_url, tmp_path_factory):
    keys = tmp_path_factory.mktemp("keys") / "keys.json"
    keys.write_text(json.dumps({"keys": [{"key": TENANT, "tenant": "t", "use": "b"}]}))
    return {
        "keys_file": str(keys),
        "model": str(base),
        "served_model_name": "base",
        "dtype": "float32",
        "max_loras": 2,
        "kv_cache_gib": 0.25,
        "adapter_cache_gib": 0.25,
        "adapter": [f"early={new_adapter()}"],
        "adapter_root": [str(root)],
        "redis_url": redis_url,
        "data_dir": str(tmp_path_factory.mktemp("deployed") / "data"),
        "log_format": "json",
    }


@pytest.fixture(scope="module")
def fleet(args, tmp_path_factory):
    folder = tmp_path_factory.mktemp("ray")
    with deployments.ray_cluster(folder, LORAFLEET_ADMIN_KEY=ADMIN) as cluster:
        cluster.deploy(args, Replica=1, Gateway=1)
        cluster.connect(cluster.port, ADMIN)
        wait_for(lambda: cluster.http.get("/ready").status_code == 200)
        yield cluster
        assert "Traceback" not in cluster.log, cluster.log


@pytest.fixture(scope="module")
def answers(fleet, new_adapter, expected):
    folders = {name: new_adapter() for name in NAMES}
    assert [fleet.put(*pair).status_code for pair in folders.items()] == [201] * len(NAMES)
    return {name: expected(folder) for name, folder in folders.items()} | {"base": expected()}


def panel_queries():
    """Each panel's PromQL queries, by dashboard and title."""
    found = {}
    for file in (DEPLOY / "grafana").rglob("*.json"):
        for panel in json.loads(file.read_text())["panels"]:
            queries = (target["expr"] for target in panel.get("targets", ()))
            found[file.stem, panel["title"]] = [
                q.replace("$__rate_interval", "9m") for q in queries
            ]
    return found


def test_every_series_of_the_dashboards_and_alerts_exists_from_the_start(fleet):
    texts = [*map(str, panel_queries().values()), (DEPLOY / "prometheus/alerts.yml").read_text()]
    used = set(re.findall(r"lorafleet_\w+", " ".join(texts)))
    assert len(used) >= 12
    assert used - {sample.name for sample in fleet.metric_samples()} == {
        "lorafleet_adapter_resident"
    }


def test_the_monitoring_page_lists_every_series(fleet):
    page = (DEPLOY.parent / "docs/monitoring.md").read_text()
    names = re.findall(r"^# TYPE (?:lorafleet_)?(\S+)", fleet.http.get("/metrics").text, re.M)
    assert names and [name for name in names if f"`{name}`" not in page] == []


def test_request_id_comes_back_once_and_a_hang_up_frees_the_engine(fleet, answers):
    reply = fleet.http.get("/v1/models", headers={"x-request-id": "mine"})
    assert reply.headers.get_list("x-request-id") == ["mine"]
    assert {model["id"] for model in reply.json()["data"]} == {*answers, "early"}
    for stream in (False, True):
        with fleet.send("early", stream=stream):
            fleet.wait_for_load(running=1)
        fleet.wait_for_load(running=0)
    assert [line["outcome"] for line in fleet.logged_requests()] == ["aborted"] * 2


def test_a_gateway_inspects_adapters_with_weights_that_a_replica_lends(fleet, new_adapter):
    folder = new_adapter(use_dora=True, modules_to_save=["lm_head"], init_lora_weights="pissa")
    reply = fleet.put("borrower", folder)
    assert reply.status_code == 201, reply.text
    assert {"dora", "pissa", "whole_head"} <= set(reply.json()["features"])
    assert fleet.http.delete("/v1/adapters/borrower").is_success


def test_a_job_of_many_megabytes_reaches_a_replica(fleet):
    messages = [{"role": "user", "content": "hi", "name": "x" * 2**23}]
    body = {"model": "early", "messages": messages, "max_tokens": 1}
    assert fleet.http.post("/v1/chat/completions", json=body).status_code == 200


def test_deploying_again_loses_nothing_and_the_dashboards_show_the_load(
    fleet, args, answers, tmp_path
):
    earlier, (first,) = fleet.logged_requests(), fleet.replicas()
    done, sent, moment = threading.Event(), [], {}

    def client(stream):
        for name in cycle(answers):
            if done.wait(0.3):
                return
            reply = fleet.complete(name, stream=stream)
            assert reply.status_code == 200, reply.text
            bodies = re.findall(r"data: ({.*)", reply.text) if stream else [reply.text]
            tokens = [t for body in bodies for t in json.loads(body)["choices"][0]["token_ids"]]
            assert tokens == answers[name]
            sent.append((reply.headers["x-request-id"], name, reply.headers["x-lorafleet-replica"]))

    with deployments.prometheus(tmp_path, fleet.port, ADMIN) as api, ThreadPoolExecutor(2) as pool:

        def values(query):
            found = api("query", query=query, **moment)["result"]
            return [float(series["value"][1]) for series in found]

        wait_for(lambda: values("count_over_time(lorafleet_replicas[9m]) > 0"))
        clients = [pool.submit(client, stream) for stream in (False, True)]
        try:
            fleet.deploy(args, Replica=2, Gateway=2)
            wait_for(
                lambda: (
                    len({replica for *_, replica in sent}) == 2 or any(c.done() for c in clients)
                )
            )
            assert first["pids"] in [replica["pids"] for replica in fleet.replicas()]
            fleet.deploy(args, Replica=1, Gateway=2)
        finally:
            done.set()
        for caller in clients:
            caller.result()

        logged = fleet.logged_requests()
        new = [(e["request_id"], e["model"], e["replica"]) for e in logged if e not in earlier]
        assert Counter(new) == Counter(sent)
        queries, ended = panel_queries(), time.time()
        (scraped,) = wait_for(lambda: values(f"timestamp(lorafleet_replicas) > {ended}"))
        moment["time"] = scraped + 0.01  # On a busy machine, a later scrape may time out.
        for panel, expressions in queries.items():
            for query in expressions:
                assert (found := values(query)) and not any(map(math.isnan, found)), (panel, query)

        def total(board, title):
            return sum(values(*queries[board, f"{title} since the start"]))

        assert total("fleet", "Requests") == total("adapters", "Requests") == len(earlier + sent)
        for title, field, tokens in (("Prompt", "prompt", 3), ("Generated", "completion", 6)):
            before = sum(line[f"{field}_tokens"] for line in earlier)
            assert total("fleet", f"{title} tokens") == before + tokens * len(sent)
        assert len(values('lorafleet_requests_total{outcome="ok"} > 0')) == 2  # Both gateways.
        assert set(values("resets(lorafleet_steps_total[9m])")) == {0}
        (group,) = api("rules")["groups"]
        assert {rule["health"] for rule in group["rules"]} == {"ok"}


def test_keys_are_checked_and_reach_no_log_of_rays(fleet, answers):
    with fleet.using("wrong") as stranger, fleet.using(TENANT) as tenant:
        assert stranger.complete("b").status_code == 401
        assert stranger.http.get("/ready").status_code == 200
        assert [model.id for model in tenant.openai.models.list()] == ["base", "b"]
        assert tenant.complete("a").status_code == 404
        assert tenant.http.get("/metrics").status_code == 401
    assert fleet.files_with(ADMIN, TENANT) == []
