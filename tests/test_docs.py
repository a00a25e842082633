"""The manual agrees with the code, and its links lead somewhere.

`python tests/test_docs.py` rewrites the table in docs/settings.md.
"""

import re
from pathlib import Path
from typing import Literal, get_args, get_origin

from lorafleet.cluster.settings import Settings
from lorafleet.models.families import FAMILIES
from lorafleet.models.layers.rope import ROPE_TYPES
from lorafleet.models.quantized.formats import FORMATS

ROOT = Path(__file__).parents[1]
SETTINGS_PAGE = ROOT / "docs/settings.md"
TABLE = re.compile(r"\| Flag \| Default \| Meaning \|\n(\|.*\n)*")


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
