"""A fleet that grows from one replica to two under load, and shrinks again."""

from contextlib import ExitStack

import pytest
import servers

pytestmark = pytest.mark.slow


def test_the_fleet_grows_under_load_and_drains_a_replica_before_it_stops(
    base, new_adapter, expected, tmp_path
):
    flags = ["--max-replicas", "2", "--target-ongoing-requests", "4", "--downscale-delay", "0"]
    flags += ["--adapter", f"busy={(adapter := new_adapter())}"]
    with (
        servers.serving(base, tmp_path / "data", *flags, env=servers.braked(tmp_path)) as server,
        ExitStack() as staying,
    ):
        (tmp_path / "slow").touch()
        (first,) = server.replicas()
        staying.enter_context(server.send("busy"))
        with ExitStack() as crowd:
            for _ in range(7):
                crowd.enter_context(server.send("busy"))
            servers.wait_for(lambda: len(server.replicas()) == 2)
            servers.wait_for(lambda: all(each["adapters"] for each in server.replicas()))
            (second,) = (each for each in server.replicas() if each["id"] != first["id"])
            stream = server.openai.completions.create(
                model="busy", prompt="hi", stream=True, extra_body=servers.ENDLESS
            )
            assert stream.response.headers["x-lorafleet-replica"] == second["id"]

        # Each replica has one request now, so whichever goes has something to finish.
        servers.wait_for(lambda: len(server.replicas()) == 1)
        pids = {first["pids"][0], second["pids"][0]}
        assert server.tokens("busy") == expected(adapter)
        steps = server.metric("steps_total")  # For longer than an idle replica takes to stop.
        servers.wait_for(lambda: server.metric("steps_total") > steps + 80)
        assert pids <= {each.pid for each in server.processes()}
        assert server.metric("request_moves_total") == 0
        assert server.metric("requests_total", outcome="server_error") == 0
        stream.close()
        staying.close()
        servers.wait_for(lambda: len(pids & {each.pid for each in server.processes()}) == 1)
        assert "Traceback" not in server.log, server.log
