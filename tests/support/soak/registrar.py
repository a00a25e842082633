"""Registers, replaces, rolls back and deletes adapters, and remembers what was true when."""

import math
import shutil
import time
from collections import Counter, defaultdict
from dataclasses import dataclass

import tiny
from servers import wait_for

NAMES = [f"team/{number}" for number in range(12)]
KEPT_VERSIONS = 3


@dataclass
class Spell:
    """From when a change was sent until the next one was acknowledged."""

    version: int | None
    since: float
    until: float = math.inf


class Registrar:
    def __init__(self, server, root, tunes, random):
        self.done = Counter()
        self.tunes = {}
        """By name and version."""
        self.kept = defaultdict(dict)
        """By name, each version's digest."""
        self._spells = {name: [Spell(None, 0)] for name in NAMES}
        self._server, self._root, self._choices, self._random = server, root, tunes, random

    def could_be(self, name, sent, answered):
        """The versions that a request may have met. None stands for an unknown name."""
        spells = self._spells[name]
        return {each.version for each in spells if each.since <= answered and sent <= each.until}

    def change(self):
        name, draw = self._random.choice(NAMES), self._random.random()
        kept, spells, sent = self.kept[name], self._spells[name], time.monotonic()
        if kept and draw < 0.2:
            version = self._delete(name)
        elif kept and draw < 0.3:
            version = self._activate(name, self._random.choice(list(kept)))
        else:
            version = self._register(name, upload=draw > 0.8)
        spells[-1].until = time.monotonic()
        spells.append(Spell(version, sent))

    def _call(self, method, name, **body):
        """A change that fails while Redis is away may be sent again."""

        def taken():
            reply = self._server.http.request(method, f"/v1/adapters/{name}", **body)
            if reply.status_code == 503:
                assert reply.json()["error"]["code"] == "registry_unavailable", reply.text
                self.done["repeated"] += 1
            return reply.status_code != 503 and reply

        return wait_for(taken)

    def _register(self, name, upload):
        """Every version is new content, so whatever is kept for each would show as growth."""
        tune, folder = self._random.choice(self._choices), self._root / "next"
        shutil.copytree(tune.folder, folder)
        tiny.edit_json(folder / "adapter_config.json", serial=len(self.tunes))
        body = {"json": {"source": str(folder)}}
        if upload:
            archive = self._root / shutil.make_archive(str(folder), "zip", folder)
            body = {"content": archive.read_bytes()}
        record = self._call("PUT", name, **body).raise_for_status().json()
        shutil.rmtree(folder)
        kept, version = self.kept[name], record["version"]
        assert (name, version) not in self.tunes, "a version's number was used again"
        self.done["replaced" if kept else "registered"] += 1
        self.tunes[name, version], kept[version] = tune, record["digest"]
        if len(kept) > KEPT_VERSIONS:
            del kept[min(kept.keys() - {self._spells[name][-1].version})]
        return version

    def _activate(self, name, version):
        self._call("PATCH", name, json={"version": version}).raise_for_status()
        self.done["rolled back"] += 1
        return version

    def _delete(self, name):
        repeated, reply = self.done["repeated"], self._call("DELETE", name)
        assert reply.is_success or (reply.status_code == 404 and self.done["repeated"] > repeated)
        self.done["deleted"] += 1
        self.kept[name].clear()

    def assert_nothing_is_lost(self):
        for name in NAMES:
            shown = self._call("GET", name).json()
            versions = {each["version"]: each["digest"] for each in shown.get("versions", ())}
            assert versions == self.kept[name], name
            assert shown.get("version") == self._spells[name][-1].version, name
