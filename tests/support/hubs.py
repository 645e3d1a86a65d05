"""Stands in for the hub's client: repositories are folders, and every file that is fetched is recorded."""

import hashlib
import shutil

import huggingface_hub
from huggingface_hub import errors, utils


class Hub:
    def __init__(self, cache, monkeypatch):
        self._cache, self._commits, self._refs, self.fetched = cache, {}, {}, []
        self.after_fetch = lambda: None
        monkeypatch.setattr(huggingface_hub, "snapshot_download", self._download)

    def publish(self, repository, folder, revision="main"):
        commit = hashlib.sha1(f"{repository} {folder}".encode()).hexdigest()
        self._commits[commit], self._refs.setdefault(repository, {})[revision] = folder, commit
        return commit

    @property
    def weights(self):
        return sorted(name for name in self.fetched if not name.endswith((".json", ".jinja")))

    def _download(self, repository, *, revision, allow_patterns):
        if repository not in self._refs:
            raise errors.RepositoryNotFoundError.__new__(errors.RepositoryNotFoundError)
        commit = self._refs[repository].get(revision or "main", revision)
        if commit not in self._commits:
            raise errors.RevisionNotFoundError.__new__(errors.RevisionNotFoundError)
        source, snapshot = self._commits[commit], self._cache / commit
        names = (str(file.relative_to(source)) for file in source.rglob("*") if file.is_file())
        for name in utils.filter_repo_objects(names, allow_patterns=allow_patterns):
            if not (snapshot / name).exists():
                (snapshot / name).parent.mkdir(parents=True, exist_ok=True)
                shutil.copy(source / name, snapshot / name)
                self.fetched.append(name)
        self.after_fetch()
        return str(snapshot)
