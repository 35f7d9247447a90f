"""Fit one candidate's network to a data set, and save its weights."""

from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from pipeline.artifacts.dataset import Dataset
from pipeline.artifacts.training_record import BACKBONE_WEIGHTS_FILE, HEAD_WEIGHTS_FILE
from pipeline.evaluation.logistic import CrossValidation, LogisticRegression
from pipeline.evaluation.tasks import get_task
from pipeline.features.extractor import load_frozen_extractor
from pipeline.models.backbones import fetch_backbone
from pipeline.models.framework import keras, retain_freed_memory
from pipeline.models.network import (
    BACKBONE_LAYER,
    STANDARDIZE_LAYER,
    build_backbone,
    build_head,
    save_weights,
    set_linear_weights,
)
from pipeline.models.prototypes import compute_prototypes
from pipeline.params.candidate import Candidate
from pipeline.training.checkpoints import (
    DEFAULT_CHECKPOINT_SCHEDULE,
    Checkpoint,
    CheckpointSchedule,
    TrainingState,
    compute_checkpoint_id,
)
from pipeline.training.data_loaders import DataLoader, create_image_loader
from pipeline.training.devices import use_training_devices
from pipeline.training.loop import DivergedError, EpochCallback, Trainer, TrialPrunedError
from serving.common.project import Project

_STANDARDIZATION_SAMPLE_SIZE = 2000


@dataclass
class FittedModel:
    head: keras.Model
    backbone: keras.Model | None = None  # None if features are cached: it has no trained weights
    body_id: str | None = None
    state: TrainingState = field(default_factory=TrainingState)
    cross_validation: CrossValidation | None = None  # for a logistic head

    @property
    def body(self) -> keras.Model | None:
        return self.backbone

    def save(self, directory: Path) -> None:
        directory.mkdir(parents=True, exist_ok=True)
        save_weights(self.head, directory / HEAD_WEIGHTS_FILE)
        if self.backbone:
            save_weights(self.backbone, directory / BACKBONE_WEIGHTS_FILE)
        if self.cross_validation:
            self.cross_validation.write(directory)

    def format_layer_table(self) -> str:
        lines: list[str] = []
        for model in filter(None, (self.backbone, self.head)):
            model.summary(line_length=90, print_fn=lambda text, **_: lines.append(text))
        return "\n".join(lines)


@dataclass(frozen=True)
class CachedFeatures:
    """A frozen backbone's embeddings of the training and validation images."""

    body_id: str
    embeddings: np.ndarray  # in the order of `Dataset.get_non_test_examples`
    train_count: int
    block_widths: list[int]  # one per concatenated backbone

    @property
    def train(self) -> np.ndarray:
        return self.embeddings[: self.train_count]

    @property
    def validation(self) -> np.ndarray:
        return self.embeddings[self.train_count :]


def fit_candidate(
    candidate: Candidate,
    dataset: Dataset,
    on_epoch: EpochCallback,
    checkpoint_schedule: CheckpointSchedule = DEFAULT_CHECKPOINT_SCHEDULE,
) -> FittedModel:
    if candidate.caches_features:
        features = load_frozen_features(candidate, dataset)
        return fit_head(candidate, dataset, features, on_epoch, checkpoint_schedule)
    return _fit_end_to_end(candidate, dataset, on_epoch, checkpoint_schedule)


def load_frozen_features(candidate: Candidate, dataset: Dataset) -> CachedFeatures:
    extractor = load_frozen_extractor(candidate, dataset)
    embeddings = extractor.embed(dataset.shards, dataset.get_non_test_examples().tensors)
    extractor.log_usage("for training")
    block_widths = extractor.block_widths or [embeddings.shape[1]]
    return CachedFeatures(
        extractor.id, embeddings, len(dataset.get_examples("train")), block_widths
    )


