import io
import json

import sentencepiece
import tiny

from lorafleet.models.text.tokenizer import Tokenizers


def test_a_tokenizer_that_is_remote_code_is_read_from_its_sentencepiece_file(tmp_path):
    model, text = io.BytesIO(), "the user  asks for é\nand 3 answers"
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter([tiny.CHAT_TEMPLATE, "the user asks and the assistant answers"]),
        model_writer=model,
        vocab_size=330,
        model_type="bpe",
        byte_fallback=True,
        add_dummy_prefix=False,
        normalization_rule_name="identity",
        remove_extra_whitespaces=False,
        minloglevel=2,
    )
    (tmp_path / "tokenizer.model").write_bytes(model.getvalue())
    (tmp_path / "own.py").write_text("raise SystemExit('remote code was run')")
    settings = {"tokenizer_class": "Own", "auto_map": {"AutoTokenizer": ["own.Own", None]}}
    settings |= {"add_bos_token": True, "bos_token": "<s>", "eos_token": "</s>"}
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(settings))
    (tmp_path / "config.json").write_text('{"model_type": "internlm2"}')

    tokenizer = Tokenizers(tmp_path).base
    original = sentencepiece.SentencePieceProcessor(model_proto=model.getvalue())
    assert tokenizer.encode(text) == original.encode(text, add_bos=True)
    assert tokenizer.decode(tokenizer.encode(text)) == text
