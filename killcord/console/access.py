"""Keeping the operator's key from other users of the machine, and from other sites' pages.

The token travels in a header and never in a cookie, which a browser would also send to every other port on loopback.
"""

import hmac
from typing import Final

from aiohttp import web
from aiohttp.typedefs import Handler, Middleware

from killcord.server.access import names_loopback

_POLICY: Final = (
    "default-src 'none'",
    "script-src 'self'",
    "style-src 'self'",
    "connect-src 'self'",
    "img-src data:",
    "base-uri 'none'",
    "form-action 'none'",
    "frame-ancestors 'none'",
    # With no policy allowed, the browser refuses to parse any string as markup.
    "require-trusted-types-for 'script'",
    "trusted-types 'none'",
)
_HEADERS: Final = {
    "Content-Security-Policy": "; ".join(_POLICY),
    "Cross-Origin-Opener-Policy": "same-origin",
    "Cross-Origin-Resource-Policy": "same-origin",
    "Referrer-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-store",
}


def gate(token: str) -> Middleware:
    wanted = f"Bearer {token}".encode()

    @web.middleware
    async def admit(request: web.Request, handler: Handler) -> web.StreamResponse:
        if not names_loopback(request):
            raise web.HTTPForbidden(text="the console answers only to a loopback address")
        origin = f"http://{request.host}"
        if request.headers.get("Origin", origin) != origin:
            raise web.HTTPForbidden(text="the console answers only to its own page")
        shown = request.headers.get("Authorization", "").encode(errors="replace")
        if request.path.startswith("/api/") and not hmac.compare_digest(shown, wanted):
            raise web.HTTPUnauthorized(text="open the link that `killcord console` printed")
        return await handler(request)

    return admit


async def harden(_request: web.Request, response: web.StreamResponse) -> None:
    response.headers.update(_HEADERS)
