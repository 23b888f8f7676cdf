"""What to do about a forecast: the file to get, the command to run, and the command that measures it."""

import shlex
from typing import Any

from drafter.registry import DSPARK_KINDS
from drafter.settings import DrafterSettings
from experiments.forecast.candidate import LLAMA_CPP_MATCH
from experiments.forecast.question import Question
from experiments.forecast.verdict import WORTHWHILE, recommended
from spec.loading.choices import choose_drafter
from target.base.constants import QUANTS
from target.machine.placement import LLAMA_CPP

RUN = "python", "-m", "spec.run"
# As in docs/devices.md, these options keep torchrun's rendezvous off the network.
TORCHRUN = "env TORCH_DISABLE_SHARE_RDZV_TCP_STORE=1 torchrun --rdzv-backend c10d --rdzv-conf store_type=file".split()
TORCHRUN += ["--local-addr", "127.0.0.1"]
FILE, DRAFTER_FILE = "MODEL.gguf", "DRAFTER.gguf"  # these stand for files that the user has yet to get
DRAFTERS = {"ngram": "lookup", "mtp": "the model's MTP layer", "model": "a small model"}
# llama-server's --spec-type for each kind of drafter, and for each kind of trained one by the name in its config
SPEC_TYPES = {"mtp": "draft-mtp", "model": "draft-simple"}
TRAINED_TYPES = {"DFlash": "draft-dflash", "EAGLE": "draft-eagle3", "DSpark": "draft-dspark"}


def our_target(question: Question) -> list[str]:
    """Returns the settings that load the target as it was forecast. Floats can be packed as they are loaded."""
    settings, quantized = question.settings, question.quantized
    target, packed = settings.target, (quantized.name or "").lower()
    packs = quantized.floats and packed in QUANTS and not question.asked.expert_bits
    if not (quantized.loads or packs) or (target.path or "").lower().endswith(".json"):
        words = [f"target.path={FILE}"]
    else:
        words = [f"target.path={target.path}" if target.path else f"target={target.name}"]
        words += [f"target.quant={quant}"] if (quant := target.quant if quantized.loads else packed) else []
    given = {f"offload.{name}": value for name, value in vars(settings.offload).items()}
    given |= {"target.dtype": target.dtype, "cache.dtype": settings.cache.dtype}
    return [*words, *(f"{key}={value}" for key, value in given.items() if value not in (None, "auto"))]


def our_drafter(question: Question, best: dict[str, Any]) -> list[str]:
    drafter = question.settings.drafter
    given = {"path": drafter.path, "quant": drafter.quant} if best["drafter"] == question.choice.kind else {}
    words = [f"drafter={best['drafter']}", *(f"drafter.{key}={value}" for key, value in given.items() if value)]
    return words if best["adaptive"] else [*words, f"policy.k={best['k']}"]


def llama_flags(question: Question, best: dict[str, Any]) -> list[str] | None:
    """Returns None for a drafter that llama-server does not have."""
    kind, k = best["drafter"], best["k"]
    if kind == "ngram":
        sizes = f"--spec-ngram-simple-size-n {min(LLAMA_CPP_MATCH, k)} --spec-ngram-simple-size-m {k}"
        return ["--spec-type", "ngram-simple", *sizes.split()]
    trained = (flag for name, flag in TRAINED_TYPES.items() if name in best["described"])
    if not (flag := next(trained, None) if kind in DSPARK_KINDS else SPEC_TYPES[kind]):
        return None
    path = question.settings.drafter.path if kind == question.choice.kind else None
    weights = [] if kind == "mtp" else ["-md", path if path and path.lower().endswith(".gguf") else DRAFTER_FILE]
    return ["--spec-type", flag, *weights, "--spec-draft-n-max", str(k)]


def commands(question: Question, best: dict[str, Any] | None) -> tuple[list[str] | None, list[str]]:
    """Returns the command that runs the model with this drafter or with none, if one is known, and one to tune it."""
    if question.ours:
        target = our_target(question)
        ranks = question.hardware.count if question.settings.split == "heads" else 1
        run = (*TORCHRUN, f"--nproc-per-node={ranks}", *RUN[1:], "split=heads") if ranks > 1 else RUN
        return [*run, *target, *(our_drafter(question, best) if best else ["drafter=none"])], target
    path = question.settings.target.path or ""
    server = ["llama-server", "-m", path if question.quantized.loads and path.lower().endswith(".gguf") else FILE]
    if question.settings.split == "experts":
        return None, ["tune.command=YOUR_SERVER_COMMAND"]
    flags = llama_flags(question, best) if best else []
    known = question.hardware.engine == LLAMA_CPP and flags is not None
    return [*server, *(flags or [])] if known else None, [f"tune.command={shlex.join(server)}"]


def advice(question: Question, figures: dict[str, Any]) -> dict[str, Any]:
    best, quantization = recommended(figures), figures["quantization"]
    pays = best["speedup"] >= WORTHWHILE
    run, tuning = commands(question, best if pays else None)
    lines = [] if figures["fits"] else ["Find more memory if you can, as the weights do not fit this machine's."]
    if FILE in " ".join(tuning) and FILE not in (question.settings.target.path or ""):
        stored = quantization["name"] or f"about {quantization['bits']:.2g} bits a weight"
        lines.append(f"Get the model as {stored}. {FILE} stands for that file.")
    if run and DRAFTER_FILE in run:
        drafter = DrafterSettings(best["drafter"], question.settings.drafter.path)
        source = choose_drafter(question.settings.target, drafter, question.preset).path
        lines.append(f"Convert {source or 'its drafter'} to GGUF. {DRAFTER_FILE} stands for that file.")
    drafts = "only the drafts that pay" if best["adaptive"] else f"K={best['k']}"
    choice = f"Use {DRAFTERS.get(best['drafter'], 'its trained drafter')}, with {drafts}"
    choice = choice if pays else "Leave speculation off"
    lines += [f"{choice}:", f"  {shlex.join(run)}"] if run else [f"{choice}."]
    lines += ["Then measure it on that machine, which finds the best settings there:"]
    lines += [f"  {shlex.join([*RUN, 'task=tune', *tuning])}"]
    return {"advice": lines, "command": run and shlex.join(run)}
