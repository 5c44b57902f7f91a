"""Fetches a model from the Hugging Face hub, or finds it in the hub's cache.

A name is resolved to one commit first, and every file is then asked for at that commit.
"""

import errno
import glob
import io
import time
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from dataclasses import replace
from pathlib import Path, PurePosixPath
from typing import Any, NamedTuple
from urllib.parse import quote

from narrowfloat.checkpoints.containers import gguf
from narrowfloat.checkpoints.sources import filenames, manifest
from narrowfloat.checkpoints.sources.hub_names import HubName
from narrowfloat.checkpoints.storage import jsonfile, staging
from narrowfloat.errors import CheckpointError, first_line, suggest

_MAIN = "main"
_PAUSES = (1, 2, 4, 8, 8)  # in seconds, as in the client's own retries
_UNLISTED = "any file that the cache lacks"


class Fetched(NamedTuple):
    """A model whose files are in the local `folder`. `where` is its name on the hub, usable as a source."""

    folder: Path
    files: manifest.Manifest
    where: str


class _Commit(NamedTuple):
    """One commit of a repository.

    Attributes:
        repo: the repository's full name, which the hub knows even if the user gave an older one.
        names: all its files, or None if the hub is unreachable and the cache has no listing.
        failure: the error from the request to the hub, if the commit was resolved from the cache instead.
    """

    sha: str
    repo: str
    names: list[str] | None
    failure: Exception | None = None


_COMMITS: ContextVar[dict[tuple[str, str], _Commit] | None] = ContextVar("commits", default=None)


@contextmanager
def one_commit() -> Iterator[None]:
    """Pins hub names: within this context a name always resolves to the same commit, even if its branch moves."""
    outer = _COMMITS.get()
    token = _COMMITS.set({} if outer is None else outer)
    try:
        yield
    finally:
        _COMMITS.reset(token)


def fetch(name: HubName, headers_into: Path | None = None) -> Fetched:
    """Downloads the weights and the extra files into the hub's cache. Files that are left out are not downloaded.

    With `headers_into`, it fetches only the configs and the weights' headers, into that folder. The headers are stored
    as sparse files of the full size.
    """
    import huggingface_hub as hub
    from huggingface_hub import errors

    commit = _pinned_commit(name)
    snapshot = _cache(name.repo) / "snapshots" / commit.sha
    names = manifest.list_files(snapshot) if commit.names is None else commit.names
    subfolder, named = _split_path(name, commit, names)
    prefix = f"{subfolder}/" if subfolder else ""
    names = [each.removeprefix(prefix) for each in names if each.startswith(prefix)]
    folder, where = snapshot / subfolder, str(HubName(commit.repo, name.revision, subfolder))

    def fetch_one(file: str) -> Path:
        if not commit.failure:
            with _translating_errors(name):
                _download(name.repo, prefix + file, commit.sha)
        elif "/" not in file and not (folder / file).exists():
            raise _incomplete(name, commit, file)
        return folder / file

    if commit.names is None and not any(map(filenames.weight_file, names)) and not named:
        raise _incomplete(name, commit, "the weights")
    files = manifest.of_file(where, named, names, fetch_one, may_be_shard=bool(headers_into)) if named else None
    files = files or manifest.of_folder(where, names, fetch_one, named)
    if headers_into:
        files = replace(files, extra_files={})
    if commit.failure:
        return Fetched(folder, _restrict_to_cache(name, commit, folder, files, is_whole=not headers_into), where)

    weights = [each for each in files.weights if each in names]  # `open_source` reports a shard that is missing
    small = [*files.documents.values(), *filter(None, [files.adapter, files.main_file if files.weight_map else None])]
    with _translating_errors(name):
        if headers_into:
            for each in [*small, *weights]:
                (headers_into / each).parent.mkdir(parents=True, exist_ok=True)
                if each in small or (folder / each).exists() or not filenames.weight_file(each):
                    (headers_into / each).symlink_to(fetch_one(each))
                else:
                    _copy_header(hub.hf_hub_url(name.repo, prefix + each, revision=commit.sha), headers_into / each)
            return Fetched(headers_into, files, where)
        wanted = [prefix + each for each in (*small, *weights, *files.extra_files.values())]
        # This works in parallel and caches the listing, but a busy hub makes it raise, or return without some files.
        with suppress(errors.HfHubHTTPError):
            hub.snapshot_download(name.repo, revision=commit.sha, allow_patterns=list(map(glob.escape, wanted)))
        for each in wanted:
            _download(name.repo, each, commit.sha)
    _record_branch(name, commit)
    return Fetched(folder, files, where)


