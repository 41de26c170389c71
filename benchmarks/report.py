"""What `--report` and `--compare` add to a replay, in time and in memory, and how large the page gets.

python benchmarks/report.py [--events 1000000] [--agents 20]
"""

import argparse
import json
import os
import random
import subprocess
import sys
import tempfile
from pathlib import Path

START = 1772409600


def write_trace(path: Path, events: int, agents: int) -> None:
    """Two calls a minute each, with a burst and a loop now and then, so that there are findings to keep."""
    rng, clocks = random.Random(0), [float(START)] * agents
    with path.open("w") as file:
        for number in range(events):
            step, agent = divmod(number, agents)
            clocks[agent] += rng.expovariate(1 if step % 5000 >= 4900 else 1 / 30)
            item = "the same" if step % 1000 < 6 else f"doc-{number}"
            call = {"agent": f"agent-{agent}", "ts": clocks[agent], "tool": "read", "args": {"item": item}}
            file.write(json.dumps(call | {"outcome": "ok", "result": f"text of {item}"}) + "\n")


def cost_of(*arguments: str | Path) -> tuple[float, float]:
    """Seconds of CPU, and the peak in megabytes."""
    command = [sys.executable, "-m", "killcord", "replay", "--policy", "default", "--shadow", *arguments]
    process = subprocess.Popen(command, stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit("the replay failed")
    return usage.ru_utime + usage.ru_stime, usage.ru_maxrss / (1e6 if sys.platform == "darwin" else 1e3)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--events", type=int, default=1_000_000)
    parser.add_argument("--agents", type=int, default=20)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        trace, page = Path(folder, "calls.jsonl"), Path(folder, "report.html")
        write_trace(trace, options.events, options.agents)
        costs = {
            "replay": cost_of(trace),
            "--report": cost_of(trace, "--report", page),
            "--compare": cost_of(trace, "--compare", "coding"),
        }
        for name, (seconds, megabytes) in costs.items():
            print(f"{name:10} {seconds:6.1f} s  {seconds / costs['replay'][0]:4.1f}x  {megabytes:5.0f} MB")
        print(f"The page has {page.stat().st_size / 1e6:.1f} MB.")


if __name__ == "__main__":
    main()
