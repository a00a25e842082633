"""The sandboxed program that reads and runs chat templates.

The program imports only Jinja, so that it restarts in a moment. It therefore has a second
implementation of what transformers gives a template, and the tests compare the two.

A request's fields are a `Task`. Its data are the template's variables as JSON, or null to ask for
the template's `Outline`. A reply's fields are a `Reply`.
"""

import gc
import importlib
import json
import resource
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from datetime import datetime
from functools import lru_cache
from types import GeneratorType
from typing import Any, Literal, NamedTuple, NoReturn

from jinja2 import Template, TemplateError, meta, nodes
from jinja2.exceptions import SecurityError
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment
from jinja2.utils import Namespace

from ..limits import LIMITS
from ..sandbox import Channel, Frame, limit_time, serve, set_limits

REASONING_FIELDS = ("reasoning_content", "thinking", "reasoning")
"""The names under which a message may hold the model's reasoning."""
# Marks the end of a message to continue. It is the same text as in transformers, since a template
# may measure a message's length.
_END_MARK = "CONTINUE_FINAL_MESSAGE_TAG "
# Jinja imports these when it first needs them, and by then no file can be opened.
_LATE_IMPORTS = (
    "encodings.ascii",
    "encodings.unicode_escape",
    "html",
    "jinja2.constants",
    "jinja2.debug",
    "pprint",
    "textwrap",
    "unicodedata",
)


class Task(NamedTuple):
    """A template to run, with its limits."""

    template: str
    seconds: float
    """The most processor time that the template may take."""
    characters: int
    """The most text that the template may write."""


class Reply(NamedTuple):
    """The result of a `Task`."""

    outcome: Literal["text", "refused", "unsound"]
    """How the task ended.

    `text` is success. `refused` means that the template raised an error on these messages.
    `unsound` means that the template is invalid, or broke a limit or a rule of the sandbox.
    """
    text: str
    """The rendered text, the template's refusal, or a phrase that follows "The chat template"."""


@dataclass(frozen=True)
class Outline:
    """A summary of a chat template's syntax tree, which shows what the template supports.

    Words that appear only in the template's fixed text are not in `variables`, `keys` or `values`.
    """

    variables: Collection[str]
    """The names that the template takes from outside, such as `tools`."""
    keys: Collection[str]
    """The fields that the template reads or looks for, such as `tool_calls`."""
    values: Collection[str]
    """The texts that the template compares with or looks up, such as the roles."""
    literals: str
    """All of the template's fixed text, in order, with NUL between two pieces."""
    comments: str
    """The text of the template's comments, with NUL between two of them."""


class _Generation(Extension):
    """`{% generation %}` marks the tokens to train on, and adds nothing to the text."""

    tags = {"generation"}

    def parse(self, parser: Parser) -> nodes.Node:
        next(parser.stream)
        return nodes.Scope(parser.parse_statements(("name:endgeneration",), drop_needle=True))


class _Namespace(Namespace):
    """Jinja's namespace without private names, since libraries call hooks such as `__html__`."""

    def __setitem__(self, name: str, value: Any) -> None:
        if name.startswith("_"):
            raise SecurityError(f"a namespace may not hold {name!r}")
        super().__setitem__(name, value)


def _namespace(*pairs: Any, **fields: Any) -> Namespace:
    namespace = _Namespace()
    for name, value in dict(*pairs, **fields).items():
        namespace[str(name)] = value
    return namespace


class _Dict:
    """A stand-in for the type `dict`, whose attributes would lead to other types."""

    fromkeys = dict.fromkeys

    def __call__(self, /, *pairs: Any, **fields: Any) -> dict[Any, Any]:
        return dict(*pairs, **fields)


def _refuse(message: str) -> NoReturn:
    raise TemplateError(message)


def _to_json(
    value: Any,
    ensure_ascii: bool = False,
    indent: int | None = None,
    separators: tuple[str, str] | None = None,
    sort_keys: bool = False,
) -> str:
    if isinstance(value, GeneratorType):  # Templates for llama.cpp pass the result of `map`.
        value = list(value)
    return json.dumps(
        value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys
    )


def _environment() -> ImmutableSandboxedEnvironment:
    """Jinja's sandbox, with the options, tags and functions that transformers adds."""
    jinja = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[_Generation, loopcontrols]
    )
    jinja.filters["tojson"] = _to_json
    jinja.globals.update(
        dict=_Dict(),
        namespace=_namespace,
        raise_exception=_refuse,
        strftime_now=lambda format: datetime.now().strftime(format),
    )
    return jinja


@lru_cache(256)
def _compile(source: str) -> Template:
    return _environment().from_string(source)


def outline(source: str) -> Outline:
    """Compute a template's `Outline`.

    Jinja evaluates constant expressions meanwhile, so do this in the sandbox for an adapter's
    template.
    """
    jinja = _environment()
    root = jinja.parse(source)
    tree = list(root.find_all(nodes.Node))
    named, keys, pieces = defaultdict[str, set[str]](set), set[str](), list[str]()
    for node in tree:
        match node:
            case nodes.Assign(target=nodes.Name(name=name)):
                named[name].update(_constants([node.node], {}))
            case nodes.Getattr():
                keys.add(node.attr)
            case nodes.TemplateData(data=text) | nodes.Const(value=str(text)):
                pieces.append(text)
    keys.update(_constants(_keys(tree), named))
    values = set(_constants(_values(tree), named))
    comments = "\0".join(text for _, kind, text in jinja.lex(source) if kind == "comment")
    variables = meta.find_undeclared_variables(root)  # Last, since it rewrites the tree.
    return Outline(sorted(variables), sorted(keys), sorted(values), "\0".join(pieces), comments)


