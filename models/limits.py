"""The table of limits: the sizes, counts and timeouts that a caller or an operator can run into.

- docs/limits.md is generated from this file by `python tests/test_docs.py`. Each entry's sentence
  is written for users, and the end of its name gives its unit.
- Code reads `LIMITS` where it enforces a limit and keeps no copy, so a test can lower one with
  `monkeypatch.setattr(LIMITS.queue, "choices", 3)`. Nothing else writes to it.
- Lowering reaches neither pydantic's bounds and compiled patterns, which are fixed at import, nor
  another process. Replicas, ranks and sandboxed children each import a table of their own.
- Sandboxed children and the command line import this file, so it needs only the standard library.

A constant that only tunes, such as a piece's size or a poll's interval, stays in its module.
"""

from dataclasses import dataclass, field
from typing import TypeVar

_KIB, _MIB, _GIB = 2**10, 2**20, 2**30

_Number = TypeVar("_Number", int, float)


def _limit(value: _Number, meaning: str) -> _Number:
    """A field with its value, and a sentence on what is limited and what happens beyond it."""
    return field(default=value, metadata={"meaning": meaning})


@dataclass(slots=True)
class RequestLimits:
    """One request's body and fields."""

    body_bytes: int = _limit(16 * _MIB, "A larger JSON body is a 413.")
    body_commas: int = _limit(
        2**22,
        "A JSON body with more commas is a 413, since parsing it would hold up other requests.",
    )
    body_brackets: int = _limit(
        2**19, "A JSON body with more opening brackets and braces is a 413."
    )
    json_depth: int = _limit(64, "JSON that is nested more levels deep is a 400.")
    choices_per_prompt: int = _limit(128, "A larger `n` is a 400.")
    choices: int = _limit(1024, "A request whose prompts times `n` come to more is a 400.")
    inputs: int = _limit(
        2048,
        "A request to classify, embed or score with more inputs or documents is a 400. Several "
        "queries count too.",
    )
    prompt_tokens: int = _limit(
        2**24, "A request whose prompts' tokens times `n` come to more is a 400."
    )
    input_characters: int = _limit(
        2**26,
        "A request to classify, embed or score is a 400 if its inputs have more characters "
        "together, with the adapter's prompt, its template and any query counted for each.",
    )
    result_numbers: int = _limit(
        2**24, "A request whose embeddings or probabilities would have more numbers is a 400."
    )
    text_characters: int = _limit(
        2**22,
        "A longer text is a 400 before it is tokenized, unless `text_characters_per_token` allows "
        "it.",
    )
    text_characters_per_token: int = _limit(
        8,
        "A text may pass `text_characters` as long as it has at most this many characters for "
        "each token of `--max-model-len`.",
    )
    text_tokens: int = _limit(
        2**20,
        "A `/detokenize` of more tokens is a 400. So is a longer text with `/tokenize` or "
        "`truncate_prompt_tokens`, unless it fits in twice `--max-model-len`.",
    )
    messages: int = _limit(16_384, "A chat with more `messages`, or more `documents`, is a 400.")
    message_parts: int = _limit(
        2**15,
        "A chat with more content parts and tool calls, in all of its messages together, is a 400.",
    )
    tools: int = _limit(1024, "A request with more `tools` is a 400.")
    tool_name_characters: int = _limit(256, "A tool with a longer name is a 400.")
    stop_strings: int = _limit(64, "More strings in `stop` are a 400.")
    stop_string_characters: int = _limit(1024, "A longer string in `stop` is a 400.")
    stop_token_ids: int = _limit(1024, "More entries in `stop_token_ids` are a 400.")
    logit_biases: int = _limit(4096, "More entries in `logit_bias` are a 400.")
    allowed_token_ids: int = _limit(2**19, "More entries in `allowed_token_ids` are a 400.")
    bad_words: int = _limit(1024, "More entries in `bad_words` are a 400.")
    bad_word_characters: int = _limit(256, "A longer entry in `bad_words` is a 400.")
    top_logprobs: int = _limit(
        20, "A larger `logprobs`, `top_logprobs` or `prompt_logprobs` is a 400."
    )
    prompt_scores: int = _limit(
        2**21,
        "A request for more log-probabilities of prompt tokens, over all of its choices, is a 400.",
    )
    cache_salt_characters: int = _limit(1024, "A longer `cache_salt` is a 400.")
    id_characters: int = _limit(256, "A longer `request_id` or `prompt_name` in a body is a 400.")


