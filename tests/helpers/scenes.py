"""Runs tests/data/scenes.c: as it is, for a recording, and with winners of a chosen config."""

import json
import os
import re
import subprocess
import tempfile
from pathlib import Path

from support import DATA, cltune

from tuner.frontends.capture.spaces import RecordedKernel
from tuner.opencl.discovery import driver_words
from tuner.programs import layer, recorder
from tuner.programs.winners import Winner, WinnersFolder
from tuner.space.problem import Problem

# It relies on all that a winner's conditions promise.
DEMANDING = {"local_x": 16, "vector": 4, "merge_x": 2, "restrict": True}


class Scenes:
    def __init__(self, program, folder, device):
        self.program, self.folder, self.device = str(program), folder, device
        self.winners = WinnersFolder(layer.winners_folder(None), driver_words(device))

    @staticmethod
    def built(folder, *flags):
        program = folder / "scenes"
        command = ["cc", "-g", *flags, DATA / "scenes.c", "-o", program, "-lOpenCL", "-pthread"]
        subprocess.run(command, check=True)
        return program

    def command(self, scene):
        return [self.program, *scene.split()]

    def record(self, scene, seconds=120, disk=1):
        program, out = recorder.Program(self.command(scene)), tempfile.mkdtemp(dir=self.folder)
        return recorder.capture(program, out, seconds, disk, subprocess.DEVNULL, print)[0]

    def kernel(self, scene):
        recording = self.record(scene)
        return RecordedKernel(recording, recording.kernels[0], self.device), recording

    def winner(self, kernel, **config):
        space = kernel.to_search(is_exact=True, overwrites=False)
        problem = Problem(space, space.size(), self.device, "kernel")
        return Winner.of(kernel, problem, problem.completed(config), is_exact=True, gain=2)

    def install(self, scene, **config):
        """Makes this config the winner of the scene's kernel. Returns the winner's file."""
        kernel, recording = self.kernel(scene)
        (file,) = self.winners.replace(kernel, [self.winner(kernel, **config or DEMANDING)])
        self.winners.set_binaries(recording, kernel.launches.source_key, True)
        return file

    def output(self, scene, environment=None):
        done = subprocess.run(self.command(scene), env=environment, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        return done

    def under_the_layer(self, scene):
        return self.output(scene, layer.environment(self.winners.path) | {"CLTUNE_VERBOSE": "1"})

    def outcomes(self, scene, is_a_race=False):
        """What the layer says of the winners. The program must print the same as without them."""
        done = self.under_the_layer(scene)
        assert is_a_race or done.stdout == self.output(scene).stdout
        return re.findall(
            r"^cltune: the winner \S+ (?:is skipped, because it )?(.*)", done.stderr, re.M
        )


def search(*command, options=("--trials", 2)):
    return json.loads(cltune("search", *options, "--json", "--", *command).stdout)


def nvidia_loader():
    """The folder with the OpenCL loader of NVIDIA's CUDA toolkit, which knows no layers."""
    import nvidia.cuda_opencl

    return os.fspath(Path(*nvidia.cuda_opencl.__path__) / "lib")
