"""Published weights. A version is on disk whole, as a patch of the one before, or as both.

Each is a folder with a manifest, committed by one rename. A whole version is a Hugging Face folder.
"""

from collections.abc import Collection, Container
from pathlib import Path
from typing import NamedTuple

import msgspec

from paceline._core.model_description import MANIFEST
from paceline._core.runfolder.files import numbered_folders, remove_folder
from paceline._core.runfolder.layout import PATCH_SUFFIX, RunFolder
from paceline._core.runfolder.lookup import entries_of

ADAPTER_FILES = {"adapter.weights": "adapter_model.safetensors", "adapter.config": "adapter_config.json"}
"""From a LoRA file's name in a version, which model loaders ignore, to the name that peft expects."""


class StepResult(msgspec.Struct, kw_only=True):
    """The trainer's metrics for one step."""

    loss: float | None = 0.0
    grad_norm: float | None = 0.0
    mismatch: float | None = 0.0
    """The mean of r - 1 - log r, where r is the trainer's probability over the sampler's."""
    entropy: float | None = None
    reference_kl: float | None = None
    teacher_kl: float | None = None
    """The mean of log p - log q over the tokens that a teacher has scored, both at temperature 1."""
    sft_loss: float | None = None
    """The mean of -log p over the tokens of demonstrations."""
    held_out_loss: dict[str, float | None] = msgspec.field(default_factory=dict)
    """The same for each SFT env's held-out tasks, after the step. Empty in steps that do not measure it."""
    clipped_share: float = 0.0
    rerouted_share: float | None = None
    """With router replay: the share of tokens for which some layer would have chosen other experts."""
    loss_tokens: int = 0
    sample_tokens: int = 0
    computed_tokens: int = 0
    """What is left of `sample_tokens` once shared prefixes count once."""
    non_finite: bool = False
    lr: float = 0.0
    train_s: float = 0.0
    tokens_per_s: float = 0.0
    mfu: float | None = None
    memory_gib: float = 0.0
    publish_s: float = 0.0
    """From the optimizer's step until the weights were written."""
    published_bytes: int = 0
    """What the step wrote for the workers: its patch, or else its whole version."""

    @property
    def changed_weights(self) -> bool:
        return self.loss_tokens > 0 and not self.non_finite


class Probe(msgspec.Struct, frozen=True):
    """The trainer's logprobs for a few tokens, which a worker with these weights must reproduce."""

    token_ids: list[int]
    logprobs: list[float]
    tolerance: float


class BaseModel(msgspec.Struct, frozen=True):
    """The model that a patch's adapter is added to, and the type to read it in if it is quantized."""

    folder: str
    dtype: str


class Patch(msgspec.Struct, frozen=True):
    """What a patch applies to, and what it consists of."""

    base_digest: str
    files: dict[str, int]
    """The CRC-32 of each."""
    base_model: BaseModel | None = None
    checksums: str = ""
    """Of the resulting tensors, in the order of their names, with a space between."""


class Manifest(msgspec.Struct, kw_only=True):
    """A version's manifest.json: what workers check its weights against, and the step's metrics."""

    version: int
    digest: str
    probe: Probe
    result: StepResult
    stepped_at: float = 0.0
    patch: Patch | None = None
    """Only in a patch's folder."""


class Chain(NamedTuple):
    """The way to a version: a whole one, unless the reader has one to start from, and then patches."""

    whole: int | None
    patches: range


class StoredVersions:
    """The versions that are on disk, from one listing."""

    def __init__(self, folder: RunFolder) -> None:
        names = [entry.name for entry in entries_of(folder.weights)]
        self.wholes = {int(name) for name in names if name.isdecimal()}
        stems = [name.removesuffix(PATCH_SUFFIX) for name in names if name.endswith(PATCH_SUFFIX)]
        self.patches = {int(stem) for stem in stems if stem.isdecimal()}

    @property
    def newest(self) -> int:
        return max(self.wholes | self.patches, default=0)

    def newest_whole(self, up_to: int) -> int:
        """Returns the newest whole version that is no later than `up_to`, or 0."""
        return max((each for each in self.wholes if each <= up_to), default=0)

    def chain(self, version: int, unusable: Container[int] = ()) -> Chain | None:
        """The shortest chain from a whole version, or None if it would lack a patch."""
        whole = self.newest_whole(version)
        if whole == version:
            return Chain(whole, range(0))
        patches = self.patches_between(whole, version, unusable)
        return Chain(whole, patches) if patches else None

    def patches_between(self, held: int, version: int, unusable: Container[int] = ()) -> range:
        """The patches that lead from `held` to `version`. Empty unless all are there."""
        needed = range(held + 1, version + 1)
        is_complete = held and all(each in self.patches and each not in unusable for each in needed)
        return needed if is_complete else range(0)


def newest_version(folder: RunFolder) -> int:
    return StoredVersions(folder).newest


def newest_whole_folder(folder: RunFolder) -> Path:
    """The newest version that a model loader can read. The folder does not exist if there is none."""
    return folder.version(max(StoredVersions(folder).wholes, default=0))


def newest_checkpoint(folder: RunFolder) -> int:
    """The step of the newest checkpoint, or 0 if there is none."""
    return max(numbered_folders(folder.checkpoints), default=0)


def remove_old_versions(
    folder: RunFolder, newest: int, keep: Collection[int], held: Collection[int] = ()
) -> None:
    """Keeps the chains of `newest` and of `keep`, and the patches after the versions that workers hold."""
    stored = StoredVersions(folder)
    wholes = {version: stored.newest_whole(version) for version in (newest, *keep)}
    for version in sorted(stored.wholes - set(wholes.values())):
        if version < newest:
            remove_folder(folder.version(version))
    oldest_held = min(filter(None, held), default=newest)
    for version in sorted(stored.patches):
        is_in_a_chain = any(whole < version <= kept for kept, whole in wholes.items())
        if version < newest and version <= oldest_held and not is_in_a_chain:
            remove_folder(folder.patch(version))


def version_folder(folder: RunFolder, version: int) -> Path:
    """The folder with a version's manifest and adapter: the whole version if it is there, else its patch."""
    stored = StoredVersions(folder)
    is_only_a_patch = version in stored.patches and version not in stored.wholes
    return folder.patch(version) if is_only_a_patch else folder.version(version)


def read_manifest(folder: RunFolder, version: int) -> Manifest:
    return manifest_in(version_folder(folder, version))


def manifest_in(path: Path) -> Manifest:
    return msgspec.json.decode((path / MANIFEST).read_bytes(), type=Manifest)
