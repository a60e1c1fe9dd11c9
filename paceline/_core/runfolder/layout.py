"""The paths in a run folder, and the identity that ties the folder to one run."""

import time
import uuid
from pathlib import Path

import msgspec

from paceline._core.config.schema import Config
from paceline._core.errors import FatalError
from paceline._core.runfolder.files import exclusive_lock, write_atomically
from paceline._core.runfolder.lookup import is_there, read_if_there

FORMAT = 2
"""Format 2 may hold patches. A run without them stays in format 1, which earlier releases can open too."""
PATCH_SUFFIX = ".patch"
_GROUPS_PER_FOLDER = 1000


class Identity(msgspec.Struct, frozen=True, kw_only=True):
    """The content of run.json: which run this is."""

    format: int
    id: str
    model: str
    seed: int
    created_at: float


class _Format(msgspec.Struct):
    format: int


class RunFolder:
    """A run's folder on disk, and the path of everything in it."""

    def __init__(self, path: str | Path) -> None:
        self.path = Path(path)
        self.identity_file = self.path / "run.json"
        self.resolved_config = self.path / "resolved.toml"
        self.changes = self.path / "changes.jsonl"
        self.resumes = self.path / "resumes.jsonl"
        self.step_settings = self.path / "step-settings.toml"
        self.ledger = self.path / "ledger.sqlite"
        self.metrics = self.path / "metrics.jsonl"
        self.evals = self.path / "evals.jsonl"
        self.status = self.path / "status.json"
        self.settings = self.path / "settings.json"
        self.faults = self.path / "faults.jsonl"
        self.fingerprints = self.path / "fingerprints"
        self.groups = self.path / "groups"
        self.arrays = self.path / "token-arrays"
        self.weights = self.path / "weights"
        self.checkpoints = self.path / "checkpoints"
        self.kept = self.path / "kept"
        self.parent_file = self.path / "parent.json"
        self.evaluated_file = self.path / "evaluated.json"
        """In the folder of `paceline eval --on`: the step that it scores."""
        self.logs = self.path / "logs"
        self.live = self.path / "live"
        """Locks and addresses of running processes; of no use afterwards."""

    def group(self, group_id: int) -> Path:
        return self.groups / f"{group_id // _GROUPS_PER_FOLDER:06d}" / f"{group_id}.msgpack"

    def group_arrays(self, group_id: int) -> Path:
        return self.arrays / f"{group_id}.msgpack"

    def version(self, version: int) -> Path:
        return self.weights / f"{version:06d}"

    def patch(self, version: int) -> Path:
        return self.weights / f"{version:06d}{PATCH_SUFFIX}"

    def checkpoint(self, step: int) -> Path:
        return self.checkpoints / f"{step:06d}"

    def start_fault(self, name: str) -> Path:
        """The file that says why the process of this name cannot start."""
        return self.live / f"{name}.fault"

    def lock(self, role: str) -> Path:
        return self.live / f"{role}.lock"

    def identity(self) -> Identity:
        if (data := read_if_there(self.identity_file)) is None:
            raise FatalError(f"{self.path} is not a run folder: it has no run.json")
        try:
            if (found := msgspec.json.decode(data, type=_Format).format) > FORMAT:
                raise FatalError(
                    f"{self.path} has format {found}, from a newer Paceline; this one reads {FORMAT}"
                )
            return msgspec.json.decode(data, type=Identity)
        except msgspec.DecodeError as error:
            raise FatalError(f"{self.identity_file} is not Paceline's, or is damaged: {error}") from None

    def claim(self, config: Config) -> Identity:
        """Makes this a run folder, or checks that the run in it is the one that `config` describes."""
        if not is_there(self.identity_file):
            self._create(config)
        identity = self.identity()
        for key, was, now in (
            ("model.name", identity.model, config.model.name),
            ("run.seed", identity.seed, config.run.seed),
        ):
            if was != now:
                raise FatalError(
                    f"{self.path} holds a run with {key} = {was!r}, but the config says {now!r}. "
                    "Set run.dir to a new folder."
                )
        return identity

    def allow_patches(self) -> None:
        """Raises the format, so that an earlier release refuses the folder and does not misread it."""
        if (identity := self.identity()).format < FORMAT:
            raised = msgspec.structs.replace(identity, format=FORMAT)
            write_atomically(self.identity_file, msgspec.json.encode(raised))

    def _create(self, config: Config) -> None:
        ours = [self.weights, self.checkpoints, self.groups]
        ours += [self.ledger, self.metrics, self.evals, self.status, self.parent_file]
        taken = [path.name for path in ours if is_there(path)]
        with exclusive_lock(self.lock("create"), patience_s=30):
            if is_there(self.identity_file):
                return
            if self.parent_file.name in taken:
                raise FatalError(f"{self.path} is a branch that was left half made. Give --from again.")
            if taken:
                raise FatalError(
                    f"{self.path} is not a run folder, but already has {taken[0]}. Choose another run.dir."
                )
            self.write_identity(config)

    def write_identity(self, config: Config, format: int = 1) -> None:
        """Makes this the folder of a new run. Hold the lock "create" meanwhile."""
        identity = Identity(
            format=format,
            id=uuid.uuid4().hex[:12],
            model=config.model.name,
            seed=config.run.seed,
            created_at=time.time(),
        )
        write_atomically(self.identity_file, msgspec.json.encode(identity))
