"""The Kubernetes API, as plain JSON. The official client brings kubeconfigs, login plugins and token renewal."""

import json
import os
from contextlib import suppress
from http import HTTPStatus
from typing import Any, Final

import yaml

from killcord.errors import KillcordError

try:
    from kubernetes import client, config
    from urllib3.exceptions import HTTPError
except ModuleNotFoundError:
    raise KillcordError("this needs the Kubernetes client; install killcord's `kubernetes` extra") from None

Resource = dict[str, Any]
_TIMEOUT: Final = 10


class Cluster:
    def __init__(self, kubeconfig: str | None = None, context: str | None = None) -> None:
        settings = client.Configuration(retries=False)
        loaders: Any = config
        try:
            if kubeconfig is None and "KUBERNETES_SERVICE_HOST" in os.environ:
                loaders.load_incluster_config(settings)
            else:
                loaders.load_kube_config(kubeconfig, context, settings)
        except (config.ConfigException, yaml.YAMLError, TypeError, ValueError, AttributeError) as error:
            raise KillcordError(
                f"cannot read the kubeconfig ({str(error).splitlines()[0]}); see --kubeconfig"
            ) from None
        self._api = client.ApiClient(settings)
        self._host = settings.host

    def get(self, path: str) -> Resource | None:
        return self._request("GET", path)

    def items(self, path: str, labels: str = "") -> list[Resource]:
        listing = self._request("GET", path, query=[("labelSelector", labels)])
        return list(listing["items"]) if listing else []

    def patch(self, path: str, changes: Resource) -> None:
        self._request("PATCH", path, changes)

    def delete(self, path: str, options: Resource) -> None:
        self._request("DELETE", path, options)

    def _request(
        self, method: str, path: str, body: Resource | None = None, query: list[tuple[str, str]] | None = None
    ) -> Resource | None:
        """None if there is no such thing."""
        headers = {"Content-Type": "application/merge-patch+json" if method == "PATCH" else "application/json"}
        api: Any = self._api
        try:
            request = api.param_serialize(method, path, None, query, headers, body, auth_settings=["BearerToken"])
            response = api.call_api(*request, _request_timeout=_TIMEOUT)
            content = response.read()
        except (HTTPError, client.ApiException, OSError) as error:
            why = " ".join(str(error.__cause__ or error).split())
            raise KillcordError(f"cannot reach Kubernetes at {self._host} ({why})") from None
        if response.status == HTTPStatus.NOT_FOUND:
            return None
        with suppress(ValueError, KeyError):
            answer: Resource = json.loads(content)
            if response.status < HTTPStatus.MULTIPLE_CHOICES:
                return answer
            raise KillcordError(f"Kubernetes answered {response.status}: {answer['message']}")
        raise KillcordError(f"{self._host} answered {response.status}, and not as Kubernetes would")