def list_folder(name: HubName) -> tuple[list[str], manifest.Fetch]:
    """Returns the relative names of the files under `name`, and a function that downloads one of them."""
    commit, prefix = _pinned_commit(name), f"{name.path}/" if name.path else ""
    snapshot = _cache(name.repo) / "snapshots" / commit.sha
    names = manifest.list_files(snapshot) if commit.names is None else commit.names

    def fetch_one(file: str) -> Path:
        if not commit.failure:
            with _translating_errors(name):
                _download(name.repo, prefix + file, commit.sha)
        elif not (snapshot / name.path / file).exists():
            raise _incomplete(name, commit, file)
        return snapshot / name.path / file

    return [each.removeprefix(prefix) for each in names if each.startswith(prefix)], fetch_one


def cached_commit(repo: str) -> str | None:
    """Returns the commit of a repository that another program has loaded: the main branch's, or else the newest."""
    with suppress(ValueError):  # the name is no repository's
        configs = list(_cache(repo).glob(f"snapshots/*/{manifest.CONFIG}"))
        ref = _cache(repo) / "refs" / _MAIN
        main = ref.read_text() if ref.is_file() else None
        return max(configs, key=lambda path: (path.parent.name == main, path.lstat().st_mtime)).parent.name
    return None


def fetch_extra_files(repo: str, sha: str) -> tuple[dict[str, Path], dict[str, str]]:
    """Downloads a commit's extra files, but not its weights. Without a network, it uses those in the cache.

    Returns:
        The extra files by name, and the reason for each file that is left out.
    """
    name = HubName(repo, sha, "")
    commit, snapshot = _commit(name), _cache(repo) / "snapshots" / sha
    if commit.failure and _is_busy(commit.failure):
        raise _not_fetched(name, commit.failure)

    def fetch_one(file: str) -> Path:
        if not commit.failure:
            with _translating_errors(name):
                _download(repo, file, sha)
        return snapshot / file

    is_listed = commit.names is not None and not commit.failure
    carried, left_out = manifest.other_files(
        commit.names or () if is_listed else manifest.list_files(snapshot), fetch_one
    )
    if not is_listed:
        left_out[_UNLISTED] = "the hub could not be reached to list them"
    return {file: fetch_one(file) for file in carried}, left_out


def _download(repo: str, file: str, sha: str) -> None:
    """Downloads one file and retries server errors such as 503, which the hub's client does not retry for downloads."""
    import huggingface_hub as hub
    from huggingface_hub import errors

    for pause in (*_PAUSES, None):
        try:
            hub.hf_hub_download(repo, file, revision=sha)
            return
        except errors.HfHubHTTPError as error:
            if pause is None or _status(error) < 500:
                raise
            time.sleep(pause)


def _pinned_commit(name: HubName) -> _Commit:
    commits, key = _COMMITS.get(), (name.repo, name.revision or _MAIN)
    if commits is None:
        return _commit(name)
    if key not in commits:
        commits[key] = _commit(name)
    return commits[key]


def _commit(name: HubName) -> _Commit:
    """Resolves a name as `model_info` would, but retries if the hub is busy. On failure it falls back to the cache."""
    import huggingface_hub as hub
    from huggingface_hub import constants, errors, utils

    revision = f"/revision/{quote(name.revision, safe='')}" if name.revision else ""
    try:
        response = utils.http_backoff(
            "GET",
            f"{constants.ENDPOINT}/api/models/{name.repo}{revision}",
            headers=utils.build_hf_headers(),
            timeout=constants.HF_HUB_DOWNLOAD_TIMEOUT,
            retry_on_exceptions=(),
        )
        utils.hf_raise_for_status(response)
        info = response.json()
        return _Commit(info["sha"], info.get("id", name.repo), [each["rfilename"] for each in info["siblings"]])
    except Exception as error:  # errors from the hub's client, its HTTP library and the OS share no base class
        failure = error
    try:
        sha = hub.HfApi().resolve_revision(name.repo, revision=name.revision, local_files_only=True).resolved
    except (errors.RevisionResolutionError, ValueError):
        sha = None
    if not (sha and (_cache(name.repo) / "snapshots" / sha).is_dir()):
        raise _not_fetched(name, failure) from failure
    try:
        return _Commit(
            sha, name.repo, [each.path for each in hub.get_cached_repo_tree(name.repo, revision=sha)], failure
        )
    except errors.CachedRepoTreeNotFoundError:
        return _Commit(sha, name.repo, None, failure)


