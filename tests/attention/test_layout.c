// Who owns which position, and which keys a query sees, against dealing and counting one by one.
// The ranks here are only numbers, so one process checks any grid.
#include <string.h>

#include "attention/ring.h"
#include "tests/support/reference.h"
#include "tests/support/splits.h"

// Returns [shards][shard_rows] positions.
static int *deal(const Layout *l) {
    int *hands = case_alloc((size_t)l->shards * l->shard_rows, sizeof *hands);
    int *held = case_alloc(l->shards, sizeof *held);
    int position = 0;
    for (bool backwards = false; held[0] < l->shard_rows; backwards = l->snake && !backwards)
        for (int turn = 0; turn < l->shards; turn++) {
            int shard = backwards ? l->shards - 1 - turn : turn;
            for (int card = 0; card < l->chunk; card++, position++)
                if (held[shard] < l->shard_rows)
                    hands[shard * l->shard_rows + held[shard]++] = position;
        }
    return hands;
}

static void check_positions(const Layout *l, const int *hands) {
    int dealt = 0;
    for (int shard = 0; shard < l->shards; shard++) {
        const int *hand = hands + shard * l->shard_rows;
        for (int row = 0; row < l->shard_rows; row++) {
            check_near("a position", layout_position(l, shard, row), hand[row], 0);
            if (hand[row] < l->seq_len) dealt++;
        }
        for (int position = 0, before = 0; position <= l->seq_len; position++) {
            check_near("the rows before a position", layout_rows_before(l, shard, position), before,
                       0);
            if (before < l->shard_rows && hand[before] == position) before++;
        }
    }
    check_near("the positions that have a row", dealt, l->seq_len, 0);
}

static void check_spans(const Layout *l, const int *hands, const int *tokens, int doc_token,
                        int sliding_window) {
    int length = l->seq_len, rows = l->shard_rows, *starts = case_alloc(length, sizeof *starts);
    find_starts(starts, tokens, length, doc_token, sliding_window);
    const bool *visible = reference_mask(tokens, length, doc_token, sliding_window);
    for (int shard = 0; shard < l->shards; shard++) {
        bool *met = case_alloc(l->shards, sizeof *met);
        check_that(ring_key_shard(l, shard, 0) == shard, "shard %d starts elsewhere", shard);
        for (int step = 0; step < l->shards; step++) {
            int other = ring_key_shard(l, shard, step);
            check_that(!met[other], "shard %d meets shard %d twice", shard, other);
            met[other] = true;
            Span last = {0, 0};
            for (int row = 0; row < rows; row++) {
                int query = hands[shard * rows + row], wrong = 0;
                Span s = layout_span(l, starts, layout_position(l, shard, row), other);
                for (int j = 0; j < rows; j++) {
                    int key = hands[other * rows + j];
                    bool sees =
                        MAX(query, key) < length ? visible[query * length + key] : query == key;
                    bool in_span = s.lo <= j && j < s.hi;
                    if (sees != in_span) wrong++;
                }
                check_that(!wrong && last.lo <= s.lo && last.hi <= s.hi && s.lo <= s.hi &&
                               s.hi <= rows,
                           "position %d sees rows [%d, %d) of shard %d, after [%d, %d)", query,
                           s.lo, s.hi, other, last.lo, last.hi);
                check_that(step < layout_steps(l, sliding_window) || s.lo == s.hi,
                           "the ring ends before step %d", step);
                last = s;
            }
        }
    }
}

static void check_group(const char *name, Group g, int size, int stride, int rank) {
    int index = rank / stride % size;
    check_that(g.size == size && g.index == index, "rank %d is %d of %d in its %s group", rank,
               g.index, g.size, name);
    for (int i = -size; i < 2 * size; i++)
        check_near(name, group_rank(g, i), rank + ((i + size) % size - index) * stride, 0);
}

static bool same_layout(const Layout *a, const Layout *b) {
    return a->seq_len == b->seq_len && a->shards == b->shards && a->chunk == b->chunk &&
           a->snake == b->snake && a->shard_rows == b->shard_rows;
}

