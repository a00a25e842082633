"""`lorafleet check`: runs registration's checks on an adapter, without a server.

A server's memory limits are therefore not checked.
"""

from pathlib import Path

from ...models.adapter.folder import adapter_files
from ...models.adapter.methods.table import read_config
from ...models.checkpoint.hub import locate_model
from ...models.errors import refusing
from ...worker.sizes import size
from ..base_model import ServedModel
from ..settings import Settings


def verdict(settings: Settings, source: Path) -> str:
    """Describe what an adapter holds and needs. Raises AdapterError if it would be refused."""
    with refusing(str(source)):
        folder = adapter_files(source)[0].parent
        read_config(folder)  # Before the base's download, which may take an hour.
        served = ServedModel.open(settings, locate_model(settings.model, settings.revision))
        report = served.inspect(folder)
    place = ", and one --max-heads place" if report.footprint.table_bytes else ""
    lines = [
        f'Adapter "{source}" can be served on {settings.model}.',
        f"Task: {report.task}",
        f"Holds: {', '.join(report.features) or 'nothing that differs from the base'}",
    ]
    if report.lora_ranks:
        least, most = min(report.lora_ranks), max(report.lora_ranks)
        lines.append(f"LoRA rank: {least}" if least == most else f"LoRA rank: {least} to {most}")
    lines += [
        f"Vocabulary: {report.vocab_size} tokens",
        f"Memory: {size(report.memory_bytes)}{place}",
        *(f"Warning: {warning}" for warning in report.warnings),
    ]
    return "\n".join(lines)