def _cache(repo: str) -> Path:
    from huggingface_hub import constants, file_download

    folder = file_download.repo_folder_name(repo_id=repo, repo_type="model")
    return Path(constants.HF_HUB_CACHE).expanduser().resolve() / folder


def _record_branch(name: HubName, commit: _Commit) -> None:
    """Points the cache's branch at the commit. This runs last, so that an offline load never sees a partial model."""
    ref = _cache(name.repo) / "refs" / (name.revision or _MAIN)
    with suppress(OSError, CheckpointError):  # a shared cache may be read-only
        if name.revision != commit.sha and not (ref.exists() and ref.read_text() == commit.sha):
            ref.parent.mkdir(parents=True, exist_ok=True)
            with staging.staged_file(ref) as temporary:
                temporary.write_text(commit.sha)


def _split_path(name: HubName, commit: _Commit, names: Collection[str]) -> tuple[str, str | None]:
    """Splits the name's path into a subfolder and, if it names one, a file."""
    if name.path in names:
        subfolder, _, file = name.path.rpartition("/")
        return subfolder, file
    if not name.path or any(each.startswith(f"{name.path}/") for each in names):
        return name.path, None
    if commit.names is None:
        raise _incomplete(name, commit, name.path)
    weights = filter(None, map(filenames.weight_file, names))
    choices = sorted({part for each in weights for part in (each.name, each.folder) if part})
    remedy = suggest(name.path, choices) if choices else "that repository has no weights"
    raise CheckpointError(f"{name} does not exist here, and {name.repo} on the hub has no {name.path}", remedy)


def _restrict_to_cache(
    name: HubName, commit: _Commit, folder: Path, files: manifest.Manifest, is_whole: bool
) -> manifest.Manifest:
    """Returns `files` without those that are not cached, such as a README. Raises if a loader needs one of them."""
    for file in (*files.weights, *files.documents.values()):
        if not (folder / file).exists():
            raise _incomplete(name, commit, file)
    if not (is_whole and (files.documents or files.extra_files)):
        return files
    present = {key: file for key, file in files.extra_files.items() if (folder / file).exists()}
    missing = [key for key in files.extra_files if key not in present]
    is_busy = _is_busy(commit.failure)  # a later attempt will get every file, so none is left out
    for key in missing:
        if is_busy or _is_read_by_loaders(key, present):
            raise _incomplete(name, commit, files.extra_files[key])
    left_out = {files.extra_files[key]: "not in the cache, and the hub could not be reached" for key in missing}
    if commit.names is None:
        config = files.documents.get(manifest.CONFIG)
        reads_text = config is not None and not {"vocab_size", "text_config"}.isdisjoint(
            jsonfile.read_object(folder / config)
        )
        if is_busy:
            raise _incomplete(name, commit, "a list of the model's files")
        if reads_text and not any(map(filenames.is_vocabulary, present)):
            raise _incomplete(name, commit, "a tokenizer")
        left_out[_UNLISTED] = "the hub could not be reached to list them"
    return replace(files, extra_files=present, left_out=files.left_out | left_out)


def _is_read_by_loaders(name: str, present: Collection[str]) -> bool:
    if filenames.is_vocabulary(name) and name != "tokenizer.json":
        return "tokenizer.json" not in present  # which transformers prefers to the older files
    if manifest.tokenizer_and_generation_files([name]) or name == "modules.json":
        return True
    if "/" in name:
        return "modules.json" in present and PurePosixPath(name).suffix in (".json", ".safetensors", ".bin")
    return name.lower().endswith(".safetensors")


