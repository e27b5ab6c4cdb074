"""`Array` is the type of every NumPy array on the host."""

from typing import Any

import numpy as np

Array = np.ndarray[Any, Any]
