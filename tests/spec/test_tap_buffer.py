"""A paused drafter costs nothing, and resumes with the drafts that it would have had."""

import random
from dataclasses import dataclass

import pytest

from spec import Drafter, Engine, Planner, Policy, Proposal, Sampling
from spec.engine.tap_buffer import MOST_LAG
from tests.files import tiny
from tests.support import PAIR


@dataclass(frozen=True)
class Switched(Policy):
    """It drafts only while its planner is `on`. Unless it `pauses`, the drafter observes every step."""

    pauses: bool = True

    def planner(self):
        return Switch(self.pauses)


class Switch(Planner):
    def __init__(self, pauses):
        self.pauses, self.on = pauses, False

    def depth(self, requests, most):
        self.paused = self.pauses and not self.on
        return most * self.on


class Counter(Drafter):
    block, taps, rows = 1, (1,), 0

    def observe(self, chunks, taps, next_tokens):
        self.rows += len(taps)

    def cache_pools(self):
        return []

    def propose(self, texts, k):
        return [Proposal([0]) for _ in texts]


def hold_pages(monkeypatch, pages, taps):
    monkeypatch.setattr("spec.engine.tap_buffer.MOST_BYTES", pages * 16 * 4 * taps)


def random_service(engine, seed):
    """Requests with common openings come, go and are preempted, while drafting stops and starts."""
    rng, requests = random.Random(seed), []
    openings = [rng.choices(range(48), k=40) for _ in range(2)]
    for _ in range(150):
        if rng.random() < 0.15:
            earlier = rng.choice([*openings, *(request.tokens[:70] for request in requests[-3:])])
            prompt = earlier[: rng.randint(1, len(earlier))] + rng.choices(range(48), k=rng.randint(0, 5))
            requests.append(engine.add(prompt, Sampling(max_new_tokens=rng.randint(1, 50), ignore_eos=True)))
        if rng.random() < 0.02 and requests:
            engine.abort(rng.choice(requests))
        if rng.random() < 0.08:
            engine.applied.planner.on ^= True
        engine.step()
    return requests


@pytest.mark.slow
@pytest.mark.parametrize("share", [False, True])
@pytest.mark.parametrize("drafter, pages", [("dspark", 99), ("dspark", 3), ("mtp", 99), ("model", 99)])
def test_pauses_change_no_draft(monkeypatch, drafter, pages, share):
    target = tiny("glm-tiny-q2k.gguf") if drafter == "mtp" else PAIR / "target"
    path = {"dspark": PAIR, "model": PAIR.with_name("e2e_zlab") / "target"}.get(drafter)
    options = dict(drafter_path=path, context=128, cache_tokens=320, batch_size=4, share_prefixes=share)
    hold_pages(monkeypatch, pages, 96 if drafter == "dspark" else 999)
    # The small buffer shares fewer pages, so there a prompt must take one step however much of it is cached.
    options |= dict(prefill_chunk=512, cache_tokens=None) if pages == 3 else dict(prefill_chunk=24)
    for seed in range(2):
        steady, pausing = (Engine.load(target, drafter, policy=Switched(2, p), **options) for p in (False, True))
        expected, found = ([[r[:3] for r in q.rounds] for q in random_service(e, seed)] for e in (steady, pausing))
        assert found == expected and any(draft for rounds in found for draft, _, _ in rounds)
        buffer = pausing.tap_buffer
        assert buffer.covers_cache == (pages == 99) and set(buffer.behind) <= set(pausing.running)
        places = sorted([*buffer.free, *(held.place for held in buffer.held.values())])
        assert places == list(range(min(pages, len(pausing.store.pages.owners))))


def test_requests_that_come_and_go_in_a_pause_are_never_observed():
    engine = Engine.load(PAIR / "target", Counter(), policy=Switched(), share_prefixes=True)
    first = engine.add([5], Sampling(max_new_tokens=200))
    engine.step()
    visitor = engine.generate([*range(40)], max_new_tokens=30)
    again = engine.generate(visitor.tokens, max_new_tokens=5)
    assert (engine.drafter.rows, again.shared) == (1, 64)
    engine.applied.planner.on = True
    engine.step()
    assert engine.drafter.rows == first.consumed


def test_a_small_buffer_shares_only_observed_pages_and_lags_little(monkeypatch):
    hold_pages(monkeypatch, 20, 32)
    engine = Engine.load(PAIR / "target", Counter(), policy=Switched(), share_prefixes=True)
    first = engine.add([1, 2], Sampling(max_new_tokens=181))
    for _ in range(180):
        engine.step()
    observed = engine.drafter.rows
    assert first.consumed - MOST_LAG <= observed < first.consumed - 16
    engine.store.publish(first)
    assert len(engine.store.pages.page_of) == observed // 16
    engine.step()  # its last, after which the next turn must find every row
    assert engine.drafter.rows == first.consumed == engine.generate(first.tokens + [1] * 16, max_new_tokens=1).shared


def test_a_page_that_is_copied_brings_the_taps_that_wait():
    def taps_seen(share):
        engine, seen = Engine.load(PAIR / "target", Counter(), policy=Switched(), share_prefixes=share), {}
        engine.drafter.observe = lambda chunks, taps, _: seen.update(enumerate(taps.tolist(), chunks[0].start))
        first = engine.generate([*range(20)], max_new_tokens=21, ignore_eos=True)
        assert engine.generate(first.tokens + [1] * 16, max_new_tokens=1).shared == 40 * share
        return seen

    assert taps_seen(True) == taps_seen(False)
