// Consecutive rows of one sequence, as ntx_gds/engine/staging.py describes them.
#pragma once

struct Tile {
    int first_row, rows, sequence;
    int keys;      // that any of its rows sees
    int unmasked;  // leading keys that all of its rows see, but for a window
};
