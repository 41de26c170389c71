"""The operator's key must be at hand, and out of the agents' reach. So must the keys that the monitor trusts."""

import os
import stat
from collections.abc import Iterator
from pathlib import Path

from killcord.errors import KillcordError
from killcord.home import Home
from killcord.lab.review.gaps import Gap
from killcord.records.keyring import Keyring


def operator_key(home: Home, keyring: Keyring, agent_user: str | None) -> Iterator[Gap]:
    operators = {key.id for key in keyring.keys.values() if key.role == "operator"} - keyring.revoked
    if not operators:
        problem = "The deployment trusts no operator's key, so nobody can order a kill or lift one."
        yield Gap("no-operator-key", problem, "Restore trust.json, or start anew with `killcord init`.", serious=True)
        return
    path, fix = home.operator_key_file, "Set KILLCORD_OPERATOR_KEY to the key's file, or review where the key is kept."
    try:
        is_locked = path.is_file() and b"ENCRYPTED PRIVATE KEY" in path.read_bytes()
        if is_locked and "KILLCORD_PASSPHRASE" not in os.environ:
            return
        key_id = home.operator_signer().key_id
    except (KillcordError, OSError) as error:
        problem = f"No kill can be ordered or lifted from here: {str(error).partition('; ')[0]}."
        yield Gap("no-operator-key", problem, fix, serious=True)
        return
    if key_id not in operators:
        problem = f"The key in {path} is not one of this deployment's operators', or has been revoked."
        yield Gap("no-operator-key", problem, fix, serious=True)
    else:
        yield from _exposure(path, home, agent_user, is_locked=is_locked)


def other_keys(home: Home, agent_user: str | None) -> Iterator[Gap]:
    powers = {
        home.monitor_key_file: "sign heartbeats and policies",
        home.enforcer_key_file: "report a kill as carried out",
        home.identity_key_file: "speak as any agent",
    }
    for path, power in powers.items():
        if path.is_file() and (reader := _reader(path, agent_user)):
            problem = f"{reader} can read {path}, and so {power}."
            fix = "Give it mode 600, and an owner that no agent runs as. Agents need only trust.json."
            yield Gap("exposed-key", problem, fix, serious=True)


def _exposure(path: Path, home: Home, agent_user: str | None, *, is_locked: bool) -> Iterator[Gap]:
    """With `is_locked`, the passphrase is in the environment, where agents that are started from here inherit it."""
    real, here = path.resolve(), Path.cwd()
    lock = "Unset KILLCORD_PASSPHRASE" if is_locked else "Give it a passphrase with `killcord keys passphrase`"
    fix = f"{lock}, or keep it in your config folder with mode 600 and run agents as another user."
    if reader := _reader(path, agent_user):
        where = f"{reader} can read the operator's key, {path}"
    elif real.is_relative_to(home.path.resolve()):
        where = f"The operator's key is in {home.path}, which is handed to workers and often to agents"
    elif real.is_relative_to(here) and not Path.home().resolve().is_relative_to(here):
        where = f"The operator's key, {path}, is in the working folder, where agents read and commits are made"
    else:
        if agent_user is None:
            why = "its passphrase is in the environment" if is_locked else "it has no passphrase"
            problem = f"An agent that runs as you can use the operator's key, {path}, since {why}."
            yield Gap("exposed-key", problem, f"{fix} If they do, name that user with --agent-user.")
        return
    yield Gap("exposed-key", f"{where}. With it, an agent can lift its own kill.", fix, serious=True)


def _reader(path: Path, agent_user: str | None) -> str | None:
    """Who should not be able to read a file, and can. Windows keeps that in access lists, which are not looked at."""
    if os.name != "posix":
        return None
    status = path.stat()
    if status.st_mode & (stat.S_IRGRP | stat.S_IROTH):
        return "Other users"
    if agent_user is not None and _uid(agent_user) in (0, status.st_uid):
        return f"The agents' user, {agent_user},"
    return None


def _uid(user: str) -> int:
    import pwd

    try:
        return int(user) if user.isdecimal() else pwd.getpwnam(user).pw_uid
    except KeyError:
        raise KillcordError(f"there is no user {user} on this machine; give the agents' user by name or id") from None
