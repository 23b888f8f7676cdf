"""The settings of task=tune."""

from dataclasses import dataclass, field

from target.base.errors import UserError, check_range


@dataclass
class TuneSettings:
    """The `tune.*` settings."""

    minutes: float = 5.0
    """How long the search and the final timing may take together."""
    drafters: list[str] = field(default_factory=list)
    """Further drafters to try. Each is a kind, a path, kind:path, or a class of your own."""
    command: str | None = None
    """Your own command line for llama-server, vLLM or SGLang, to tune in place of this engine."""
    url: str | None = None
    """The address of a running server, to measure as it is."""
    timeout: float = 600.0
    """The most seconds that a server may take to start, or to answer one prompt."""
    use: bool = True
    """Whether a run takes the drafter and policy that task=tune chose for its model, where it names none."""
    wanted = False  # not a setting: whether this is a single run that names no drafter and no policy

    def __post_init__(self) -> None:
        check_range("tune.minutes", self.minutes, 0.01, 24 * 60)
        check_range("tune.timeout", self.timeout, 0.1, 24 * 3600)
        if self.command is not None and self.url is not None:
            raise UserError("tune.command starts a server, and tune.url names one that is running. Give only one.")

    @property
    def external(self) -> bool:
        return self.command is not None or self.url is not None
