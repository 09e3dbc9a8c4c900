"""What follows a run from beside the loop. Each is a `LoopHook` or a thread, and the loop names none of them."""
