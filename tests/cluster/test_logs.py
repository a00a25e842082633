"""A log in JSON can be parsed line by line, whichever library wrote to it."""

import json
import subprocess
import sys

SCRIPT = """
import logging, warnings
import huggingface_hub.utils.logging
from lorafleet.cluster import logs

logs.configure("json")
logs.include_libraries()
for name in ("lorafleet.cluster", "huggingface_hub.utils", "asyncio"):
    logging.getLogger(name).warning("two\\nlines")
    logging.getLogger(name).debug("unseen")
warnings.warn("two\\nlines")
"""


def test_libraries_warn_in_the_logs_own_format():
    done = subprocess.run([sys.executable, "-P", "-c", SCRIPT], capture_output=True, check=True)
    lines = [json.loads(line) for line in done.stderr.splitlines()]
    assert len(lines) == 4 and all("two\nlines" in line["message"] for line in lines)
