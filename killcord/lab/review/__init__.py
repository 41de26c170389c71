"""What a policy and a deployment leave open, and how to close it."""

from killcord.lab.review.gaps import Gap
from killcord.lab.review.reviewer import review, review_deployment

__all__ = ["Gap", "review", "review_deployment"]
