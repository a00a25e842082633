"""`lorafleet check`: registration's verdict without a server, and so without its memory limits."""

from pathlib import Path

from ...models.adapter.config import read_config
from ...models.adapter.folder import adapter_files
from ...models.checkpoint.hub import locate_model
from ...models.errors import refusing
from ...worker.sizes import size
from ..base_model import ServedModel
from ..settings import Settings


def verdict(settings: Settings, source: Path) -> str:
    """Raises AdapterError if the adapter would be refused."""
    with refusing(str(source)):
        folder = adapter_files(source)[0].parent
        read_config(folder)  # Before the base's download, which may take an hour.
        report = ServedModel.open(
            settings, locate_model(settings.model, settings.revision)
        ).inspect(folder)
    ranks = report.lora_ranks
    place = ", and one --max-heads place" if report.footprint.table_bytes else ""
    lines = [
        f'Adapter "{source}" can be served on {settings.model}.',
        f"Holds: {', '.join(report.features) or 'nothing that differs from the base'}",
        *([f"LoRA rank: {' to '.join(map(str, sorted({ranks[0], ranks[-1]})))}"] if ranks else []),
        f"Vocabulary: {report.vocab_size} tokens",
        f"Memory: {size(report.memory_bytes)}{place}",
        *(f"Warning: {warning}" for warning in report.warnings),
    ]
    return "\n".join(lines)
