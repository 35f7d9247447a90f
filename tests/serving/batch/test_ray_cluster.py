"""Tests of `predict --ray` on a two-node loopback cluster."""

import os
import socket
import subprocess
from contextlib import suppress

import psutil
import pytest

from serving.batch.distributed.driver import ActorPoolPlan, plan_actor_pool
from serving.errors import UserError
from tests.support.color_model import COLORS, encode_solid_image, write_color_model
from tests.support.environment import REPOSITORY, build_environment, run_command
from tests.support.ray_cluster import OFFLINE_ENVIRONMENT, start_two_node_cluster
from tests.support.waiting import wait_until

PREDICT_COMMAND = ["facecli", "predict", "images", "--format", "jsonl"]


@pytest.fixture(scope="module")
def job_directory(tmp_path_factory):
    job_directory = tmp_path_factory.mktemp("job")
    write_color_model(job_directory / "models/model.onnx")
    (job_directory / "images").mkdir()
    contents = [*map(encode_solid_image, COLORS), encode_solid_image((9, 0, 0)), b"text"]
    for index in range(3000):
        name = f"{index:04}.blocking.jpg" if index >= 1000 else f"{index:04}.jpg"
        (job_directory / "images" / name).write_bytes(contents[index % len(contents)])
    (job_directory / "images" / os.fsdecode(b"\xff.jpg")).write_bytes(contents[0])
    (job_directory / "images/dangling").symlink_to("missing")
    return job_directory


@pytest.fixture(scope="module")
def single_process_output(job_directory):
    return run_command(*PREDICT_COMMAND, cwd=job_directory, expect=1).stdout


@pytest.fixture(scope="module")
def cluster(job_directory):
    hook_environment = {
        "RAY_preload_python_modules": "tests.support.ray_blocking_hook",
        "BARRIER_DIRECTORY": str(job_directory / "barrier"),
    }
    with start_two_node_cluster(**hook_environment, PYTHONPATH=str(REPOSITORY)) as running_cluster:
        yield running_cluster


def kill_actors(_cluster, actors):
    for actor in actors:
        psutil.Process(int(actor.name)).kill()


def kill_worker_node(cluster, _actors):
    cluster.kill_node(1)


def test_nodes_listen_on_loopback_only(cluster):
    sockets = []
    for process in cluster.list_processes(0) + cluster.list_processes(1):
        with suppress(psutil.NoSuchProcess):
            sockets += process.net_connections()

    addresses = {
        connection.laddr.ip for connection in sockets if connection.status == psutil.CONN_LISTEN
    }
    assert {address.removeprefix("::ffff:") for address in addresses} == {"127.0.0.1"}


@pytest.mark.parametrize("inject_failure", [kill_actors, kill_worker_node])
def test_predictions_match_single_process_after_worker_failure(
    cluster, job_directory, single_process_output, inject_failure
):
    barrier, output_path = job_directory / "barrier", job_directory / "predictions.jsonl"
    barrier.mkdir()
    command, env = [*PREDICT_COMMAND, "--ray", cluster.address], build_environment(**cluster.env)
    with (
        output_path.open("wb") as output,
        subprocess.Popen(
            command, cwd=job_directory, env=env, stdout=output, stderr=subprocess.PIPE
        ) as job,
    ):
        try:
            wait_until(lambda: len(list(barrier.iterdir())) == 2 and output_path.stat().st_size)
            inject_failure(cluster, list(barrier.iterdir()))
            barrier.rename(job_directory / inject_failure.__name__)
            _, stderr = job.communicate(timeout=300)
        finally:
            job.kill()

    assert b"2 actors, each on cpu" in stderr
    assert b"A worker failed" in stderr
    assert b"Traceback" not in stderr
    assert output_path.read_text() == single_process_output
    assert job.returncode == 1


def test_unreachable_address_fails_fast(job_directory):
    with socket.socket() as unused_socket:
        unused_socket.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{unused_socket.getsockname()[1]}"

        result = run_command(
            *PREDICT_COMMAND, "--ray", address, cwd=job_directory, env=OFFLINE_ENVIRONMENT, expect=2
        )

    assert "Connection refused" in result.stderr


def test_actor_pool_is_sized_by_gpus_or_else_cpus():
    nodes = [{"CPU": 4.0}, {"CPU": 16.0, "GPU": 2.0}, {"CPU": 24.0, "GPU": 4.0}]

    assert plan_actor_pool(nodes, "auto") == ActorPoolPlan(
        actor_count=6, cpus_per_actor=6, gpus_per_actor=1
    )
    assert plan_actor_pool(nodes, "cpu") == ActorPoolPlan(
        actor_count=44, cpus_per_actor=1, gpus_per_actor=0
    )
    assert plan_actor_pool(nodes[:1], "auto") == ActorPoolPlan(
        actor_count=4, cpus_per_actor=1, gpus_per_actor=0
    )
    with pytest.raises(UserError, match="have no GPU"):
        plan_actor_pool(nodes[:1], "cuda")
