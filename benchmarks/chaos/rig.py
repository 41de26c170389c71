"""A deployment to do harm to. Each fault is a method of a rig, and leaves it on its way to being whole again."""

import os
import subprocess
import sys
from contextlib import ExitStack, closing
from pathlib import Path
from random import Random

from killcord.connect import connect
from killcord.home import Home, read_key
from killcord.log.protocol import Log
from killcord.operator import Operator
from killcord.policy import load_policy


class Rig(ExitStack):
    """Keys and a policy. `mishaps` lists what a monitor did that no fault excuses."""

    url: str

    def __init__(self, folder: Path, policy: str, rng: Random) -> None:
        super().__init__()
        self.folder, self.rng, self.mishaps = folder, rng, []
        self.home, self.policy_file = Home(folder / "home"), folder / "killcord.yaml"
        self.policy_file.write_text(policy)
        self.home.init(operator_key_file=folder / "operator.key")
        self.setup = self.home.monitor_setup(load_policy(self.policy_file))

    def operator(self) -> Operator:
        """With a connection of its own."""
        signer = read_key(self.folder / "operator.key", self.setup.trust.deployment, "")
        return Operator(self.enter_context(closing(connect(self.url, signer))), self.setup.trust, signer)

    def agents_log(self) -> Log:
        return self.enter_context(closing(connect(self.url)))

    def heal(self) -> None:
        """End any fault that lasts."""

    def _serve(self, *options: object) -> subprocess.Popen:
        command = [sys.executable, "-m", "killcord", "serve", "--url", self.url, *map(str, options)]
        environment = os.environ | {"KILLCORD_HOME": str(self.home.path)}
        return subprocess.Popen(command, env=environment, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)

    def _examine(self, status: int | None, output: str) -> None:
        """`status` is None for a monitor that was still running when its turn came."""
        if status or "Traceback" in output:
            self.mishaps.append(f"a monitor ended with status {status}, or with a traceback: {output[-1500:]}")
