"""Finding Java, and Apache Kafka's jars, for the local broker."""

import hashlib
import re
import shutil
import subprocess
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Final

import platformdirs

from killcord.errors import KillcordError

_POM: Final = Path(__file__).with_name("pom.xml")
_COPY_JARS: Final = "org.apache.maven.plugins:maven-dependency-plugin:3.8.1:copy-dependencies"
_OLDEST_JAVA: Final = 17
_INSTALL: Final = "on Debian or Ubuntu: apt install default-jre-headless maven; on macOS: brew install openjdk maven"


def find_java() -> str:
    if java := shutil.which("java"):
        answer = subprocess.run([java, "-version"], capture_output=True, text=True, check=False)
        version = re.search(r'version "(\d+)', answer.stderr)
        if version and int(version[1]) >= _OLDEST_JAVA:
            return java
    found = f"{java} is not that" if java else "there is none on PATH"
    raise KillcordError(f"a local Kafka needs Java {_OLDEST_JAVA} or later, and {found} ({_INSTALL})")


def kafka_jars(announce: Callable[[str], None] = lambda _: None) -> Path:
    """The folder that holds them. Maven fills it the first time."""
    folder = platformdirs.user_cache_path("killcord") / f"kafka-{hashlib.sha256(_POM.read_bytes()).hexdigest()[:12]}"
    if folder.exists():
        return folder
    maven = shutil.which("mvn")
    if maven is None:
        raise KillcordError(f"a local Kafka needs Maven to fetch its jars, and there is no mvn on PATH ({_INSTALL})")
    announce(f"Fetching Apache Kafka with Maven, once, into {folder}")
    folder.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=folder.parent) as scratch:
        shutil.copy(_POM, scratch)
        command = [maven, "--batch-mode", "--quiet", _COPY_JARS, "-DincludeScope=runtime", "-DoutputDirectory=jars"]
        result = subprocess.run(command, cwd=scratch, capture_output=True, text=True, errors="replace", check=False)
        if result.returncode:
            why = re.search(r"\[ERROR\] (.+)", result.stdout)
            raise KillcordError(
                f"Maven could not fetch Kafka ({why[1][:300] if why else result.stderr.strip()[:300]});"
                " check the network, or the mirror in ~/.m2/settings.xml"
            )
        try:
            Path(scratch, "jars").rename(folder)
        except OSError:
            if not folder.exists():  # otherwise another process got there first
                raise
    return folder
