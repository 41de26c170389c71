"""The HTTP API."""

from typing import Final

from aiohttp import web
from aiohttp.typedefs import Handler
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest

from killcord.log.protocol import LogUnavailable
from killcord.server import asking, description, otlp, reading, writing
from killcord.server.gateway import GATEWAY, Gateway

MAX_BODY_BYTES: Final = 16_000_000


def create_app(gateway: Gateway) -> web.Application:
    app = web.Application(middlewares=[_guard_rails], client_max_size=MAX_BODY_BYTES)
    app[GATEWAY] = gateway
    app.cleanup_ctx.append(gateway.lifetime)
    app.on_shutdown.append(_end_streams)
    app.add_routes([*asking.routes, *otlp.routes, *writing.routes, *reading.routes, *description.routes])
    app.add_routes([web.get("/healthz", _health), web.get("/metrics", _metrics)])
    return app


@web.middleware
async def _guard_rails(request: web.Request, handler: Handler) -> web.StreamResponse:
    request.app[GATEWAY].access.refuse_browsers(request)
    try:
        return await handler(request)
    except LogUnavailable as error:
        raise web.HTTPServiceUnavailable(text=str(error), headers={"Retry-After": "1"}) from None
    except web.RequestPayloadError:
        raise web.HTTPBadRequest(text="the body is cut short, or is not in its Content-Encoding") from None


async def _end_streams(app: web.Application) -> None:
    app[GATEWAY].is_closing = True


async def _health(request: web.Request) -> web.Response:
    gateway = request.app[GATEWAY]
    healthy = gateway.is_healthy()
    return web.json_response(
        {"healthy": healthy, "deployment": gateway.trust.deployment}, status=200 if healthy else 503
    )


async def _metrics(_request: web.Request) -> web.Response:
    return web.Response(body=generate_latest(), headers={"Content-Type": CONTENT_TYPE_LATEST})