@dataclass(slots=True)
class ConnectionLimits:
    """One HTTP connection, and callers that send or read slowly."""

    head_bytes: int = _limit(
        64 * _KIB, "A request whose first line and headers are larger is a 400."
    )
    pipelined_requests: int = _limit(64, "A connection with more unanswered requests is dropped.")
    stall_seconds: float = _limit(
        120.0,
        "A connection is dropped when its headers take longer to arrive, or its caller takes "
        "longer to read on.",
    )
    idle_seconds: int = _limit(
        75, "A connection that stays idle for longer after a reply is closed."
    )
    least_body_bytes_per_second: int = _limit(
        4 * _KIB,
        "A body that arrives more slowly falls behind, and `body_lag_seconds` says how far it may.",
    )
    body_lag_seconds: float = _limit(
        60.0, "A body that falls further behind `least_body_bytes_per_second` is a 408."
    )
    unread_bytes: int = _limit(
        16 * _MIB,
        "A stream of which more lies unread, past `unread_seconds`, ends with an error event "
        "after what it has so far, and its generation stops.",
    )
    unread_seconds: float = _limit(
        10.0,
        "A caller that has not caught up with its stream for longer is held to `unread_bytes`.",
    )


@dataclass(slots=True)
class GatewayLimits:
    """The gateways of one `lorafleet serve` together, or one gateway under `serve deploy`."""

    memory_bytes: int = _limit(
        _GIB,
        "When open requests hold this much memory, a new one is a 429. A request that alone needs "
        "more is a 413.",
    )
    memory_with_media_bytes: int = _limit(
        4 * _GIB, "This takes the place of `memory_bytes` if the base takes images or audio."
    )
    request_moves: int = _limit(
        2, "A request that has moved off this many lost replicas, and loses another, is a 503."
    )
    adapters_in_metrics: int = _limit(
        50, "Adapters beyond this many have no series of their own, and are counted as `(other)`."
    )
    warning_header_bytes: int = _limit(
        2000, "A longer `x-lorafleet-warning` is cut, since proxies refuse large headers."
    )
    key_characters: int = _limit(
        4096, "A longer API key, admin key or tenant's key stops the start."
    )


@dataclass(slots=True)
class QueueLimits:
    """One replica's queue, which holds its waiting and running requests."""

    choices: int = _limit(
        4096, "When a replica has this many choices open, a new request is a 429."
    )
    open_inputs: int = _limit(
        256,
        "A request to classify, embed or score has a choice open for each input, but at most this "
        "many. Its other inputs wait for those.",
    )
    prompt_tokens: int = _limit(
        2**25,
        "A request that would put more tokens in the prompts of a replica's open choices is a 429.",
    )
    adapter_share: float = _limit(
        0.75,
        "A tenant that would take a larger part of `choices` or `prompt_tokens` for one adapter "
        "gets a 429.",
    )
    media_bytes: int = _limit(
        _GIB,
        "A request that would bring the images or audio of a replica's open requests to more is a "
        "429.",
    )
    least_file_bytes: int = _limit(
        128 * _KIB,
        "A smaller image or clip counts as this much toward `media_bytes`, since it can be as "
        "slow to decode.",
    )
    unread_tokens: int = _limit(
        2**20,
        "A request fails with a 500 when more of its tokens and log-probabilities wait on its "
        "replica for a stalled gateway.",
    )
    total_unread_tokens: int = _limit(
        2**23,
        "When more wait on one replica for all requests together, a request that has over 32,768 "
        "waiting fails with a 500.",
    )


@dataclass(slots=True)
class MediaLimits:
    """The images and audio of one request."""

    parts: int = _limit(32, "A chat with more images or audio clips is a 400.")
    total_bytes: int = _limit(48 * _MIB, "A request whose files are larger together is a 413.")
    body_bytes: int = _limit(
        64 * _MIB,
        "If the base takes images or audio, this takes the place of a request's `body_bytes` in "
        "every route that runs the model, and in `/tokenize`.",
    )
    fetch_seconds: float = _limit(15.0, "A request whose downloads take longer together is a 400.")
    redirects: int = _limit(3, "A URL that redirects more often is a 400.")
    embedding_bytes: int = _limit(
        4 * _GIB, "A request for whose media the tower would give more bytes is a 400."
    )
    image_pixels: int = _limit(2**26, "An image with more pixels is a 400.")
    image_aspect_ratio: int = _limit(
        200, "An image with one side more than this many times the other is a 400."
    )
    audio_channels: int = _limit(8, "A clip with more channels is a 400.")
    lowest_audio_hertz: int = _limit(4000, "A clip with a lower sampling rate is a 400.")
    highest_audio_hertz: int = _limit(384_000, "A clip with a higher sampling rate is a 400.")


