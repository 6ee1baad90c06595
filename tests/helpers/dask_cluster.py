"""A real Dask scheduler and real workers, on loopback."""

import json
import os
import sys

import psutil
from distributed import Client
from support import wait_until

PRIVATE = ["--host", "127.0.0.1", "--no-dashboard"]


class LoopbackCluster:
    def __init__(self, folder):
        self._folder, self._processes, self.workers = folder, [], {}
        self.file = folder / "scheduler.json"
        self.scheduler = self._start(
            "scheduler", "--port", "0", "--dashboard-address", "127.0.0.1:0"
        )
        wait_until(lambda: self.file.exists() and self.file.read_text().endswith("}"))
        self.address = json.loads(self.file.read_text())["address"]
        self.client = Client(self.address, set_as_default=False)

    def _start(self, *arguments, env=None):
        command = [
            sys.executable,
            "-m",
            "dask",
            *arguments,
            *PRIVATE,
            "--scheduler-file",
            self.file,
        ]
        with (self._folder / "log").open("a") as log:
            environment = {**os.environ, **(env or {})}
            self._processes.append(
                psutil.Popen(command, stderr=log, cwd=self._folder, env=environment)
            )
        return self._processes[-1]

    def add(self, count, env=None):
        """Workers that see none of the tests' modules."""
        started = [
            self._start("worker", "--no-nanny", "--nthreads", "1", env=env) for _ in range(count)
        ]
        wait_until(lambda: len(self.client.nthreads().keys() - self.workers) == count)
        pids = self.client.run(os.getpid)
        self.workers |= {a: p for p in started for a, pid in pids.items() if pid == p.pid}

    def busy(self):
        return [p for p in self.workers.values() if p.poll() is None and p.children()]

    def kill(self, worker):
        worker.kill()
        worker.wait()

    def close(self):
        self.client.close()
        for process in self._processes:
            if process.poll() is None:
                self.kill(process)
