"""What processes and their children use."""

from contextlib import suppress

import psutil


def family(process: psutil.Process) -> list[psutil.Process]:
    return [process, *process.children(recursive=True)]


def cpu_seconds(*roots: psutil.Process) -> float:
    total = 0.0
    for process in (member for root in roots for member in family(root)):
        with suppress(psutil.NoSuchProcess):
            total += sum(process.cpu_times()[:4])
    return total


def memory(root: psutil.Process) -> list[int]:
    """The resident bytes of each."""
    sizes = []
    for process in family(root):
        with suppress(psutil.NoSuchProcess):
            sizes.append(process.memory_info().rss)
    return sizes
