"""A UCXX server that sends messages back reversed, or the client that checks them.

usage: ucxx_echo.py server|client

The server leaves its port and its worker's address in files in the working directory.
"""

import asyncio
import random
import sys
from pathlib import Path

import ucxx
from ucxx._lib_async import Endpoint

SIZES = [1, 1000, 8192, 70_001, 4 << 20]
MESSAGES = [random.Random(size).randbytes(size) for size in SIZES]
CLIENTS = 3
ADDRESS_TAG = 77


async def echo(endpoint: Endpoint) -> None:
    for size in SIZES:
        buffer = bytearray(size)
        await endpoint.recv(buffer)
        await endpoint.send(buffer[::-1])
        await endpoint.am_send(bytes(await endpoint.am_recv())[::-1])
    await endpoint.send_multi([bytes(part)[::-1] for part in await endpoint.recv_multi()])
    # The client closes instead of sending, which must reach the endpoint's error handler.
    try:
        await endpoint.recv(bytearray(1))
    except (ucxx.exceptions.UCXCanceledError, ucxx.exceptions.UCXConnectionResetError):
        return
    raise AssertionError("a message arrived that nobody sent")


async def serve() -> None:
    accepted: asyncio.Queue[Endpoint] = asyncio.Queue()
    finished = asyncio.Event()

    async def accept(endpoint: Endpoint) -> None:
        # UCXX only logs what a handler raises, so the checks run outside it.
        accepted.put_nowait(endpoint)
        await finished.wait()

    async def echo_next() -> None:
        await echo(await accepted.get())

    listener = ucxx.create_listener(accept)
    Path("address").write_bytes(bytes(ucxx.get_worker_address()))
    Path("draft").write_text(str(listener.port))
    Path("draft").rename("port")

    buffer = bytearray(SIZES[-1])
    await ucxx.recv(buffer, tag=ADDRESS_TAG)
    assert buffer == MESSAGES[-1]
    await asyncio.gather(*(echo_next() for _ in range(CLIENTS)))
    finished.set()
    listener.close()


async def check_echoes(port: int) -> None:
    endpoint = await ucxx.create_endpoint("127.0.0.1", port)
    for message in MESSAGES:
        buffer = bytearray(len(message))
        await endpoint.send(message)
        await endpoint.recv(buffer)
        assert buffer == message[::-1]
        await endpoint.am_send(message)
        assert bytes(await endpoint.am_recv()) == message[::-1]
    await endpoint.send_multi(MESSAGES)
    assert [bytes(part)[::-1] for part in await endpoint.recv_multi()] == MESSAGES
    await endpoint.close()


async def check_refusal() -> None:
    """Nothing listens on port 1, since the test has the network to itself."""
    try:
        await ucxx.create_endpoint("127.0.0.1", 1)
    except ucxx.exceptions.UCXError:
        return
    raise AssertionError("connected to a port where nothing listens")


async def connect() -> None:
    while not Path("port").exists():
        await asyncio.sleep(0.01)
    await check_refusal()
    address = ucxx.get_ucx_address_from_buffer(Path("address").read_bytes())
    endpoint = await ucxx.create_endpoint_from_worker_address(address)
    await endpoint.send(MESSAGES[-1], tag=ADDRESS_TAG, force_tag=True)
    port = int(Path("port").read_text())
    await asyncio.gather(*(check_echoes(port) for _ in range(CLIENTS)))


if __name__ == "__main__":
    asyncio.run(serve() if sys.argv[1] == "server" else connect())
    print("passed")
