"""One of two NIXL agents, of which the initiator writes and reads the memory of the target.

usage: nixl_agents.py target|initiator thread|poll|pool

The agents find each other through files in the working directory.
"""

import ctypes
import pickle
import random
import sys
import time
from pathlib import Path

from nixl_cu12 import nixl_agent, nixl_agent_config

BYTES = 8 << 20

# The offset and length of each piece of a transfer.
TRANSFERS = [
    [(0, 1)],
    [(3, 4097)],
    [(offset, 1000) for offset in range(5, 2 << 20, 1024)],
    [(0, BYTES)],
]

# The last is too long to be sent eagerly.
NOTIFICATIONS = [b"x", bytes(range(256)), random.Random(0).randbytes(300_000)]


def contents(operation: str, step: int) -> bytes:
    """What the source of a transfer holds."""
    return random.Random(f"{operation} {step}").randbytes(BYTES)


class Agent:
    """An agent with one registered buffer, connected to its peer."""

    def __init__(self, name: str, peer: str, progress: str) -> None:
        config = nixl_agent_config(
            enable_prog_thread=progress != "poll",
            num_threads=2 if progress == "pool" else 0,
            backends=["UCX"],
        )
        self.nixl = nixl_agent(name, config)
        self.peer = peer
        self.notifications: list[bytes] = []
        self.memory = bytearray(BYTES)
        self.address = ctypes.addressof(ctypes.c_char.from_buffer(self.memory))
        self.registration = self.nixl.register_memory([(self.address, BYTES, 0, "")], "DRAM")

        draft = Path(f"{name}.draft")
        draft.write_bytes(pickle.dumps((self.nixl.get_agent_metadata(), self.address)))
        draft.rename(name)
        while not Path(peer).exists():
            time.sleep(0.01)
        metadata, self.peer_address = pickle.loads(Path(peer).read_bytes())
        self.nixl.add_remote_agent(metadata)

    def notify(self, message: bytes) -> None:
        self.nixl.send_notif(self.peer, message)

    def next_notification(self) -> bytes:
        while not self.notifications:
            self.notifications += self.nixl.get_new_notifs().get(self.peer, [])
            time.sleep(0.001)
        return self.notifications.pop(0)

    def transfer(self, operation: str, step: int) -> None:
        local, remote = (
            self.nixl.get_xfer_descs([(base + at, size, 0) for at, size in TRANSFERS[step]], "DRAM")
            for base in (self.address, self.peer_address)
        )
        handle = self.nixl.initialize_xfer(operation, local, remote, self.peer, b"transferred")
        state = self.nixl.transfer(handle)
        while state == "PROC":
            state = self.nixl.check_xfer_state(handle)
        assert state == "DONE", f"{operation} {step} ended as {state}"
        handle.release()

    def verify(self, operation: str, step: int) -> None:
        """The pieces have arrived, and the gaps between them are untouched."""
        source, expected = contents(operation, step), bytearray(BYTES)
        for at, size in TRANSFERS[step]:
            expected[at : at + size] = source[at : at + size]
        assert self.memory == expected, f"{operation} {step} left the wrong bytes"


def initiate(agent: Agent) -> None:
    for step in range(len(TRANSFERS)):
        agent.memory[:] = contents("WRITE", step)
        assert agent.next_notification() == b"ready"
        agent.transfer("WRITE", step)
        agent.memory[:] = bytes(BYTES)
        assert agent.next_notification() == b"ready"
        agent.transfer("READ", step)
        agent.verify("READ", step)
    for message in NOTIFICATIONS:
        assert agent.next_notification() == message
        agent.notify(message[::-1])


def serve(agent: Agent) -> None:
    for step in range(len(TRANSFERS)):
        agent.memory[:] = bytes(BYTES)
        agent.notify(b"ready")
        assert agent.next_notification() == b"transferred"
        agent.verify("WRITE", step)
        agent.memory[:] = contents("READ", step)
        agent.notify(b"ready")
        assert agent.next_notification() == b"transferred"
    for message in NOTIFICATIONS:
        agent.notify(message)
        assert agent.next_notification() == message[::-1]


def main(name: str, progress: str) -> None:
    peer, work = ("initiator", serve) if name == "target" else ("target", initiate)
    agent = Agent(name, peer, progress)
    work(agent)
    # The last notification may need its sender to make progress until it has arrived.
    Path(f"{name}.done").touch()
    while not Path(f"{peer}.done").exists():
        assert not agent.nixl.get_new_notifs()
        time.sleep(0.001)
    agent.nixl.remove_remote_agent(peer)
    agent.nixl.deregister_memory(agent.registration)
    print("passed")


if __name__ == "__main__":
    main(*sys.argv[1:])
