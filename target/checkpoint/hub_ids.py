"""The ways to name a model on the hub, and which of a repository's files each one means."""

import glob
import re
from collections.abc import Iterable, Mapping
from pathlib import Path, PurePosixPath
from typing import NamedTuple
from urllib.parse import unquote

from huggingface_hub import constants

from target.base.errors import UserError
from target.checkpoint.shard_names import SHARD, shard_names

PICKLES = "pytorch_model*.bin"
MASK_EMBEDDING = "mask_embedding.pt"  # fetched only so that a drafter that has one can be warned about
TEMPLATE_FILES = ["tokenizer_config.json", "chat_template.jinja", "additional_chat_templates/*.jinja"]
TOKENIZER_FILES = ["config.json", "generation_config.json", "tokenizer.json", "special_tokens_map.json"]
TOKENIZER_FILES += TEMPLATE_FILES
REPO, REVISION = r"(\w[\w.-]*/\w[\w.-]*)(?<!\.gguf)", r"(refs/pr/\d+|\w[\w.-]*)"
ENDING = r"((?:/\w[^/:]*)*)/?(?::(\w[\w.-]*))?"  # a path in the repository, and llama.cpp's tag
PLAIN = re.compile(rf"{REPO}(?:@{REVISION})?{ENDING}")
IN_URL = re.compile(rf"{REPO}(?:/(?:tree|blob|resolve)/{REVISION})?{ENDING}")
NOT_MODELS = re.compile(r"mmproj|imatrix", re.IGNORECASE)
DRAFTERS = re.compile(r"(mtp|dflash|dspark|eagle3)-")  # which llama.cpp expects beside their target


class HubId(NamedTuple):
    """A repository, and the part of it that holds one model."""

    repo: str
    revision: str | None = None
    inner: str = ""  # a folder or a GGUF file
    tag: str | None = None  # the quantization in a GGUF file's name

    @classmethod
    def parse(cls, text: str) -> "HubId | None":
        site = rf"(?:https?://)?(?:www\.)?(?:huggingface|hf)\.co/|{re.escape(constants.ENDPOINT)}/"
        if url := re.fullmatch(rf"(?:{site})([^?#]*).*", text):
            match = IN_URL.fullmatch(unquote(url[1]))
        else:
            match = PLAIN.fullmatch(re.sub(r"^hf://(models/)?", "", text))
        if not match:
            return None
        inner = PurePosixPath(match[3].lstrip("/"))
        inner = inner.parent if inner.suffix in (".json", ".safetensors") else inner
        return cls(match[1], match[2], "/".join(inner.parts), None if match[4] == "latest" else match[4])

    def __str__(self) -> str:
        parts = ("@", self.revision), ("/", self.inner), (":", self.tag)
        return self.repo + "".join(mark + part for mark, part in parts if part)

    @property
    def names_file(self) -> bool:
        return self.inner.lower().endswith(".gguf")

    @property
    def names_gguf(self) -> bool:
        return self.names_file or self.tag is not None

    def file(self, name: str) -> str:
        return f"{self.inner}/{name}" if self.inner else name

    def patterns(self, names: Iterable[str]) -> list[str]:
        """Returns the patterns for these files of its folder, as the hub's client takes them."""
        return [glob.escape(self.file("")) + name for name in names]

    def ggufs(self, files: Iterable[str], drafter: bool) -> list[str]:
        """Returns the first shard of each GGUF model that this could mean."""
        if self.names_file:
            return [first for first in shard_names(self.inner)[:1] if first in files]
        inside = (file for file in files if file.startswith(self.file("")) and file.lower().endswith(".gguf"))
        models = sorted({shard_names(file)[0] for file in inside if not NOT_MODELS.search(PurePosixPath(file).name)})
        if self.tag:
            models = [model for model in models if re.search(rf"(^|[-./]){re.escape(self.tag)}[-./]", model, re.I)]
        models = [m for m in models if bool(DRAFTERS.search(PurePosixPath(m).name)) == drafter] or models
        return [model for model in models if tag_of(model).lower() == (self.tag or "").lower()] or models

    def surely_means(self, model: str, drafter: bool) -> bool:
        """Returns whether no other file of the repository could fit better."""
        same_role = bool(DRAFTERS.search(PurePosixPath(model).name)) == drafter
        return self.names_file or (same_role and tag_of(model).lower() == (self.tag or "").lower())

    def choose_gguf(self, sizes: Mapping[str, int], setting: str) -> list[str]:
        """Returns the shards of the one GGUF model that this means, or lists those that there are."""
        drafter = setting == "drafter.path"
        if len(found := self.ggufs(sizes, drafter)) == 1:
            return shard_names(found[0])
        whole = HubId(self.repo, self.revision)
        if not (offered := found or whole.ggufs(sizes, drafter)):
            if any(PurePosixPath(name).match(PICKLES) for name in sizes):
                raise pickled(
                    f"{setting}={self}", f"download it with `hf download {self.repo} --local-dir FOLDER`, and "
                )
            raise UserError(f"{setting}={self} holds no model in safetensors or GGUF. Check the name.")
        lines = []
        for size, model in sorted((sum(sizes.get(name, 0) for name in shard_names(m)), m) for m in offered):
            tagged = whole._replace(tag=tag_of(model))
            name = tagged if tagged.tag and tagged.ggufs(sizes, drafter) == [model] else whole._replace(inner=model)
            lines.append(f"  {gigabytes(size):>10}  {setting}={name}")
        problem = "holds several GGUF models" if found else "names no model in that repository"
        raise UserError("\n".join([f"{self} {problem}. Name one:", *lines]))


def hub_id(path: str) -> HubId | None:
    """Returns what a path names on the hub, unless it is on disk, or lies deep in a folder that is."""
    local, id = Path(path).expanduser(), HubId.parse(path)
    return None if not id or local.exists() or (id.inner and Path(local.parts[0]).exists()) else id


def at_revision(path: str, revision: str | None) -> str:
    """Returns a hub id at this revision, unless it names its own. Any other path stays as it is."""
    id = hub_id(path) if revision else None
    return str(id._replace(revision=revision)) if id and not id.revision else path


def check_found(path: str, setting: str) -> None:
    """Refuses a model's path that leads nowhere on disk, unless it may be on the hub."""
    if not (hub_id(path) or (local := Path(path).expanduser()).is_dir() or local.is_file()):
        raise UserError(f"{setting}={path} does not exist. Give a folder, a GGUF file, or a hub id such as owner/name.")


def tag_of(file: str) -> str:
    """Returns the quantization at the end of a GGUF file's name, such as `UD-IQ2_XXS`."""
    stem = shard[1] if (shard := SHARD.fullmatch(file)) else file[: -len(".gguf")]
    return match[1] if (match := re.search(r"(?:^|[-./])((?:UD-)?\w+)$", stem)) else ""


def gigabytes(size: int) -> str:
    return f"{size / 1e9:,.1f} GB" if size >= 1e9 else f"{size / 1e9:.2g} GB"


def pickled(source: str, first: str = "") -> UserError:
    return UserError(
        f"{source} has its weights only in a pickle, which could run code and is never read. If you trust it, {first}"
        "convert it in its folder:\n"
        f"""python -c "import glob, torch, safetensors.torch as s; s.save_file({{k: v.clone().contiguous() for f in """
        f"glob.glob('{PICKLES}') for k, v in torch.load(f, 'cpu', weights_only=True).items()}}, 'model.safetensors')\""
    )
