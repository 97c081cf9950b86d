#include "attention/split.h"

#include "backend/host/ranks.h"

enum {
    ROW_MULTIPLE = 8,     // 16 bytes of bf16, which cuBLAS needs for full speed
    DOCUMENT_CHUNK = 128, // one tile of queries: fine enough to share out every document evenly
};

static Text divisors(int n) { // "1, 2, 3, 6"
    Text list = {"1"};
    for (int d = 2; d <= n; d++)
        if (n % d == 0) list = text_of("%s, %d", list.text, d);
    return list;
}

Text bitwise_text(Bitwise b) {
    return text_of("%d%s", b.shards, text_if(b.slices > 1, "x%d", b.slices));
}

// Each rank of the ring must hold whole shards, and each rank whole slices.
bool split_suits(Bitwise b, int degree, int ulysses) {
    return b.shards % (degree / ulysses) == 0 && b.shards * b.slices % degree == 0;
}

// The largest Ulysses groups make the shortest ring, so if any split of a degree suits, that does.
static void refuse_for_bitwise(Bitwise b, int kv_heads, int degree, int ulysses) {
    Text hybrid = {"1"};
    for (int d = 2; d <= b.shards * b.slices; d++)
        if (split_suits(b, d, gcd(d, kv_heads))) hybrid = text_of("%s, %d", hybrid.text, d);
    Text cause = text_of("the CP degree (%d) does not divide", degree);
    if (b.shards * b.slices % degree == 0)
        cause = text_of("the ring size (%d) does not divide the shards of", degree / ulysses);
    int most = gcd(degree, kv_heads);
    Text other = bitwise_text((Bitwise){degree / most, most});
    refuse("%s --bitwise %s; these degrees work: %s%s. On these ranks, use --attention hybrid "
           "--ulysses-degree %d%s",
           cause.text, bitwise_text(b).text, hybrid.text,
           text_if(b.slices > 1,
                   " with --attention hybrid and %d KV heads, and %s with --attention ring",
                   kv_heads, divisors(b.shards).text),
           most, text_if(!split_suits(b, degree, most), " --bitwise %s", other.text));
}

static int ulysses_degree(const SplitRequest *request, int kv_heads, int degree) {
    int most = gcd(degree, kv_heads);
    int asked = request->method == ATTENTION_RING ? 1 : request->ulysses_degree;
    if (!split_suits(request->bitwise, degree, most))
        refuse_for_bitwise(request->bitwise, kv_heads, degree, most);
    if (request->method == ATTENTION_ULYSSES && most != degree)
        refuse("--attention ulysses needs the CP degree (%d) to divide the KV heads (%d); use "
               "--attention hybrid --ulysses-degree %d",
               degree, kv_heads, most);
    if (!asked) return most;
    if (most % asked) {
        Text working = {""};
        for (int u = 1; u < most; u++)
            if (most % u == 0 && split_suits(request->bitwise, degree, u))
                working = text_of("%s%d, ", working.text, u);
        refuse("--ulysses-degree %d must divide both the CP degree (%d) and the KV heads (%d); "
               "these work: %s%d",
               asked, degree, kv_heads, working.text, most);
    }
    if (!split_suits(request->bitwise, degree, asked))
        refuse_for_bitwise(request->bitwise, kv_heads, degree, asked);
    return asked;
}

bool split_works(const SplitRequest *request, int kv_heads, int ranks) {
    int degree = ranks / request->dp, most = gcd(degree, kv_heads);
    int ulysses = request->method == ATTENTION_RING ? 1 : request->ulysses_degree;
    if (request->method == ATTENTION_ULYSSES && most != degree) return false;
    return ranks % request->dp == 0 && most % (ulysses ?: most) == 0 &&
           split_suits(request->bitwise, degree, ulysses ?: most);
}

static Layout deal(const SplitRequest *request, int shards, int slices_per_shard) {
    Layout layout = {.seq_len = request->seq_len, .shards = shards, .chunk = 1};
    if (request->layout == LAYOUT_CONTIGUOUS) layout.chunk = ceil_div(layout.seq_len, shards);
    if (request->layout == LAYOUT_ZIGZAG) {
        layout.snake = true;
        layout.chunk = ceil_div(layout.seq_len, 2 * shards);
        if (request->doc_token != NO_DOCUMENTS) layout.chunk = MIN(layout.chunk, DOCUMENT_CHUNK);
        if (request->chunk) layout.chunk = request->chunk;
    }
    // Chunks are dealt to the shards back and forth. The last, partial round starts at the first or
    // the last shard, so one of those two has the most rows.
    int rows = MAX(layout_rows_before(&layout, 0, layout.seq_len),
                   layout_rows_before(&layout, shards - 1, layout.seq_len));
    layout.shard_rows = round_up(rows, ROW_MULTIPLE * slices_per_shard);
    return layout;
}

// The ranks that differ from `rank` only along the axis of the grid that has this size and stride.
static Group axis(int rank, int size, int stride) {
    int index = rank / stride % size;
    return (Group){.size = size, .index = index, .first = rank - index * stride, .stride = stride};
}

Split split_make(const SplitRequest *request, int kv_heads, int ranks, int rank) {
    if (ranks % request->dp)
        refuse("--dp %d does not divide the rank count (%d); these do: %s", request->dp, ranks,
               divisors(ranks).text);
    int degree = ranks / request->dp, fsdp = MAX(request->fsdp, 1);
    if (ranks % fsdp)
        refuse("--fsdp %d does not divide the rank count (%d); these do: %s", fsdp, ranks,
               divisors(ranks).text);
    int ulysses = ulysses_degree(request, kv_heads, degree), ring = degree / ulysses;

    // With --bitwise, the shards and slices do not depend on the ranks at all.
    int shards = request->bitwise.shards ?: ring;
    int slices_per_shard = request->bitwise.slices ?: ulysses;

    Split s = {.layout = deal(request, shards, slices_per_shard),
               .dp = axis(rank, request->dp, degree),
               .ring = axis(rank, ring, ulysses),
               .ulysses = axis(rank, ulysses, 1),
               .fsdp = axis(rank, fsdp, 1),
               .doc_token = request->doc_token,
               .fixed_slices = request->bitwise.shards * request->bitwise.slices,
               .slices = shards * slices_per_shard / degree,
               .held_shards = shards / ring};
    if ((int64_t)s.held_shards * s.layout.shard_rows > INT32_MAX / 4)
        refuse("--chunk %d pads %d shards to %d rows each; use a smaller --chunk", s.layout.chunk,
               shards, s.layout.shard_rows);
    s.slice_rows = s.layout.shard_rows / slices_per_shard;
    s.rows = s.slices * s.slice_rows;
    s.first_shard = s.ring.index * s.held_shards;
    return s;
}

int64_t split_position(const Split *split, int row) {
    int held_row = split->ulysses.index * split->rows + row, shard_rows = split->layout.shard_rows;
    return layout_position(&split->layout, split->first_shard + held_row / shard_rows,
                           held_row % shard_rows);
}
