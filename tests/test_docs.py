"""The manual agrees with the code, and its links lead somewhere.

`python tests/test_docs.py` rewrites the tables in docs/settings.md and docs/limits.md.
"""

import ast
import re
from dataclasses import fields
from pathlib import Path
from typing import Literal, get_args, get_origin

from lorafleet.cluster.settings import Settings
from lorafleet.models.families.table import FAMILIES
from lorafleet.models.layers.rope import ROPE_TYPES
from lorafleet.models.limits import LIMITS
from lorafleet.models.quantized.formats import FORMATS
from lorafleet.worker.sizes import size

ROOT = Path(__file__).parents[1]
SETTINGS_PAGE = ROOT / "docs/settings.md"
TABLE = re.compile(r"\| Flag \| Default \| Meaning \|\n(\|.*\n)*")
LIMITS_PAGE = ROOT / "docs/limits.md"
LIMITS_TABLE = re.compile(r"<!-- LIMITS\.(\w+) -->\n(\n(\|.*\n)+)?")
GROUPS = {group.name: getattr(LIMITS, group.name) for group in fields(LIMITS)}


def settings_table():
    rows = ["| Flag | Default | Meaning |", "|---|---|---|"]
    for name, field in Settings.model_fields.items():
        if not field.is_required():
            flag = f"`--{name.replace('_', '-')}`"
            if get_origin(field.annotation) is Literal:
                flag += f" ({', '.join(get_args(field.annotation))})"
            default = "" if field.default in (None, []) or field.default is False else field.default
            rows.append(f"| {flag} | {default} | {field.description} |")
    return "\n".join(rows) + "\n"


def with_unit(name, value):
    """A limit's value as the page shows it. The end of its name gives the unit."""
    if name.endswith("bytes"):
        return size(value).replace(".0 ", " ") if value % 1024 == 0 else f"{value:,} bytes"
    if name.endswith("bytes_per_second"):
        return f"{size(value)}/s"
    if name.endswith("seconds"):
        return f"{value:g} s" if value >= 1 else f"{1000 * value:g} ms"
    return f"{value:,}"


def limits_table(group):
    rows = [f"<!-- LIMITS.{group} -->", "", "| Limit | Value | Meaning |", "|---|---|---|"]
    for entry in fields(GROUPS[group]):
        value = with_unit(entry.name, entry.default)
        rows.append(f"| `{entry.name}` | {value} | {entry.metadata['meaning']} |")
    return "\n".join(rows) + "\n"


def test_the_limits_page_is_what_the_table_of_limits_gives():
    tables = [match[0] for match in LIMITS_TABLE.finditer(LIMITS_PAGE.read_text())]
    assert tables == [limits_table(group) for group in GROUPS]


def test_the_source_reads_every_limit_that_the_page_promises():
    read = set()
    for folder in ("cluster", "worker", "models"):
        for file in (ROOT / folder).rglob("*.py"):
            nodes = ast.walk(ast.parse(file.read_text()))
            read |= {ast.unparse(node) for node in nodes if isinstance(node, ast.Attribute)}
    for group, limits in GROUPS.items():
        assert {f"LIMITS.{group}.{entry.name}" for entry in fields(limits)} - read == set()


def test_the_settings_page_is_what_the_settings_model_gives():
    assert TABLE.search(SETTINGS_PAGE.read_text())[0] == settings_table()


def test_the_models_page_names_every_family_rope_type_and_quantizer():
    page = (ROOT / "docs/models.md").read_text()
    assert [name for name in (*FAMILIES, *ROPE_TYPES, *FORMATS) if f"`{name}`" not in page] == []


def test_every_link_between_pages_leads_somewhere():
    for page in (*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")):
        for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
            text = (page.parent / file if file else page).read_text().lower()
            headings = [line.replace(" ", "-") for line in re.findall("^#+ (.*)", text, re.M)]
            assert not anchor or anchor in headings, f"{page.name}: {file}#{anchor}"


if __name__ == "__main__":
    SETTINGS_PAGE.write_text(TABLE.sub(lambda _: settings_table(), SETTINGS_PAGE.read_text()))
    page = LIMITS_PAGE.read_text()
    LIMITS_PAGE.write_text(LIMITS_TABLE.sub(lambda match: limits_table(match[1]), page))
