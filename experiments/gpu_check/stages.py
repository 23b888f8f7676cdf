"""The stages, with the most valuable first."""

from typing import NamedTuple


class Stage(NamedTuple):
    """A part of the check, which has a process of its own."""

    function: str  # module:name
    gib: int = 0  # if it times nothing, the GPU memory that it takes beside its like. Otherwise it runs alone.
    background: bool = False  # whether it needs no GPU, and so runs beside all the others
    after: str | None = None  # a stage in the background that it waits for


def own(function: str, **options: int | str) -> Stage:
    return Stage(f"{__package__}.{function}", **options)  # type: ignore[arg-type]


STAGES = {
    "versions": own("kernels:versions"),
    "download": own("published:download", background=True),
    "qwen3": own("layers:qwen3"),
    "published": own("published:published", after="download"),
    "compile": own("compiling:compile_all"),
    "references": own("kernels:references", gib=5),
    "invariance": own("model:invariance", gib=9),
    "replays": own("model:replays", gib=5),
    "deepseek": own("deepseek:deepseek", gib=8),
    "training": own("commands:training", gib=2),
    "tasks": own("commands:tasks", gib=4),
    "gpus": own("commands:gpus", gib=6),
    "layers": own("layers:layers"),
    "server": own("serving:server"),
    "job": own("commands:job"),
    "tuning": own("tuning:tuning"),
    "scripted": own("serving:scripted"),
    "offload": own("model:offload"),
}
