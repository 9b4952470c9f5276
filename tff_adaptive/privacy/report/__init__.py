"""The guarantee in words: the first lines of a run, and its privacy.md."""

from tff_adaptive.privacy.accounting import format_epsilon
from tff_adaptive.privacy.report.console import opening_lines, sampling_line
from tff_adaptive.privacy.report.document import privacy_report

__all__ = ["format_epsilon", "opening_lines", "privacy_report", "sampling_line"]
