"""A no-op uvicorn application: the limit for a Python server. With --directory, it serves files."""

import argparse

import uvicorn
from starlette.staticfiles import StaticFiles
from starlette.types import Receive, Scope, Send


async def respond_empty(_scope: Scope, receive: Receive, send: Send) -> None:
    while (await receive()).get("more_body"):
        pass
    await send({"type": "http.response.start", "status": 200, "headers": []})
    await send({"type": "http.response.body", "body": b"{}"})


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--directory")
    parser.add_argument("--port", type=int)
    arguments = parser.parse_args()
    app = StaticFiles(directory=arguments.directory) if arguments.directory else respond_empty
    uvicorn.run(app, host="127.0.0.1", port=arguments.port, lifespan="off", log_level="error")
