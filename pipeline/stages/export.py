"""Export one trained candidate, and evaluate the file on the validation split."""

import logging

from pipeline.artifacts.dataset import Dataset
from pipeline.artifacts.export_record import ExportRecord
from pipeline.artifacts.training_record import TrainingRecord
from pipeline.params.schema import Params
from pipeline.paths import EXPORTED, TRAINED
from pipeline.stages import add_error_context
from serving.common.project import Project

logger = logging.getLogger(__name__)


def main(params: Params, name: str) -> None:
    trained = TrainingRecord.read(TRAINED / name)
    if trained.passed_over:
        ExportRecord(trained=trained).write(EXPORTED / name)
        return

    from pipeline.export.deployment_metadata import attach_deployment_metadata
    from pipeline.export.exporter import Exporter

    dataset, directory = Dataset(Project.find()), EXPORTED / name
    with add_error_context(name):
        exported = Exporter(trained, TRAINED / name, dataset, params.export).export(directory)
    logger.info("Exported %s with a maximum parity error of %.0e.", name, exported.parity_gap)
    if params.export.int8:
        from pipeline.export.int8 import try_int8_export

        exported = try_int8_export(exported, directory, dataset)
        logger.info("int8 for %s was %s.", name, exported.int8)
    target_precision = params.export.target_precision
    attach_deployment_metadata(exported, directory, dataset, target_precision).write(directory)
