"""A RoPE's table is accurate, and a position's row does not depend on the rest of the batch."""

import numpy as np
import pytest

from ntx_gds.models.rope import Rope

_SCATTERED = np.random.default_rng(0).integers(0, 1 << 20, 40).tolist()
POSITIONS = [*range(300), *_SCATTERED, 130, 130, 129]


def cos_sin(rope, positions):
    table = np.full((len(positions), len(rope.inv_freq), 2), np.nan, np.float32)
    rope.write_cos_sin(positions, table)
    return table


@pytest.mark.parametrize("pairs", [11, 64, 67, 256])
def test_the_table_has_each_positions_cosines_and_sines(pairs):
    inv_freq = 1e4 ** -(np.arange(pairs) / pairs)
    rope = Rope(inv_freq, freq_base=1e4, mscale=1.25, position_offset=-3)
    table = cos_sin(rope, POSITIONS)

    angles = np.outer(np.array(POSITIONS) - 3, inv_freq)
    expected = 1.25 * np.stack([np.cos(angles), np.sin(angles)], axis=-1)
    np.testing.assert_allclose(table, expected, rtol=0, atol=3e-7)
    one_by_one = np.concatenate([cos_sin(rope, [position]) for position in POSITIONS])
    assert np.array_equal(table, one_by_one)
