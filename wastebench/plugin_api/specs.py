"""The specs that a plugin registers. See docs/plugins.md for examples."""

import re
import sys
import tomllib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any, Self

from ..images.resizing import SQUASH, Resizing

# (weights directory, image size) -> a network from normalised pixels to feature maps or tokens.
NetworkBuilder = Callable[[Any, int], Any]
POOLINGS = ("mean", "first", "first+mean", "own")


def _get_calling_package() -> frozenset[str]:
    """Return the top-level package of the code that is constructing a `CodeVersion`."""
    return frozenset([sys._getframe(2).f_globals.get("__name__", "").partition(".")[0]])


@dataclass(frozen=True)
class CodeVersion:
    """Version numbers that replace source digests in a fingerprint. Bump one whenever its code's outputs change.

    It covers only the package that constructs it, so a subclass in another package is fingerprinted by its source.
    """

    numbers: Mapping[str, int]  # by component name
    libraries: Sequence[str] = ()  # distributions whose versions are fingerprinted
    files: Sequence[Path] = ()  # files whose content is fingerprinted
    packages: frozenset[str] = field(default_factory=_get_calling_package, kw_only=True, repr=False, compare=False)

    def __or__(self, other: CodeVersion) -> CodeVersion:
        # An operand that only adds libraries or files has no number to bump, so it covers no source.
        versioned = [operand for operand in (self, other) if operand.numbers] or [self, other]
        return CodeVersion(
            {**self.numbers, **other.numbers},
            (*self.libraries, *other.libraries),
            (*self.files, *other.files),
            packages=frozenset(package for operand in versioned for package in operand.packages),
        )

    def covers(self, code: object) -> bool:
        """Whether `code`, a class, function or instance, is defined in a package that declares this version."""
        if isinstance(code, partial):
            arguments = (code.func, *code.args, *code.keywords.values())
            return all(self.covers(argument) for argument in arguments if callable(argument))
        return (getattr(code, "__module__", None) or "").partition(".")[0] in self.packages


@dataclass(frozen=True)
class Spec:
    """A class registered under a name. `preset` fixes keywords, so one class can have several names."""

    name: str
    cls: type[Any]
    description: str = ""
    preset: Mapping[str, Any] = field(default_factory=dict)
    code: CodeVersion | None = field(default=None, kw_only=True)  # if None, the class's source is fingerprinted


@dataclass(frozen=True)
class ModelSpec(Spec):
    family: str = ""  # the leaderboard shows a family's best entry and collapses the rest
    pretraining: str = ""  # the pretraining data, or "none"
    code_url: str = ""
    environment: Mapping[str, str] = field(default_factory=dict)  # variables for its process, unless the user set them
    reads_descriptions: bool = field(default=False, kw_only=True)  # whether it uses `run.class_descriptions`
    reads_unlabeled: bool = field(default=False, kw_only=True)  # whether it uses `run.unlabeled`
    needs_training: bool = field(default=True, kw_only=True)  # if not, `train` and `val` may be empty
    audits_labels: bool = field(default=False, kw_only=True)  # whether `audit --labels` uses its features by default
    params: Mapping[str, Any] = field(default_factory=dict, kw_only=True)  # applied unless `--param` overrides them


@dataclass(frozen=True)
class AugmentationSpec(Spec):
    pass


@dataclass(frozen=True)
class Source:
    """A zip or tar archive or, if `url` contains `{id}`, one file per image."""

    url: str
    megabytes: int
    prefix: str = ""  # it supplies the images whose ids start with this

    @property
    def is_by_file(self) -> bool:
        return "{id}" in self.url


