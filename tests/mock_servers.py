"""python mock_servers.py ENGINE ARGUMENT ...: llama-server, vLLM or SGLang with no model, after their source.

A pass sleeps for STEP, and for a little more with each draft. The name of a drafter's file says how it behaves. Lookup
is right where the prompt says "copy", and elsewhere finds nothing. $MOCK_LOG gets a line for each launch and request.
"""

import argparse
import fcntl
import json
import os
import subprocess
import sys
import time
import zlib
from collections import Counter
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

STEP, ROW, DEAR_ROW = float(os.environ.get("MOCK_STEP", 0.003)), 0.03, 1
ENGINE, LOG = sys.argv[1], Path(os.environ["MOCK_LOG"])


def record(**entry):
    with LOG.open("a") as file:
        print(json.dumps(entry | {"pid": os.getpid()}), file=file)


def read_flags():
    """Returns the flags, the drafter (a name, "ngram" or None), K, and whether lookup remembers."""
    parser = argparse.ArgumentParser(allow_abbrev=False)
    add = parser.add_argument
    add("--host", default="0.0.0.0")
    add("--port", type=int, default=8000)
    add("--api-key")
    if ENGINE == "llama-server":
        add("-m")
        add("-t")
        add("--spec-type", default=os.environ.get("LLAMA_ARG_SPEC_TYPE", "none"))
        add("--spec-draft-model", "-md")
        for name, usual in {
            "draft-n-max": 3,
            "draft-n-min": 0,
            "ngram-simple-size-n": 12,
            "ngram-simple-size-m": 48,
        }.items():
            add(f"--spec-{name}", type=int, default=usual)
        add("--spec-draft-p-min", type=float)
        flags = parser.parse_args(sys.argv[2:])
        if "draft-" in flags.spec_type:
            return flags, flags.spec_draft_model, flags.spec_draft_n_max, False
        drafts = "ngram" in flags.spec_type and flags.spec_ngram_simple_size_m >= flags.spec_ngram_simple_size_n
        return flags, "ngram" if drafts else None, flags.spec_ngram_simple_size_m, "ngram-mod" in flags.spec_type
    add("serve", choices=["serve"])
    if ENGINE == "vllm":
        add("model")
        add("--speculative-config", type=json.loads, default={})
        config = (flags := parser.parse_args(sys.argv[2:])).speculative_config
        assert {*config} <= {"method", "model", "num_speculative_tokens", "prompt_lookup_min", "prompt_lookup_max"}
        assert config.get("method") in (None, "draft_model", "mtp", "eagle3", "dflash", "dspark", "ngram")
        return flags, config.get("model") or config.get("method"), config.get("num_speculative_tokens"), False
    add("--model-path")
    add("--speculative-algorithm", choices=["STANDALONE", "NEXTN", "EAGLE3", "DFLASH", "DSPARK", "NGRAM"])
    add("--speculative-draft-model-path")
    for name in "num-steps eagle-topk num-draft-tokens dspark-block-size ngram-max-bfs-breadth".split():
        add(f"--speculative-{name}", type=int)
    flags = parser.parse_args(sys.argv[2:])
    k, kind = (
        flags.speculative_dspark_block_size or (flags.speculative_num_draft_tokens or 1) - 1,
        flags.speculative_algorithm,
    )
    assert kind not in ("STANDALONE", "NEXTN", "EAGLE3") or (
        flags.speculative_num_steps,
        flags.speculative_eagle_topk,
    ) == (k, 1)
    return flags, flags.speculative_draft_model_path or (kind and kind.lower()), k, kind == "NGRAM"


def rounds_of(prompt, tokens, remembered):
    """Yields each pass's drafted and accepted tokens."""
    while tokens > 0:
        if DRAFTER in (None, "ignored") or (DRAFTER == "ngram" and "copy" not in prompt and not remembered):
            drafted = 0
        else:
            drafted = min(24 if DRAFTER == "deep" else K, tokens - 1)
        accepted = 0 if DRAFTER == "useless" else drafted if DRAFTER == "ngram" else min(drafted, 3)
        tokens -= accepted + 1
        yield drafted, accepted


