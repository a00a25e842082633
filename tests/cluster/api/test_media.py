"""Media parts on their way to a replica."""

import asyncio
import base64
import ssl
import threading
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import in_process
import numpy as np
import openai
import pytest
import towers
from PIL import Image
from transformers import AutoTokenizer

from lorafleet.cluster.api.openai.parts import read_files, template_content
from lorafleet.cluster.budget import Budget, Share
from lorafleet.cluster.errors import TooLarge
from lorafleet.models.errors import RequestError
from lorafleet.models.limits import LIMITS

PNG = towers.some_file("qwen2_vl", 0)
TEXT = base64.b64encode(PNG).decode()


@contextmanager
def hosting():
    """Yields HOST:PORT, and the paths that have been asked for."""
    asked, ended = [], threading.Event()

    class Files(BaseHTTPRequestHandler):
        def do_GET(self):
            asked.append(self.path)
            _, name, *rest = self.path.split("/", 2)
            self.send_response({"to": 302, "missing": 404}.get(name, 200))
            self.send_header("location", "".join(rest))
            self.end_headers()
            with suppress(OSError):
                self.wfile.write(PNG)
                while name in ("slow", "endless") and not ended.wait(0.05 * (name == "slow")):
                    self.wfile.write(b"x" if name == "slow" else bytes(2**20))

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Files) as server:
        threading.Thread(target=server.serve_forever, args=(0.02,)).start()
        try:
            yield f"127.0.0.1:{server.server_port}", asked
        finally:
            ended.set()
            server.shutdown()


def image(url):
    return {"type": "image_url", "image_url": {"url": url, "detail": "auto"}}


def room(limit=2**30):
    return Share(Budget("memory for open requests", limit))


def files(*parts, kind="image", hosts=(), limit=2**30):
    return asyncio.run(read_files([list(parts)], kind, hosts, room(limit)))


def test_base64_is_read_however_it_was_written():
    urlsafe = base64.urlsafe_b64encode(PNG).decode().rstrip("=")
    texts = [TEXT, urlsafe, base64.encodebytes(PNG).decode(), TEXT.replace("+", "%2B")]
    assert files(*(image(f"DATA:image/jpeg;base64,{text}") for text in texts)) == (PNG,) * 4
    audio = [{"type": "input_audio", "input_audio": {"data": TEXT, "format": "mp3"}}]
    audio += [{"type": "audio_url", "audio_url": {"url": f"data:;base64,{TEXT}"}}]
    assert files(*audio, kind="audio") == (PNG, PNG)


@pytest.mark.parametrize("kind", [None, "image"])
def test_text_parts_keep_their_own_fields_in_transformers_form(kind):
    parts = [{"type": "input_text", "text": "a", "lang": "sv", "image": None}, "b"]
    wanted = [{"type": "text", "text": "a", "lang": "sv"}, {"type": "text", "text": "b"}]
    assert (files(*parts, kind=kind), template_content(parts)) == ((), wanted)


@pytest.mark.parametrize(
    ("parts", "cause"),
    [
        ([image("data:;base64,"), image("data:;base64,é!")], "part 2: .* not valid base64"),
        ([image("data:image/svg+xml,<svg/>")], "must have the form"),
        ([image("photo.png")], "must be a data: URL"),
        ([image(None)], r"needs a text in image_url\.url"),
        ([{"type": "input_audio"}], "only text and image parts"),
        ([{"type": ["video_url"]}], "only text and image parts"),
        ([image("data:;base64,")] * 33, "33 media parts, and the most is 32"),
    ],
)
def test_a_bad_part_is_refused_with_the_cause(parts, cause):
    with pytest.raises(RequestError, match=cause):
        files(*parts)


def test_only_allowed_hosts_are_asked_even_through_redirects():
    with hosting() as (ours, asked), hosting() as (other, never_asked):
        hop = f"http://{ours}/to/"
        assert files(image(hop * 3 + "/photo"), hosts=[ours]) == (PNG,) and len(asked) == 4
        for url, hosts, cause in [
            (f"http://{other}/photo", [], "must be a data: URL"),
            (f"http://{other}/photo", [ours], "not allowed"),
            (f"http://{other}/photo", ["127.0.0.1"], "not allowed"),
            (f"http://{ours}@{other}/photo", [ours], "not allowed"),
            (f"{hop}http://{other}/photo", [ours], "not allowed"),
            (f"ftp://{other}/photo", [other], "must be a data: URL"),
            (hop * 4 + "/photo", [ours], "redirects more than 3 times"),
            (f"http://{ours}/missing", [ours], "status 404"),
            (f"http://{ours}/\0", [ours], "cannot be fetched"),
        ]:
            with pytest.raises(RequestError, match=cause):
                files(image(url), hosts=hosts)
        assert never_asked == []


