"""`killcord serve`, and its faults. The full disk needs Linux."""

import resource
import signal
import time
from contextlib import closing
from http.client import HTTPConnection
from pathlib import Path

from chaos.rig import Rig
from killcord.log.sqlite import SqliteLog
from support.waiting import free_port, until


class EmbeddedRig(Rig):
    def start(self) -> "EmbeddedRig":
        self.url = f"http://127.0.0.1:{free_port()}"
        self._launch()
        self.callback(self._end)
        return self

    def crash(self) -> None:
        self._end()
        self._launch()

    def crash_at_start(self) -> None:
        """And again, at some moment of its recovery."""
        self._end()
        self._launch(wait=False)
        time.sleep(self.rng.uniform(0, self._start_time))
        self.crash()

    def outage(self) -> None:
        self._end()
        time.sleep(self.rng.uniform(3, 8))
        self._launch()

    def pause(self) -> None:
        self.process.send_signal(signal.SIGSTOP)
        time.sleep(self.rng.uniform(1, 5))
        self.process.send_signal(signal.SIGCONT)

    def full_disk(self) -> None:
        self._fill_disk()
        resource.prlimit(self.process.pid, resource.RLIMIT_FSIZE, resource.getrlimit(resource.RLIMIT_FSIZE))

    def crash_on_full_disk(self) -> None:
        self._fill_disk()
        self.crash()

    def stop_monitors(self) -> None:
        self.process.terminate()
        self.process.wait()

    def checkpoint(self, _partition: int) -> dict[str, bytes]:
        with closing(SqliteLog(self.home.database)) as log:
            return log.load_checkpoint()

    def _fill_disk(self) -> None:
        """A limit on the size of files: first one that cuts a write short, and then one that allows none."""
        hard = resource.getrlimit(resource.RLIMIT_FSIZE)[1]
        for size in (self.rng.randrange(Path(f"{self.home.database}-wal").stat().st_size + 1), 0):
            resource.prlimit(self.process.pid, resource.RLIMIT_FSIZE, (size, hard))
            time.sleep(self.rng.uniform(1, 2))
        until(self._is_unhealthy, "/healthz to say that the disk is full")

    def _is_unhealthy(self) -> bool:
        with closing(HTTPConnection(self.url.removeprefix("http://"), timeout=30)) as connection:
            connection.request("GET", "/healthz")
            return connection.getresponse().status == 503

    def _launch(self, *, wait: bool = True) -> None:
        began, self.process = time.monotonic(), self._serve("--policy", self.policy_file)
        if wait:
            said = next((line for line in self.process.stdout if "ignored" not in line), "")
            assert "The monitor is at" in said, said + self.process.stdout.read()
            self._start_time = time.monotonic() - began

    def _end(self) -> None:
        status = self.process.poll()
        self.process.kill()
        self._examine(status, self.process.communicate()[0])
