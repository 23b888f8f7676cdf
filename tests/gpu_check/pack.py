"""--pack: gathers what the check needs on a machine with no network."""

import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from target.checkpoint.hub import locate
from target.models.standin import SOURCE
from tests.gpu_check.stages import PACK, ROOT
from tests.gpu_check.wheels import gather_wheels

MOST_BYTES = 64 << 20  # of the tree and the pack together
GOLDEN = "golden/glm-tiny"


def travelling_bytes():
    listing = ["git", "ls-files", "-z", "--cached", "--others", "--exclude-standard"]
    names = subprocess.run(listing, cwd=ROOT, capture_output=True, text=True).stdout.split("\0")
    return sum(file.stat().st_size for file in (*(ROOT / name for name in names), *PACK.rglob("*")) if file.is_file())


def pack():
    golden = Path(os.environ.get("SPEC_SHARED") or ROOT.parent / "shared") / GOLDEN
    if not golden.exists():
        sys.exit(f"Error: the pack needs {GOLDEN}, in the folder that SPEC_SHARED names.")
    shutil.rmtree(PACK, ignore_errors=True)
    for source, name, left in (
        (golden, f"shared/{GOLDEN}", ["*bf16.gguf", "*.safetensors"]),
        (locate(SOURCE, "pack"), "smollm2", ["model*"]),
    ):
        (PACK / name).mkdir(parents=True)
        for file in source.rglob("*"):
            if file.is_file() and not any(map(file.match, left)):
                (place := PACK / name / file.relative_to(source)).parent.mkdir(exist_ok=True)
                shutil.copyfile(file, place)
    gather_wheels()
    with tempfile.TemporaryDirectory() as out:
        replay = "task=replay", "target=smollm2", "device=cpu", "max_new_tokens=48", f"out={out}"
        subprocess.run([sys.executable, "-m", "spec.run", *replay], cwd=ROOT, check=True, stdout=subprocess.DEVNULL)
        shutil.copyfile(Path(out, "trace.json"), PACK / "trace.json")
    size = travelling_bytes()
    print(f"The tree and {PACK} take {size / (1 << 20):.1f} MiB.")
    if size > MOST_BYTES:
        sys.exit(f"Error: that is more than {MOST_BYTES >> 20} MiB. Remove untracked files from the tree.")
