"""Writing of predictions to XMP sidecars, as a step of a prediction job."""

import logging
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

from serving.common.predictions import Prediction
from serving.xmp.metadata import MetadataReader
from serving.xmp.packet import XmpError
from serving.xmp.tagging import write_sidecar

logger = logging.getLogger(__name__)


@dataclass
class SidecarWriter:
    written_count: int = 0
    error_count: int = 0

    def write_results(self, results: Iterable[list[Prediction]]) -> Iterator[list[Prediction]]:
        """Update each image's sidecar, then yield its predictions. Failures are logged."""
        reader = MetadataReader()
        for predictions in results:
            path = Path(predictions[0].path)
            try:
                if predictions[0].status != "error":
                    self.written_count += write_sidecar(reader.read(path), predictions)
            # lxml raises ValueError for a label that XML cannot represent.
            except (XmpError, OSError, ValueError) as error:
                reason = getattr(error, "strerror", None) or error
                logger.warning("%s: sidecar not written: %s", path, reason)
                self.error_count += 1
            yield predictions
