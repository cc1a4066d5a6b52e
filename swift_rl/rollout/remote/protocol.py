"""What a trainer and a server say to each other: JSON, with arrays and files in base64. Imports no torch."""

import math
from base64 import b64decode, b64encode
from typing import Annotated, Any, Literal, Self

import numpy as np
from pydantic import BaseModel, ConfigDict, Field, IPvAnyAddress, PlainSerializer, PlainValidator, model_validator

from swift_rl.config import GuardConfig, SamplingConfig
from swift_rl.media import Item, Picture, Sound, Video
from swift_rl.records import Completion, FinishReason, Prompt

VERSION = 1
SESSION_HEADER = "X-Session"
MOST_BODY_BYTES = 2**28
MOST_OPEN_REQUESTS = 2**20
MOST_PIXELS = 2**30
"""Of one picture, or of all the frames of one video."""
MOST_LIKELIEST = 1024
LEASE_SECONDS = 10.0
"""A trainer that has been silent for this long may be replaced."""
POLL_SECONDS = 1.0
"""A server answers a call for results after this long, even with none."""


def _bytes(value: Any) -> bytes:
    if not isinstance(value, str | bytes):
        raise ValueError("expected base64 text")
    return b64decode(value, validate=True) if isinstance(value, str) else value


def _array_of(dtype: str) -> PlainValidator:
    def parse(value: Any) -> np.ndarray:
        if isinstance(value, np.ndarray):
            return value.astype(dtype, copy=False).ravel()
        return np.frombuffer(bytearray(_bytes(value)), dtype)

    return PlainValidator(parse)


_AS_BASE64 = PlainSerializer(lambda data: b64encode(data.tobytes() if isinstance(data, np.ndarray) else data).decode())
type Bytes = Annotated[bytes, PlainValidator(_bytes), _AS_BASE64]
type Ints = Annotated[np.ndarray, _array_of("<i4"), _AS_BASE64]
type Floats = Annotated[np.ndarray, _array_of("<f4"), _AS_BASE64]
type Count = Annotated[int, Field(ge=1)]


class Message(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True)


class Engines(Message):
    """What a server has started."""

    replicas: int
    ranks: int
    """Of all replicas together."""
    seats: int
    """The requests that a replica runs at a time."""
    context_length: int
    banned_token_ids: list[int]
    is_teacher: bool = False
    vocabulary: str = ""
    """Its digest."""
    settings: dict[str, str]
    """What must be as the trainer has it, under the name by which a user sets it."""


class Info(BaseModel):
    protocol: int
    flags: dict[str, str | int | bool]
    """Those that a trainer takes over."""
    engines: Engines | None
    """None while they start."""
    silence: float
    """Seconds since the quietest rank got anywhere."""
    launch: str = ""
    """Tells one running server from another."""


class Attach(Message):
    trainer: str = Field(max_length=64)
    """The same whenever one launch attaches."""
    guard: GuardConfig
    stop_token_ids: list[int]
    temperature: float = Field(gt=0, allow_inf_nan=False)


class Session(Message):
    token: str


class Invitation(Message):
    """How a server's ranks join the trainer's broadcasts: by NCCL's id, or on CPUs at the trainer's store."""

    address: IPvAnyAddress
    port: int = Field(default=0, ge=0, le=65535)
    secret: Bytes
    """NCCL's id, or what the store's keys begin with."""


class Sync(Message):
    version: int
    only_compare: bool = False


class Flaw(Message):
    """The answer to a call that every replica carries out."""

    text: str | None = None
    is_incomplete_sync: bool = False


class Tokens(Message):
    """A completion."""

    token_ids: Ints
    finish_reason: FinishReason
    logprobs: Floats | None
    routes: Bytes | None
    route_shape: tuple[Count, Count] | None
    route_bytes: Literal[1, 2, 4, 8] | None

    @classmethod
    def of(cls, completion: Completion) -> Self:
        routes = completion.routes
        return cls(
            token_ids=completion.token_ids,
            finish_reason=completion.finish_reason,
            logprobs=completion.logprobs,
            routes=None if routes is None else routes.tobytes(),
            route_shape=None if routes is None else (routes.shape[1], routes.shape[2]),
            route_bytes=None if routes is None else routes.itemsize,  # type: ignore[arg-type]
        )

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.logprobs is not None and len(self.logprobs) != len(self.token_ids):
            raise ValueError("there must be a log-probability for each token")
        self.completion()
        return self

    def completion(self) -> Completion:
        routes = None
        if self.routes is not None:
            if not (self.route_shape and self.route_bytes):
                raise ValueError("routes need their shape")
            routes = np.frombuffer(bytearray(self.routes), f"<u{self.route_bytes}").reshape(-1, *self.route_shape)
        return Completion(self.token_ids, self.finish_reason, self.logprobs, routes=routes)


