"""Damaged checkpoints and configs run or are refused, within caps on time and memory.

The work happens in another process, so that a crash is a failure here.
"""

import gc
import json
import random
import resource
import shutil
import signal
import struct
import subprocess
import sys
from collections import Counter
from pathlib import Path

import pytest

from spec import Engine, Sampling, UserError
from target.kernels.select import select_kernels
from tests import sanitizer
from tests.damage import mutated, scrambled
from tests.files import tiny
from tests.support import PAIR, RELEASES, ROOT, altered, fixed_engine

SECONDS, MEMORY = 20, 3 << 30  # for each case, and for the process


def damage(file, rng):
    data = file.read_bytes()
    if file.suffix == ".json" and rng.random() < 0.9:
        return json.dumps(mutated(json.loads(data), rng)).encode()
    end = 8 + int.from_bytes(data[:8], "little") if file.suffix == ".safetensors" else 14_000
    if file.suffix == ".safetensors" and rng.random() < 0.5:
        header = json.dumps(mutated(json.loads(data[8:end]), rng)).encode()
        return len(header).to_bytes(8, "little") + header + data[end:]
    return scrambled(data, rng, rng.choice([end, end, 1500, None]))


def outcome(target, drafter, rng):
    """If it loads, its drafter must still leave its text alone."""
    try:
        engine = fixed_engine(target, drafter, context=64, batch_size=2)
        ids = engine.tokenizer.chat("Hi") if engine.tokenizer.backend else [1, 2, 3]
        sampling = dict(max_new_tokens=6, temperature=rng.choice([0, 1]), top_p=0.9, seed=1)
        engine.add([1] * 36, Sampling(**sampling))
        ours = engine.generate(ids, **sampling)
        assert ours.tokens == Engine(engine.target, engine.tokenizer, context=64).generate(ids, **sampling).tokens
    except UserError as error:
        assert len(str(error)) < 3000
        return "refused"
    return "ran"


def try_cases(folder, llama, seeds):
    for name, source in {"glm": tiny(), "llama": llama, "pair": PAIR}.items():
        shutil.copytree(source, folder / name, copy_function=shutil.copyfile)
        (folder / name).chmod(0o755)
    shutil.copyfile(tiny("glm-tiny-q2k.gguf"), packed := folder / "glm.gguf")
    models = [(packed, "mtp", [packed]), (folder / "llama", "ngram", [*(folder / "llama").iterdir()])]
    for target, drafter, home in ((folder / "glm", "mtp", "glm"), (folder / "pair/target", folder / "pair", "pair")):
        models.append((target, drafter, [folder / home / name for name in ("config.json", "model.safetensors")]))
    for name, drafter in {"qwen3_5_moe": "mtp", "glm5_next": "mtp", "gemma4": "ngram", "gemma4_moe": "ngram"}.items():
        home = shutil.copytree(RELEASES / name, folder / name)
        models.append((home / "hf", drafter, [home / "hf" / name for name in ("config.json", "model.safetensors")]))
        models.append((home / "model.gguf", drafter, [home / "model.gguf"]))
    counts = Counter()
    select_kernels()  # compiles them, off the clock
    gc.freeze()
    for seed in seeds:
        gc.collect()  # earlier engines' unwritten memory would count against the cap
        rng = random.Random(seed)
        target, drafter, files = rng.choice(models)
        file = rng.choice(sorted(files) + [file for file in files if file.name == "config.json"] * 2)
        print(seed, file, file=sys.stderr, flush=True)
        data = damage(file, rng)
        sound = file.rename(folder / "sound")  # it may still be mapped
        file.write_bytes(data)
        signal.alarm(SECONDS)
        counts[outcome(target, drafter, rng)] += 1
        sound.replace(file)
    print(json.dumps(counts))


@pytest.mark.parametrize(
    "config, message",
    [
        ({"rms_norm_eps": 10**400}, "float32 cannot hold"),
        ({"rms_norm_eps": float("nan")}, "float32 cannot hold"),
        ({"rms_norm_eps": -1}, "0 or more"),
        ({"head_dim": 2**31}, "past the limit"),
        ({"rope_parameters": {"rope_theta": 0}}, "no finite frequencies"),
    ],
)
def test_numbers_that_could_only_give_noise(llama, tmp_path, config, message):
    with pytest.raises(UserError, match=message):
        Engine.load(altered(llama, tmp_path / "model", config), None)


def test_a_header_of_many_long_lists(tmp_path):
    numbers = struct.pack("<QIIQ", 0, 9, 0, 3 << 20) + bytes(3 << 20)
    (tmp_path / "a.gguf").write_bytes(b"GGUF" + struct.pack("<IQQ", 3, 0, 2) + 2 * numbers)
    with pytest.raises(UserError, match="damaged in its header"):
        Engine.load(tmp_path / "a.gguf", None)


@pytest.mark.slow
@pytest.mark.parametrize("first, stop, sanitized", [(300, 600, False), (0, 500, True)])
def test_damaged_checkpoints(tmp_path, llama, first, stop, sanitized):
    tiny()
    line = [sys.executable, "-m", "tests.test_damage", tmp_path, llama, str(first), str(stop)]
    environment = sanitizer.environment() if sanitized else None
    result = subprocess.run(line, cwd=ROOT, env=environment, capture_output=True, text=True, errors="replace")
    assert result.returncode == 0, result.stderr[-3000:]
    assert min(json.loads(result.stdout.splitlines()[-1])[name] for name in ("ran", "refused")) > 40


if __name__ == "__main__":
    if sanitizer.ACTIVE:  # it reserves far more than the cap
        sanitizer.allocate_apart()
    elif sys.platform == "linux":
        resource.setrlimit(resource.RLIMIT_DATA, (MEMORY, MEMORY))
    try_cases(Path(sys.argv[1]), Path(sys.argv[2]), range(*map(int, sys.argv[3:])))
