"""The guarantee in words: the first lines of a run, and its privacy.md."""

from tff_adaptive.privacy.report.console import opening_lines, sampling_line
from tff_adaptive.privacy.report.document import privacy_report
from tff_adaptive.privacy.report.text import format_epsilon

__all__ = ["format_epsilon", "opening_lines", "privacy_report", "sampling_line"]