static void check_ranks(const SplitRequest *r, int kv_heads, int ranks, const Layout *l,
                        const int *hands) {
    int degree = ranks / r->dp, ulysses = r->method == ATTENTION_RING ? 1 : degree;
    if (r->method == ATTENTION_HYBRID)
        ulysses = r->ulysses_degree ? r->ulysses_degree : gcd(degree, kv_heads);
    int ring = degree / ulysses;
    check_near("shards", l->shards, r->bitwise.shards ?: ring, 0);
    for (int rank = 0; rank < ranks; rank++) {
        Split s = split_make(r, kv_heads, ranks, rank);
        check_that(same_layout(&s.layout, l), "rank %d has a layout of its own", rank);
        check_group("ulysses", s.ulysses, ulysses, 1, rank);
        check_group("ring", s.ring, ring, ulysses, rank);
        check_group("dp", s.dp, r->dp, degree, rank);
        check_near("slices", s.slices, r->bitwise.shards * r->bitwise.slices / degree ?: 1, 0);
        check_near("rows", s.rows, s.slices * s.slice_rows, 0);
        check_near("all ranks' rows", s.rows * degree, l->shards * l->shard_rows, 0);
        check_near("held shards", s.held_shards * ring, l->shards, 0);
        check_near("the first shard", s.first_shard, s.ring.index * s.held_shards, 0);
        for (int row = 0; row < s.rows && s.rows * degree == l->shards * l->shard_rows; row++)
            check_near("a rank's position", split_position(&s, row),
                       hands[rank % degree * s.rows + row], 0);
    }
}

static void test_random(void) {
    for (int i = 0; i < (test_small ? 60 : 400); i++) {
        Heads h;
        int ranks = random_int(1, 12);
        SplitRequest r = random_request(&h, ranks, i % 10 ? 100 : 700);
        case_begin("layout on %d ranks: %s", ranks, request_flags(&r, h));
        Layout l = split_make(&r, h.kv_heads, ranks, 0).layout;
        const int *hands = deal(&l);
        check_positions(&l, hands);
        check_spans(&l, hands, random_tokens(r.seq_len, 10, random_int(1, r.seq_len)), r.doc_token,
                    test_window);
        check_ranks(&r, h.kv_heads, ranks, &l, hands);
        if (r.bitwise.shards) {
            r.method = ATTENTION_RING;
            r.dp = 1;
            r.ulysses_degree = 0;
            Layout alone = split_make(&r, h.kv_heads, 1, 0).layout;
            check_that(same_layout(&alone, &l), "--bitwise has another layout on one rank");
        }
        case_end();
    }
}

static void example_case(LayoutKind kind, int chunk, int ranks, const char *owners) {
    case_begin("owners are %s", owners);
    SplitRequest r = plain_request(strlen(owners));
    r.layout = kind;
    r.chunk = chunk;
    char *got = case_alloc(r.seq_len + 1, 1);
    for (int rank = 0; rank < ranks; rank++) {
        Split s = split_make(&r, 1, ranks, rank);
        for (int row = 0; row < s.rows; row++)
            if (split_position(&s, row) < r.seq_len) got[split_position(&s, row)] = '0' + rank;
    }
    check_that(strcmp(got, owners) == 0, "they are %s", got);
    case_end();
}

static void test_examples(void) {
    example_case(LAYOUT_CONTIGUOUS, 0, 2, "00001111");
    example_case(LAYOUT_ZIGZAG, 0, 2, "00111100");
    example_case(LAYOUT_STRIPED, 0, 2, "01010101");
    example_case(LAYOUT_ZIGZAG, 0, 2, "0011110");
    example_case(LAYOUT_ZIGZAG, 0, 3, "001122221100");
    example_case(LAYOUT_ZIGZAG, 1, 3, "0122100122100");
    example_case(LAYOUT_CONTIGUOUS, 0, 4, "012");
}

// Too long to deal: the shards' counts of rows before a position must add up to that position.
static void longest_case(SplitRequest r, int ranks) {
    case_begin("layout on %d ranks: %s", ranks, request_flags(&r, (Heads){1, 1, 32}));
    Layout l = split_make(&r, 1, ranks, 0).layout;
    if (r.doc_token != NO_DOCUMENTS) check_that(l.chunk <= 128, "chunks of %d", l.chunk);
    for (int i = 0; i < 20; i++) {
        int position = i ? random_int(0, r.seq_len - 1) : r.seq_len - 1, before = 0, owners = 0;
        for (int shard = 0; shard < l.shards; shard++) {
            int row = layout_rows_before(&l, shard, position);
            before += row;
            if (row < l.shard_rows && layout_position(&l, shard, row) == position) owners++;
        }
        check_that(before == position && owners == 1,
                   "position %d has %d owners and %d rows before it", position, owners, before);
    }
    case_end();
}

static void test_longest(void) {
    const int ranks[] = {1, 7, 64, 1000};
    for (int i = 0; i < COUNT(ranks); i++) {
        SplitRequest r = plain_request((1 << 24) - i % 2);
        for (r.layout = LAYOUT_ZIGZAG; r.layout <= LAYOUT_STRIPED; r.layout++)
            longest_case(r, ranks[i]);
        r.layout = LAYOUT_ZIGZAG;
        r.doc_token = DOC_TOKEN;
        longest_case(r, ranks[i]);
    }
}

int main(int argc, char **argv) {
    const TestGroup groups[] = {{"examples", test_examples, false},
                                {"random", test_random, false},
                                {"longest", test_longest, false}};
    test_main(argc, argv, groups, COUNT(groups));
}
