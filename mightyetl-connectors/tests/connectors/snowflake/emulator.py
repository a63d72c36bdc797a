"""Serves snowduck on a free loopback port, prints the port, and ends with its input.

Its arguments are the user's public key and the issuer that tokens must name. Two things that snowduck does not know
are translated: a table's default pipe, and `endOffsetToken`.
"""

import os
import socket
import sys
import threading

import duckdb
import jwt
import uvicorn

connect = duckdb.connect
duckdb.connect = lambda *args, **more: connect(*args, **more, config={"autoinstall_known_extensions": False})

from snowduck.server.server import app

listener = socket.create_server(("127.0.0.1", 0))
listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
port = listener.getsockname()[1]
os.environ["SNOWDUCK_STREAMING_HOSTNAME"] = f"127.0.0.1:{port}"


async def front(scope, receive, send):
    headers = dict(scope["headers"])
    if headers.get(b"x-snowflake-authorization-token-type") == b"KEYPAIR_JWT":
        # snowduck takes any token, so PyJWT checks it.
        jwt.decode(headers[b"authorization"].removeprefix(b"Bearer "), sys.argv[1], ["RS256"], issuer=sys.argv[2])
    scope["path"] = scope["path"].replace("-STREAMING", "")
    scope["query_string"] = scope["query_string"].replace(b"endOffsetToken", b"offsetToken")
    await app(scope, receive, send)


threading.Thread(target=lambda: (sys.stdin.read(), os._exit(0)), daemon=True).start()
print(port, flush=True)
uvicorn.Server(uvicorn.Config(front, lifespan="off", log_level="error")).run([listener])