@dataclass(frozen=True)
class DatasetSpec:
    name: str
    manifest: Path
    sources: Sequence[Source] = ()  # tried in order
    version: int = 1
    description: str = ""
    terms: str = ""
    default: bool = False  # whether `evaluate` runs it when no dataset is named
    descriptions: Path | None = field(default=None, kw_only=True)  # a CSV file of class descriptions

    @classmethod
    def from_folder(cls, folder: Path) -> Self:
        """Read a directory with `manifest.csv`, `sources.toml` and optionally `descriptions.csv`."""
        settings = tomllib.loads((folder / "sources.toml").read_text(encoding="utf-8"))
        sources = tuple(Source(**source) for source in settings.pop("sources", ()))
        if (descriptions := folder / "descriptions.csv").is_file():
            settings["descriptions"] = descriptions
        return cls(folder.name, folder / "manifest.csv", sources, **settings)

    @property
    def reference(self) -> str:
        """The name that commands accept, with `@VERSION` for an earlier version."""
        return f"{self.name}@{self.version}" if self.manifest.name == f"manifest-v{self.version}.csv" else self.name

    def releases(self) -> list[Self]:
        """Return this version, then each earlier one with a `manifest-vN.csv` in the manifest's directory."""
        files = {
            version: self.manifest.with_name(f"manifest-v{version}.csv") for version in range(self.version - 1, 0, -1)
        }
        return [
            self,
            *(replace(self, version=version, manifest=file) for version, file in files.items() if file.exists()),
        ]


@dataclass(frozen=True)
class SuiteSpec:
    name: str
    file: Path


@dataclass(frozen=True)
class Checkpoint:
    """Files of a Hugging Face repository, at one commit."""

    repository: str
    revision: str
    files: Sequence[str] = ("config.json", "model.safetensors")
    on_hub: bool = True  # if False, the network's library downloads them

    def __post_init__(self) -> None:
        if self.on_hub and not re.fullmatch(r"[0-9a-f]{40}", self.revision):
            raise ValueError(f"A checkpoint's revision must be a 40-digit commit hash, not {self.revision!r}")

    def __str__(self) -> str:
        return f"{self.repository}@{self.revision}"


@dataclass(frozen=True)
class Normalisation:
    """Channel statistics of pixels in [0, 1], in the network's channel order. The default is ImageNet's."""

    mean: Sequence[float] = (0.485, 0.456, 0.406)
    std: Sequence[float] = (0.229, 0.224, 0.225)
    blue_first: bool = False


@dataclass(frozen=True)
class LearningRates:
    frozen: float = 5e-4  # of a neural head on fixed features
    finetune: float = 5e-5


@dataclass(frozen=True, kw_only=True)
class BackboneSpec:
    name: str
    description: str = ""
    checkpoint: Checkpoint | None = None
    size: int = 224
    resizing: Resizing = SQUASH
    normalisation: Normalisation = field(default_factory=Normalisation)
    pooling: str = "mean"  # of all tokens; the "first"; "first+mean" of the rest; or the network's "own" pooling
    learning_rates: LearningRates = field(default_factory=LearningRates)
    # One or more implementations. A CPU uses the first that is set, and a GPU uses Keras or torch.
    onnx: NetworkBuilder | None = None
    keras: NetworkBuilder | None = None
    torch: NetworkBuilder | None = None
    blocks: str = ""  # matches the names of one block's Keras layers, for `freeze_blocks`
    # (weights directory, prompts) -> text embeddings, whose product with L2-normalized features gives logits.
    text: Callable[[Any, Sequence[str]], Any] | None = None
    # Fills in the fields that only the checkpoint's library can read. Called when the network is first converted.
    completion: Callable[[BackboneSpec, Path], BackboneSpec] | None = None
    pretraining: str = ""
    code_url: str = ""
    code: CodeVersion | None = None  # if None, the source of its functions is fingerprinted

    def __post_init__(self) -> None:
        if self.pooling not in POOLINGS:
            raise ValueError(f"The pooling of {self.name} is one of {', '.join(POOLINGS)}, not {self.pooling!r}")
        if not (self.onnx or self.keras or self.torch):
            raise ValueError(f"The backbone {self.name} needs its network, as onnx=, keras= or torch=")


@dataclass(frozen=True, kw_only=True)
class HeadSpec(Spec):
    """`cls` is a scikit-learn classifier, its class, or a function that builds one.

    With `over`, `cls` is a model class instead, and `over(name, backbones)` returns the model `name` or raises
    `WastebenchError` for incompatible backbones.
    """

    cls: Any = field(kw_only=False)
    over: Callable[[str, Sequence[BackboneSpec]], ModelSpec] | None = None
    code_url: str = ""  # without `over`, which sets its model's
    environment: Mapping[str, str] = field(default_factory=dict)
