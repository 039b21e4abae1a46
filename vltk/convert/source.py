"""A pretrained model's config and tensors.

Tensors go by their names on disk, which stay the same when transformers renames its modules.
"""

from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property
from typing import Any

import torch
from huggingface_hub.errors import StrictDataclassError
from torch import Tensor

from vltk.batches.tokenizer import Tokenizer
from vltk.errors import UsageError, VltkError
from vltk.features.checkpoint import Checkpoint, joint_hash
from vltk.features.preprocessing import Preprocessing
from vltk.features.pretrained import quiet_transformers
from vltk.features.weights import Weights
from vltk.nn.layers import ACTIVATIONS
from vltk.store.files import sha256_of

OLDER_NAMES = {"LayerNorm.gamma": "LayerNorm.weight", "LayerNorm.beta": "LayerNorm.bias"}
NOT_WEIGHTS = (".position_ids", ".token_type_ids")  # which older releases saved
# Prefixes, beside a head.
BODIES = (
    "bert",
    "roberta",
    "distilbert",
    "vit",
    "dinov2",
    "lxmert",
    "vilt",
    "visual_bert",
    "uniter",
    "flava",
)
DESCRIPTIONS = (
    "tokenizer.json",
    "vocab.txt",
    "vocab.json",
    "preprocessor_config.json",
    "processor_config.json",
)


def offers(checkpoint: Checkpoint, filename: str) -> bool:
    """Offline, an optional file that is not cached counts as absent. With a mirror, no 404 is cached."""
    try:
        return checkpoint.has(filename)
    except VltkError:
        return False


def fingerprint(checkpoint: Checkpoint) -> str:
    files = map(
        checkpoint.file, ["config.json", *(name for name in DESCRIPTIONS if offers(checkpoint, name))]
    )
    return joint_hash([*map(sha256_of, files), checkpoint.weights_hash()])[:32]


class Source:
    classes: Sequence[str] = ()  # the names of those of the features that it is said to read

    def __init__(self, checkpoint: Checkpoint) -> None:
        self.checkpoint, self.name = checkpoint, checkpoint.name
        self.stated = checkpoint.settings("config.json")
        self.family: str = str(self.stated.get("model_type", "")).replace("visual_bert", "visualbert")
        self._taken: set[str] = set()

    @cached_property
    def config(self) -> dict[str, Any]:
        """With transformers' defaults wherever the file is silent."""
        from transformers import AutoConfig

        folder = self.checkpoint.file("config.json").parent
        try:
            with quiet_transformers():
                return AutoConfig.from_pretrained(
                    folder, trust_remote_code=False, local_files_only=True
                ).to_dict()
        except (ValueError, TypeError, OSError, StrictDataclassError) as error:
            reason = " ".join(str(error).split()).partition(". ")[0].rstrip(".")
            raise self.refusal(
                "it needs code of its own, which vltk never runs"
                if "trust_remote_code" in str(error)
                else f"transformers cannot read its config ({reason})"
            ) from error

    @property
    def fingerprint(self) -> str:
        return fingerprint(self.checkpoint)

    @property
    def tokenizer_name(self) -> str:
        return self.name

    @property
    def preprocessing(self) -> Preprocessing:
        return Preprocessing.published_with(self.checkpoint)

    def _load_tokenizer(self) -> Tokenizer:
        return Tokenizer.load(self.tokenizer_name)

    def _load(self) -> Mapping[str, Tensor]:
        return Weights.load(self.checkpoint, torch.device("cpu"), torch.float32).tensors

    @cached_property
    def _tensors(self) -> dict[str, Tensor]:
        found = {}
        for name, tensor in self._load().items():
            first, _, rest = name.partition(".")
            name = rest if first in BODIES else name
            for old, new in OLDER_NAMES.items():
                name = name.replace(old, new)
            if not name.endswith(NOT_WEIGHTS):
                found[name] = tensor
        return found

    def has(self, prefix: str) -> bool:
        return any(f"{name}.".startswith(f"{prefix}.") for name in self._tensors)

    def size(self, module: str, axis: int) -> int:
        """Of a module's weight, or 0 if it has no such weight."""
        weight = self._tensors.get(f"{module}.weight")
        return 0 if weight is None or weight.ndim <= axis else weight.shape[axis]

    def take(self, name: str) -> Tensor:
        """In fp32, however it was saved."""
        if name not in self._tensors:
            raise self.mismatch(f"has no {name}")
        self._taken.add(name)
        if not self._tensors[name].is_floating_point():
            raise self.refusal(f"{name} is quantised")
        return self._tensors[name].float()

    def ignore(self, names: Iterable[str]) -> None:
        self._taken.update(names)

    def ignore_modules(self, *modules: str) -> None:
        self.ignore(name for name in self._tensors if name.startswith(tuple(f"{one}." for one in modules)))

    def require_all_taken(self) -> None:
        if left := sorted(self._tensors.keys() - self._taken):
            others = f" and {len(left) - 1} more" * (len(left) > 1)
            raise UsageError(
                f"{self.name} has weights for which vltk's {self.family} has no place ({left[0]}{others}): "
                "if they are a task's head, save the model without it."
            )

    def tokenizer(self, vocabulary: int, masks: bool) -> Tokenizer:
        tokenizer = self._load_tokenizer()
        if tokenizer.known_size > vocabulary:
            raise self.refusal(
                f"its tokenizer has {tokenizer.known_size:,} tokens, but its table {vocabulary:,}"
            )
        if tokenizer.framing() != ([tokenizer.start_id], [tokenizer.end_id]):
            raise self.refusal(
                "its tokenizer does not put one token before a text and one after, as BERT's does"
            )
        if masks and tokenizer.mask_id >= vocabulary:
            raise self.refusal("its tokenizer has no mask token")
        return tokenizer

    def activation(self, name: str) -> str:
        if name not in ACTIVATIONS:
            raise self.refusal(f"its activation is {name}, and vltk has {', '.join(ACTIVATIONS)}")
        return name

    def refusal(self, reason: str) -> UsageError:
        return UsageError(f"{self.name} cannot be used, since {reason}: choose another model.")

    def mismatch(self, finding: str) -> VltkError:
        return VltkError(f"{self.name} {finding}: it is not the model that its config describes.")
