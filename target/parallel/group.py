"""The processes that torchrun started: their messages, their agreements, and what happens when one is lost."""

import json
import os
import sys
import threading
import time
from collections.abc import Callable
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from target.base.errors import UserError
from target.parallel.network import join

T = TypeVar("T")

BEAT_SECONDS, LOST_SECONDS = 0.5, 20
# A rank may wait long for another, as in an idle server. The heartbeat detects a rank that has died.
NO_TIMEOUT = timedelta(days=3650)
FRAME = 256  # bytes that most messages fit in
LOST = "A rank has died or cannot be reached, so this one stops. Finished results are on disk."


class SingleProcess:
    """A process group of one, and the base class with the operations that any group builds on `broadcast`."""

    rank, size = 0, 1

    def broadcast(self, message: Any = None, source: int = 0) -> Any:
        return message

    def all_reduce(self, tensor: torch.Tensor) -> None:
        """Replaces the tensor by its sum over all ranks."""

    def gather(self, message: Any) -> list[Any]:
        return [self.broadcast(message, source) for source in range(self.size)]

    def attempt(self, work: Callable[[], T]) -> T:
        """Runs `work` and returns its result. If it fails on any rank, it fails on all."""
        results, problem = [], None
        try:
            results.append(work())
        except (UserError, OSError) as error:
            problem = str(error)
        if failed := [(rank, found) for rank, found in enumerate(self.gather(problem)) if found]:
            raise UserError(failed[0][1] if len(failed) == self.size else "On rank {}: {}".format(*failed[0]))
        return results[0]

    def agree(self, facts: dict[str, Any], remedy: str) -> None:
        first, *others = self.gather(facts)
        for rank, theirs in enumerate(others, 1):
            if key := next((key for key in first | theirs if first.get(key) != theirs.get(key)), None):
                values = f"{first.get(key)!r:.80} and {theirs.get(key)!r:.80}"
                raise UserError(f"Ranks 0 and {rank} disagree on {key}: {values}. {remedy}")


class ProcessGroup(SingleProcess):
    """The ranks that torchrun started. Messages are JSON, over gloo. Tensors on GPUs go over NCCL."""

    def __init__(self) -> None:
        join(NO_TIMEOUT)
        self.rank, self.size = dist.get_rank(), dist.get_world_size()
        self.local_rank = int(os.environ.get("LOCAL_RANK", self.rank))
        self.gpus: Any = None
        self.leaving = self.lost = False
        self.on_lost: Callable[[], None] = lambda: None  # called before the process exits for a lost rank
        self.heartbeat_group = dist.new_group(backend="gloo", timeout=timedelta(seconds=LOST_SECONDS))
        self.heartbeat = threading.Thread(target=self._beat, daemon=True)
        self.heartbeat.start()

    def _beat(self) -> None:
        """Runs the heartbeat, and exits if a rank is lost, as the main thread may be stuck in a collective."""
        while True:
            leaving = torch.tensor([int(self.leaving)])
            try:
                dist.all_reduce(leaving, group=self.heartbeat_group)
            except RuntimeError:
                print(f"Error on rank {self.rank}: {LOST}", file=sys.stderr, flush=True)
                self.lost = True
                self.on_lost()
                os._exit(1)
            if int(leaving) == self.size:
                return
            time.sleep(BEAT_SECONDS)

    def leave(self, seconds: float | None = None) -> None:
        """Waits for the other ranks to leave too, and then destroys the process group."""
        self.leaving = True
        self.heartbeat.join(seconds)
        if self.heartbeat.is_alive():
            os._exit(1)
        dist.destroy_process_group()

    def check_lost(self) -> None:
        """Gives the heartbeat time after a failed collective. If a rank is lost, it says so and this never returns."""
        self.heartbeat.join(4 * BEAT_SECONDS)
        if self.lost:
            self.heartbeat.join()

    def group_for(self, device: torch.device) -> Any:
        """Returns the group for tensors on this device. Every rank must make its first call at the same point."""
        if device.type == "cuda" and self.gpus is None:
            torch.cuda.set_device(device)
            self.gpus = dist.new_group(backend="nccl", timeout=NO_TIMEOUT)
        return self.gpus if device.type == "cuda" else None

    def broadcast(self, message: Any = None, source: int = 0) -> Any:
        """Returns the source's message, on every rank."""
        text = json.dumps(message).encode() if self.rank == source else b""
        data = bytearray(len(text).to_bytes(8, "little") + text).ljust(FRAME)
        dist.broadcast(torch.frombuffer(data, dtype=torch.uint8, count=FRAME), source)
        size = 8 + int.from_bytes(data[:8], "little")
        if size > FRAME:
            data = data.ljust(size)
            dist.broadcast(torch.frombuffer(data, dtype=torch.uint8, offset=FRAME), source)
        return json.loads(data[8:size])

    def all_reduce(self, tensor: torch.Tensor) -> None:
        dist.all_reduce(tensor, group=self.group_for(tensor.device))
