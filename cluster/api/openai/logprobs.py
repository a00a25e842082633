"""Log-probabilities in the three shapes that OpenAI's and vLLM's replies give them."""

from collections.abc import Callable, Iterable, Sequence

from ....worker.frontend.delta import Candidate, Scored
from . import shapes

Spelling = Callable[[Candidate], str]
"""A function that returns the string by which a reply shows a token."""

_LEAST_LOGPROB = -9999.0  # JSON has no infinity.
_ID_PREFIX = "token_id:"


def as_text(candidate: Candidate) -> str:
    """A token's text. A token that is not valid UTF-8 is shown as `bytes:...`, as OpenAI does."""
    try:
        return candidate.token.decode()
    except UnicodeDecodeError:
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in candidate.token)


def as_id(candidate: Candidate) -> str:
    return f"{_ID_PREFIX}{candidate.id}"


def _names(score: Scored, spell: Spelling) -> dict[int, str]:
    """A unique string for each candidate token at one position, by token id.

    Two tokens can have the same text, as SentencePiece's "A" and "<0x41>" do. The chosen token
    keeps that text, or else the likeliest does, and the others are shown as `token_id:N`.
    """
    names: dict[int, str] = {}
    for candidate in (score.chosen, *score.likeliest):
        if candidate.id not in names:
            name = spell(candidate)
            ambiguous = name in names.values() or name.startswith(_ID_PREFIX)
            names[candidate.id] = as_id(candidate) if ambiguous else name
    return names


def for_completion(
    scores: Sequence[Scored], spell: Spelling, offsets: list[int]
) -> shapes.CompletionLogprobs:
    """A completion's `logprobs`. The first token of an echoed prompt has nulls."""
    found: shapes.CompletionLogprobs = {
        "tokens": [],
        "token_logprobs": [],
        "top_logprobs": [],
        "text_offset": offsets,
    }
    for score in scores:
        names = _names(score, spell)
        found["tokens"].append(names[score.chosen.id])
        if score.chosen.logprob is None:
            found["token_logprobs"].append(None)
            found["top_logprobs"].append(None)
        else:
            shown = *score.likeliest, score.chosen
            found["token_logprobs"].append(_logprob(score.chosen))
            found["top_logprobs"].append({names[token.id]: _logprob(token) for token in shown})
    return found


def for_chat(scores: Iterable[Scored], spell: Spelling) -> shapes.ChatLogprobs:
    """A chat's `logprobs`."""

    def position(score: Scored) -> shapes.ChosenToken:
        names = _names(score, spell)
        tokens: list[shapes.Token] = [
            {"token": names[token.id], "logprob": _logprob(token), "bytes": list(token.token)}
            for token in (score.chosen, *score.likeliest)
        ]
        return {**tokens[0], "top_logprobs": tokens[1:]}

    return {"content": list(map(position, scores))}


def for_prompt(scores: Iterable[Scored]) -> shapes.PromptLogprobs:
    """vLLM's `prompt_logprobs`: each position's tokens by id, with the prompt's own token first."""

    def by_id(score: Scored) -> dict[str, shapes.RankedToken]:
        return {
            str(token.id): {
                "logprob": _logprob(token),
                "rank": token.rank,
                "decoded_token": as_text(token),
            }
            for token in (score.chosen, *score.likeliest)
        }

    return [None if score.chosen.logprob is None else by_id(score) for score in scores]


def _logprob(candidate: Candidate) -> float:
    assert candidate.logprob is not None
    return max(candidate.logprob, _LEAST_LOGPROB)
