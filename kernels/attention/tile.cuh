// A tile is some consecutive rows of one sequence. The host cuts each batch into tiles, and uploads
// them with the batch's other metadata.
#pragma once

struct Tile {
    int first_row;
    int rows;
    int sequence;
    int keys;           // how many keys any of its rows sees
    int unmasked_keys;  // how many leading keys all of its rows see, but for a sliding window
};
