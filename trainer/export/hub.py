"""Sending an export to the Hugging Face Hub, and fetching weights from it."""

import functools
import logging
import re
import tempfile
from pathlib import Path
from typing import Any

from trainer.core.storage import without_credentials
from trainer.errors import CheckpointError
from trainer.export import manifest, model_card
from trainer.export import weights as export_weights
from trainer.export.install import files_in
from trainer.export.manifest import MANIFEST_FILE, EarlierExport
from trainer.export.model_card import CARD_FILE

log = logging.getLogger("trainer")

PREFIX = "hf://"
_ADDRESS = re.compile(r"hf://(?P<repo>[^/@]+/[^/@]+)(@(?P<revision>[^/]+))?(/(?P<file>.+))?")
_LOG_IN = "Run `hf auth login` or set HF_TOKEN"


class HubError(CheckpointError):
    """The Hub could not be reached, or refused."""


def push(folder: Path, repo_id: str, message: str, private: bool | None, token: str | None, has_model: bool) -> str:
    """Send the folder's files as one commit, and return its URL. With a model, they replace any earlier export."""
    from huggingface_hub import HfApi, get_token

    if not (token := token or get_token()):
        raise HubError(f"Pushing to {repo_id} needs a Hugging Face token with write access. {_LOG_IN}.")
    try:
        return _commit(HfApi(token=token), folder, repo_id, message, private, has_model)
    except HubError:
        raise
    except Exception as error:  # the client's errors have no common base
        raise HubError(f"Could not push to {repo_id}: {_explained(error)}") from error


def _commit(api: Any, folder: Path, repo_id: str, message: str, private: bool | None, has_model: bool) -> str:
    from huggingface_hub import CommitOperationAdd, CommitOperationDelete

    repo_id = api.create_repo(repo_id, private=private is not False, exist_ok=True).repo_id  # now with its owner's name
    repo = api.model_info(repo_id)
    if private and not repo.private:
        raise HubError(f"{repo_id} exists and is public, so nothing was sent. Make it private, or use another name.")
    present = {each.rfilename for each in repo.siblings or ()}
    read = functools.partial(_read_file, api, repo_id, repo.sha)
    names = [name for name in files_in(folder) if name != CARD_FILE]
    earlier = EarlierExport(present, present.__contains__, read)
    outdated = earlier.outdated_by(names) if has_model and manifest.base_named_in(folder) != repo_id else []
    (folder / MANIFEST_FILE).write_bytes(manifest.encode({*earlier.files, *names} - {*outdated}))
    names.append(MANIFEST_FILE)
    if CARD_FILE not in present or model_card.is_unedited(read(CARD_FILE).decode(errors="replace")):
        names.append(CARD_FILE)
    else:
        log.info("The model card of %s was written or edited by someone, and stays as it is.", repo_id)
    # Not `upload_folder`, which spreads many or slow files over several commits.
    changes: list[Any] = [CommitOperationAdd(name, str(folder / name)) for name in names]
    changes += [CommitOperationDelete(name) for name in outdated]
    # With the parent named, an edit to the card during the upload fails the push, and is not overwritten.
    return str(api.create_commit(repo_id, changes, commit_message=message, parent_commit=repo.sha).commit_url)


def _read_file(api: Any, repo_id: str, revision: str, name: str) -> bytes:
    with tempfile.TemporaryDirectory(prefix="trainer-") as scratch:
        return Path(api.hf_hub_download(repo_id, name, revision=revision, cache_dir=scratch)).read_bytes()


def repository_of(address: str) -> tuple[str, str | None] | None:
    """The id and the revision, if `address` names a whole repository."""
    match = _ADDRESS.fullmatch(address.rstrip("/"))
    return (match["repo"], match["revision"]) if match and not match["file"] else None


def fetch_weights(address: str) -> str:
    """Download what `hf://user/repo[@revision][/file]` names into the client's cache, and return the local file."""
    from huggingface_hub import HfApi

    if (match := _ADDRESS.fullmatch(address.rstrip("/"))) is None:
        raise HubError(f"{without_credentials(address)} is not of the form hf://user/repo[@revision][/file].")
    api, repo, revision = HfApi(), match["repo"], match["revision"]
    safetensors = ["*.safetensors", export_weights.INDEX_FILE, export_weights.EXTRA_FILE]
    try:
        if match["file"]:
            return str(api.hf_hub_download(repo, match["file"], revision=revision))
        for patterns in (safetensors, [f"*{suffix}" for suffix in export_weights.TORCH_SUFFIXES]):
            folder = api.snapshot_download(repo, revision=revision, allow_patterns=patterns, ignore_patterns="*/*")
            if found := export_weights.find(str(folder)):
                return found
    except Exception as error:
        raise HubError(f"Could not fetch {address}: {_explained(error)}") from error
    raise HubError(f"{address} has no weights at its top level. Name the file: {address.rstrip('/')}/<file>.")


def _explained(error: Exception) -> str:
    status = getattr(getattr(error, "response", None), "status_code", None)
    if status in (401, 403):
        return f"access was refused ({status}). Check the name. {_LOG_IN}, with a token that has the right to it."
    if status == 404:
        return "there is no such repository, revision or file, or it is private (404)."
    if status == 412:
        return "someone changed the repository during the upload (412). Push again."
    return without_credentials(" ".join(str(error).split()) or type(error).__name__).rstrip(".") + "."
