"""A server's routes, and the checks that come before any body is read."""

import secrets
from collections.abc import Awaitable, Callable
from typing import Annotated, Any

from fastapi import APIRouter, Depends, FastAPI, Header, Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.responses import PlainTextResponse

from swift_rl.rollout.remote.protocol import (
    MOST_BODY_BYTES,
    SESSION_HEADER,
    VERSION,
    Attach,
    Batch,
    Client,
    Flaw,
    Info,
    Invitation,
    Message,
    Questions,
    Results,
    Scores,
    Session,
    Sync,
)
from swift_rl.server.dispatcher import Dispatcher, Refusal

_HEALTH = ("/health/", "/health")
_STUCK_SECONDS = 120


def create_app(dispatcher: Dispatcher, flags: dict[str, Any], key: str | None) -> FastAPI:
    """`flags` are those that a trainer takes over."""
    app, launch = FastAPI(openapi_url=None), secrets.token_hex(8)

    @app.middleware("http")
    async def check_headers(request: Request, answer: Callable[[Request], Awaitable[Response]]) -> Response:
        offered = request.headers.get("Authorization", "").encode("latin-1")
        if (
            key
            and request.scope["path"] not in _HEALTH
            and not secrets.compare_digest(offered, f"Bearer {key}".encode())
        ):
            return PlainTextResponse("the key is missing or wrong", 401)
        if "Transfer-Encoding" in request.headers:
            return PlainTextResponse("a request must state its length", 411)
        if int(request.headers.get("Content-Length", 0)) > MOST_BODY_BYTES:
            return PlainTextResponse(f"a request may have at most {MOST_BODY_BYTES} bytes", 413)
        return await answer(request)

    @app.exception_handler(Refusal)
    async def refuse(request: Request, refusal: Refusal) -> Response:
        return PlainTextResponse(str(refusal), refusal.status)

    @app.exception_handler(RequestValidationError)
    async def name_first_mistake(request: Request, error: RequestValidationError) -> Response:
        first = error.errors()[0]
        return PlainTextResponse(f"{'.'.join(map(str, first['loc']))}: {first['msg']}", 422)

    async def health() -> dict[str, str]:
        if not dispatcher.engines:
            raise Refusal(503, "its engines are starting")
        if dispatcher.silence > _STUCK_SECONDS:
            raise Refusal(503, f"a rank has made no progress for {dispatcher.silence:.0f} s")
        return {"status": "ok"}

    for path in _HEALTH:
        app.get(path)(health)

    @app.get("/info/")
    async def info() -> Info:
        return Info(
            protocol=VERSION, flags=flags, engines=dispatcher.engines, silence=dispatcher.silence, launch=launch
        )

    @app.post("/attach/")
    async def attach(body: Attach) -> Session:
        return Session(token=await dispatcher.attach(body))

    @app.post("/score/")
    async def score(body: Questions) -> Scores:
        return await dispatcher.score(body)

    app.include_router(_trainers_routes(dispatcher))
    return app


def _trainers_routes(dispatcher: Dispatcher) -> APIRouter:
    async def admit(token: Annotated[str, Header(alias=SESSION_HEADER)] = "") -> None:
        dispatcher.admit(token)

    router = APIRouter(dependencies=[Depends(admit)])

    @router.post("/connect/")
    async def connect(body: Invitation) -> Flaw:
        return await dispatcher.call(body)

    @router.post("/weights/")
    async def weights(body: Sync) -> Flaw:
        return await dispatcher.call(body)

    @router.post("/forget/")
    async def forget() -> Flaw:
        return await dispatcher.call(None)

    @router.post("/generate/")
    async def generate(body: Batch) -> Message:
        dispatcher.submit(body)
        return Message()

    @router.post("/pause/")
    async def pause(body: Client) -> Message:
        dispatcher.pause(body.rank)
        return Message()

    @router.post("/results/")
    async def results(body: Client) -> Results:
        return await dispatcher.results(body.rank)

    return router
