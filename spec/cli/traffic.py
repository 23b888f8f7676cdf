"""The settings of task=traffic."""

from dataclasses import dataclass, field

from target.base.errors import UserError, check_range


@dataclass
class TrafficSettings:
    """The `traffic.*` settings."""

    clients: list[int] = field(default_factory=lambda: [1, 8, 32])
    """The numbers of clients that stream at once. Each is timed in turn."""
    conversations: str | None = None
    """The conversations to replay in place of that load: `agents` for six model-written ones of a coding agent, or a
    file of your own. See docs/experiments.md#traffic."""
    command: str | None = None
    """Your own command line for llama-server, vLLM or SGLang. That server replays the conversations too, with its flags
    as you give them."""

    def __post_init__(self) -> None:
        for clients in self.clients or [0]:
            check_range("traffic.clients", clients, 1, 1024)
        if self.conversations == "":
            raise UserError("traffic.conversations is empty. Give `agents`, or a file.")
        if self.command is not None and self.conversations is None:
            raise UserError("traffic.command is for a replay. Add traffic.conversations=agents, or name your own file.")
