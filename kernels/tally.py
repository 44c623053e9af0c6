"""What ran one layer."""

from collections import Counter


class Tally(Counter[str]):
    """Calls by the name of the kernel."""

    shape: tuple[int, ...] = ()  # of the last input