class File(Message):
    """A picture, a sound or a video, with the fields of its `Item`."""

    kind: Literal["image", "audio", "video"]
    name: str
    file: Bytes
    size: tuple[Count, Count] = (1, 1)
    rate: float = Field(1.0, gt=0, le=2**19)
    hop: int = Field(1, ge=1, le=2**19)
    length: Count = 1
    shown: Count = 1

    @classmethod
    def of(cls, item: Item) -> Self:
        return cls(kind=item.kind, **{name: getattr(item, name) for name in item.__match_args__})  # type: ignore[arg-type]

    @model_validator(mode="after")
    def _check(self) -> Self:
        if (pixels := math.prod(self.size) * self.shown) > MOST_PIXELS:
            raise ValueError(f"{self.name} would have {pixels} pixels, and the limit is {MOST_PIXELS}")
        return self

    def item(self) -> Item:
        if self.kind == Picture.kind:
            return Picture(self.name, self.file, self.size)
        if self.kind == Sound.kind:
            return Sound(self.name, self.file, int(self.rate), self.hop)
        return Video(self.name, self.file, self.size, self.rate, self.length, self.shown)


class Member(Message):
    id: int
    seed: int | None = Field(ge=0, lt=2**63)
    resumed: Tokens | None = None


class Context(Message):
    """A prompt."""

    token_ids: Ints
    expanded_ids: Ints | None = None
    positions: Ints | None = None
    """Three for each of `expanded_ids`."""
    files: list[File] = []

    @model_validator(mode="after")
    def _check(self) -> Self:
        if not bool(self.files) == (self.expanded_ids is not None) == (self.positions is not None):
            raise ValueError("files, expanded_ids and positions go together")
        if self.expanded_ids is not None and np.size(self.positions) != 3 * len(self.expanded_ids):  # type: ignore[arg-type]
            raise ValueError("each expanded id needs three positions")
        return self


class Group(Context):
    """Requests that differ only in their seed and in how far they have come. One replica takes them all."""

    version: int
    """Of the weights that must write them."""
    sampling: SamplingConfig
    logprobs: bool
    replica: int | None = Field(None, ge=0)
    urgency: int = 0
    """Of the groups that wait for a seat, the one with the lowest goes first, whichever rank sent it."""
    members: list[Member] = Field(min_length=1)


class Question(Context):
    """To a teacher: what it makes of the token after each of `predictors`."""

    predictors: Ints

    @classmethod
    def of(cls, prompt: Prompt, predictors: np.ndarray) -> Self:
        if not (media := prompt.media):
            return cls(token_ids=prompt.token_ids, predictors=predictors)
        expansion: dict[str, Any] = {"expanded_ids": prompt.token_ids, "positions": media.positions}
        return cls(
            token_ids=media.unexpanded_ids, files=list(map(File.of, media.items)), predictors=predictors, **expansion
        )

    @model_validator(mode="after")
    def _check_predictors(self) -> Self:
        length = len(self.token_ids if self.expanded_ids is None else self.expanded_ids)
        if ((self.predictors < 0) | (self.predictors >= length - 1)).any():
            raise ValueError("a token must follow each predictor")
        return self


class Questions(Message):
    questions: list[Question] = Field(min_length=1)
    top_k: int = Field(ge=0, le=MOST_LIKELIEST)
    """0 asks about the very tokens that follow."""
    temperature: float = Field(gt=0, allow_inf_nan=False)


class Scores(Message):
    """[predictors, top_k or 1], flattened."""

    token_ids: Ints
    logprobs: Floats


class Client(Message):
    rank: int
    """The trainer's."""


class Batch(Client):
    groups: list[Group]


class Result(Message):
    id: int
    tokens: Tokens | None = None
    """None if it was paused before any engine had it, or refused."""
    refusal: str | None = None


class Results(Message):
    results: list[Result]
    silence: float
    mm_cache_retries: int
    """Since any client last asked."""