@dataclass(slots=True)
class TemplateLimits:
    """One rendering of a chat template."""

    source_characters: int = _limit(2**18, "A longer template is a 400.")
    render_seconds: float = _limit(2.0, "A rendering that needs more processor time is a 400.")
    memory_bytes: int = _limit(512 * _MIB, "A rendering whose process needs more memory is a 400.")
    added_characters: int = _limit(
        2**18,
        "A template may write this many characters beyond its own length and what `growth_factor` "
        "allows, and more is a 400.",
    )
    growth_factor: int = _limit(
        16,
        "A template may write this many times the size of the messages, tools and "
        "`chat_template_kwargs`, beside `added_characters`.",
    )
    output_characters: int = _limit(
        2**25, "A template that writes more is a 400, however large the chat is."
    )
    wait_seconds: float = _limit(
        10.0, "A chat that waits longer for its turn to be rendered is a 429."
    )


@dataclass(slots=True)
class GrammarLimits:
    """The schemas, patterns and grammars of structured output and tool calls."""

    source_characters: int = _limit(
        2**20,
        "A longer schema, pattern or grammar is a 400. All of a request's enforced tools count as "
        "one.",
    )
    expanded_characters: int = _limit(
        2**23, "A grammar that is longer after its formats and sets are spelled out is a 400."
    )
    set_orderings: int = _limit(
        512,
        "A schema with `uniqueItems` whose values can be listed in more ways at one length is a "
        "400. Five values always fit.",
    )
    compile_seconds: float = _limit(
        3.0, "A grammar that needs more processor time to compile is a 400."
    )
    compile_memory_bytes: int = _limit(
        _GIB, "A grammar that needs more memory to compile is a 400."
    )
    compile_stack_bytes: int = _limit(
        8 * _MIB, "A grammar that nests so deeply that it needs a larger stack is a 400."
    )
    mean_mask_seconds: float = _limit(
        0.02,
        "An answer whose masks need more processor time for each token, on average, fails with a "
        "400.",
    )
    mask_seconds: float = _limit(
        1.0, "An answer that needs more processor time for one mask fails with a 400."
    )
    replayed_token_seconds: float = _limit(
        0.0001,
        "A mask gets this much time beyond `mask_seconds` for each earlier token that its grammar "
        "must catch up on, as after a move.",
    )
    matcher_memory_bytes: int = _limit(
        4 * _GIB,
        "When the running grammars of one process need more memory together, the process "
        "restarts, and a grammar that cannot go on alone fails with a 400.",
    )
    vocabulary_seconds: float = _limit(
        20.0, "A grammar is a 400 if indexing its model's vocabulary needs more processor time."
    )
    token_bytes: int = _limit(1000, "A longer token is never chosen as text under a grammar.")


@dataclass(slots=True)
class AdapterLimits:
    """An adapter's name, its files, and the routes that manage it."""

    name_characters: int = _limit(200, "A longer name is a 400.")
    note_characters: int = _limit(1000, "A longer `note` is a 400.")
    files_factor: int = _limit(
        6,
        "An adapter's files may take `files_extra_bytes` plus this many times the smaller of the "
        "memory for adapters and the base's size in 16 bits. More is a 413.",
    )
    files_extra_bytes: int = _limit(
        256 * _MIB,
        "An adapter's files may take this much beyond what `files_factor` allows, and more is a "
        "413.",
    )
    text_file_bytes: int = _limit(
        128 * _MIB, "A larger file is a 413, unless it holds the weights."
    )
    folder_depth: int = _limit(
        2, "An adapter that lies more levels down in its source is not found, which is a 400."
    )
    s3_folders: int = _limit(
        200, "An S3 source in which more folders would have to be searched is a 400."
    )
    pattern_seconds: int = _limit(
        1, "A pattern in `adapter_config.json` that takes longer to match a module's name is a 400."
    )
    starting_pair_bytes: int = _limit(
        512 * _MIB,
        "A gateway keeps this much of PiSSA's and OLoRA's starting pairs for further adapters, and "
        "works out older ones again.",
    )
    blend_parts: int = _limit(16, "A blend of more adapters is a 400.")
    slots: int = _limit(2**20, "A larger `--max-loras` is refused at the start.")
    min_replicas: int = _limit(10_000, "A larger `min_replicas` is a 400.")
    page_entries: int = _limit(1000, "A larger `limit` in `GET /v1/adapters` is a 400.")


@dataclass(slots=True)
class UploadLimits:
    """Uploaded archives, and the registrations that one server has under way."""

    archive_entries: int = _limit(10_000, "An archive with more files, folders and links is a 413.")
    path_characters: int = _limit(4096, "An archive with a longer name in it is a 400.")
    header_bytes: int = _limit(
        4 * _MIB,
        "An archive with a larger header, or a zip with a larger table of contents, is a 413.",
    )
    all_headers_bytes: int = _limit(
        32 * _MIB, "An archive whose headers are larger together is a 413."
    )
    disk_factor: int = _limit(
        8,
        "When open uploads take this many times an adapter's largest size on disk, a new one is a "
        "429.",
    )
    concurrent_copies: int = _limit(
        32,
        "Registrations beyond this many wait for their turn to be copied or unpacked. A tenant "
        "that is alone gets half of them.",
    )


