"""Log-probabilities in the three shapes that OpenAI's and vLLM's replies give them."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

from ....worker.frontend.delta import Candidate, Scored

Spelling = Callable[[Candidate], str]

_LEAST_LOGPROB = -9999.0  # JSON has no infinity.
_ID_PREFIX = "token_id:"


def as_text(candidate: Candidate) -> str:
    """Part of a character is spelled as OpenAI does, so that different tokens stay apart."""
    try:
        return candidate.token.decode()
    except UnicodeDecodeError:
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in candidate.token)


def as_id(candidate: Candidate) -> str:
    return f"{_ID_PREFIX}{candidate.id}"


def _names(score: Scored, spell: Spelling) -> dict[int, str]:
    """A different name for each token of one position, by id.

    Two tokens can have one text, as SentencePiece's "A" and "<0x41>" do. The chosen one keeps it,
    or else the likeliest, and the others go by their ids.
    """
    names: dict[int, str] = {}
    for candidate in (score.chosen, *score.likeliest):
        if candidate.id not in names:
            name = spell(candidate)
            ambiguous = name in names.values() or name.startswith(_ID_PREFIX)
            names[candidate.id] = as_id(candidate) if ambiguous else name
    return names


def for_completion(scores: Sequence[Scored], spell: Spelling) -> dict[str, Any]:
    tokens, likeliest = [], list[dict[str, float | None] | None]()
    for score in scores:
        names = _names(score, spell)
        tokens.append(names[score.chosen.id])
        if score.chosen.logprob is None:
            likeliest.append(None)
        else:
            likeliest.append({names[c.id]: _logprob(c) for c in (*score.likeliest, score.chosen)})
    return {
        "tokens": tokens,
        "token_logprobs": [_logprob(score.chosen) for score in scores],
        "top_logprobs": likeliest,
    }


def for_chat(scores: Sequence[Scored], spell: Spelling) -> dict[str, Any]:
    def position(score: Scored) -> dict[str, Any]:
        names = _names(score, spell)
        chosen, *likeliest = (
            {"token": names[c.id], "logprob": _logprob(c), "bytes": list(c.token)}
            for c in (score.chosen, *score.likeliest)
        )
        return chosen | {"top_logprobs": likeliest}

    return {"content": list(map(position, scores))}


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
