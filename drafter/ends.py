"""The embedding and head of a drafter that is made of its target's layers. Files may repeat the target's, or differ."""

from collections.abc import Mapping
from typing import NamedTuple

from drafter.config import EMBEDDING, HEAD
from target.checkpoint.copies import is_rounded_copy
from target.checkpoint.finite import check_finite
from target.checkpoint.hf import Checkpoint
from target.checkpoint.names import MTP_ENDS
from target.checkpoint.weight import Weight
from target.kernels.loader import Loader
from target.kernels.matrix import Matrix
from target.models.architecture import Architecture, stored_ends
from target.models.target import Target


class OwnEnds(NamedTuple):
    """Those of the two that are not copies of the target's."""

    files: Checkpoint
    names: Mapping[str, str]  # from EMBEDDING or HEAD to the tensor in the files

    @classmethod
    def read(cls, files: Checkpoint, layer: str, target: Checkpoint, architecture: Architecture) -> "OwnEnds":
        names = {
            end: name
            for end, parts, theirs in zip((EMBEDDING, HEAD), MTP_ENDS, stored_ends(target, architecture), strict=True)
            for name in (f"{layer}.{part}" for part in parts)
            if name in files and not is_rounded_copy(files.weights[name], theirs)
        }
        files.expect(dict.fromkeys(names.values(), (architecture.vocab, architecture.hidden)), spare=lambda name: True)
        return cls(files, names)

    @property
    def weights(self) -> dict[str, Weight]:
        return {end: self.files.weights[name] for end, name in self.names.items()}

    def load(self, target: Target, quant: str) -> tuple[Matrix, Matrix]:
        """Returns the embedding and the head, each the target's unless the drafter has its own."""
        check_finite(self.files, self.names.values())
        own = Loader(self.weights, target.kernels, quant, target.weights.repack)
        embedding = own.table("embed_tokens") if EMBEDDING in own else target.embedding
        return embedding, own.matrix("lm_head") if HEAD in own else target.head
