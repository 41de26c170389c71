"""`killcord replay` with the `default` preset, against `json.loads` of the same lines. Each is a whole process.

python benchmarks/replay.py [LINES]
"""

import resource
import subprocess
import sys
import tempfile
from itertools import islice

from traffic import trace_lines

LOADS = "import json, sys\nfor line in open(sys.argv[1]): json.loads(line)"


def cpu_of(*args: str) -> float:
    def spent() -> float:
        return sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])

    before = spent()
    subprocess.run([sys.executable, *args], check=True, stdout=subprocess.DEVNULL)
    return spent() - before


def main(lines: int) -> None:
    with tempfile.NamedTemporaryFile(suffix=".jsonl") as file:
        file.writelines(islice(trace_lines(agents=50), lines))
        file.flush()
        command = ("-m", "killcord", "replay", file.name, "--policy", "default", "--fail-on", "stop")
        rounds = [(cpu_of("-c", LOADS, file.name), cpu_of(*command)) for _ in range(3)]
    loads, replay = (1e6 * min(times) / lines for times in zip(*rounds, strict=True))
    print(
        f"json.loads: {loads:.2f} µs a line\nkillcord replay: {replay:.2f} µs a line, {replay / loads:.1f} times that"
    )


if __name__ == "__main__":
    main(int(sys.argv[1]) if sys.argv[1:] else 500_000)
