"""The identity of a run. Equal fingerprints imply equal results; all run keys and cache keys derive from them."""

import shlex
from collections.abc import Mapping
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BaseModel, ConfigDict, Field

from ..datasets.few_shot import draw_validation_set
from ..datasets.manifest import Manifest
from ..datasets.pool import POOL_FLAGS
from ..utils.credentials import redact_settings
from ..utils.files import hash_json
from .label_syntax import quote_value
from .parameter_values import format_value

FORMAT_1_CODE = "format 1"
KEY_LENGTH = 24

# Applied on reading too, since runs from earlier releases may hold credentials.
Settings = Annotated[dict[str, Any], AfterValidator(redact_settings)]


class ComponentFingerprint(BaseModel):
    """The fingerprint of a model, an augmentation or the pixel pipeline."""

    model_config = ConfigDict(frozen=True)

    name: str
    settings: Settings = {}  # every parameter that has an effect, defaults too
    preset: Settings = {}
    files: dict[str, str] = {}  # by setting: a digest of the files that it references
    cls: str = ""  # empty if a `CodeVersion` covers the class
    code: dict[str, str] = {}
    libraries: dict[str, str] = {}
    # By `EntryLabel` parameter: that entry's model and augmentation. If empty, it is in no digest.
    nested: dict[str, tuple[ComponentFingerprint, ComponentFingerprint]] = Field(
        default={}, exclude_if=lambda nested: not nested
    )

    def list_nested(self) -> list[ComponentFingerprint]:
        """Return the components of the nested entries, at every depth."""
        components = (component for entry in self.nested.values() for component in entry)
        return [member for component in components for member in (component, *component.list_nested())]

    @property
    def config_digest(self) -> str:
        """A digest of everything that determines the component's output, which excludes its name."""
        return hash_json(self.model_dump(exclude={"name"}))


class TrainingRun(BaseModel):
    """The run whose saved model was tested on other images."""

    model_config = ConfigDict(frozen=True)

    run_id: str
    series: str
    data: str


class PoolFingerprint(BaseModel):
    """The images of one `--extra-train` dataset, or of `--unlabeled`."""

    model_config = ConfigDict(frozen=True)

    kind: str
    name: str
    version: str
    digest: str


class Fingerprint(BaseModel):
    model_config = ConfigDict(frozen=True)

    model: ComponentFingerprint
    augmentation: ComponentFingerprint
    pixels: ComponentFingerprint = ComponentFingerprint(name="pixels")
    params: Settings = {}  # the settings that differ from their defaults
    environment: Annotated[dict[str, str], AfterValidator(redact_settings)] = {}
    dataset: str
    dataset_version: str
    manifest_digest: str
    split: Literal["test", "val"]
    seed: int
    trained: TrainingRun | None = None
    # Training images per class. None is not serialized, so it is in no digest.
    shots: int | None = Field(default=None, exclude_if=lambda shots: shots is None)
    # `params` also names them, by kind, so that the run belongs to another entry than one without them.
    pools: tuple[PoolFingerprint, ...] = Field(default=(), exclude_if=lambda pools: not pools)

    @property
    def key(self) -> str:
        return hash_json(self.model_dump())[:KEY_LENGTH]

    @property
    def seed_group(self) -> str:
        """A key that is equal for runs that differ only in their seeds."""
        return hash_json(self.model_dump(exclude={"seed": True, "trained": {"run_id"}}))[:KEY_LENGTH]

    def get_scored_manifest(self, manifest: Manifest, split: str) -> Manifest:
        """Return the part of `manifest` that the predictions of `split` cover.

        A few-shot run predicts only its drawn validation images, unless `--split val` makes them the reported set.
        """
        is_drawn = split == "val" and self.split == "test"
        return draw_validation_set(manifest, self.shots, self.seed) if self.shots and is_drawn else manifest

    def cache_key(self, key: list[object], hardware: str, shared: ComponentFingerprint | None = None) -> str:
        """Return the digest of `key`. `shared` replaces the model's code, for results that several models share."""
        code = (shared or self.model).model_dump(include={"code", "libraries", "preset", "files", "nested"})
        return hash_json(key, code, self.pixels.config_digest, self.environment, hardware)[:KEY_LENGTH]

    @property
    def components(self) -> tuple[ComponentFingerprint, ...]:
        return self.model, self.augmentation, self.pixels, *self.model.list_nested()

    @property
    def code(self) -> str:
        return self.model.code.get(FORMAT_1_CODE) or hash_json([component.code for component in self.components])

    @property
    def libraries(self) -> dict[str, str]:
        return {name: version for component in self.components for name, version in component.libraries.items()}

    @property
    def settings(self) -> dict[str, Any]:
        return self.model.settings | self.augmentation.settings | self.params

    @property
    def entry(self) -> str:
        return format_entry_label(self.model.name, self.augmentation.name, self.params)

    @property
    def flags(self) -> str:
        return format_entry_flags(self.model.name, self.augmentation.name, self.params)

    @property
    def dataset_label(self) -> str:
        return f"{self.dataset}@{self.dataset_version}"


def format_entry_label(model: str, augment: str, params: Mapping[str, object]) -> str:
    settings = [f"{name}={quote_value(format_value(value))}" for name, value in sorted(redact_settings(params).items())]
    return " ".join([model, *settings, *([f"+{augment}"] if augment != "none" else [])])


def format_entry_flags(model: str, augment: str, params: Mapping[str, object]) -> str:
    arguments = ["--model", model, *(["--augment", augment] if augment != "none" else [])]
    for name, value in sorted(redact_settings(params).items()):
        if name in POOL_FLAGS:
            arguments += [argument for pool in str(value).split(",") for argument in (POOL_FLAGS[name], pool)]
        else:
            arguments += ["--param", f"{name}={format_value(value)}"]
    return shlex.join(arguments)
