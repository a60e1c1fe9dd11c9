"""Distributed checkpoints of weights and optimizer. They load under any count of ranks."""

from typing import Any

import torch.distributed.checkpoint as dcp

from paceline.runfolder import files
from paceline.runfolder.layout import RunFolder
from trainer.ranks import Ranks


def load_checkpoint(state: dict[str, Any], folder: RunFolder, step: int, ranks: Ranks) -> None:
    dcp.load(state, checkpoint_id=folder.checkpoint(step), process_group=ranks.waiting_group)


def save_checkpoint(state: dict[str, Any], folder: RunFolder, step: int, ranks: Ranks) -> None:
    """The older checkpoint goes only once this one is whole on disk."""
    final = folder.checkpoint(step)
    dcp.save(state, checkpoint_id=files.staging_folder(final), process_group=ranks.waiting_group)
    if ranks.is_first:
        files.commit_folder(final)
        for older in files.numbered_folders(folder.checkpoints)[:-1]:
            files.remove_folder(folder.checkpoint(older))
    ranks.meet()