def fit_head(
    candidate: Candidate,
    dataset: Dataset,
    features: CachedFeatures,
    on_epoch: EpochCallback,
    checkpoint_schedule: CheckpointSchedule = DEFAULT_CHECKPOINT_SCHEDULE,
) -> FittedModel:
    task, train_examples = get_task(dataset), dataset.get_examples("train")
    train = DataLoader(features.train, train_examples)
    validation = DataLoader(features.validation, dataset.get_examples("validation"))
    keras.utils.set_random_seed(candidate.seed)
    head = build_head(task.adapt_candidate(candidate), features.train.shape[1], len(dataset.labels))
    if candidate.classifier == "prototypes":
        prototypes = compute_prototypes(features.train, train_examples.classes, len(dataset.labels))
        head.set_weights([prototypes.T])
        return FittedModel(head, body_id=features.body_id)
    if candidate.classifier == "logistic":
        examples = dataset.get_non_test_examples()
        regression = LogisticRegression(len(dataset.labels), candidate.balance_classes, task)
        result = regression.cross_validate(
            features.embeddings, examples.targets, examples.group_ids, features.block_widths
        )
        weights = regression.fit_weights(features.train, train_examples.targets, result)
        set_linear_weights(head, *weights)
        return FittedModel(head, body_id=features.body_id, cross_validation=result)
    if not candidate.layers:
        stride = len(features.train) // _STANDARDIZATION_SAMPLE_SIZE + 1
        head.get_layer(STANDARDIZE_LAYER).adapt(features.train[::stride])
    trainer = Trainer(keras.Model(head.input, head.outputs[0]), candidate, task, train, validation)
    checkpoint_id = compute_checkpoint_id(candidate, dataset.id, features.body_id)
    state = _run_trainer(trainer, dataset.project, checkpoint_id, checkpoint_schedule, on_epoch)
    return FittedModel(head, body_id=features.body_id, state=state)


def _fit_end_to_end(
    candidate: Candidate,
    dataset: Dataset,
    on_epoch: EpochCallback,
    checkpoint_schedule: CheckpointSchedule,
) -> FittedModel:
    retain_freed_memory()
    task = get_task(dataset)
    train = create_image_loader(dataset.shards, dataset.get_examples("train"))
    validation = create_image_loader(dataset.shards, dataset.get_examples("validation"))
    keras.utils.set_random_seed(candidate.seed)
    with use_training_devices(candidate, len(train.examples)):
        backbone = build_backbone(candidate, dataset.shards.shape)
        head = build_head(
            task.adapt_candidate(candidate), backbone.output_shape[1], len(dataset.labels)
        )
        model = keras.Model(backbone.input, head(backbone.output)[0])
        pretrained_weights, weights_sha256 = [], None
        if candidate.backbone:
            pretrained_weights = backbone.get_layer(BACKBONE_LAYER).trainable_variables
            weights_sha256 = fetch_backbone(candidate.backbone).sha256
        trainer = Trainer(model, candidate, task, train, validation, pretrained_weights)
        checkpoint_id = compute_checkpoint_id(candidate, dataset.id, weights_sha256)
        state = _run_trainer(trainer, dataset.project, checkpoint_id, checkpoint_schedule, on_epoch)
    return FittedModel(head, backbone, state=state)


def _run_trainer(
    trainer: Trainer,
    project: Project,
    checkpoint_id: str,
    checkpoint_schedule: CheckpointSchedule,
    on_epoch: EpochCallback,
) -> TrainingState:
    """Train with a checkpoint outside the stage's outputs, which DVC deletes before each run."""
    path = project.get_state_directory("checkpoints") / f"{checkpoint_id}.npz"
    with project.lock(checkpoint_id):
        try:
            state = trainer.fit(Checkpoint(path, trainer.variables, checkpoint_schedule), on_epoch)
        except DivergedError, TrialPrunedError:
            path.unlink(missing_ok=True)
            raise
        path.unlink(missing_ok=True)
    return state
