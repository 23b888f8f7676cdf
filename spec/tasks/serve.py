"""task=serve: OpenAI's and Anthropic's APIs, on the same loop."""

import logging
import os
import signal
import time
from dataclasses import asdict, replace

from spec.api import Engine
from spec.bench.learning import crosses_salts
from spec.bench.timing import fixed_at
from spec.cli.settings import Settings
from spec.cli.torchrun import STOPS
from spec.results import folder as results
from spec.server.app import make_app
from spec.server.parsing import Defaults
from spec.server.service import Service
from spec.tasks.common import about, load_engine, out_folder
from spec.tasks.prefixes import prefix_folder, save_prefixes
from target.base.errors import DeviceLost, UserError
from target.parallel.group import ProcessGroup
from target.step.sampling import Sampling

log = logging.getLogger(__name__)

WARM_PROMPT, WARM_TOKENS = 8, 2
LOST = "A rank has died or cannot be reached, so the server is stopping."
BROKEN = "The GPU has failed, so the server is stopping."
LINGER_SECONDS = 5  # after a rank or a GPU is lost, so that clients and probes hear of it


def run(settings: Settings, group: ProcessGroup | None) -> None:
    key = settings.server.api_key
    options = replace(settings.server, api_key=os.environ.get("SPEC_API_KEY") if key is None else key)
    settings.server.api_key = None  # so that it is not recorded
    out = out_folder(settings) if settings.out else None
    if out:
        results.check_unused(out)
    service = Service(options, Defaults(settings.sampling(), settings.max_new_tokens, settings.seed, settings.thinking))
    if group:
        group.on_lost = lambda: lose_a_rank(service)
    with prefix_folder(settings, group) as files, service.listening(make_app(service)) as address:
        log.info("Listening at %s", address)
        engine = load_for_serving(settings, group)
        check_drafter(engine, service)
        if files:
            save_prefixes(engine, settings, files)
        if out:
            results.claim(out, asdict(settings))
        for number in STOPS:
            signal.signal(number, lambda *_: service.drain())
        service.open(engine)
        log.info("Ready: the model '%s' is at %s/v1", service.name, address)
        try:
            service.work()
        except (RuntimeError, DeviceLost):
            check_devices(engine, service)
            if group:
                service.fail(LOST)
                group.check_lost()
            raise
    if out:
        results.write_summary(out, asdict(settings), about(engine, settings))


def load_for_serving(settings: Settings, group: ProcessGroup | None = None) -> Engine:
    """Loads the engine and runs one text, so that a step has crossed every rank. The policy does not learn from it."""
    engine = load_engine(settings, group, **settings.server.engine_options(), share_prefixes=True)
    engine.check([0], settings.sampling())
    if engine.drafter and (shorter := engine.drafter.context) < engine.context:
        log.info("The drafter's own context is %s tokens, so past those only lookup can draft.", f"{shorter:,}")
    sampling = Sampling(max_new_tokens=WARM_TOKENS, ignore_eos=True)
    engine.add([0] * min(WARM_PROMPT, engine.context // 2), sampling)
    while engine.step(policy=fixed_at(engine.k, engine)):
        pass
    return engine


def check_drafter(engine: Engine, service: Service) -> None:
    """A plug-in that learns could show one client's text to another, by which drafts are accepted."""
    if crosses_salts(engine):
        service.leak = (
            f"The drafter {type(engine.drafter).__name__} remembers one client's text for another. "
            "Keep its memory by `text.sampling.cache_salt`"
        )
        if len({*service.settings.keys}) > 1:
            raise UserError(f"{service.leak}, or give server.api_key one key.")


def check_devices(engine: Engine, service: Service) -> None:
    """Fails the service and raises if a GPU is lost. After a CUDA error, only a new process can serve again."""
    try:
        engine.target.check_devices()
    except DeviceLost:
        service.fail(BROKEN)
        time.sleep(LINGER_SECONDS)
        raise


def lose_a_rank(service: Service) -> None:
    service.fail(LOST)
    time.sleep(LINGER_SECONDS)
