"""The sizes that each way of starting an engine asks for."""

from spec.engine.options import EngineOptions
from spec.server.settings import ServerSettings

# The engine's sizes, and whether a baseline runs beside it.
ENTRY_POINTS = {
    "Engine.load": (EngineOptions(), False),
    "generate": (EngineOptions(batch_size=1), False),
    "bench": (EngineOptions(batch_size=1), True),
    "serve": (EngineOptions(**ServerSettings().engine_options()), False),
    "traffic": (EngineOptions(**ServerSettings().engine_options()), True),
}