@dataclass(slots=True)
class StorageLimits:
    """Waiting for Redis, the store and the hub."""

    redis_call_seconds: float = _limit(
        5.0, "When Redis takes longer to answer, it counts as away, and what needs it is a 503."
    )
    change_seconds: float = _limit(
        25.0, "A change to the registry that takes longer to be written is a 503."
    )
    s3_request_seconds: float = _limit(
        17.0, "When a request to S3 takes longer, with its retries, what needs it is a 503."
    )
    file_system_seconds: float = _limit(
        20.0,
        "When the store's file system is silent for longer, it counts as hung, and what needs it "
        "is a 503.",
    )
    hub_adapter_seconds: int = _limit(
        30, "When the hub takes longer to list an adapter's files, its registration is a 503."
    )
    hub_base_seconds: float = _limit(
        20.0,
        "When the hub takes longer to answer about the base, the start uses the cached copy, or "
        "fails if there is none.",
    )


@dataclass(slots=True)
class ProcessLimits:
    """Waiting for replicas, ranks and child processes."""

    replica_accept_seconds: float = _limit(
        30.0, "A request that its replica takes longer to accept moves to another, or is a 503."
    )
    replica_poll_seconds: float = _limit(
        5.0, "A replica that takes longer to answer a poll has missed it, and gets no new requests."
    )
    replica_missed_polls: int = _limit(
        3, "When a replica has missed this many polls in a row, its requests move to the others."
    )
    replica_health_seconds: int = _limit(
        10, "A replica that takes longer to answer three health checks in a row is replaced."
    )
    gateway_start_seconds: int = _limit(
        300, "A further gateway of `--gateways` that takes longer to start has failed to start."
    )
    gateway_silence_seconds: int = _limit(
        30, "A further gateway of `--gateways` that is silent for longer is killed and replaced."
    )
    base_weights_seconds: float = _limit(
        30.0,
        "When a gateway without the base's files waits longer for a replica to send a piece of "
        "them, the registration that needs it is a 503.",
    )
    rank_start_seconds: float = _limit(
        300.0,
        "When a rank takes longer to connect, or to open the base, its replica fails to start.",
    )
    rank_silence_seconds: float = _limit(
        15.0, "A rank that sends no heartbeat for longer is killed, and its replica is replaced."
    )
    collective_seconds: float = _limit(
        120.0,
        "When a rank keeps the others waiting for longer, in a collective or while it loads an "
        "adapter, its replica is replaced.",
    )
    sandbox_silence_seconds: float = _limit(
        30.0,
        "A child process for templates or grammars that is silent for longer counts as frozen, "
        "and is killed.",
    )
    gpu_probe_seconds: int = _limit(
        120, "When an existing Ray cluster has no free GPU for longer, the start fails."
    )
    status_command_seconds: int = _limit(
        30, "When the server takes longer to answer, `lorafleet status` reports an error."
    )


@dataclass(slots=True)
class ShutdownLimits:
    """The time that open requests get when a server or a replica stops."""

    server_drain_seconds: int = _limit(
        25, "Requests that are still open this long after SIGINT or SIGTERM are cut off."
    )
    replica_drain_seconds: int = _limit(
        120,
        "Requests that are still open this long after their replica was scaled away move to "
        "another. Under `serve deploy`, a gateway that stops has as long.",
    )
    lost_ray_drain_seconds: float = _limit(
        20.0, "Requests that are still open this long after Ray's last sign of life are cut off."
    )
    lost_ray_exit_seconds: float = _limit(
        28.0,
        "A server that still runs this long after Ray's last sign of life exits 1, whatever it is "
        "doing.",
    )


@dataclass(frozen=True, slots=True)
class Limits:
    """Every limit, in groups."""

    request: RequestLimits = field(default_factory=RequestLimits)
    connection: ConnectionLimits = field(default_factory=ConnectionLimits)
    gateway: GatewayLimits = field(default_factory=GatewayLimits)
    queue: QueueLimits = field(default_factory=QueueLimits)
    media: MediaLimits = field(default_factory=MediaLimits)
    template: TemplateLimits = field(default_factory=TemplateLimits)
    grammar: GrammarLimits = field(default_factory=GrammarLimits)
    adapter: AdapterLimits = field(default_factory=AdapterLimits)
    upload: UploadLimits = field(default_factory=UploadLimits)
    storage: StorageLimits = field(default_factory=StorageLimits)
    process: ProcessLimits = field(default_factory=ProcessLimits)
    shutdown: ShutdownLimits = field(default_factory=ShutdownLimits)


LIMITS = Limits()
