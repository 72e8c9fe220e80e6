"""A folder over HTTP on the loopback interface, with a wait before every answer.

    python benchmarks/slow_server.py FOLDER SECONDS

It prints its URL. GET /counts gives the requests and bytes since that was last asked.
"""

import asyncio
import socket
import sys
from collections import Counter

from aiohttp import web


def main(folder: str, delay: float) -> None:
    counts = Counter(requests=0, bytes=0)

    @web.middleware
    async def slowly(request: web.Request, handler) -> web.StreamResponse:
        if request.path == "/counts":
            answer = web.json_response(counts)
            counts.subtract(dict(counts))
            return answer
        await asyncio.sleep(delay)
        return await handler(request)

    async def count(request: web.Request, response: web.StreamResponse) -> None:
        if request.path != "/counts":
            counts.update(requests=1, bytes=(request.method == "GET" and response.content_length) or 0)

    app = web.Application(middlewares=[slowly])
    app.on_response_prepare.append(count)
    app.router.add_static("/", folder)
    listener = socket.create_server(("127.0.0.1", 0), backlog=256)
    print(f"http://127.0.0.1:{listener.getsockname()[1]}", flush=True)
    web.run_app(app, sock=listener, print=None, access_log=None)


if __name__ == "__main__":
    main(sys.argv[1], float(sys.argv[2]))
