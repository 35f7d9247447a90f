"""The state of a review: its items, its undo history, and the thread that stores its changes.

A decision changes the items in memory and returns. One thread then writes and versions the changes
in order, because `dvc add` can take seconds, and must not run while data/ changes.
"""

import logging
import threading
import uuid
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from pipeline.review.decisions import Decision, plan_changes
from pipeline.review.items import Change
from pipeline.review.loading import load_review_data
from pipeline.review.storage import ChangeStore
from pipeline.review.training import Trainer
from pipeline.review.views import Groups, ViewName, group_items
from serving.common.project import Project
from serving.errors import UserError

logger = logging.getLogger(__name__)


class ConflictError(UserError):
    """The request was made for another state of the session."""


class ReviewSession:
    """Thread-safe. Hold `lock` to read several attributes consistently."""

    def __init__(self, project: Project, paths: Sequence[Path]) -> None:
        self.lock = threading.RLock()
        self.trainer = Trainer(project)
        self.is_training = False
        self.error: str | None = None
        self._project, self.paths = project, paths
        self._store = ChangeStore(project)
        self._worker = ThreadPoolExecutor(1)
        self._unwritten_changes: list[Change] = []
        self._save_count = 0
        self._is_closing = False
        self._load_data()
        if self._store.has_unversioned_changes:
            self._submit_changes([])

    @property
    def revision(self) -> str:
        return f"{self.generation}.{self._decision_count}"

    @property
    def is_saving(self) -> bool:
        return self._save_count > 0

    def get_groups(self, view: ViewName) -> Groups:
        with self.lock:
            if view not in self._groups:
                self._groups[view] = group_items(self.data.items, self._order, view)
            return self._groups[view]

    def get_labels(self) -> set[str]:
        with self.lock:
            items = (self.data.items[ids[0]] for ids in self.get_groups("labelled").values())
            return {name for x in items if x.state.sample for name in x.state.sample.label_names}

    def apply_decision(self, decision: Decision) -> str:
        """Return a description of what changed."""
        with self.lock:
            self._check_revision(decision.revision)
            groups = self.get_groups(decision.view)
            changes, description = plan_changes(self.data, groups, decision, self.get_labels())
            self.history.append((changes, description))
            self._submit_changes(changes)
            return description

    def undo_decision(self, revision: str) -> str:
        with self.lock:
            self._check_revision(revision)
            if not self.history:
                raise UserError("there is no decision to undo")
            changes, description = self.history.pop()
            self._submit_changes([change.invert() for change in changes])
            return f"Undone: {description}"

    def start_training(self, revision: str) -> None:
        with self.lock:
            self._check_revision(revision)
            if (label_count := len(self.get_labels())) < 2:
                raise UserError(f"training requires two labels, but the data has {label_count}")
            self.is_training, self.error = True, None
            self._worker.submit(self._train_model)

    def close(self) -> None:
        """Stop any training, and wait until every decision is versioned."""
        self._is_closing = True
        if self.is_saving:
            logger.info("Saving the remaining decisions.")
        self.trainer.stop_training()
        self._worker.shutdown()
        if self._store.has_unversioned_changes:  # Ctrl-C also interrupts `dvc add`.
            self._store.commit_changes()
        self._store.discard_removed_files()

    def _check_revision(self, revision: str) -> None:
        if self.is_training:
            raise ConflictError("data/ cannot change while the model is training")
        if revision != self.revision:
            raise ConflictError("the page was out of date, so nothing was changed: try again")

    def _load_data(self) -> None:
        data = load_review_data(self._project, self.paths)
        with self.lock:
            self._store.discard_removed_files()
            self.data = data
            # Item ids are indices, so they are valid for one generation only.
            self.generation = uuid.uuid4().hex[:12]
            self.history: list[tuple[list[Change], str]] = []
            self._order = sorted(range(len(data.items)), key=lambda i: data.items[i].score)
            self._groups: dict[ViewName, Groups] = {}
            self._decision_count = 0
            self._unwritten_changes = []

    def _submit_changes(self, changes: Sequence[Change]) -> None:
        for change in changes:
            change.item.state = change.after
        self._groups, self.error = {}, None
        self._decision_count += 1
        self._unwritten_changes += changes
        self._save_count += 1
        self._worker.submit(self._save_changes)

    def _save_changes(self) -> None:
        """Write every waiting change, so that quick decisions share one commit."""
        with self.lock:
            changes, self._unwritten_changes = self._unwritten_changes, []
        layout = self.data.layout
        if changes and not self._try_step(lambda: self._store.write_changes(changes, layout)):
            # The page must show what the files hold. Later decisions may depend on the failed one.
            with self.lock:
                self._try_step(self._load_data)
        if self._store.has_unversioned_changes and not self._unwritten_changes:
            self._try_step(self._store.commit_changes)
        with self.lock:
            self._save_count -= 1

    def _train_model(self) -> None:
        if not self._is_closing and self._try_step(self.trainer.train_model):
            self.trainer.log_lines.append("Applying the new model to the library.")
            self._try_step(self._load_data)
        self.is_training = False

    def _try_step(self, step: Callable[[], None]) -> bool:
        """Report a failure on the page, because no request waits for this thread."""
        try:
            step()
        except Exception as error:
            is_expected = isinstance(error, UserError | OSError)
            self.error = str(error) if is_expected else f"internal error: {error!r}"
            if not self._is_closing:
                logger.error("error: %s", self.error)
            return False
        return True
