"""Text files are read as earlier releases read those of stored adapters."""

import json

import pytest

from lorafleet.models.checkpoint.textfiles import read_json, read_text


@pytest.mark.parametrize(
    "text", ["\ud800", "a\udc00\ud800b", "😀", "\ud83d😀", r"\ud800", "\\\ud800", "é\n"], ids=ascii
)
def test_only_lone_surrogates_in_json_become_question_marks(tmp_path, text):
    (tmp_path / "file").write_text(json.dumps({text: [text]}))
    expected = text.encode(errors="replace").decode()
    assert read_json(tmp_path / "file", ValueError) == {expected: [expected]}


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be", "utf-32"])
def test_text_is_the_same_in_any_unicode_encoding_with_any_line_ending(tmp_path, encoding):
    (tmp_path / "file").write_bytes("one é\r\ntwo\n".encode(encoding))
    assert read_text(tmp_path / "file", ValueError) == "one é\ntwo\n"
