"""Turns a folder or a hub name into a folder."""

from pathlib import Path

from huggingface_hub import HfApi, snapshot_download
from huggingface_hub.errors import (
    GatedRepoError,
    HfHubHTTPError,
    HFValidationError,
    RepositoryNotFoundError,
)

from .errors import ModelError

_WANTED = ["*.json", "*model*.safetensors", "*.jinja", "merges.txt", "tokenizer.model"]
_UNWANTED = ["*/*.json", "*/*.safetensors"]
_PATIENCE_SECONDS = 20.0


def locate_model(model: str, revision: str | None = None) -> Path:
    folder = Path(model).expanduser()
    if folder.is_dir():
        if revision:
            raise ModelError(f"--revision applies to hub models, and {model} is a folder.")
        return folder.resolve()
    unreachable = _try_hub(model, revision)
    try:
        return Path(
            snapshot_download(
                model,
                revision=revision,
                allow_patterns=_WANTED,
                ignore_patterns=_UNWANTED,
                local_files_only=bool(unreachable),
            )
        )
    except GatedRepoError as cause:
        raise ModelError(f"{model} is gated: accept its terms and run `hf auth login`.") from cause
    except (HFValidationError, RepositoryNotFoundError) as cause:
        raise ModelError(f"{model} is neither a folder nor a model that the hub has.") from cause
    except Exception as cause:  # The hub's client passes on its HTTP library's errors.
        reason = str(unreachable or cause).strip().partition("\n")[0].partition(". ")[0].rstrip(".")
        reason = f"the hub cannot be reached ({reason})" if unreachable else reason
        raise ModelError(
            f"{model} is not a folder, and downloading it failed: {reason}."
        ) from cause


def _try_hub(model: str, revision: str | None) -> Exception | None:
    """Why it did not answer. `snapshot_download` waits without end, even for a cached model."""
    try:
        HfApi().model_info(model, revision=revision, timeout=_PATIENCE_SECONDS)
    except (HfHubHTTPError, HFValidationError):
        pass
    except Exception as error:
        return error
    return None
