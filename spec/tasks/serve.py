"""task=serve: OpenAI's API, on the same loop."""

import logging
import os
import signal
import time
from dataclasses import asdict, replace

from spec import results, teamwork
from spec.config import Settings
from spec.engine import Engine
from spec.policy import Fixed
from spec.server.app import make_app
from spec.server.order import Defaults
from spec.server.service import Service
from spec.tasks.common import about, load_engine, out_folder
from spec.timing import using
from target.errors import DeviceLost

log = logging.getLogger(__name__)

WARM_PROMPT, WARM_TOKENS = 40, 24
LOST = "A rank has died or cannot be reached, so the server is stopping."
BROKEN = "The GPU has failed, so the server is stopping."
LINGER_SECONDS = 5  # after a rank or a GPU is lost, so that clients and probes hear of it


def run(settings: Settings) -> None:
    key = settings.server.api_key
    options = replace(settings.server, api_key=os.environ.get("SPEC_API_KEY") if key is None else key)
    settings.server.api_key = None  # so that it is not recorded
    out = out_folder(settings) if settings.out else None
    if out:
        results.check_unused(out)
    service = Service(options, Defaults(settings.sampling(), settings.max_new_tokens, settings.seed, settings.thinking))
    if teamwork.team:
        teamwork.team.last_words = lambda: lose_a_rank(service)
    with service.listening(make_app(service)) as address:
        log.info("Listening at %s", address)
        if not options.api_key and options.host not in ("127.0.0.1", "::1", "localhost"):
            log.warning("Anyone who can reach %s can use the model. Set SPEC_API_KEY.", options.host)
        engine = load_for_serving(settings)
        if out:
            results.claim(out, asdict(settings))
        for number in teamwork.STOPS:
            signal.signal(number, lambda *_: service.drain())
        service.open(engine)
        log.info("Ready: the model '%s' is at %s/v1", service.name, address)
        try:
            service.work()
        except (RuntimeError, DeviceLost):
            check_devices(engine, service)
            if teamwork.team:
                service.fail(LOST)
                teamwork.team.outlive()
            raise
    if out:
        results.write_summary(out, asdict(settings), about(engine))


def load_for_serving(settings: Settings) -> Engine:
    """With a first text done, so that a step has crossed every rank."""
    engine = load_engine(settings, **settings.server.engine_options(), share_prefixes=True)
    engine.check([0], settings.sampling())
    with using(engine, Fixed(engine.k)):  # policy=auto must not learn from this text
        engine.generate([0] * min(WARM_PROMPT, engine.context // 2), max_new_tokens=WARM_TOKENS, ignore_eos=True)
    return engine


def check_devices(engine: Engine, service: Service) -> None:
    """A CUDA error spoils every later call, so only a new process can serve again."""
    try:
        engine.target.check_devices()
    except DeviceLost:
        service.fail(BROKEN)
        time.sleep(LINGER_SECONDS)
        raise


def lose_a_rank(service: Service) -> None:
    service.fail(LOST)
    time.sleep(LINGER_SECONDS)
