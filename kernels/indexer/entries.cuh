// Finds the entries that a row sees in a cache that has one for every `ratio` tokens.
//
// A key index is a token's index in its sequence's page table, and an entry goes by that of its
// last token. backend/cpu/entries.py is the specification.
#pragma once
#include "attention/kv.cuh"
#include "attention/tree_mask.cuh"

constexpr int NO_KEY = -1;  // It pads a row's picks.

struct Entries {
    const u8* pages;
    long long page_bytes;
    const int* page_table;
    const u8* tree_pages;  // If not null, it has the entries that a tree's nodes complete.
    long long tree_page_bytes;
    const int* tree_page_table;
    int entry_bytes;
    int tree_slot_bytes;
};

// The batch's metadata that says what each row sees.
struct RowTable {
    const int* sequences;  // [row]
    const int* visible;    // [row]: how many leading keys the row sees
    const u32* tree_mask;  // [row][mask_words]: which of the keys after those it sees
    int table_pitch;       // of the page tables, which are [sequence][table_pitch]
    int mask_words;
};

// The tokens that one row sees: the committed ones, and then its path in a tree.
struct Text {
    const u32* tree_mask;
    int table_row;  // where its sequence starts in a page table
    int visible;
    int tokens;

    // Returns the key index of one of its tokens.
    __forceinline__ int key_of(int token) const {
        return token < visible ? token : visible + node_at_depth(tree_mask, token - visible);
    }

    // Returns the key index of one of its entries.
    __forceinline__ int key_of_entry(int entry, int ratio) const {
        return key_of((entry + 1) * ratio - 1);
    }
};

__forceinline__ Text text_of(const RowTable& rows, int row) {
    Text text;
    text.tree_mask = rows.tree_mask + row * rows.mask_words;
    text.table_row = rows.sequences[row] * rows.table_pitch;
    text.visible = rows.visible[row];
    text.tokens = text.visible;
    for (int word = 0; word < rows.mask_words; word++) {
        text.tokens += __popc(text.tree_mask[word]);
    }
    return text;
}

__forceinline__ const u8* entry_address(const Entries& entries, int ratio, const Text& text,
                                        u32 key) {
    const int table_index = text.table_row + key / PAGE_SIZE;
    if (ratio > 1 && entries.tree_pages && key >= text.visible) {
        const u8* page =
            entries.tree_pages + entries.tree_page_table[table_index] * entries.tree_page_bytes;
        return page + key % PAGE_SIZE * entries.tree_slot_bytes;
    }
    const u8* page = entries.pages + entries.page_table[table_index] * entries.page_bytes;
    return page + key % PAGE_SIZE / ratio * entries.entry_bytes;
}
