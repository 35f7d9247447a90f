"""The paths of stage inputs and outputs, as declared in dvc.yaml."""

from pathlib import Path

from serving.common.project import PARAMS_FILE

PARAMS = PARAMS_FILE
DATA = Path("data")
DATA_POINTER = Path("data.dvc")
LOCK_FILE = Path("dvc.lock")
SPLITS = Path("splits.json")
DATASET = Path("build/dataset")
TRAINED = Path("build/trained")
EXPORTED = Path("build/exported")
SELECTED = Path("build/selected")
METRICS = Path("metrics.json")
REPORTS = Path("reports")
