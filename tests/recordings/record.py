"""Record every case and probe on a GPU. Run `python -m tests.recordings.record FOLDER`.

Worker processes do the work, so a kernel that faults or hangs costs only its own case.
"""

import argparse
import multiprocessing
import multiprocessing.connection
import os
import shutil
import subprocess
import sys
import time
from collections import deque
from pathlib import Path

import numpy as np

from cute_py.emit import nvrtc
from cute_py.runtime import driver
from tests.recordings.probes import PROBES
from tests.recordings.recording import CASES, FILE, Recording, as_bytes, differences

TASK_SECONDS = 10
START_SECONDS = 30
"""More for a process's first task, which loads NVRTC and opens the GPU."""


def describe(device):
    if device == "cpu":
        return {"card": "simulator", "numpy": np.__version__}
    gpu = driver.gpu(0)
    machine = {"card": gpu.name, "arch": gpu.arch, "cuda": gpu.driver_version}
    if shutil.which("nvidia-smi"):
        query = ["nvidia-smi", "--query-gpu=driver_version", "--format=csv,noheader", "--id=0"]
        machine["driver"] = subprocess.run(query, capture_output=True, text=True).stdout.strip()
    return machine | {"nvrtc": "{}.{}".format(*nvrtc.nvrtc_version()), "numpy": np.__version__}


def perform(name, device):
    if name == "machine":
        return describe(device)
    if name in PROBES:
        return PROBES[name]()
    case = CASES[name]()
    return case.digest(), as_bytes(case.run(device))


def serve(connection, device):
    while True:
        name = connection.recv()
        try:
            connection.send((perform(name, device), None))
        except Exception as error:
            connection.send((None, f"{type(error).__name__}: {error}"))


class Worker:
    """A process that does one task at a time. Forking is safe, as the parent never opens a GPU."""

    def __init__(self, device):
        self.connection, theirs = multiprocessing.Pipe()
        context = multiprocessing.get_context("fork")
        self.process = context.Process(target=serve, args=(theirs, device), daemon=True)
        self.process.start()
        theirs.close()
        self.ready = time.monotonic() + START_SECONDS

    def begin(self, name):
        self.name, self.deadline = name, max(time.monotonic(), self.ready) + TASK_SECONDS
        self.connection.send(name)

    def outcome(self):
        """Return (result, error), or None if the task is still running."""
        if not self.connection.poll():
            return (None, "timed out") if time.monotonic() > self.deadline else None
        try:
            return self.connection.recv()
        except (EOFError, OSError):
            return None, "its process died"


def perform_all(names, device, jobs):
    """Yield (name, result, error) as the tasks end."""
    waiting, busy, idle = deque(names), [], []
    while waiting or busy:
        while waiting and len(busy) < jobs:
            busy.append(idle.pop() if idle else Worker(device))
            busy[-1].begin(waiting.popleft())
        multiprocessing.connection.wait([worker.connection for worker in busy], timeout=1)
        for worker in list(busy):
            if outcome := worker.outcome():
                busy.remove(worker)
                if outcome[1]:  # a fault spoils the process's GPU context for good
                    worker.process.kill()
                else:
                    idle.append(worker)
                yield worker.name, *outcome
    for worker in idle:
        worker.process.kill()


def record(path, device, jobs):
    """Write the recording at `path` as it grows. Return it, and the tasks that failed."""
    recording, failed = Recording({}, {}, {}, {}), []
    names = ["machine", *CASES, *(PROBES if device == "cuda" else ())]
    saved = time.monotonic()
    for name, result, error in perform_all(names, device, jobs):
        if error:
            print(f"FAILED {name}: {error[:400]}", flush=True)
            failed.append(name)
        if name in PROBES:
            recording.probes[name] = {"error": error} if error else result
        elif name == "machine":
            recording.machine = result
        elif not error:
            recording.digests[name], recording.outputs[name] = result
        if time.monotonic() > saved + 1:
            recording.save(path)
            saved = time.monotonic()
    recording.save(path)
    return recording, failed


def report(recording):
    """Print what the probes saw and where the simulator differs. Return how many cases do."""
    print(recording.machine)
    for name, seen in sorted(recording.probes.items()):
        print(f"{name}: {seen}", flush=True)
    differing = 0
    for name, recorded in sorted(recording.outputs.items()):
        try:
            found = differences(CASES[name](), recorded)
        except Exception as error:
            found = [f"the simulator raises {type(error).__name__}: {str(error)[:200]}"]
        if found:
            differing += 1
            print(f"DIFFERS {name}, in {len(found)} outputs; {found[0]}", flush=True)
    return differing


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help=f"where {FILE.name} is written")
    parser.add_argument("--device", choices=("cuda", "cpu"), default="cuda")
    parser.add_argument("--jobs", type=int, default=min(os.cpu_count() or 1, 8))
    options = parser.parse_args(arguments)
    options.folder.mkdir(parents=True, exist_ok=True)
    path = options.folder / FILE.name
    recording, failed = record(path, options.device, max(options.jobs, 1))
    differing = report(recording)
    print(
        f"{len(recording.outputs)} of {len(CASES)} cases are in {path} "
        f"({path.stat().st_size // 1024} KiB): {differing} differ, {len(failed)} tasks failed"
    )
    return int(bool(differing or failed))


if __name__ == "__main__":
    sys.exit(main())