def test_the_trusted_certificates_are_not_loaded_for_each_url(monkeypatch):
    with hosting() as (host, _):
        photo = image(f"http://{host}/photo")
        files(photo, hosts=[host])
        loads = []
        monkeypatch.setattr(ssl.SSLContext, "load_verify_locations", lambda *_: loads.append(1))
        assert files(photo, photo, hosts=[host]) == (PNG, PNG) and not loads


def test_a_download_is_limited_in_size_and_time(monkeypatch):
    with hosting() as (host, _):
        with pytest.raises(TooLarge, match="48 MiB"):
            files(image(f"http://{host}/endless"), hosts=[host])
        with pytest.raises(TooLarge, match="memory for open requests"):
            files(image(f"http://{host}/endless"), hosts=[host], limit=2**22)
        monkeypatch.setattr(LIMITS.media, "fetch_seconds", 0.3)
        with pytest.raises(RequestError, match=r"more than 0\.3 seconds"):
            files(image(f"http://{host}/slow"), hosts=[host])


def chat(server, *parts, model="tuned"):
    return server.openai.chat.completions.create(
        model=model,
        messages=[{"role": "user", "content": [{"type": "text", "text": "what"}, *parts]}],
        max_tokens=4,
        temperature=0,
        logprobs=True,
        logit_bias={towers.PLACEHOLDER: -100, 319: -100},
        extra_body={"return_token_ids": True, "ignore_eos": True},
    )


@pytest.mark.parametrize("family", ["qwen2_5_vl", "qwen2_audio"])
def test_the_openai_client_gets_pefts_answer_or_the_cause(family, tmp_path):
    base = towers.make_base(tmp_path / "base", family)
    adapter = towers.make_adapter(tmp_path / "adapter", base, modules_to_save=["lm_head"])
    towers.save_processor(adapter, family, **towers.OTHER_PROCESSOR[family])
    data = [towers.some_file(family, size, size) for size in range(2)]
    parts = list(map(towers.part, data))
    with hosting() as (host, _):
        if family == "qwen2_audio":
            faults = {"longer than the 2 seconds": towers.recorded(towers.tones(0, 2.1))}
            faults |= {"too short": towers.recorded([]), "only text and audio": PNG}
            faults |= {"cut off": data[1][:-4000]}
        else:
            noise = np.random.default_rng(0).integers(256, size=(2200, 2200, 3), dtype=np.uint8)
            data += [PNG, towers.saved(Image.fromarray(noise), "BMP")]  # 19 MB as base64.
            parts += [image(f"http://{host}/photo"), towers.part(data[-1])]
            faults = {"broken": PNG[:-200], "200 times": towers.saved(towers.picture(0, 402, 2))}
        flags = f"--adapter=tuned={adapter}", f"--media-host={host}"
        with in_process.serving(base, tmp_path / "data", *flags) as server:
            for cause, file in faults.items():
                with pytest.raises(openai.BadRequestError, match=cause):
                    chat(server, parts[0], towers.part(file))
            with pytest.raises(openai.BadRequestError, match="2 placeholders"):
                chat(server, parts[0], {"type": "text", "text": "<media>"})
            with pytest.raises(openai.BadRequestError, match="maximum context length"):
                chat(server, *[parts[1]] * 20)
            (choice,) = chat(server, *parts).choices
            assert "processor" in server.http.get("/v1/adapters/tuned").json()["features"]
            assert "Traceback" not in server.log
    content = [{"type": "text", "text": "what"}, *[{"type": "media"}] * len(parts)]
    tokenizer = AutoTokenizer.from_pretrained(base)
    ids = tokenizer.apply_chat_template([{"role": "user", "content": content}]).input_ids
    model = towers.oracle(base, adapter, processor=adapter)
    expected = towers.logprobs(model, ids, data, choice.token_ids)
    assert [score.logprob for score in choice.logprobs.content] == pytest.approx(expected, abs=3e-4)