class _RemoteFile(io.BytesIO):
    """Reads a file on the hub from its start, in ranges. Each request is retried if the hub is busy."""

    def __init__(self, url: str) -> None:
        super().__init__()
        self.url, self.position, self.size = url, 0, -1

    def read(self, size: int | None = None, /) -> bytes:
        from huggingface_hub import constants, utils

        if not size or self.position == self.size:
            return b""
        headers = utils.build_hf_headers() | {"Range": f"bytes={self.position}-{self.position + size - 1}"}
        response = utils.http_backoff("GET", self.url, headers=headers, timeout=constants.HF_HUB_DOWNLOAD_TIMEOUT)
        utils.hf_raise_for_status(response)
        self.size = int(response.headers["Content-Range"].rpartition("/")[2])
        self.position += len(response.content)
        return bytes(response.content)


def _copy_header(url: str, path: Path) -> None:
    remote = _RemoteFile(url)
    with path.open("wb") as local:
        if path.suffix.lower() == ".gguf":
            local.write(gguf.read_start(Path(path.name), remote))
        else:
            start = remote.read(8)
            local.write(start + remote.read(min(int.from_bytes(start, "little"), jsonfile.MAX_BYTES)))
        local.truncate(remote.size)


@contextmanager
def _translating_errors(name: HubName) -> Iterator[None]:
    try:
        yield
    except CheckpointError:
        raise
    except Exception as error:  # as in `_commit`
        if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EROFS):
            raise CheckpointError(
                f"could not store {name}'s files: {error.strerror}", "make room, or point HF_HOME at another disk"
            ) from error
        raise _not_fetched(name, error) from error


def _not_fetched(name: HubName, error: BaseException) -> CheckpointError:
    from huggingface_hub import errors

    if isinstance(error, errors.LocalEntryNotFoundError) and error.__cause__:
        error = error.__cause__
    if isinstance(error, errors.GatedRepoError):
        return CheckpointError(
            f"{name.repo} is gated ({_reason(error)})",
            f"ask for access at https://huggingface.co/{name.repo}, and run `hf auth login`",
        )
    if isinstance(error, errors.RevisionNotFoundError):
        return CheckpointError(
            f"{name.repo} on the hub has no revision {name.revision!r}",
            "name a branch, a tag or a commit, and write a / in a branch's name as %2F",
        )
    if isinstance(error, errors.RepositoryNotFoundError):
        return CheckpointError(
            f"{name} does not exist, here or on the hub", "check the name, and for a private model run `hf auth login`"
        )
    if isinstance(error, errors.OfflineModeIsEnabled):
        remedy = "check the name, or unset HF_HUB_OFFLINE"
    elif _is_busy(error):
        remedy = "it was asked several times, so try again later"
    else:
        remedy = "check the name and the network, and for a private or gated model run `hf auth login`"
    return CheckpointError(
        f"{name} does not exist here, and could not be fetched from the hub ({_reason(error)})", remedy
    )


def _incomplete(name: HubName, commit: _Commit, lacking: str) -> CheckpointError:
    assert commit.failure
    snapshot = _cache(name.repo) / "snapshots" / commit.sha
    others = sorted(each.name for each in snapshot.parent.iterdir() if each != snapshot and each.is_dir())
    return CheckpointError(
        f"{name} could not be fetched from the hub ({_reason(commit.failure)}), and the cache lacks {lacking}",
        f"try again when the hub answers. What the cache has is in {snapshot}, which can be passed as a folder"
        + (f", and it also has files of {name._replace(revision=others[0])}" if others else ""),
    )


def _status(error: Any) -> int:
    """Returns the HTTP status of the hub's response, or 0 if there was none."""
    return int(getattr(getattr(error, "response", None), "status_code", 0))


def _is_busy(error: BaseException | None) -> bool:
    return _status(error) == 429 or _status(error) >= 500


def _reason(error: BaseException) -> str:
    """Returns the server's own message, which the hub's client does not put on the first line of its error."""
    said = getattr(error, "server_message", None)
    if status := _status(error):
        return f"{status} {said or ''}".strip()
    return first_line(error) or type(error).__name__
