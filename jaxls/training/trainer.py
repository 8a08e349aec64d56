"""Builds the parts of a run from a config, and takes a workdir to completion. Bad input is refused before compiling."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from flax import nnx

from jaxls.config import Config
from jaxls.data.batch_plan import BatchConfig, make_batch_plan
from jaxls.data.dataset import Dataset, InputKind
from jaxls.data.loader import DataLoader
from jaxls.data.prepare import DataConfig, prepare_dataset, read_votes
from jaxls.data.preprocessing import ImagePreprocessor
from jaxls.data.sampler import BatchSampler
from jaxls.data.sources.registry import list_dataset_names
from jaxls.errors import InputError
from jaxls.evaluation.extra_metrics import merge_metric_flags
from jaxls.inference.stored_model import find_run
from jaxls.models.layers import get_eval_graph
from jaxls.models.registry import create_model_spec, find_model_family
from jaxls.models.spec import ModelFamily, ModelRequest
from jaxls.runtime.compute_policy import ComputePolicy, select_compute_policy
from jaxls.runtime.console import log_info
from jaxls.runtime.data_parallel import DataParallel
from jaxls.runtime.distributed import find_devices, is_primary_host, sync_hosts
from jaxls.storage.fingerprints import Fingerprints, check_inputs
from jaxls.storage.pending_work import PendingWork, find_pending_work
from jaxls.storage.schema import Origin, RunDescription
from jaxls.storage.workdir import Workdir, lock_directory
from jaxls.tracking.progress import Progress
from jaxls.training.callbacks import Callback, EnsembleSnapshots, HeldOutEvaluation, SoftLabelSnapshots, TrainingSummary
from jaxls.training.compiled_steps import CompiledSteps
from jaxls.training.context import open_run
from jaxls.training.frozen_backbone import extract_features, merge_head
from jaxls.training.loop import TrainingLoop
from jaxls.training.methods import check_method, compute_method_fingerprints, count_classes, needs_teacher
from jaxls.training.network import Network, create_image_network, create_vector_network
from jaxls.training.optimizers import OptimizerConfig
from jaxls.training.outputs import TrainedModel, write_model_outputs, write_state_outputs
from jaxls.training.step import Supervision
from jaxls.training.step_cache import StepCache
from jaxls.training.step_factory import Hyperparameters, StepFactory
from jaxls.training.supervision import compute_class_weights, compute_teacher_logits
from jaxls.user_code import find_function


def train(config: Config, arrays: Mapping[str, Any] | None = None) -> Workdir:
    """Runs, or resumes, the run that `config` describes, and returns its workdir. `arrays` replace its dataset."""
    if config.teacher and not needs_teacher(config.smoothing):
        raise InputError(f"--teacher requires --smoothing=distillation, not {config.smoothing}")
    workdir = open_workdir(config)
    origin = workdir.read_origin()
    if find_pending_work(workdir, config.get_metric_flags()).is_complete:
        is_fixed = config.dataset in list_dataset_names() and not config.train_labels
        dataset = None if is_fixed else _prepare_dataset(config, origin, arrays)
        fingerprints = _compute_shared_fingerprints(config, dataset, origin) | compute_method_fingerprints(
            config.smoothing
        )
        check_inputs(workdir, fingerprints, dataset)
        log_info(f"The run in {workdir.path} is already complete." + (f"\n{dataset.describe()}" if dataset else ""))
        return workdir
    trainer = Trainer.from_config(config, origin, arrays)
    trainer.check_run(config)
    log_info(
        f"Workdir: {workdir.path}" + ("" if config.workdir else " (named after the settings; --workdir sets another)")
    )
    log_info(trainer.dataset.describe())
    log_info(f"Training {config.model} with {config.smoothing} on {trainer.describe()}")
    with trainer.create_progress(trainer.plan.total_steps, show_epochs=True) as progress:
        trainer.run(config, progress)
    return workdir


def open_workdir(config: Config) -> Workdir:
    """Returns the workdir of `config`, unless it holds another run."""
    workdir = Workdir(config.get_workdir())
    workdir.check_settings(config.get_fields("recipe"), Config.get_defaults())
    return workdir


class Trainer:
    """Runs configs that differ from the first in seed, method, learning rate and workdir. They share data and programs.

    Args:
        config: The first config.
        dataset: Its data.
        devices: The devices of all hosts.
        policy: Replaces the backend and dtype that suit the devices.
        stored_batch_size: The batch size that a stored run has used so far.
        test_estimate: If the training split contains the test split, the (N, K) test logits of models that were
            trained without it. They stand in for the run's own.
        specs: The methods that will run, if there are several. They compile the network once.
    """

    def __init__(
        self,
        config: Config,
        dataset: Dataset,
        devices: Sequence[Any],
        policy: ComputePolicy | None = None,
        stored_batch_size: int | None = None,
        test_estimate: np.ndarray | None = None,
        specs: Sequence[str] = (),
    ) -> None:
        self._config, self.dataset, self._test_estimate, self._specs = config, dataset, test_estimate, specs
        family, input_spec = find_model_family(config.model), dataset.train.input_spec
        _check_input_kind(config, family, input_spec.kind)
        policy = policy or select_compute_policy(
            config.precision,
            on_cpu=devices[0].platform == "cpu",
            uses_backend=family.uses_backend,
        )
        if input_spec.kind == "vector":  # without convolutions, loops are fast on every device
            policy = policy._replace(use_loops=True)
        self.parallel = DataParallel(devices, config.parallel, policy.backend.get_compiler_options())
        sides = (config.image_size,) * 2 if config.image_size else input_spec.shape[:2]
        self.plan = make_batch_plan(
            config.select(BatchConfig),
            dataset.train.size,
            min(sides),
            len(devices),
            small_microbatches=not policy.backend.is_batch_major and not config.freeze_backbone,
            stored_batch_size=stored_batch_size,
        )
        self.origin = Origin(dataset.legacy, self.plan.batch_size, dataset.rules)
        self._spec = create_model_spec(ModelRequest(config.model, config.width, legacy=dataset.legacy))
        options = {"norm_group_size": self.plan.norm_group_size, "seed": config.seed}
        if input_spec.kind == "vector":
            self._input_shape = list(input_spec.shape)
            self.network: Network = create_vector_network(self._spec, dataset, self.parallel, policy, **options)
        else:
            flip = dataset.flip_by_default if config.flip is None else config.flip
            preprocessor = ImagePreprocessor((sides[0], sides[1]), flip, config.shift, config.padding)
            self.network = create_image_network(self._spec, dataset, preprocessor, self.parallel, policy, **options)
            self._input_shape = [*sides, len(self.network.normalization.mean)]
        self._shared_fingerprints = _compute_shared_fingerprints(config, dataset, self.origin)
        self.compute_fingerprints = functools.cache(self._check_method)
        if config.human_votes:
            read_votes(config.human_votes, dataset)
        if config.tracker:
            find_function(config.tracker)

    @classmethod
    def from_config(cls, config: Config, origin: Origin, arrays: Mapping[str, Any] | None = None) -> Trainer:
        devices = find_devices(config.accelerator)
        return cls(config, _prepare_dataset(config, origin, arrays), devices, stored_batch_size=origin.batch_size)

    def describe_hardware(self) -> str:
        devices = self.parallel.devices
        return f"{len(devices)} x {devices[0].device_kind} in {np.dtype(self.network.policy.dtype).name}"

    def describe(self) -> str:
        plan, config = self.plan, self._config
        adjustment = "" if plan.batch_size == config.batch_size else f" (--batch_size={config.batch_size} does not fit)"
        steps = f"{plan.total_steps:,} steps of {plan.batch_size:,}{adjustment}"
        return f"{config.dataset}: {steps} on {self.describe_hardware()}"

    def create_progress(self, total_steps: int, *, show_epochs: bool = False) -> Progress:
        return Progress(total_steps, self.dataset.train.input_spec.plural_noun, show_epochs=show_epochs)

    def check_run(self, config: Config) -> None:
        """Refuses a faulty method, or a workdir of other settings or inputs. It compiles no step and writes nothing."""
        fingerprints = self.compute_fingerprints(config.smoothing)
        workdir = open_workdir(config)
        if workdir.description.exists():
            if workdir.read_origin() not in (self.origin, self.origin._replace(batch_size=None)):
                raise InputError(f"{workdir.path} began with other defaults or devices; choose another --workdir")
            check_inputs(workdir, fingerprints, self.dataset)

    def run(self, config: Config, progress: Progress) -> None:
        """Does whatever the workdir of `config` lacks."""
        self.check_run(config)
        workdir, metric_flags = Workdir(config.get_workdir()), config.get_metric_flags()
        work = find_pending_work(workdir, metric_flags)
        for path in work.damaged_paths:
            log_info(f"{path} is damaged; rebuilding it")
        sync_hosts()  # every host has checked the directory before the primary one writes in it
        with lock_directory(workdir.path):
            if is_primary_host():
                self.check_run(config)  # another run may have come and gone meanwhile
            other_flags = merge_metric_flags(work.result["measures"] if work.result else {}, metric_flags)
            other_flags |= {"data_dir": config.data_dir, "watch_examples": config.watch_examples}
            workdir.write_description(self._describe_run(config), other_flags)
            if work.needs_state:
                self._train(config, workdir, work, progress)
            else:
                progress.skip_steps(self.plan.total_steps)
                self._write_outputs(config, workdir, work, trained=None)
        sync_hosts()

    @functools.cached_property
    def loader(self) -> DataLoader:
        return DataLoader(self.trained_network.dataset.train, self.sampler, self.parallel, self._config.stream)

    @functools.cached_property
    def trained_network(self) -> Network:
        """The stage before training."""
        if self._config.freeze_backbone:
            variables = self.network.create_variables(self._config.seed)
            return extract_features(self.network, variables, data_dir=self._config.data_dir)
        return self.network

    @functools.cached_property
    def sampler(self) -> BatchSampler:
        config, preprocessor = self._config, self.trained_network.preprocessor
        return BatchSampler(self.plan, len(self.dataset.class_names), preprocessor, config.mixup, config.cutmix)

    @functools.cached_property
    def _step_cache(self) -> StepCache:
        cache = StepCache(self._create_steps)
        cache.share_programs(self._specs)
        return cache

    @functools.cached_property
    def _teacher_logits(self) -> np.ndarray | None:
        return compute_teacher_logits(self._config.teacher, self.dataset) if self._config.teacher else None

    def _check_method(self, spec: str) -> Fingerprints:
        check_method(spec, self.dataset, self.plan, has_teacher=self._get_supervision(spec).teacher_logits is not None)
        return self._shared_fingerprints | compute_method_fingerprints(spec)

    def _get_supervision(self, spec: str) -> Supervision:
        class_weights = compute_class_weights(self._config.class_weights, count_classes(self.dataset))
        return Supervision(class_weights, teacher_logits=self._teacher_logits if needs_teacher(spec) else None)

    def get_steps(self, spec: str, learning_rate: float | None = None) -> CompiledSteps:
        """Returns the steps of the method `spec`, which share their programs with all its strengths and rates."""
        return self._step_cache.get_steps(spec, self._config.learning_rate if learning_rate is None else learning_rate)

    def _create_steps(self, spec: str, hyperparameters: Hyperparameters) -> CompiledSteps:
        config, network = self._config, self.trained_network
        optimizer_config = config.select(
            OptimizerConfig,
            total_steps=self.plan.total_steps,
            batch_size=self.plan.batch_size,
            batched=not self.parallel.on_cpu,
        )
        graph = get_eval_graph(network.template) if config.freeze_norms else nnx.graphdef(network.template)
        params = nnx.state(network.template, nnx.Param)
        factory = StepFactory(spec, graph, params, optimizer_config, config.ema_decay, network.policy.use_loops)
        return CompiledSteps(network, self.sampler, factory, hyperparameters, self._get_supervision(spec))

    def _train(self, config: Config, workdir: Workdir, work: PendingWork, progress: Progress) -> None:
        steps, earlier_compile_seconds = (
            self.get_steps(config.smoothing, config.learning_rate),
            self.parallel.compile_seconds,
        )
        with open_run(workdir, steps, config.seed, config.checkpoint_seconds, config.tracker) as (context, state):
            context.tracker.log_config(config.get_fields("recipe"))
            evaluation = HeldOutEvaluation(steps, progress, config.watch_examples)
            callbacks: tuple[Callback, ...] = (
                evaluation if self._test_estimate is None else TrainingSummary(steps, progress),
                SoftLabelSnapshots(steps, context.tracker),
                EnsembleSnapshots(steps, workdir, config.ensemble_size),
            )
            state = TrainingLoop(steps, context, state, callbacks, progress, config.profile_steps).run(self.loader)
            compile_seconds = self.parallel.compile_seconds - earlier_compile_seconds
            write_state_outputs(workdir, steps, state)
            merged = state.eval_variables
            if config.freeze_backbone:  # the stage after training
                merged = self.parallel.replicate(merge_head(self.network.create_variables(self._config.seed), merged))
            trained = TrainedModel(
                steps.network,
                state.eval_variables,
                merged,
                evaluation.final_logits,
                context.progress.history,
                compile_seconds,
            )
            context.tracker.log_summary(
                self._write_outputs(config, workdir, work, trained if work.needs_model else None)
            )

    def _write_outputs(
        self, config: Config, workdir: Workdir, work: PendingWork, trained: TrainedModel | None
    ) -> dict[str, Any]:
        flags, store_probe = config.get_metric_flags(), self._spec.family.is_user_code
        return write_model_outputs(
            workdir,
            work,
            self.network,
            trained,
            self.plan,
            flags,
            store_probe=store_probe,
            test_estimate=self._test_estimate,
        )

    def _describe_run(self, config: Config) -> RunDescription:
        return RunDescription(
            settings=config.get_fields("recipe"),
            legacy=self.origin.legacy,
            batch_size=self.origin.batch_size,
            rules=self.origin.rules,
            class_names=list(self.dataset.class_names),
            stored_shape=list(self.dataset.train.input_spec.shape),
            input_shape=self._input_shape,
            pixel_range=None if self.origin.legacy else list(self.dataset.pixel_range),
            architecture=self._spec.architecture,
            fingerprints=self.compute_fingerprints(config.smoothing),
            table_encoding=self.dataset.table_encoding,
        )


def _prepare_dataset(config: Config, origin: Origin, arrays: Mapping[str, Any] | None) -> Dataset:
    return prepare_dataset(config.select(DataConfig), legacy=origin.legacy, arrays=arrays, rules=origin.rules)


def _compute_shared_fingerprints(config: Config, dataset: Dataset | None, origin: Origin) -> Fingerprints:
    model_fingerprints = find_model_family(config.model).compute_fingerprints(
        ModelRequest(config.model, legacy=origin.legacy)
    )
    if config.teacher:
        model_fingerprints |= {"the teacher": find_run(config.teacher).read_stored_result()["params_sha256"]}
    return (dataset.compute_fingerprints() if dataset else {}) | model_fingerprints


def _check_input_kind(config: Config, family: ModelFamily, kind: InputKind) -> None:
    if kind not in family.input_kinds:
        advice = "; use --model=linear or --model=mlp" if kind == "vector" else ""
        raise InputError(
            f"--model={config.model} does not take {kind}s, which --dataset={config.dataset} holds{advice}"
        )
    for name in ("image_size", "flip", "cutmix", "attacks") if kind == "vector" else ():
        if getattr(config, name):
            raise InputError(f"--{name} requires images, but --dataset={config.dataset} holds vectors")