class Handler(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def answer(self, status, text=""):
        self.send_response(status)
        self.end_headers()
        self.wfile.write(text.encode())

    def refused(self):
        if wrong := FLAGS.api_key and self.headers["Authorization"] != f"Bearer {FLAGS.api_key}":
            self.answer(401, f"wrong key {self.headers['Authorization']}")
        return wrong

    def do_GET(self):
        record(get=self.path)
        if self.path == ("/ready" if ENGINE == "sglang" else "/health"):
            self.answer(503 if DRAFTER == "never-ready" else 200)
        elif self.path == "/metrics" and ENGINE == "vllm":
            self.answer(200, "".join(f"vllm:{name} {float(count)}\n" for name, count in COUNTERS.items()))
        elif self.path != "/v1/models":
            self.answer(404)
        elif not self.refused():
            model = {"id": os.environ.get("MOCK_MODEL", "served"), "owned_by": ENGINE.replace("-server", "cpp")}
            self.answer(200, json.dumps({"data": [model]}))

    def send(self, **chunk):
        self.wfile.write(f"data: {json.dumps(chunk)}\n\n".encode())

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        prompt = body["messages"][-1]["content"]
        record(post=self.path, prompt=prompt, body=body)
        if self.refused():
            return
        if "overlong" in prompt:
            return self.answer(400, "the request exceeds the available context size")
        key, cacheable = (prompt, body.get("cache_salt")), body.get("cache_prompt", True)
        cached = 5 if (key in SEEN and cacheable) or DRAFTER == "cached" else 0
        remembered = REMEMBERS and any(prompt == earlier for earlier, _ in SEEN)
        SEEN.add(key)
        self.answer(200)
        if len(SEEN) > 2:
            if DRAFTER == "dies":
                print("CUDA error: out of memory", flush=True)
                os._exit(3)
            while DRAFTER == "hangs":
                self.wfile.write(b": still here\n")
                time.sleep(0.05)
            if DRAFTER == "garbage":
                return self.wfile.write(b"data: <html>\n\n")
        count, drafted, accepted, kept, due = 0, 0, 0, Counter(), time.perf_counter()
        for some, right in [(0, 0), *rounds_of(prompt, body["max_tokens"] - 1, remembered)]:
            due += STEP * (1 + some * (DEAR_ROW if DRAFTER == "useless" else ROW))
            time.sleep(max(due - time.perf_counter(), 0))
            drafted, accepted = drafted + some, accepted + right
            kept[right] += bool(some)
            words = [f" {zlib.crc32(prompt.encode()) % 97}-{n}" for n in range(count, count + right + 1)]
            words = [" other" if DRAFTER == "differs" and word.endswith("-5") else word for word in words]
            for group in [[word] for word in words] if ENGINE == "llama-server" else [words]:
                count += len(group)
                told = {}
                if ENGINE == "llama-server" and (body.get("timings_per_token") or count == body["max_tokens"]):
                    drafts = {"draft_n": drafted, "draft_n_accepted": accepted} if drafted else {}
                    told["timings"] = {"cache_n": cached, "predicted_n": count} | drafts
                elif body["stream_options"].get("continuous_usage_stats"):
                    told["usage"] = {"completion_tokens": count}
                self.send(choices=[{"delta": {"content": "".join(group)}}], **told)
        histogram = [kept[n] for n in range(max(kept) + 1)]
        if ENGINE == "sglang" and drafted and body.get("return_spec_tokens_details"):
            details = {"spec_num_correct_drafts": accepted, "spec_num_proposed_drafts": drafted}
            self.send(
                choices=[], sglext={"spec_tokens_details": details | {"spec_correct_drafts_histogram": histogram}}
            )
        COUNTERS['generation_tokens_total{engine="0"}'] += count
        if DRAFTER:
            totals = {"drafts_total": sum(histogram), "draft_tokens_total": drafted, "accepted_tokens_total": accepted}
            totals |= {f'accepted_tokens_per_pos_total{{position="{n}"}}': sum(histogram[n + 1 :]) for n in range(K)}
            COUNTERS.update({f"spec_decode_num_{name}": value for name, value in totals.items()})
        count += 100 * (DRAFTER == "miscounts")
        read = sum(len(message["content"].split()) for message in body["messages"])
        usage = {"prompt_tokens": read, "completion_tokens": count, "prompt_tokens_details": {"cached_tokens": cached}}
        self.send(choices=[], usage=usage)
        self.wfile.write(b"data: [DONE]\n\n")


if __name__ == "__main__":
    if "--list-devices" in sys.argv:
        print("Available devices:", os.environ.get("MOCK_DEVICES", ""))
        sys.exit()
    print("arguments:", *sys.argv[2:], flush=True)
    FLAGS, DRAFTER, K, REMEMBERS = read_flags()
    DRAFTER, SEEN, COUNTERS = DRAFTER and Path(DRAFTER).stem, set(), Counter()
    worker = subprocess.Popen(["sleep", "300"])  # as vLLM's engine is a process of its own
    record(launch=sys.argv[2:], worker=worker.pid)
    if ENGINE != "llama-server" or "MOCK_DEVICES" in os.environ:
        fcntl.flock(gpu := LOG.open(), fcntl.LOCK_EX | fcntl.LOCK_NB)  # a second would not fit the GPU
    if DRAFTER == "unloadable":
        sys.exit("ValueError: the vocabularies differ")
    ThreadingHTTPServer((FLAGS.host, FLAGS.port), Handler).serve_forever()
