"""--pack: gathers what the check needs on a machine with no network.

The tree and `.pack` stay under 64 MiB. That machine needs x86-64 Linux, Python 3.12, CUDA torch, numpy, pandas,
matplotlib, jinja2, rich, safetensors, tokenizers, huggingface-hub, prometheus-client and pytest.
"""

import os
import shutil
import subprocess
import sys
from pathlib import Path

from experiments.gpu_check.runner import ROOT
from tests.gpu_check.stages import PACK
from tests.gpu_check.wheels import gather_wheels

MOST_BYTES = 64 << 20  # of the tree and the pack together
GOLDEN = "golden/glm-tiny"


def travelling_bytes():
    listing = ["git", "ls-files", "-z", "--cached", "--others", "--exclude-standard"]
    names = subprocess.run(listing, cwd=ROOT, capture_output=True, text=True).stdout.split("\0")
    return sum(file.stat().st_size for file in (*(ROOT / name for name in names), *PACK.rglob("*")) if file.is_file())


def pack():
    golden = Path(os.environ.get("SPEC_SHARED") or ROOT.parent / "shared") / GOLDEN
    shutil.rmtree(PACK, ignore_errors=True)
    if golden.exists():  # without it, fewer tests run
        for file in golden.rglob("*"):
            if file.is_file() and not any(map(file.match, ["*bf16.gguf", "*.safetensors"])):
                (place := PACK / "shared" / GOLDEN / file.relative_to(golden)).parent.mkdir(parents=True, exist_ok=True)
                shutil.copyfile(file, place)
    gather_wheels()
    size = travelling_bytes()
    print(f"The tree and {PACK} take {size / (1 << 20):.1f} MiB.")
    if size > MOST_BYTES:
        sys.exit(f"Error: that is more than {MOST_BYTES >> 20} MiB. Remove untracked files from the tree.")
