"""The configuration of a run: one field for each flag."""

import dataclasses
import functools
import hashlib
import os
import re
from typing import Any

from jaxls import files
from jaxls.data.label_noise import NOISE_TYPES
from jaxls.data.preprocessing import PADDINGS
from jaxls.data.sources.registry import is_path, list_dataset_names
from jaxls.errors import InputError, make_unknown_name_error
from jaxls.evaluation.attacks import ATTACKS
from jaxls.models.registry import find_model_family, list_model_names
from jaxls.settings import check_settings, define_setting, parse_fractions
from jaxls.smoothing.registry import METHODS, build_method, canonicalize_spec
from jaxls.training.methods import needs_teacher
from jaxls.training.optimizers import OPTIMIZERS, SCHEDULES

# Placement settings change no result beyond rounding, so a run may resume with other values.
_define_placement_setting = functools.partial(define_setting, role="placement")
# Metric settings only evaluate the trained model, so they may be added to a complete run.
_define_metric_setting = functools.partial(define_setting, role="metric")
# Tuned with the presets' other flags. Pruning concentrates wrong labels, so `auto` applies it to no other data.
_CIFAR10_KEEP_FRACTIONS = "1,1,0.7,0.6,0.55,0.5,0.5,0.5,0.5,0.5"


@dataclasses.dataclass(frozen=True)
class Config:
    """Holds the validated flags of a run, in canonical form."""

    workdir: str | None = _define_placement_setting(
        None, "The output directory or gs:// path. Default: a directory under runs/, named after the settings."
    )
    smoothing: str = define_setting(
        "hard",
        "NAME[,option=value...] or module:factory[,option=value...]. A value A..B is a linear ramp over the run. "
        f"Names: {', '.join(METHODS)}.",
    )
    period_steps: int | None = define_setting(
        None, "The number of steps between the method's end_epoch calls. Default: one epoch.", min_value=1
    )

    class_weights: str = define_setting(
        "none", "balanced gives every class the same total weight in the loss.", choices=("none", "balanced")
    )
    teacher: str | None = define_setting(None, "The complete run whose logits --smoothing=distillation learns from.")

    dataset: str = define_setting(
        "cifar10", f"{', '.join(list_dataset_names())}, tfds:NAME, a directory, an archive, an .npz file or a table."
    )
    label_column: str | None = define_setting(None, "A table's column of labels, if that is not evident.")
    file_column: str | None = define_setting(None, "A table's column of images or image files, if that is not evident.")
    group_column: str | None = define_setting(
        None, "A table's column whose rows must share a split, or none. Default: an id column whose values repeat."
    )
    feature_columns: str | None = define_setting(None, "Train on only these comma-separated columns of a table.")
    ignore_columns: str | None = define_setting(None, "Leave out these comma-separated columns of a table.")
    categorical_columns: str | None = define_setting(None, "Read these comma-separated columns as categories.")
    missing_labels: str | None = define_setting(
        None, "The comma-separated cells that mean a missing label, or none. Default: NA, ?, null, #N/A and their like."
    )
    data_dir: str | None = _define_placement_setting(
        None, "The directory for datasets and downloads. Default: $JAXLS_DATA_DIR, else the user's cache directory."
    )
    image_size: int | None = define_setting(
        None,
        "The side of the model's input, in pixels. Default: the data's own size, up to 224.",
        min_value=2,
        max_value=1024,
    )
    resize: int | None = define_setting(
        None, "Resize images to this side, and then crop them to --image_size.", max_value=2048
    )
    crop: str = define_setting(
        "center",
        "How images are fitted to a square: center crops them, stretch changes their aspect ratio, and random_resized "
        "takes random crops of the full-size training images.",
        choices=("center", "stretch", "random_resized"),
    )
    train_examples: int | None = define_setting(None, "Train on a fixed, stratified subset of this size.", min_value=2)
    validation_fraction: float = define_setting(
        0.0, "The fraction of the training data to hold out for validation.", max_value=0.9
    )
    train_labels: str | None = define_setting(None, "A .npy or text file with a label for each training example.")
    noise: str = define_setting("symmetric", "The type of label noise.", choices=NOISE_TYPES)
    noise_rate: float = define_setting(0.0, "The fraction of the training labels to corrupt.", max_value=1)
    noise_seed: int = define_setting(0, "The random seed of the label noise.", max_value=2**32 - 1)

    flip: bool | None = define_setting(
        None, "Randomly flip training images horizontally. Default: only for --dataset=cifar10 and cifar100."
    )
    shift: float = define_setting(
        0.125, "Randomly shift training images by up to this fraction of their side.", max_value=0.5
    )
    padding: str = define_setting("reflect", "The padding mode of shifted images.", choices=PADDINGS)
    scales: str = define_setting(
        "1", "Progressive resizing: fractions of the image size, each used for an equal number of epochs."
    )
    keep_fractions: str = define_setting(
        "1",
        "Dynamic data pruning: train on these fractions of the examples, mostly the hardest, each for an equal number "
        f"of epochs. auto is {_CIFAR10_KEEP_FRACTIONS} on CIFAR-10 with its own labels, and 1 on other data.",
    )
    mixup: float = define_setting(0.0, "Mixup's alpha; 0 disables it.", max_value=100)
    cutmix: float = define_setting(0.0, "CutMix's alpha; 0 disables it.", max_value=100)

    model: str = define_setting(
        "speednet",
        f"{', '.join(list_model_names())}; a pretrained model's Hugging Face name or .safetensors file; a run; "
        "or module:function. Vectors and tables default to linear.",
    )
    width: float = define_setting(1.0, "The multiplier of the model's channel counts.", min_value=0.01, max_value=16)
    freeze_backbone: bool = define_setting(
        False, "Compute a pretrained model's features once, and train only its head."
    )
    freeze_norms: bool = define_setting(
        False, "Freeze a pretrained model's batch norm statistics, which suits small datasets."
    )
    norm_group_size: int = define_setting(
        128, "The batch norm group size, rounded to the nearest divisor of the microbatch size.", min_value=2
    )
    precision: str = define_setting(
        "auto",
        "The dtype of activations; auto selects bfloat16 where it is fast.",
        choices=("auto", "float32", "bfloat16"),
    )

    optimizer: str = define_setting("sgd", "The optimizer.", choices=OPTIMIZERS)
    learning_rate: float | None = define_setting(
        None, "The peak learning rate. Default: sgd 0.1, adamw 0.003, muon 0.12."
    )
    head_rate: float = define_setting(1.0, "The learning rate multiplier of a pretrained model's head.", max_value=1000)
    momentum: float | None = define_setting(
        None, "The momentum. Default: sgd 0.9, adamw 0.9, muon 0.6.", max_value=0.9999
    )
    nesterov: bool = define_setting(True, "Use Nesterov momentum with --optimizer=sgd.")
    weight_decay: float | None = define_setting(
        None, "The weight decay. Default: sgd 5e-4, adamw 0.05, muon 1e-6 per example.", max_value=10
    )
    schedule: str = define_setting("cosine", "The learning rate schedule.", choices=SCHEDULES)
    milestones: str = define_setting(
        "0.5,0.75", "The fractions of the run at which --schedule=steps divides the learning rate by 10."
    )
    warmup: float = define_setting(0.05, "The fraction of the run used for learning rate warmup.", max_value=1)
    ema_decay: float = define_setting(
        0.0, "Predict with a moving average of the weights, with this decay per step; 0 disables it.", max_value=0.99999
    )
    ensemble_size: int = define_setting(
        0, "Also report the accuracy of the mean probabilities of this many evenly spaced epochs.", max_value=100
    )
    epochs: int = define_setting(20, "The number of passes over the training data.", min_value=1, max_value=100_000)
    batch_size: int = define_setting(128, "The global batch size, over all devices.", min_value=2)
    accumulate: int = define_setting(
        1, "Accumulate gradients over this many microbatches, to save memory.", min_value=1
    )
    seed: int = define_setting(0, "The random seed of initialization, shuffling and augmentation.", max_value=2**32 - 1)

    tta: bool = _define_metric_setting(False, "Also report accuracy with test-time augmentation.")
    human_votes: str | None = _define_metric_setting(
        None, "Report the cross-entropy to the vote counts in this .npy file of shape (test images, classes)."
    )
    attacks: str = _define_metric_setting("", f"Report accuracy under these attacks: {', '.join(ATTACKS)}.")
    attack_epsilon: float = _define_metric_setting(
        8 / 255, "An attack's maximum perturbation of a pixel in [0, 1].", max_value=1
    )
    attack_steps: int = _define_metric_setting(20, "The number of PGD steps.", min_value=1, max_value=10_000)
    attack_step_size: float = _define_metric_setting(2 / 255, "The PGD step size.", max_value=1)
    attack_examples: int = _define_metric_setting(1000, "Attack up to this many test images.", min_value=1)

    accelerator: str = _define_placement_setting(
        "auto", "Fail unless this device type is available.", choices=("auto", "cpu", "gpu", "tpu")
    )
    parallel: str = _define_placement_setting(
        "pmap", "The data-parallel transform; multi-host runs always use shard_map.", choices=("pmap", "shard_map")
    )
    stream: bool | None = _define_placement_setting(
        None, "Stream the data to the devices. Default: for large datasets and multi-host runs."
    )
    distributed: bool = _define_placement_setting(False, "Join the other hosts of a TPU pod or a Slurm job.")
    coordinator: str | None = _define_placement_setting(
        None, "Join the other hosts through this HOST:PORT, on which process 0 listens."
    )
    process_count: int | None = _define_placement_setting(
        None, "With --coordinator: the number of processes.", min_value=1
    )
    process_index: int | None = _define_placement_setting(None, "With --coordinator: this process's index, from 0.")
    compilation_cache: str | None = _define_placement_setting(
        None, "The compilation cache's directory, a gs:// path or none. Default: in the user's cache directory."
    )
    checkpoint_seconds: float | None = _define_placement_setting(
        None, "The checkpoint interval. Default: adaptive, for an overhead under 2%."
    )
    watch_examples: int | None = _define_placement_setting(
        None, "Evaluate only this many examples after each epoch except the last.", min_value=1
    )
    tracker: str | None = _define_placement_setting(
        None, "Also log to the object that module:factory returns for the workdir."
    )
    profile_steps: int = _define_placement_setting(
        0, "Write a profiler trace of this many steps to the workdir.", max_value=1000
    )

    def __post_init__(self) -> None:
        check_settings(self)
        self._check_combinations()
        # Canonical values make the configs of equivalent runs compare equal.
        for name, value in self._compute_canonical_values().items():
            object.__setattr__(self, name, value)

    @classmethod
    def get_defaults(cls) -> dict[str, Any]:
        """Returns each flag's default, by name."""
        return {field.name: field.default for field in dataclasses.fields(cls)}

    def get_fields(self, role: str) -> dict[str, Any]:
        """Returns the flags whose `role` is "recipe", "metric" or "placement", by name."""
        return {
            field.name: getattr(self, field.name)
            for field in dataclasses.fields(self)
            if field.metadata["role"] == role
        }

    def get_metric_flags(self) -> dict[str, Any]:
        """Returns the flags of the requested extra metrics, by name."""
        flags = self.get_fields("metric")
        return {name: value for name, value in flags.items() if (self.attacks if name.startswith("attack") else value)}

    def select[Record](self, record_type: type[Record], **values: Any) -> Record:
        """Returns a `record_type` dataclass with `values`, whose other fields are the flags of the same names."""
        names = (field.name for field in dataclasses.fields(record_type) if field.name not in values)  # type: ignore[arg-type]
        return record_type(**{name: getattr(self, name) for name in names}, **values)

    def compute_digest(self) -> str:
        """Returns a hash of the recipe flags that differ from their defaults. A new name or default changes it."""
        defaults = self.get_defaults()
        changed = {name: value for name, value in self.get_fields("recipe").items() if value != defaults[name]}
        return hashlib.sha256(ascii(sorted(changed.items())).encode()).hexdigest()[:8]

    def get_workdir(self) -> str:
        """Returns `--workdir`, or else a name made from the settings."""
        names = (self.dataset, self.model, self.smoothing.partition(",")[0])
        return self.workdir or f"runs/{'-'.join(map(slugify_name, names))}-seed{self.seed}-{self.compute_digest()}"

    def _check_combinations(self) -> None:
        for name in ("workdir", "data_dir", "compilation_cache"):
            if "://" in (value := getattr(self, name) or "") and not files.is_remote(value):
                raise InputError(f"--{name}={value} must be a local directory or a gs:// path")
        if build_method(self.smoothing).remembers_examples and (self.mixup or self.cutmix):
            raise InputError(
                f"--smoothing={self.smoothing} stores per-example state, so it cannot be used with --mixup or --cutmix"
            )
        if needs_teacher(self.smoothing) and not self.teacher:
            raise InputError("--smoothing=distillation requires --teacher=RUN")
        if self.teacher and (self.mixup or self.cutmix):
            raise InputError(
                "--teacher gives logits of unmixed examples, so it cannot be used with --mixup or --cutmix"
            )
        if self.ensemble_size > self.epochs:
            raise InputError(f"--ensemble_size={self.ensemble_size} must be at most --epochs={self.epochs}")
        if self.tracker and ":" not in self.tracker:
            raise InputError(f"--tracker must be module:factory, not {self.tracker!r}")
        family, defaults = find_model_family(self.model), self.get_defaults()
        for name in ("freeze_backbone", "freeze_norms", "head_rate"):
            if getattr(self, name) != defaults[name] and not family.is_pretrained:
                raise InputError(f"--{name} requires a pretrained --model, not {self.model}")
        if self.resize is not None and not 0 < (self.image_size or 0) <= self.resize:
            raise InputError(f"--resize={self.resize} requires an --image_size of at most {self.resize}")
        if self.noise != defaults["noise"] and not self.noise_rate:
            raise InputError(f"--noise={self.noise} requires a nonzero --noise_rate")
        if parse_fractions("scales", self.scales)[-1] != 1:
            raise InputError(f"--scales={self.scales} must end with 1, the scale used for evaluation")
        for attack in filter(None, map(str.strip, self.attacks.split(","))):
            if attack not in ATTACKS:
                raise make_unknown_name_error("attack", attack, ATTACKS)
        if 0 < [self.coordinator, self.process_count, self.process_index].count(None) < 3:
            raise InputError("--coordinator, --process_count and --process_index must be set together")
        if (self.process_index or 0) >= (self.process_count or 1):
            raise InputError(f"--process_index={self.process_index} must be below --process_count={self.process_count}")

    def _compute_canonical_values(self) -> dict[str, Any]:
        defaults = OPTIMIZERS[self.optimizer].defaults
        values: dict[str, Any] = {name: value for name, value in defaults.items() if getattr(self, name) is None}
        values["smoothing"] = canonicalize_spec(self.smoothing)
        values["attacks"] = ",".join(name for name in ATTACKS if name in self.attacks)
        fraction_lists = {"scales": self.scales, "milestones": self.milestones, "keep_fractions": self.keep_fractions}
        if self.keep_fractions == "auto":
            is_clean_cifar10 = self.dataset == "cifar10" and not (self.noise_rate or self.train_labels)
            fraction_lists["keep_fractions"] = _CIFAR10_KEEP_FRACTIONS if is_clean_cifar10 else "1"
        for name, text in fraction_lists.items():
            values[name] = ",".join(f"{number:g}" for number in parse_fractions(name, text))
        family = find_model_family(self.model)
        if not family.is_resizable or self.freeze_backbone:  # these may support only one input size
            values["scales"] = "1"
        are_paths = {"dataset": is_path(self.dataset), "model": family.is_path(self.model)}
        for name in ("dataset", "model", "data_dir", "train_labels", "human_votes", "teacher"):
            value = getattr(self, name)
            # An identifier that is not an existing path stays unchanged, so that the error can suggest a dataset name.
            is_typo = name == "dataset" and value.isidentifier() and not os.path.exists(value)
            if value and are_paths.get(name, True) and not is_typo and "://" not in value:
                values[name] = os.path.abspath(os.path.expanduser(value))
        return values


def slugify_name(text: str) -> str:
    """Returns the base name of `text`, sanitized and truncated for use in a directory name."""
    return re.sub(r"\W+", "_", os.path.basename(text))[:40]
