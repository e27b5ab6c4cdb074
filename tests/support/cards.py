"""These are the limits of one card of each generation, by compute capability."""

from ntx_gds.backend.cuda.launch.base import Limits
from ntx_gds.sizes import KIB

CARDS = {
    75: Limits(arch=75, multiprocessors=68, shared_bytes=64 * KIB),
    80: Limits(arch=80, multiprocessors=108, shared_bytes=163 * KIB),
    86: Limits(arch=86, multiprocessors=82, shared_bytes=99 * KIB),
    89: Limits(arch=89, multiprocessors=128, shared_bytes=99 * KIB),
    90: Limits(arch=90, multiprocessors=132, shared_bytes=227 * KIB),
    120: Limits(arch=120, multiprocessors=170, shared_bytes=99 * KIB),
}
