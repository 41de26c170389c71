"""Starting an agent: its environment, its user and its network namespace."""

import os
import pwd
import subprocess
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Final

from killcord.enforce import linux
from killcord.errors import KillcordError

_OURS: Final = "KILLCORD_"
_FOR_AGENTS: Final = {"CREDENTIAL", "FAIL_OPEN", "KAFKA_TLS", "KAFKA_CA_FILE"}
_AGENTS_LOGIN: Final = "KILLCORD_AGENT_KAFKA_"


def agent_environment(inherited: Mapping[str, str]) -> dict[str, str]:
    """Of killcord's own variables, only those known to be harmless are kept. The agent's Kafka login is its own.

    >>> agent_environment({"TZ": "UTC", "KILLCORD_OPERATOR_KEY": "ann.key", "KILLCORD_KAFKA_USERNAME": "enforcer",
    ...                    "KILLCORD_AGENT_KAFKA_USERNAME": "billing"})
    {'TZ': 'UTC', 'KILLCORD_KAFKA_USERNAME': 'billing'}
    """
    kept = {
        name: value
        for name, value in inherited.items()
        if not name.startswith(_OURS) or name.removeprefix(_OURS) in _FOR_AGENTS
    }
    login = (name for name in inherited if name.startswith(_AGENTS_LOGIN))
    return kept | {name.replace("_AGENT", "", 1): inherited[name] for name in login}


def find_user(name: str) -> pwd.struct_passwd:
    try:
        user = pwd.getpwuid(int(name)) if name.isdecimal() else pwd.getpwnam(name)
    except (KeyError, OverflowError):
        raise KillcordError(f"there is no user {name}; make one with: useradd --system NAME") from None
    if os.geteuid() != 0:
        raise KillcordError("only root can start the agent as another user; use sudo, or leave out --user")
    if user.pw_uid == 0:
        raise KillcordError("root could undo its own supervision; give --user an account without privileges")
    return user


@dataclass(frozen=True)
class Launch:
    command: Sequence[str]
    environment: Mapping[str, str]
    user: pwd.struct_passwd | None = None

    def start(self, namespace: int | None = None) -> "subprocess.Popen[bytes]":
        return linux.in_namespace(namespace, self._start)

    def _start(self) -> "subprocess.Popen[bytes]":
        environment = dict(self.environment)
        identity: dict[str, Any] = {}
        if user := self.user:
            linux.forbid_new_privileges()
            environment |= {"HOME": user.pw_dir, "USER": user.pw_name, "LOGNAME": user.pw_name}
            groups = os.getgrouplist(user.pw_name, user.pw_gid)
            identity = {"user": user.pw_uid, "group": user.pw_gid, "extra_groups": groups}
        # Python's own descriptors close on exec, so this passes on only those that the caller opened for the agent.
        return subprocess.Popen(self.command, env=environment, close_fds=False, **identity)
