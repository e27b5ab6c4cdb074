// Consecutive rows of one sequence, as ntx_gds/engine/staging.py describes them.
#pragma once

struct Tile {
    int first_row;
    int rows;
    int sequence;
    int keys;           // how many keys any of its rows sees
    int unmasked_keys;  // how many leading keys all of its rows see, but for a sliding window
};