@lru_cache(16)  # A template's first requests may come together.
def _outline_json(source: str) -> str:
    return json.dumps(vars(outline(source)))


def _keys(tree: Iterable[nodes.Node]) -> Iterator[nodes.Node]:
    """The expressions in the place of x in `m[x]`, `m.get(x)`, `x in m` and `map(attribute=x)`."""
    for node in tree:
        match node:
            case (
                nodes.Getitem(arg=key) | nodes.Call(node=nodes.Getattr(attr="get"), args=[key, *_])
            ):
                yield key
            case nodes.Compare(ops=[nodes.Operand(op="in" | "notin")]):
                yield node.expr
            case nodes.Filter(name="selectattr" | "rejectattr" | "attr" | "groupby"):
                yield from node.args[:1]
            case nodes.Filter():
                yield from (option.value for option in node.kwargs if option.key == "attribute")


def _values(tree: Iterable[nodes.Node]) -> Iterator[nodes.Node]:
    """The expressions that are compared with something, and the keys of dict literals."""
    for node in tree:
        match node:
            case nodes.Compare(ops=[nodes.Operand(op="in" | "notin", expr=collection)]):
                yield collection
            case nodes.Compare():
                yield from (node.expr, *(operand.expr for operand in node.ops))
            case (
                nodes.Test() | nodes.Filter(name="selectattr" | "rejectattr" | "select" | "reject")
            ):
                yield from node.args
            case nodes.Dict():
                yield from (pair.key for pair in node.items)


def _constants(expressions: Iterable[nodes.Node], named: dict[str, set[str]]) -> Iterator[str]:
    """The constant texts in the expressions. `named` has the texts that variables were set to."""
    for expression in expressions:
        match expression:
            case nodes.Const(value=str(text)):
                yield text
            case nodes.Name():
                yield from named.get(expression.name, ())
            case nodes.List() | nodes.Tuple():
                yield from _constants(expression.items, named)


def _tidy(message: dict[str, Any]) -> dict[str, Any]:
    """The message without null fields, and with reasoning under each name that templates read."""
    kept = {key: value for key, value in message.items() if value is not None}
    for name in REASONING_FIELDS:
        if name in kept:
            return {"thinking": kept[name], **kept, "reasoning_content": kept[name]}
    return kept


def _mark_end(message: dict[str, Any], field: str) -> str:
    """Append `_END_MARK` to the message's text that is to be continued, and return that text."""
    value = message.get(field)
    if isinstance(value, str):
        names = REASONING_FIELDS if field in REASONING_FIELDS else (field,)
        for name in names:
            if message.get(name) == value:
                message[name] += _END_MARK
        return value
    for part in reversed(value or []):
        if "text" in part:
            text: str = part["text"]
            part["text"] += _END_MARK
            return text
    _refuse("continue_final_message is set, but the last message has no text")


def _cut_at_mark(text: str, continued: str) -> str:
    """The rendered text up to the end of the message that is to be continued."""
    before, mark, after = text.rpartition(_END_MARK.strip())
    if not mark or continued.strip() not in text:
        _refuse("continue_final_message is set, but the template drops or changes the last message")
    return before if after.startswith(" ") else before.rstrip()  # The template trims its texts.


def _join(pieces: Iterable[str], characters: int) -> str:
    """Join the pieces of text. Raises SecurityError if their length exceeds `characters`."""
    kept, length = [], 0
    for piece in pieces:
        length += len(piece)
        if length > characters:
            raise SecurityError(f"it writes more than {characters} characters")
        kept.append(piece)
    return "".join(kept)


def _render(template: Template, variables: dict[str, Any], characters: int) -> str:
    messages = [_tidy(message) for message in variables["messages"]]
    field, continued = variables.pop("continue_final_message", False), None
    if field:
        continued = _mark_end(messages[-1], field if isinstance(field, str) else "content")
    variables = {"tools": None, "documents": None, **variables, "messages": messages}
    text = _join(template.generate(variables), characters)
    return text if continued is None else _cut_at_mark(text, continued)


def _run(task: Task, variables: bytes) -> Reply:
    """Render or outline a template. Every failure but a MemoryError becomes a reply."""
    template = None
    try:
        if variables == b"null":
            return Reply("text", _outline_json(task.template))
        template = _compile(task.template)  # Compiling runs code too: Jinja folds constants.
        return Reply("text", _render(template, json.loads(variables), task.characters))
    except MemoryError:
        raise
    except RecursionError:
        return Reply("unsound", "nests or recurses too deeply")
    except Exception as error:  # A template may raise anything.
        why = str(error)[:1000].encode(errors="replace").decode()
        if isinstance(error, SecurityError):
            return Reply("unsound", f"was stopped by its sandbox: {why}")
        if template is None:
            return Reply("unsound", f"is not valid Jinja: {why}")
        return Reply("refused", why)


def _answer(request: Frame) -> Frame:
    task = Task(*request.fields)
    limit_time(task.seconds)
    for _ in range(2):  # The first time, other templates' constants may have filled the memory.
        with suppress(MemoryError):
            return Frame(_run(task, request.data))
        _compile.cache_clear()
        gc.collect()
    return Frame(
        Reply("unsound", f"needs more than {LIMITS.template.memory_bytes >> 20} MiB of memory")
    )


def main(channel: Channel) -> None:
    """Give up files, sockets and new processes, and then serve the parent."""
    for name in _LATE_IMPORTS:
        importlib.import_module(name)
    forbidden = resource.RLIMIT_FSIZE, resource.RLIMIT_NOFILE, resource.RLIMIT_NPROC
    set_limits(dict.fromkeys(forbidden, 0) | {resource.RLIMIT_AS: LIMITS.template.memory_bytes})
    serve(channel, _answer)
