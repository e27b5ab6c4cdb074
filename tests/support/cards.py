"""The properties of a card of each generation."""

from ntx_gds.backend.cuda.launch.core import Limits

CARDS = {
    75: Limits(75, 68, 64 << 10),
    80: Limits(80, 108, 163 << 10),
    86: Limits(86, 82, 99 << 10),
    89: Limits(89, 128, 99 << 10),
    90: Limits(90, 132, 227 << 10),
    120: Limits(120, 170, 99 << 10),
}
