"""Creates the spec of a timm or transformers checkpoint from its Hugging Face id, without importing either library."""

import re
from importlib.util import find_spec
from itertools import islice
from pathlib import Path

from wastebench import BackboneSpec, Checkpoint, WastebenchError

from .. import versions
from . import import_lazily
from .checkpoints import read_config

HUB_ID_PATTERN = re.compile(r"(?P<repository>[\w.-]+/[\w.-]+)(@(?P<revision>[\w.-]+))?", re.ASCII)
REQUIRED_PACKAGES = ("torch", "torchvision", "timm", "transformers", "onnxscript")
WEIGHTS_FILE, INDEX_FILE = "model.safetensors", "model.safetensors.index.json"
PROCESSOR_FILES = ("preprocessor_config.json", "processor_config.json")


def find_hub_backbone(name: str) -> BackboneSpec | None:
    if not (match := HUB_ID_PATTERN.fullmatch(name)):
        return None
    if not all(map(find_spec, REQUIRED_PACKAGES)):
        raise WastebenchError(f"{name} needs torch, timm and transformers. In your clone: pip install '.[torch]'")
    repository = match["repository"]
    file = _download_file(repository, "config.json", match["revision"])
    if not file:
        raise WastebenchError(f"{repository} has no config.json, so it is neither a timm nor a transformers model.")
    revision, config = file.parent.name, read_config(file)
    is_timm = "architecture" in config and "pretrained_cfg" in config
    available_processors = (
        file_name for file_name in PROCESSOR_FILES if _download_file(repository, file_name, revision)
    )
    processors = [] if is_timm else list(islice(available_processors, 1))
    if not (is_timm or processors):
        raise WastebenchError(f"{repository} is not an image model: it has no {PROCESSOR_FILES[0]}.")
    library = "timm" if is_timm else "transformers"

    files = ("config.json", *processors, *_list_weight_files(repository, revision))
    checkpoint = Checkpoint(repository, revision, files)
    return BackboneSpec(
        name=str(checkpoint),
        description=f"{repository}, loaded with {library}",
        checkpoint=checkpoint,
        pooling="own",
        torch=import_lazily(f"torch.{library}_models", "ImageEncoder"),
        completion=import_lazily(f"torch.{library}_models", "resolve_preprocessing"),
        pretraining=f"see huggingface.co/{repository}",
        code=versions.TIMM if is_timm else versions.TRANSFORMERS,
    )


def _list_weight_files(repository: str, revision: str) -> list[str]:
    if _download_file(repository, WEIGHTS_FILE, revision):
        return [WEIGHTS_FILE]
    if index := _download_file(repository, INDEX_FILE, revision):
        shards = sorted(set(read_config(index).get("weight_map", {}).values()))
        if shards and all(re.fullmatch(r"[\w.-]+\.safetensors", str(shard)) for shard in shards):
            return [INDEX_FILE, *shards]
    raise WastebenchError(
        f"{repository} has no {WEIGHTS_FILE}. Other formats are not supported: loading them can execute code."
    )


def _download_file(repository: str, name: str, revision: str | None) -> Path | None:
    """Returns the downloaded file `name`, or None if `repository` has no such file. Offline, it uses the cache."""
    from huggingface_hub import errors, hf_hub_download, try_to_load_from_cache
    from huggingface_hub.utils import httpx

    try:
        cached = try_to_load_from_cache(repository, name, revision=revision) if revision else None
        if cached is not None and not isinstance(cached, str):  # cached as nonexistent
            return None
        return Path(hf_hub_download(repository, name, revision=revision))
    except errors.RemoteEntryNotFoundError:
        return None
    except errors.RevisionNotFoundError:
        raise WastebenchError(f"https://huggingface.co/{repository} has no revision {revision!r}.") from None
    except (OSError, ValueError, httpx.HTTPError, errors.LocalEntryNotFoundError) as error:
        raise WastebenchError(
            f"Can't download {name} of https://huggingface.co/{repository} at {revision or 'main'} "
            f"({type(error).__name__}). Check the id and your connection or proxy; a gated model needs `hf auth login`."
        ) from error
