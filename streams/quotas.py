"""How fast one login may write. The brokers make it wait, so a flood never reaches the workers and nothing is lost."""

from typing import Final

from kafka import errors
from kafka.protocol.admin.client_quotas import AlterClientQuotasRequest

from killcord.streams.clients import administering
from killcord.streams.settings import KafkaSettings

QUOTA: Final = "producer_byte_rate"


def apply_quota(settings: KafkaSettings, user: str, bytes_per_second: int) -> None:
    """It takes the place of any that the user had."""
    kind = AlterClientQuotasRequest.EntryData
    entry = kind(
        entity=[kind.EntityData(entity_type="user", entity_name=user)],
        ops=[kind.OpData(key=QUOTA, value=float(bytes_per_second), remove=False)],
    )
    with administering(settings, "set quotas") as admin:
        # The admin client has no method for this request.
        request = AlterClientQuotasRequest(entries=[entry], validate_only=False)
        for result in admin._manager.run(admin._manager.send, request).entries:
            if result.error_code:
                raise errors.for_code(result.error_code)(result.error_message)
