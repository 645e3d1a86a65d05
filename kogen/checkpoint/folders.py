"""A checkpoint's folder, here or in the hub's cache, and the files that are fetched into it."""

from __future__ import annotations

import glob
import os
import posixpath
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from kogen.checkpoint import hub
from kogen.checkpoint.shards import PICKLES, find_weights, shard_names
from kogen.errors import CheckpointError

_NEVER_FETCHED = (*PICKLES, ".py")


@dataclass(frozen=True)
class Folder:
    """`hub_id` is None for a folder of the user's. One of the hub starts with only the settings."""

    path: Path
    hub_id: str | None = None

    @classmethod
    def on_hub(cls, hub_id: str) -> Folder:
        return cls(hub.fetch(hub_id, hub.SETTINGS_FILES, progress=False), hub_id)

    def has(self, name: str) -> bool:
        return os.path.lexists(self.path / name)

    def fetch(self, patterns: Sequence[str], progress: bool = False) -> None:
        if self.hub_id:  # The client warns if nothing matches, so the settings are always asked for.
            hub.fetch(hub.pinned(self.hub_id, self.path), [*hub.SETTINGS_FILES, *patterns], progress)

    def needs_download(self, names: Sequence[str]) -> bool:
        """Of the first of `names`, or the shards that it lists."""
        if not self.hub_id:
            return False
        file = find_weights(self.path, names)
        return file is None or not all(map(self.has, shard_names(file)))

    def fetch_weights(self, names: Sequence[str], progress: bool) -> None:
        """The first of `names` that the repository has and, if that is an index, what it lists. Nothing else."""
        if not self.needs_download(names):
            return
        self.fetch([glob.escape(name) for name in names], progress)
        if not (file := find_weights(self.path, names)):
            raise CheckpointError(
                f"{self.hub_id} has no {' or '.join(names)}; kogen does not fetch pickles, because a pickle can run "
                "code, so name a revision with safetensors as owner/name@revision, or convert the checkpoint"
            )
        shards = [posixpath.normpath(shard) for shard in shard_names(file)]
        for shard in (shard for shard in shards if shard.lower().endswith(_NEVER_FETCHED)):
            raise CheckpointError(
                f"{self.hub_id}: {file.name} lists {shard!r:.60}, but kogen does not fetch pickles or code; convert "
                "the checkpoint to safetensors"
            )
        if shards:
            self.fetch([glob.escape(shard) for shard in shards], progress)
        for shard in (shard for shard in shards if not self.has(shard)):
            raise CheckpointError(
                f"{self.hub_id}: {file.name} lists {shard!r:.60}, which is not in the repository, or not in the cache "
                "while the hub is out of reach; go online, or name a complete revision as owner/name@revision"
            )
