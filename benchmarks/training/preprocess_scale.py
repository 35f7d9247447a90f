"""CPU time and peak memory of preprocess, for up to 100,000 images in 1,230 classes."""

import os
import subprocess
import sys

from benchmarks.training.preprocess_inputs import prepare_tiny_project, remove_outputs

_IMAGE_COUNTS = (25_000, 100_000)


def main() -> None:
    for count in _IMAGE_COUNTS:
        project = prepare_tiny_project(count)
        remove_outputs(project)
        command = [sys.executable, "-m", "pipeline.stages", "preprocess"]
        process = subprocess.Popen(command, cwd=project, stderr=subprocess.DEVNULL)
        _, status, usage = os.wait4(process.pid, 0)
        if exit_code := os.waitstatus_to_exitcode(status):
            sys.exit(f"preprocess exited with {exit_code} in {project}")
        cpu_seconds = usage.ru_utime + usage.ru_stime
        print(
            f"{count:,} images: {cpu_seconds:.1f} CPU seconds, {1e6 * cpu_seconds / count:.0f} µs "
            f"per image; peak memory of the largest process {usage.ru_maxrss >> 10} MiB"
        )


if __name__ == "__main__":
    main()
