"""The shipped drafter with its head's rows, without which llama.cpp cannot run a reduced vocabulary.

python -m tests.whole_drafter FOLDER    # then llama.cpp's converter makes a peer.drafter of it
"""

import shutil
import sys
from pathlib import Path

from safetensors.torch import load_file, save_file

from drafter.dspark.load import SHIPPED
from target.checkpoint.hub import locate
from target.standin import SOURCE

if __name__ == "__main__":
    folder = shutil.copytree(SHIPPED, Path(sys.argv[1]))
    tensors = load_file(SHIPPED / "model.safetensors")
    embedding = load_file(locate(SOURCE, "target.path") / "model.safetensors")["model.embed_tokens.weight"]
    save_file(tensors | {"lm_head.weight": embedding[tensors["t2d"]]}, folder / "model.safetensors")
