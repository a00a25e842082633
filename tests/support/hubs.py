"""A stand-in for the hub on loopback, which serves one folder under any model's name."""

import hashlib
import json
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from unittest.mock import patch
from urllib.parse import urlsplit

from huggingface_hub import constants


class _Routes(BaseHTTPRequestHandler):
    def do_GET(self):
        hub, path = self.server, urlsplit(self.path).path
        files = {each.name: each.read_bytes() for each in hub.folder.iterdir() if each.is_file()}
        parts = path.split("/")
        commit = next((each for each in parts if len(each) == 40), hub.commit)
        if "resolve" in parts:
            body = files[parts[-1]]
            hub.weights_sent += self.command == "GET" and path.endswith(".safetensors")
        elif "tree" in parts:
            tree = [{"type": "file", "path": n, "size": len(files[n]), "oid": "0"} for n in files]
            body = json.dumps(tree).encode()
        else:
            siblings = [{"rfilename": name} for name in files]
            body = json.dumps({"id": "org/base", "sha": commit, "siblings": siblings}).encode()
        self.send_response(200)
        self.send_header("content-length", len(body))
        self.send_header("x-repo-commit", commit)
        self.send_header("etag", f'"{hashlib.sha1(body).hexdigest()}"')
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    do_HEAD = do_GET

    def log_message(self, *_):
        pass


@contextmanager
def serving_models(folder, cache):
    """Yields the server, with `url`, `commit` and `weights_sent`. This process's client uses it."""
    with ThreadingHTTPServer(("127.0.0.1", 0), _Routes) as hub:
        hub.folder, hub.commit, hub.weights_sent = folder, "a" * 40, 0
        hub.url = f"http://127.0.0.1:{hub.server_port}"
        template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, hub.url)
        threading.Thread(target=hub.serve_forever, args=[0.01], daemon=True).start()
        try:
            with patch.multiple(
                constants,
                HUGGINGFACE_CO_URL_TEMPLATE=template,
                ENDPOINT=hub.url,
                HF_HUB_CACHE=str(cache),
                HF_HUB_OFFLINE=False,
            ):
                yield hub
        finally:
            hub.shutdown()
