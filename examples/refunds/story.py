"""An agent drifts, is killed, and its refunds are rolled back. It all happens in a temporary folder.

pip install 'killcord[actions]'
python examples/refunds/story.py
"""

import os
import re
import shlex
import subprocess
import sys
import tempfile
from contextlib import ExitStack
from pathlib import Path

import agent

from killcord.home import Home

KILLCORD = (sys.executable, "-m", "killcord")


def start(stack, *command):
    """Start a server, and return the address that it prints."""
    server = stack.enter_context(subprocess.Popen(command, stdout=subprocess.PIPE, text=True))
    stack.callback(server.terminate)
    return re.search(r"http://[\d.:]+", server.stdout.readline())[0]


def killcord(*args):
    print(f"\n$ killcord {shlex.join(args)}", flush=True)
    subprocess.run([*KILLCORD, *args], stdin=subprocess.DEVNULL, check=True)


def show_the_books():
    orders = [refund["order"] for refund in agent.shop("GET", "/refunds")]
    print(f"\nThe shop has {len(orders)} refunds: {' '.join(orders)}", flush=True)


def tell(stack):
    folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
    for name in [name for name in os.environ if name.startswith("KILLCORD_")]:
        del os.environ[name]
    os.environ.update(KILLCORD_HOME=str(folder), KILLCORD_OPERATOR_KEY=str(folder / "operator.key"))
    Home().init()
    os.environ["SHOP_URL"] = start(stack, sys.executable, "shop.py")
    os.environ["KILLCORD_URL"] = start(stack, *KILLCORD, "serve", "--port", "0", "--policy", "killcord.yaml")

    kill = agent.work()
    show_the_books()
    rollback = ("actions", "rollback", "--agent", "billing", "--since", kill.id, "--app", "agent.py")
    killcord(*rollback, "--reason", "a refund spree", "--yes")
    show_the_books()
    killcord("audit", "--agent", "billing")


if __name__ == "__main__":
    os.chdir(Path(__file__).parent)
    with ExitStack() as stack:
        tell(stack)
