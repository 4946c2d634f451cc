"""Downloading a detector's configuration and weights from the Hugging Face Hub. No repository code is fetched."""

from multiprocessing.pool import ThreadPool
from pathlib import Path

from huggingface_hub import errors, get_hf_file_metadata, hf_hub_download, hf_hub_url, try_to_load_from_cache

from detection.inference.checkpoint_paths import HUB_PREFIX
from detection.utils.errors import UserError
from detection.utils.log import log

MODEL_CONFIG_FILE = "config.json"
CONFIG_FILES = (MODEL_CONFIG_FILE, "preprocessor_config.json")
SAFETENSORS_FILE = "model.safetensors"
PYTORCH_FILE = "pytorch_model.bin"
CONNECT_TIMEOUT_SECONDS = 5


def fetch_model_directory(checkpoint: Path) -> Path:
    """Return the local directory of `checkpoint`: a directory itself, or hf:OWNER/NAME, downloaded unless cached."""
    if checkpoint.is_dir():
        return checkpoint
    repository = checkpoint.as_posix().removeprefix(HUB_PREFIX)
    try:
        return _find_cached_model(repository) or _download_model(repository)
    except (errors.HFValidationError, errors.RepositoryNotFoundError, errors.RemoteEntryNotFoundError) as error:
        raise UserError(
            f"The Hugging Face Hub has no accessible detector {repository!r} in the transformers format. Check the "
            "name, which is written hf:OWNER/NAME. For a private or gated model, first run: hf auth login"
        ) from error
    except Exception as error:  # huggingface_hub and its HTTP library have no common exception class
        cause = f"{type(error).__name__}: {error}".splitlines()[0][:200].rstrip(": ")
        raise UserError(
            f"Could not download {repository} from the Hugging Face Hub ({cause}). Check the network, or run "
            f"'hf download {repository} --local-dir DIR' on another machine and pass that directory instead."
        ) from error


def _find_cached_model(repository: str) -> Path | None:
    """Return the cache directory if it has both configuration files and weights. This uses no network."""
    cached_paths = {}
    for name in (*CONFIG_FILES, SAFETENSORS_FILE, PYTORCH_FILE):
        path = try_to_load_from_cache(repository, name)
        if isinstance(path, str):
            cached_paths[name] = Path(path)
    has_weights = SAFETENSORS_FILE in cached_paths or PYTORCH_FILE in cached_paths
    if has_weights and all(name in cached_paths for name in CONFIG_FILES):
        return cached_paths[MODEL_CONFIG_FILE].parent
    return None


def _download_model(repository: str) -> Path:
    # Check the connection with a timeout first: offline, the client would try each of the Hub's addresses for minutes.
    with ThreadPool(1) as pool:
        request = pool.apply_async(get_hf_file_metadata, [hf_hub_url(repository, MODEL_CONFIG_FILE)])
        request.get(CONNECT_TIMEOUT_SECONDS)
    log.info(f"Downloading {repository} from the Hugging Face Hub")
    for name in CONFIG_FILES:
        hf_hub_download(repository, name)
    try:
        return Path(hf_hub_download(repository, SAFETENSORS_FILE)).parent
    except errors.RemoteEntryNotFoundError:
        return Path(hf_hub_download(repository, PYTORCH_FILE)).parent
