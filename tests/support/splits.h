// Ways to split a sequence over the ranks of a test, and the way back to a whole sequence.
#pragma once
#include "attention/split.h"
#include "model/ops.h"
#include "tests/support/check.h"

enum { DOC_TOKEN = 3 };

// Of the case at hand, or 0. Each of the next two functions sets it.
extern int test_window;

// The ring in the default layout, with one group, no documents and no sliding window.
SplitRequest plain_request(int seq_len);

// Any request that is valid for `ranks` ranks, and head counts that go with it.
SplitRequest random_request(Heads *h, int ranks, int longest);

// A head size that the back end has: `any` if it takes all, else `tensor_cores`, or 64.
int head_size(int any, int tensor_cores);

// As the flags of train. Valid until the next call.
const char *request_flags(const SplitRequest *request, Heads h);

// Tokens below `vocab`, among which DOC_TOKEN comes once in `doc_length`, or never if that is 0.
int *random_tokens(int count, int vocab, int doc_length);

// Collective, unless the split is for one rank. From each rank's mine[rows][width], returns
// [dp][seq_len][width] in order of position, and checks that each position has one owner.
double *gather_sequences(const Split *split, const double *mine, int width);
