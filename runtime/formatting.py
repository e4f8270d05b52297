"""Human-readable counts, sizes and durations."""

from collections.abc import Sequence


def format_count(count: int, noun: str, plural: str | None = None) -> str:
    return f"1 {noun}" if count == 1 else f"{count:,} {plural or noun + 's'}"


def format_number(count: float, units: Sequence[str] = ("", "K", "M", "B")) -> str:
    """Format a number to three digits, as in 5.32M."""
    for unit in units[:-1]:
        if count < 999.5:
            return f"{count:.3g}{unit}"
        count /= 1000
    return f"{count:.3g}{units[-1]}" if count < 999.5 else f"{count:,.0f}{units[-1]}"


def format_bytes(count: float) -> str:
    return format_number(count, (" bytes", " KB", " MB", " GB"))


def format_duration(seconds: float) -> str:
    if seconds < 180:
        return f"{seconds:.1f} s"
    return f"{seconds / 60:.1f} min" if seconds < 7200 else f"{seconds / 3600:.1f} h"


def format_name_list(names: Sequence[str], max_count: int = 3) -> str:
    displayed = ", ".join(names[:max_count])
    return displayed if len(names) <= max_count else f"{displayed} and {len(names) - max_count:,} more"
