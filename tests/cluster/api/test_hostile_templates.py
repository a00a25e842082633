"""An adapter's chat template can neither stall the server nor starve other adapters."""

from concurrent.futures import ThreadPoolExecutor, wait

import pytest

ENDLESS = "{% for a in range(99999) %}{% for b in range(99999) %}{% endfor %}{% endfor %}"


def test_registration_refuses_a_template_that_breaks_a_limit(server, new_adapter):
    folder = new_adapter()
    (folder / "chat_template.jinja").write_text("{{ 'x' * 10 ** 10 }}")
    reply = server.put("greedy-template", folder)
    assert reply.status_code == 400
    assert "chat template needs more than 512 MiB" in reply.json()["error"]["message"]


@pytest.mark.slow  # Each render spins until its limit.
def test_a_flood_on_a_template_that_spins_starves_no_other_adapter(server, new_adapter):
    def chat(model, content):
        messages = [{"role": "user", "content": content}]
        body = {"model": model, "messages": messages, "max_tokens": 1}
        return server.http.post("/v1/chat/completions", json=body)

    folder = new_adapter()
    template = f"{{% if messages[0].content == 'spin' %}}{ENDLESS}{{% endif %}}Hello"
    (folder / "chat_template.jinja").write_text(template)
    assert server.put("spinner", folder).status_code == 201
    with ThreadPoolExecutor(40) as threads:  # More than asyncio's own pool ever has.
        flood = [threads.submit(chat, "spinner", "spin") for _ in range(40)]
        wait(flood, return_when="FIRST_COMPLETED")
        assert [chat(model, "Hi").status_code for model in ("base", "first")] == [200, 200]
        assert not all(each.done() for each in flood)
    replies = {each.result().status_code: each.result() for each in flood}
    assert replies.keys() == {400, 429}
    assert "runs for more than 2 seconds" in replies[400].json()["error"]["message"]
    assert "retry-after" in replies[429].headers
    assert chat("spinner", "Hi").status_code == 200
    assert server.http.delete("/v1/adapters/spinner").is_success
