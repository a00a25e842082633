"""A real fleet that grows from one replica to two under load, shrinks again, and loses its GCS."""

from contextlib import ExitStack

import clusters
import pytest
import servers
from clusters import wait_for

pytestmark = [pytest.mark.cluster, pytest.mark.filterwarnings("ignore:deprecated")]


@pytest.fixture(scope="module")
def fleet(base, startup_adapters, tmp_path_factory):
    folder = tmp_path_factory.mktemp("autoscaling")
    flags = ["--max-replicas=2", "--target-ongoing-requests=4", "--downscale-delay=0"]
    flags += ["--max-loras=1", *(f"--adapter={n}={path}" for n, path in startup_adapters.items())]
    with (
        clusters.serving(base, folder / "data", *flags, env=clusters.braked(folder)) as cluster,
        cluster.slowly(),
    ):
        yield cluster


def test_the_fleet_grows_under_load_and_drains_a_replica_before_it_stops(
    fleet, startup_adapters, expected
):
    (first,) = fleet.replicas()
    with ExitStack() as staying:
        staying.enter_context(fleet.send("first"))
        with ExitStack() as crowd:
            for _ in range(7):
                crowd.enter_context(fleet.send("first"))
            wait_for(lambda: len(fleet.replicas()) == 2)
            wait_for(lambda: all(replica["adapters"] for replica in fleet.replicas()))
            (second,) = (replica for replica in fleet.replicas() if replica["id"] != first["id"])
            stream = fleet.openai.completions.create(
                model="first", prompt="hi", stream=True, extra_body=servers.ENDLESS
            )
            staying.enter_context(stream)
            assert stream.response.headers["x-lorafleet-replica"] == second["id"]

        # Each replica has one request now, so whichever goes has something to finish.
        wait_for(lambda: len(fleet.replicas()) == 1)
        pids = {first["pids"][0], second["pids"][0]}
        assert fleet.tokens("first") == expected(startup_adapters["first"])
        steps = fleet.metric("steps_total")  # For longer than an idle replica takes to stop.
        wait_for(lambda: fleet.metric("steps_total") > steps + 80)
        assert pids <= fleet.pids()
        assert fleet.metric("request_moves_total") == 0
        assert fleet.metric("requests_total", outcome="server_error") == 0
    wait_for(lambda: len(pids & fleet.pids()) == 1)
    assert "Traceback" not in fleet.log, fleet.log


def test_a_dead_gcs_drains_the_server_and_ends_it(fleet, startup_adapters, expected):
    wanted = expected(startup_adapters["second"])
    fleet.assert_drains(lambda: fleet.kill_one("gcs_server"), "first", "second", wanted)
    fleet.assert_exit(1)
    assert "lorafleet: Ray's GCS has died" in fleet.log
