"""tune.url: a server that is already running. It only gets requests, and its settings are only forecast.

A first request, sent twice, shows whether the server remembers its answers. If so, every prompt is sent twice, and its
first reply counts only if the second needed far fewer passes. That leaves out prompts that it had met before, and also
those whose answer only copies.
"""

import ipaddress
import math
import os
import random
import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from time import perf_counter
from typing import Any
from urllib.parse import urlsplit

from drafter.settings import DrafterSettings
from experiments.clients import Client, Json, ServerFailed
from experiments.forecast.answer import answer
from experiments.forecast.question import Question
from experiments.tune.command import HIDDEN
from experiments.tune.engines import DIALECTS, Dialect
from experiments.tune.prompts import mixed
from experiments.tune.race import MOST_TOKENS, UNTIMED
from experiments.tune.samples import Sample, acceptance, speed_of
from experiments.tune.server import Server, model_of
from spec.bench.intervals import LEAST_SAMPLES, Samples
from spec.bench.learning import GAIN
from spec.cli.overrides import DEFAULT_TARGET
from spec.cli.settings import Settings
from spec.loading.options import TargetSettings, presets
from spec.prompts.records import Prompt
from spec.results.journal import Journal
from target.base.errors import UserError
from target.base.progress import progress
from target.machine.placement import Hardware

KEY_VARIABLE = "SPEC_TUNE_KEY"
NOUNS = "lantern harbour violin glacier orchard ladder comet saddle teapot quarry meadow anvil parrot tunnel".split()
MOST_FAILURES = 3  # in a row
LOOKUP_SHARE = 0.8  # a drafter with weights drafts in more of the passes than this


def address_of(url: str) -> str:
    """Its errors do not quote the address, which may hold a key."""
    if {*"@?#"} & {*url}:
        raise UserError(f"tune.url takes no user, password or query. Put a key in the variable {KEY_VARIABLE}.")
    with suppress(ValueError):
        parts = urlsplit(url.strip() if "://" in url else f"http://{url.strip()}")
        if (
            parts.scheme in ("http", "https")
            and parts.hostname
            and parts.port != 0
            and re.fullmatch("[!-~]+", url.strip())
        ):
            path = parts.path.rstrip("/").removesuffix("/completions").removesuffix("/chat").removesuffix("/v1")
            return f"{parts.scheme}://{parts.netloc}{path}"
    raise UserError("tune.url is not an address. Write it as http://127.0.0.1:8080.")


def hidden(text: object) -> str:
    return str(text).replace(key, HIDDEN) if (key := os.environ.get(KEY_VARIABLE, "").strip()) else str(text)


def connect(settings: Settings) -> Server:
    key = os.environ.get(KEY_VARIABLE, "").strip()
    if not (key.isascii() and key.isprintable()):
        raise UserError(f"{KEY_VARIABLE} has a character that no key has. Check it.")
    client = Client(str(settings.tune.url), key or None, settings.tune.timeout)
    try:
        model = model_of(client)
    except ServerFailed as error:
        raise UserError(
            f"The server at {client.address} {hidden(error)}. Check tune.url, and put any key in {KEY_VARIABLE}."
        ) from None
    return Server(
        client, next((one for one in DIALECTS if one.owner == model.get("owned_by")), Dialect()), model, settings
    )


def gains(first: Sample, second: Sample) -> bool:
    return first.passes - second.passes >= GAIN * max(first.tokens, 1)


def remembers(server: Server) -> bool:
    """Asks twice for a text that no server has met. This also warms it up."""
    fresh = random.Random()
    story = Prompt(f"Write a long story that uses these words: {', '.join(fresh.sample(NOUNS, 6))}.")
    options = {"temperature": 1, "seed": fresh.randrange(2**31)}
    first = server.ask(story, MOST_TOKENS, **options)
    return first.drafts is not None and gains(first, server.ask(story, MOST_TOKENS, **options))


def measure(server: Server, prompts: Sequence[Prompt], journal: Journal) -> dict[str, Any]:
    """Asks for each prompt once, while the time lasts.

    A server that remembers may have met a prompt before. It is asked again, and counted only if that shows a gain.
    """
    settings, samples, failed = server.settings, list[Sample](), list[str]()
    tokens, budget = settings.max_new_tokens or MOST_TOKENS, 60 * settings.tune.minutes

    def reply(prompt: Prompt | None) -> Json:
        began = perf_counter()
        try:
            if prompt is None:
                found: Json = {"remembers": remembers(server)}
            else:
                sample = server.ask(prompt, tokens)
                found = {"sample": sample} if not learns or gains(sample, server.ask(prompt, tokens)) else {}
        except ServerFailed as error:
            found = {"error": f"The server {hidden(error)}."}
        return found | {"seconds": perf_counter() - began}

    if "error" in (taken := journal.earlier.get("remembers") or reply(None)):
        raise UserError(f"{taken['error']} Check that {server.client.address} serves OpenAI's chat API.")
    learns, spent = journal.once("remembers", lambda: taken)["remembers"], taken["seconds"]
    asked = streak = 0
    with progress("Timing the server", len(prompts)) as advance:
        for prompt in mixed(prompts):
            if spent > budget and asked >= LEAST_SAMPLES:
                break
            taken = journal.earlier.get(f"reply {asked}") or reply(prompt)
            if (streak := (streak + 1) * ("error" in taken)) == MOST_FAILURES:
                break
            journal.once(f"reply {asked}", taken.copy)
            spent, asked = spent + taken["seconds"], asked + 1
            samples += [Sample.restored(taken["sample"])] if "sample" in taken else []
            failed += [taken["error"]] if "error" in taken else []
            advance()
    if not samples:
        known = "The server remembers its answers, and has met these prompts. Restart it, or give other `prompts`."
        raise UserError(f"No prompt could be timed. {failed[-1] if failed else known}")
    if not speed_of(samples):
        raise UserError(f"{UNTIMED} Or a proxy holds the stream back.")
    kinds = {kind: [one for one in samples if one.domain == kind] for kind in sorted({one.domain for one in samples})}
    counts = {"prompts": len(samples), "remembered_prompts": asked - len(samples) - len(failed), "errors": failed}
    return speed_figures(samples) | counts | {"domains": {kind: speed_figures(some) for kind, some in kinds.items()}}


