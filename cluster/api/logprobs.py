"""Log-probabilities in the three shapes that OpenAI's and vLLM's replies give them."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

from ...worker.job import Candidate, Scored

Spelling = Callable[[Candidate], str]

_LEAST_LOGPROB = -9999.0  # JSON has no infinity.


def as_text(candidate: Candidate) -> str:
    """Part of a character is spelled as OpenAI does, so that different tokens stay apart."""
    try:
        return candidate.token.decode()
    except UnicodeDecodeError:
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in candidate.token)


def as_id(candidate: Candidate) -> str:
    return f"token_id:{candidate.id}"


def for_completion(scores: Sequence[Scored], spell: Spelling) -> dict[str, Any]:
    def likeliest(score: Scored) -> dict[str, float | None]:
        found: dict[str, float | None] = {}
        for candidate in (*score.likeliest, score.chosen):
            found.setdefault(spell(candidate), _logprob(candidate))
        return found

    return {
        "tokens": [spell(score.chosen) for score in scores],
        "token_logprobs": [_logprob(score.chosen) for score in scores],
        "top_logprobs": [None if s.chosen.logprob is None else likeliest(s) for s in scores],
    }


def for_chat(scores: Sequence[Scored], spell: Spelling) -> dict[str, Any]:
    def entry(each: Candidate) -> dict[str, Any]:
        return {"token": spell(each), "logprob": _logprob(each), "bytes": list(each.token)}

    entries = [entry(s.chosen) | {"top_logprobs": list(map(entry, s.likeliest))} for s in scores]
    return {"content": entries}


def for_prompt(scores: Iterable[Scored]) -> list[dict[str, Any] | None]:
    """By token id, with the prompt's own token first."""

    def by_id(score: Scored) -> dict[str, Any]:
        return {
            str(c.id): {"logprob": _logprob(c), "rank": c.rank, "decoded_token": as_text(c)}
            for c in (score.chosen, *score.likeliest)
        }

    return [None if score.chosen.logprob is None else by_id(score) for score in scores]


def _logprob(candidate: Candidate) -> float | None:
    return None if candidate.logprob is None else max(candidate.logprob, _LEAST_LOGPROB)
