"""Where the adapter was saved with a processor, a text gets the tokens that the processor gives."""

import asyncio
from contextlib import closing
from dataclasses import replace

import pytest
import tiny
from tokenizers import processors
from transformers import Qwen2AudioProcessor, WhisperFeatureExtractor

from lorafleet.models.tasks.task import Task, TextRules
from lorafleet.models.text.tokenizer import Tokenizers
from lorafleet.worker.frontend.job import Job, Pooling
from lorafleet.worker.frontend.pooling.inputs import InputReader

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("start", ["", "<s>"])
def test_a_processor_adds_special_tokens_unless_the_template_writes_bos(tmp_path, start):
    saved, template = tiny.make_tokenizer(), start + "{{ messages[0].content[0].text }}<turn>"
    ending = processors.TemplateProcessing("$A </s>", special_tokens=[("</s>", tiny.EOS)])
    saved.backend_tokenizer.post_processor = ending
    processor = Qwen2AudioProcessor(WhisperFeatureExtractor(), saved, chat_template=template)
    processor.save_pretrained(tmp_path)
    (tmp_path / "config.json").write_text('{"model_type": "llama"}')
    chat = [{"role": "user", "content": [{"type": "text", "text": "the user asks"}]}]
    [expected] = processor.apply_chat_template(chat, tokenize=True)
    assert (expected[-1] == tiny.EOS) == (not start)

    job = Job(("the user asks",), pooling=Pooling())
    task = Task("embed", 64, text=TextRules(message_format="structured"))
    with closing(Tokenizers(tmp_path)) as tokenizers:
        reader = InputReader(job, replace(tokenizers.base, task=task), 512)
        [given] = asyncio.run(reader.render(job.prompts)).values()
    assert list(reader.encode(given, ())) == expected
