"""Work that a worker does on a timer: its heartbeat, the reaper, and retention."""
