"""A replay as one self-contained page."""

from killcord.lab.reports.page import report, write_page
from killcord.lab.reports.recorder import Recorder

__all__ = ["Recorder", "report", "write_page"]
