"""The search and its space, on Optuna's real storage, with objectives that train nothing."""

import itertools
import os
import signal
import subprocess
import sys
import threading

import optuna
import pytest

from pipeline.params.schema import Params
from pipeline.sweeps.search import SweepStudy, TrialOutcome
from pipeline.sweeps.space import SearchSpace
from serving.common.project import Project
from serving.errors import UserError
from tests.support.environment import REPOSITORY
from tests.support.images import make_params

pytestmark = pytest.mark.filterwarnings("ignore::optuna.exceptions.ExperimentalWarning")

GRID = {"epochs": [1, 2, 3], "size": [[8, 8], None]}
HEAD = {"layers": [{"conv": 4}, {"dropout": 0.3}, {"dense": 9, "batch_norm": True}]}


def create_study(space, **sweep):
    return SweepStudy(
        Project.find(), SearchSpace(make_params(sweep={"space": space, **sweep})), "data", None
    )


def score_trial(number, settings, _should_prune):
    return TrialOutcome(number=number, settings=settings, state="finished", answers="01")


def get_trial_values(search):
    return [outcome.settings for outcome in search.get_outcomes()]


def test_study_name_matches_first_release():
    space = {"learning_rate": {"low": 0.001, "high": 0.1, "log": True}, "hidden_width": [4, 8]}
    params = Params(
        models={"net": {"layers": [{"dense": 8}]}}, sweep={"method": "tpe", "space": space}
    )

    SweepStudy(Project.find(), SearchSpace(params), "data", None)

    # Computed by commit 6e06d72. With another name, stored sweeps would not be resumed.
    names = optuna.get_all_study_names("sqlite:///.facecli/sweeps/optuna.db")
    assert names == ["e51189060bdc50ab61e08216"]


def test_two_workers_run_each_grid_point_once():
    calls, both_started = [], threading.Barrier(2, timeout=60)

    def run_worker(search):
        worker_calls = []

        def run_trial(number, settings, should_prune):
            if not worker_calls:
                both_started.wait()
            worker_calls.append(settings)
            return score_trial(number, settings, should_prune)

        search.run_trials(run_trial)
        calls.extend(worker_calls)

    workers = [threading.Thread(target=run_worker, args=[create_study(GRID)]) for _ in range(2)]
    for worker in workers:
        worker.start()
    for worker in workers:
        worker.join()

    points = [dict(zip(GRID, point, strict=True)) for point in itertools.product(*GRID.values())]
    assert sorted(calls, key=str) == sorted(points, key=str)


@pytest.mark.parametrize("method", ["random", "tpe"])
def test_resumed_study_samples_same_values_as_uninterrupted_study(method):
    space = {
        "learning_rate": {"low": 1e-4, "high": 1, "log": True},
        "epochs": {"low": 1, "high": 9},
    }

    def interrupt_third_trial(number, *rest):
        if number == 3:
            raise KeyboardInterrupt
        return score_trial(number, *rest)

    for _ in range(4):  # More than the limit on crashes.
        with pytest.raises(KeyboardInterrupt):
            create_study(space, method=method, trials=4).run_trials(interrupt_third_trial)
    resumed = create_study(space, method=method, trials=7)
    resumed.run_trials(score_trial)
    uninterrupted = SweepStudy(Project.find(), resumed._space, "other data", None)
    uninterrupted.run_trials(score_trial)

    assert get_trial_values(resumed) == get_trial_values(uninterrupted)
    assert len({settings["learning_rate"] for settings in get_trial_values(uninterrupted)}) == 7


def test_killed_trial_is_retried_immediately():
    script = (
        "import os; from tests.pipeline.sweeps.test_sweep_search import *;"
        "create_study(GRID).run_trials("
        "lambda n, *r: os.kill(os.getpid(), 9) if n == 2 else score_trial(n, *r))"
    )
    environment = os.environ | {"PYTHONPATH": str(REPOSITORY)}
    killed = subprocess.run([sys.executable, "-c", script], env=environment)
    assert killed.returncode == -signal.SIGKILL
    numbers = []

    create_study(GRID).run_trials(
        lambda number, *rest: numbers.append(number) or score_trial(number, *rest)
    )

    assert numbers == [2, 3, 4, 5, 6]


@pytest.mark.parametrize("prune", [True, False])
def test_pruner_stops_trial_below_median_after_startup_trials(prune):
    curves, decisions = [0.5, 0.6, 0.7, 0.1, 0.8, 0.9, 0.2], []

    def run_trial(number, settings, should_prune):
        decisions.append(should_prune(0, curves[number - 1]))
        return score_trial(number, settings, should_prune)

    create_study({"seed": list(range(7))}, prune=prune).run_trials(run_trial)

    assert decisions == [False] * 6 + [prune]


def test_score_uses_loss_only_to_break_accuracy_ties():
    ranks = [("1100", 0.0), ("1110", 1e9), ("1110", 0.3), ("0111", 0.2)]
    scores = [
        TrialOutcome(number=1, settings={}, state="finished", answers=answers, loss=loss).score
        for answers, loss in ranks
    ]
    assert scores == sorted(set(scores))


def test_hidden_keys_replace_only_trailing_dense_layers():
    grid = {"hidden_layers": [2], "hidden_width": [5], "hidden_dropout": [0.5]}
    space = SearchSpace(make_params(HEAD, sweep={"space": grid}))

    candidate = space.build_candidate({key: values[0] for key, values in grid.items()})

    hidden = [{"dense": 5, "batch_norm": True}, {"dropout": 0.5}] * 2
    assert candidate == make_params({"layers": [*HEAD["layers"][:2], *hidden]}).models["net"]
    assert SearchSpace(make_params(candidate.model_dump(), sweep={"space": grid})).id == space.id


def test_range_type_is_inferred_from_key():
    search = create_study(
        {"weight_decay": {"low": 0, "high": 1}, "size": {"low": 8, "high": 50}},
        method="random",
        trials=3,
    )
    search.run_trials(score_trial)
    assert all(
        0 < s["weight_decay"] < 1 and type(s["size"]) is int for s in get_trial_values(search)
    )


@pytest.mark.parametrize(
    ("sweep", "message"),
    [
        (None, "expected a search space"),
        ({"candidate": "nte", "space": {"seed": [1]}}, "has no nte: expected one of net"),
        ({"space": {"learning_rat": [1]}}, "did you mean learning_rate"),
        ({"space": {"augment.rotat": [1]}}, "did you mean rotate"),
        ({"space": {"layers.7.dense": [1]}}, "models.net has no such key"),
        ({"space": {"optimizer": ["sgd", "lion"]}}, "optimizer: 'lion'"),
        ({"space": {"hidden_layers": [1, "two"]}}, "expected an integer"),
        ({"space": {"hidden_dropout": [0, 50]}}, "hidden_dropout: 50"),
        ({"space": {"seed": 3}}, "write a list"),
        ({"space": {"warmup": {"low": 0, "high": 0.5}}}, "a grid needs a list"),
        ({"space": dict.fromkeys(["seed", "epochs", "patience"], [1] * 99)}, "too large"),
    ],
)
def test_invalid_space_is_rejected_before_first_trial(sweep, message):
    with pytest.raises(UserError, match=message):
        SearchSpace(make_params(HEAD, sweep=sweep))
