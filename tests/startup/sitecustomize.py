"""Each process that a test starts runs this first. It shortens every launch.

Python's collector would walk all of torch's objects again and again as they are imported, and once more at exit.
"""

import atexit
import gc

gc.set_threshold(200_000)
atexit.register(gc.freeze)
