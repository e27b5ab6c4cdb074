// Reads many small rows of one file through the page cache, in the background.
//
// A reader has one job at a time, and only one thread at a time may call it.
#pragma once

typedef struct RowReader RowReader;

// The result of a job whose file ended before one of its rows did.
enum { ROWS_PAST_END = -1 };

// Starts up to `num_threads` threads, each of which keeps one read in flight. The reader has its
// own copy of the descriptor. Returns NULL if the system refuses that copy or the memory.
RowReader* row_reader_open(int descriptor, int row_bytes, int num_threads);

// Cancels any job, ends the threads and frees the reader.
void row_reader_close(RowReader* reader);

// Cancels any job, and starts to read the row at each of the file offsets into `out`. Both arrays
// must stay alive until the job has been waited for or cancelled.
void row_reader_start(RowReader* reader, const long long* offsets, int num_rows,
                      unsigned char* out);

// Takes part in the job until it has ended. Returns 0, a failed read's errno, or ROWS_PAST_END.
int row_reader_wait(RowReader* reader);
