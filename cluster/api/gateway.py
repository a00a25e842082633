"""All that the HTTP routes work with."""

import time
from dataclasses import dataclass, field

from ...models.spec import MediaKind
from ..adapters.catalog import Catalog
from ..metrics.counts import Counts
from ..metrics.scrape import Scraper
from ..replicas.fleet import Fleet
from ..settings import Settings
from .keys import Keys


@dataclass(frozen=True)
class Gateway:
    settings: Settings
    max_model_len: int
    keys: Keys
    catalog: Catalog
    fleet: Fleet
    counts: Counts
    scraper: Scraper
    media: MediaKind | None
    """What the base takes beside text."""
    started: int = field(default_factory=lambda: int(time.time()))
