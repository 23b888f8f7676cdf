"""What differs between llama-server, vLLM, SGLang and our own server: their flags, and how they tell of drafts."""

import json
import re
import uuid
from collections import Counter
from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

from prometheus_client.parser import text_string_to_metric_families

from experiments.clients import Client, Json, Stream
from experiments.tune.samples import Drafts

Counts = Counter[tuple[str, int]]  # Prometheus counters, by name and position


class Method(NamedTuple):
    """A drafter of another engine, with all of its settings but K."""

    label: str
    kind: str  # model, mtp, eagle3, dflash, dflash2, dspark or ngram
    deepest: int  # the K at which its acceptance is measured
    path: str | None = None
    match: int = 0  # the tokens that lookup must find again
    least: int = 1  # the smallest K at which it drafts

    @property
    def fixed_rows(self) -> int:
        """What a round costs before its first draft, in drafts. A block drafter takes one pass at any K."""
        return int(self.kind in ("dflash", "dflash2", "dspark"))


class Draft(NamedTuple):
    """A method at one K."""

    method: Method
    k: int
    threshold: float = 0  # the drafter stops at a draft that it finds less likely

    @property
    def label(self) -> str:
        return f"{self.method.label}, K={self.k}" + (f", threshold {self.threshold:g}" if self.threshold else "")


def lookup(match: int, deepest: int, least: int = 1) -> Method:
    return Method(f"lookup of {match}", "ngram", deepest, match=match, least=least)


class Dialect:
    """A server of OpenAI's API that tells nothing of its drafts. Each flag pattern matches a whole flag."""

    name, owner = "an unknown server", ""  # `owner` is the `owned_by` of its models
    program = speculation = lossy = "(?!)"
    address = "--host|--port"
    model = drafter = "(?!)"
    key_variable = ""
    ready: Sequence[str] = ("/health",)
    lookups: Sequence[Method] = ()  # the first is timed, and the others follow from its costs and the baseline's text
    combines = False  # whether lookup can join a drafter, and whether a drafter takes a threshold
    llama_cpp = False  # whether it reads GGUF files, lists its devices, and has llama.cpp's costs
    remembers = False  # whether its lookup draws on earlier replies
    penalty = "repetition_penalty"

    def listen(self, port: int) -> list[str]:
        return ["--host", "127.0.0.1", "--port", str(port)]

    def flags(self, drafts: Sequence[Draft]) -> list[str]:
        raise NotImplementedError

    def fields(self) -> Json:
        """Returns what a request needs so that its tokens are counted as they come, and no cache is read."""
        return {"stream_options": {"include_usage": True}}

    def counters(self, client: Client) -> Counts:
        return Counter()

    def drafts(self, reply: Stream, counted: Counts) -> Drafts | None:
        """`counted` is what the counters gained during the reply."""
        return None


def salted() -> Json:
    return {"cache_salt": uuid.uuid4().hex, "stream_options": {"include_usage": True, "continuous_usage_stats": True}}


class LlamaServer(Dialect):
    """llama.cpp's server. Its builds differ in their defaults, so every flag that matters is given."""

    name, owner, program, key_variable = "llama-server", "llamacpp", r"(^|/)llama-server[^/ ]* ", "LLAMA_API_KEY"
    address = "--host|--port|--api-prefix|--ssl-(key|cert)-file"
    model, drafter = "-m|--model", "-md|--model-draft|--spec-draft-model"
    speculation = drafter + r"|-hfr?d|--hf-repo-draft|--draft(-.*)?|--spec-(type|default|ngram-.*|synth-.*)"
    speculation += r"|--spec-draft-(hf|[np]-(max|min|split)|sampling)"
    lossy = "--spec-synth"
    # ngram-simple alone forgets earlier replies, and it drafts nothing if K is below its match.
    lookups = lookup(3, 15, least=3), lookup(5, 31, least=5), lookup(7, 31, least=7)
    combines, llama_cpp, penalty = True, True, "repeat_penalty"

    def flags(self, drafts: Sequence[Draft]) -> list[str]:
        kinds, words = [], []
        for method, k, threshold in drafts:
            if method.match:
                kinds.append("ngram-simple")
                words += ["--spec-ngram-simple-size-n", method.match, "--spec-ngram-simple-size-m", k]
            else:
                kinds.append(f"draft-{'simple' if method.kind == 'model' else method.kind}")
                words += ["--spec-draft-model", method.path] if method.path else []
                words += ["--spec-draft-n-max", k, "--spec-draft-n-min", 0, "--spec-draft-p-min", threshold]
        return ["--spec-type", ",".join(kinds), *map(str, words)]

    def fields(self) -> Json:
        return super().fields() | {"cache_prompt": False, "timings_per_token": True}

    def drafts(self, reply: Stream, counted: Counts) -> Drafts:
        """Each chunk has the totals so far, which are absent while nothing has been drafted."""
        timings: list[Json] = [{}, *(chunk["timings"] for chunk in reply.chunks if "timings" in chunk)]
        totals = [(so_far.get("draft_n", 0), so_far.get("draft_n_accepted", 0)) for so_far in timings]
        return Drafts.of([(now[0] - then[0], now[1] - then[1]) for then, now in pairwise(totals)])


