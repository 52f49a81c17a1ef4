"""Deletes and copies what gradmill wrote for one version, and nothing else."""

import shutil
from contextlib import suppress

from gradmill import uris
from gradmill.store.folder import Folder
from gradmill.store.ledger import OtherFiles
from gradmill.store.manifest import MANIFEST, SUCCESS, DamagedManifest, Manifest
from gradmill.store.mean import MEANS, mean_name
from gradmill.valuation.folder import EVALUATION, HEAD, HEAD_FILE, SCORES, ScoresFolder

_RUNS = ("train", "query")


def holds_results(path: str) -> bool:
    """A pruned version's folder may stay for the sake of someone else's files."""
    return any(Folder(path).exists(f"{name}/{MANIFEST}") for name in (*_RUNS, SCORES, EVALUATION, HEAD))


def delete_version(path: str) -> None:
    """Each manifest goes last, so a deletion that is interrupted can be finished."""
    for name in (SCORES, EVALUATION, HEAD):
        folder = ScoresFolder(uris.join(path, name))
        folder.clear()
        if name == HEAD:
            folder.delete(HEAD_FILE)
        folder.delete(MANIFEST)
        _remove_if_empty(folder)
    for name in _RUNS:
        _delete_run(Folder(uris.join(path, name)))
    _remove_if_empty(Folder(path))


def copy_run(source: Folder, target: Folder) -> None:
    """The copy is an unfinished run, which an extraction goes on with."""
    parts = _own_parts(source)
    target.make(MEANS)
    for name in (*parts, *map(mean_name, parts), MANIFEST):
        if source.exists(name):
            with source.open(name) as file, target.create(name) as sink:
                shutil.copyfileobj(file, sink, 8 << 20)


def _delete_run(folder: Folder) -> None:
    folder.delete(SUCCESS)
    for name in _own_parts(folder):
        folder.delete(mean_name(name))
        folder.delete(name)
    folder.delete_drafts()
    folder.delete_drafts(MEANS)
    folder.delete(MANIFEST)
    _remove_if_empty(folder, MEANS)
    _remove_if_empty(folder)


def _own_parts(folder: Folder) -> list[str]:
    entries, manifest = folder.entries(), None
    with suppress(DamagedManifest):
        manifest = Manifest.load(folder)
    listed = [*manifest.parts, *manifest.pending] if manifest else []
    return [name for name in listed if name in entries] + OtherFiles.of(folder, entries, manifest).own


def _remove_if_empty(folder: Folder, subfolder: str = "") -> None:
    if not subfolder:
        _remove_if_empty(folder, "_leases")
    if not folder.entries(subfolder):
        with suppress(OSError):
            folder.filesystem.delete_dir(folder.path_of(subfolder).rstrip("/"))
