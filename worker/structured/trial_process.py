"""The sandboxed program that runs one grammar at a time, so that a crash has one possible cause.

Each grammar is tried here before the engine sees it, and again if it was running when a matcher
process crashed. A request's fields are the name of a method of `_Trials` and its arguments. A
reply's fields have either `error` or the method's result.
"""

import resource

from ...models.limits import LIMITS
from ...models.sandbox import Channel, Frame, Sandbox, limit_time, serve, set_limits
from .compiler import Compiler, advance, explain

TOO_COSTLY = "it is nested too deeply, or needs too much time or memory"

_KEPT_VOCABULARIES = 2


def select_vocabulary(sandbox: Sandbox, digest: str, data: bytes) -> None:
    """Select the vocabulary for a trial process's next call, and send it there if need be."""
    if not sandbox.call(Frame(["select", digest])).fields.get("selected"):
        sandbox.call(Frame(["select", digest], data))


class _Trials:
    """The trial process's handlers for the calls that its parent process makes."""

    def __init__(self) -> None:
        self._compilers: dict[str, Compiler] = {}
        """The compilers by their vocabulary's digest, the least recently selected first."""
        self._selected = ""

    def answer(self, request: Frame) -> Frame:
        try:
            match request.fields:
                case ["select", digest]:
                    return self.select(digest, request.data)
                case ["check", kind, text, frame]:
                    return self.check(kind, text, frame)
                case ["replay", source, tokens]:
                    return self.replay(source, tokens)
            raise ValueError("the call is unknown")
        except BaseException as error:  # A panic in Rust arrives as a BaseException.
            return Frame({"error": explain(error)})

    def select(self, digest: str, vocabulary: bytes) -> Frame:
        """Select the vocabulary with that digest for the calls that follow.

        If `vocabulary` is empty, this succeeds only if the vocabulary is still cached here.
        """
        limit_time(LIMITS.grammar.vocabulary_seconds)
        self._selected = digest
        if digest in self._compilers:
            self._compilers[digest] = self._compilers.pop(digest)
        elif vocabulary:
            self._compilers[digest] = Compiler(vocabulary)
        else:
            return Frame({"selected": False})
        if len(self._compilers) > _KEPT_VOCABULARIES:
            del self._compilers[next(iter(self._compilers))]
        return Frame({"selected": True})

    def check(self, kind: str, text: str, frame: str) -> Frame:
        """Compile a request's grammar, and return its source in llguidance's format."""
        limit_time(LIMITS.grammar.compile_seconds)
        compiler = self._compilers[self._selected]
        source = compiler.translate(kind, text, frame)
        compiler.compile(source)
        return Frame({"source": source})

    def replay(self, source: str, tokens: list[int]) -> Frame:
        """Compute the mask that follows all of an answer's tokens so far, as the reply's data."""
        # The grammar has passed its check, so it gets twice the time and does not fail by chance.
        limit_time(2 * LIMITS.grammar.compile_seconds)
        matcher = self._compilers[self._selected].compile(source)
        limit_time(
            LIMITS.grammar.mask_seconds + len(tokens) * LIMITS.grammar.replayed_token_seconds
        )
        bits, accepting = advance(matcher, tokens)
        return Frame({"accepting": accepting}, bits)


def main(channel: Channel) -> None:
    set_limits(
        {
            resource.RLIMIT_DATA: LIMITS.grammar.compile_memory_bytes,
            resource.RLIMIT_STACK: LIMITS.grammar.compile_stack_bytes,
        }
    )
    serve(channel, _Trials().answer)