class Vllm(Dialect):
    """vLLM's server. Its counters need no flag, unlike its figures for each request."""

    name, owner, key_variable = "vLLM", "vllm", "VLLM_API_KEY"
    program = r"(^|/)vllm serve |-m vllm\.entrypoints\.\S+ "
    address, model = "--host|--port|--uds|--ssl-(key|cert)file", "--model"
    speculation = r"(--speculative-config|-sc)(\..*)?|--spec-(method|model|tokens)|--per-request-spec-decode-metrics"
    lossy = r"\b(fly|synthetic)\b"
    lookups = lookup(3, 15), lookup(5, 31), lookup(7, 31)

    def flags(self, drafts: Sequence[Draft]) -> list[str]:
        ((method, k, _),) = drafts
        kind = {"model": "draft_model", "dflash2": "dflash"}.get(method.kind, method.kind)
        config: Json = {"method": kind, "num_speculative_tokens": k} | ({"model": method.path} if method.path else {})
        if method.match:
            config |= {"prompt_lookup_min": method.match, "prompt_lookup_max": method.match + 4}
        return ["--speculative-config", json.dumps(config)]

    def fields(self) -> Json:
        return salted()

    def counters(self, client: Client) -> Counts:
        (status, text), counts = client.get("/metrics"), Counts()
        for family in text_string_to_metric_families(text if status == 200 else ""):
            for sample in (sample for sample in family.samples if sample.name.endswith("_total")):
                name = re.sub("^vllm:(spec_decode_num_)?|_total$", "", sample.name)
                counts[name, int(sample.labels.get("position", 0))] += int(sample.value)
        return counts

    def drafts(self, reply: Stream, counted: Counts) -> Drafts | None:
        if own := reply.last("metrics").get("speculative_decoding"):
            return Drafts(own["num_draft_tokens"], own["num_accepted_draft_tokens"], own["acceptance_histogram"])
        if counted["generation_tokens", 0] != reply.last("usage")["completion_tokens"]:  # they are off, or shared
            return None
        depth = sum(name == "accepted_tokens_per_pos" for name, _ in counted)
        kept = [counted["drafts", 0], *(counted["accepted_tokens_per_pos", at] for at in range(depth)), 0]
        return Drafts(counted["draft_tokens", 0], counted["accepted_tokens", 0], [a - b for a, b in pairwise(kept)])


class Sglang(Dialect):
    """SGLang's server. Its count of draft tokens includes the anchor."""

    name, owner, program = "SGLang", "sglang", r"(^|/)sglang serve |-m sglang\.launch_server "
    model, drafter = "--model(-path)?", "--speculative-draft-model(-path)?"
    speculation, lossy = "--speculative-.*", "--speculative-accept-threshold"
    ready = "/ready", "/health"  # the second generates a token, and is for releases that lack the first
    lookups, remembers = (Method("lookup", "ngram", 15, match=1),), True

    def flags(self, drafts: Sequence[Draft]) -> list[str]:
        ((method, k, _),) = drafts
        chain = {"num-steps": k, "eagle-topk": 1, "num-draft-tokens": k + 1}
        algorithm, options = {
            "ngram": ("NGRAM", {"num-draft-tokens": k + 1, "ngram-max-bfs-breadth": 1}),
            "model": ("STANDALONE", chain),
            "mtp": ("NEXTN", chain),
            "eagle3": ("EAGLE3", chain),
            "dflash": ("DFLASH", {"num-draft-tokens": k + 1}),
            "dspark": ("DSPARK", {"dspark-block-size": k}),
        }[method.kind.removesuffix("2")]
        named = {"algorithm": algorithm} | ({"draft-model-path": method.path} if method.path else {})
        return [word for key, value in {**named, **options}.items() for word in (f"--speculative-{key}", str(value))]

    def fields(self) -> Json:
        return salted() | {"return_spec_tokens_details": True}

    def drafts(self, reply: Stream, counted: Counts) -> Drafts:
        told = reply.last("sglext").get("spec_tokens_details") or {}
        accepted, rounds = told.get("spec_num_correct_drafts", 0), told.get("spec_correct_drafts_histogram", ())
        return Drafts(told.get("spec_num_proposed_drafts") or accepted, accepted, rounds)


class Ours(Dialect):
    """task=serve."""

    name, owner = "this engine", "spec"

    def listen(self, port: int) -> list[str]:
        return ["server.host=127.0.0.1", f"server.port={port}"]

    def fields(self) -> Json:
        return salted()

    def drafts(self, reply: Stream, counted: Counts) -> Drafts:
        return Drafts(reply.last("usage")["drafted_tokens"], reply.last("usage")["accepted_tokens"])


DIALECTS = LlamaServer(), Vllm(), Sglang(), Ours()