def speed_figures(samples: Sequence[Sample]) -> dict[str, Any]:
    rows = Samples.of([(sample.tokens, sample.seconds) for sample in samples], unit="prompts")
    interval = rows.ratio("decode_tps", lambda tokens, seconds: tokens / seconds)
    return {"decode_tps": speed_of(samples)} | interval | {"samples_needed": None} | acceptance(samples)


def is_local(address: str) -> bool:
    with suppress(ValueError):
        return (host := urlsplit(address).hostname) == "localhost" or ipaddress.ip_address(host or "").is_loopback
    return False


def target_of(server: Server) -> TargetSettings | None:
    """Returns the model that the user names, or else the server's, if that is a preset or a file here."""
    if (given := server.settings.target).path or given.name != DEFAULT_TARGET:
        return given
    for name in (str(server.model.get(key) or "") for key in ("root", "id")):
        for key, preset in presets().items():
            if preset.source == name:
                return TargetSettings(key, preset)
        if is_local(server.client.address) and os.path.isabs(name) and os.path.exists(name):
            return TargetSettings(path=str(Path(name)))
    return None


def forecast(server: Server, measured: dict[str, Any]) -> tuple[list[dict[str, Any]], str]:
    """Returns the modelled speed of other settings, scaled so that the measured one is right, or why there is none."""
    settings, target = server.settings, target_of(server)
    if not target:
        return [], "For a forecast of other settings, name the server's model with target.path."
    if settings.hardware == Hardware() and not is_local(server.client.address):
        return [], "For a forecast of other settings, name the server's machine with `hardware`."
    speed, drafts = measured["decode_tps"], measured["acceptance_rate"] is not None
    if measured["accepted_length"] is None or (drafts and not measured["drafts_per_round"]):
        return [], "There is no forecast of other settings, as this server does not tell of its rounds."
    asked, drafter = replace(settings.predict, baseline_tps=None if drafts else speed), settings.drafter
    if drafts:
        k = min(max(math.ceil(measured["drafts_per_round"] - 0.05), len(measured["kept_by_position"]), 1), 64)
        asked = replace(asked, k=k, accepted_length=min(measured["accepted_length"], k + 1))
        if drafter == DrafterSettings() and measured["drafting_share"] < LOOKUP_SHARE:
            drafter = DrafterSettings("ngram")
    hardware = settings.hardware
    if server.dialect.llama_cpp and not hardware.engine:
        hardware = replace(hardware, engine="llama.cpp")
    question = replace(settings, task="predict", target=target, drafter=drafter, predict=asked, hardware=hardware)
    try:
        chosen = (asking := Question(question)).chosen()
        figures = answer(asking, [chosen, *asking.others(chosen)])
    except UserError as error:
        return [], f"There is no forecast of other settings. {error}"
    by_k = {row["k"]: row["speedup"] for row in figures["by_k"]}
    plain = speed / figures["speedup"] if drafts else speed
    speedups = {"off": 1.0, **{f"{chosen.kind}, K={n}": by_k[n] for n in by_k if n != k}} if drafts else {}
    others = (row for row in figures["drafters"] if row["exists"] and not (drafts and row["drafter"] == chosen.kind))
    speedups |= {f"{row['drafter']}, K={row['k']}, at an assumed acceptance": row["speedup"] for row in others}
    rows = [
        {"setting": name, "spec_tps": plain * gain, "speedup": plain * gain / speed} for name, gain in speedups.items()
    ]
    basis = f"The forecast takes the drafter for drafter={chosen.kind} at K={k}. " if drafts else ""
    return rows, f"{basis}Its ratios are to the measured speed. To time them, give tune.command."


def notes_of(figures: dict[str, Any]) -> list[str]:
    notes = [f"This is {figures['engine']}, with one request at a time. Its other clients' load is in the speed."]
    if figures["acceptance_rate"] is None:
        notes.append("It drafted nothing." if figures["accepted_length"] else "It tells nothing of any drafts.")
    elif kept := figures["kept_by_position"]:
        shares = ", ".join(f"{share:.0%}" for share in kept)
        notes.append(f"Of the rounds that had drafts, these shares kept one, two and so on: {shares}.")
    if count := figures["remembered_prompts"]:
        notes.append(f"It remembers its answers, and may have met {count} of the prompts before. Those are left out.")
    if errors := figures["errors"]:
        notes.append(f"{len(errors)} of the prompts failed, and are left out. {errors[-1]}")
    return notes
