"""Learning tasks: everything that differs between one label per image and several."""

from pipeline.artifacts.dataset import Dataset
from pipeline.artifacts.scores import SplitPredictions
from pipeline.evaluation.tasks.base import LearningTask
from pipeline.evaluation.tasks.multi_label import MultiLabelTask
from pipeline.evaluation.tasks.single_label import SingleLabelTask
from serving.runtime.model_card import ModelCard

__all__ = ["MULTI_LABEL", "SINGLE_LABEL", "LearningTask", "get_task"]

SINGLE_LABEL, MULTI_LABEL = SingleLabelTask(), MultiLabelTask()


def get_task(source: Dataset | ModelCard | SplitPredictions) -> LearningTask:
    return MULTI_LABEL if source.is_multi_label else SINGLE_LABEL
