"""The audit trail: searching it, and proving that it is whole."""

from killcord.audit.acts import Act, search
from killcord.audit.verification import Verification, verify

__all__ = ["Act", "Verification", "search", "verify"]
