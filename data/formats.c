#include "data/formats.h"

#include <ctype.h>
#include <inttypes.h>

#define NPY_MAGIC "\x93NUMPY"
#define NPY_ADVICE "save it with numpy.save(path, tokens.astype('<u4').ravel())"

static uint64_t little_endian(const uint8_t *bytes, int width) {
    uint64_t value = 0;
    for (int i = 0; i < width; i++) value |= (uint64_t)bytes[i] << 8 * i;
    return value;
}

static bool has_suffix(const char *name, const char *suffix) {
    const char *dot = strrchr(name, '.');
    return dot && !strcasecmp(dot, suffix);
}

// A header's count must match the file's size. This divides, so no count can overflow it.
static const char *check_count(const TokenFormat *format, int64_t size) {
    int64_t bytes = size - format->offset, held = bytes / format->width;
    if (held < format->count)
        return problem("is truncated: its header promises %" PRId64 " tokens and it holds %" PRId64
                       "; copy or write it again",
                       format->count, held);
    if (held > format->count || bytes % format->width)
        return problem("is longer than its header says: %" PRId64 " tokens of %d bytes, in %" PRId64
                       " bytes; write it again, and give several files rather than joining them",
                       format->count, format->width, bytes);
    return format->count ? NULL : "is empty: it has a header and no tokens; leave it out";
}

// ---- llm.c's token files: 256 int32 words, then the tokens ----

enum { HEADER_BYTES = 1024, MAGIC_16 = 20240520, MAGIC_32 = 20240801 };
typedef struct {
    int32_t magic, version;
    uint32_t count;
    char tag[4]; // "vocb": prepare.py fills the fields from here on, and llm.c does not
    Origin origin;
    int32_t unused[248];
} Header;
_Static_assert(sizeof(Header) == HEADER_BYTES, "");

// All of llm.c's files start with a date in 2024. One whose magic number is damaged still has a
// count that fits its size, and must not pass for a file without a header.
static bool has_llmc_header(const Header *h, int64_t size, bool guess) {
    if (!guess) return h->magic == MAGIC_16 || h->magic == MAGIC_32;
    int64_t count = h->count, rest = size - HEADER_BYTES;
    bool fits = rest > 0 && (rest == 2 * count || rest == 4 * count) && !h->unused[247];
    return fits || h->magic / 10000 == 2024;
}

static const char *parse_llmc(TokenFormat *format, const Header *h, int64_t size) {
    int magic = h->magic, version = h->version;
    if (magic != MAGIC_16 && magic != MAGIC_32)
        return problem("has an llm.c header with the magic number %d, but token shards have %d or "
                       "%d; %s writes them",
                       magic, MAGIC_16, MAGIC_32, prepare_command());
    if (size < HEADER_BYTES)
        return "is truncated inside its 1024-byte header; copy or write it again";
    bool wide = magic == MAGIC_32, tagged = !memcmp(h->tag, "vocb", 4);
    int expected = wide ? 7 : 1;
    if (version != expected)
        return problem("is a shard of version %d, but the magic number %d goes with version %d; "
                       "write it again with %s",
                       version, magic, expected, prepare_command());
    *format = (TokenFormat){.kind = wide ? KIND_LLMC_32 : KIND_LLMC_16,
                            .offset = HEADER_BYTES,
                            .count = h->count,
                            .width = wide ? 4 : 2};
    Origin origin = h->origin;
    if (tagged && (origin.vocab > TOKEN_VOCAB_LIMIT || origin.doc_token < 0 ||
                   origin.doc_token >= origin.vocab))
        return problem("has a damaged header, with a vocabulary of %d and the document token %d; "
                       "write it again",
                       origin.vocab, origin.doc_token);
    if (tagged) format->origin = origin;
    return check_count(format, size);
}

// ---- .npy: a Python dict, as in {'descr': '<u2', 'fortran_order': False, 'shape': (7, 3), } ----

static const char *npy_value(const char *dict, const char *quoted_key) {
    const char *at = strstr(dict, quoted_key);
    if (!at) return "";
    at += strlen(quoted_key);
    return at + strspn(at, ": ");
}

static const char *parse_npy_dict(TokenFormat *format, const char *dict) {
    const char *descr = npy_value(dict, "'descr'"), *at = npy_value(dict, "'shape'");
    const char *fortran = npy_value(dict, "'fortran_order'");
    if (!*descr || *at != '(' || (*fortran != 'T' && *fortran != 'F'))
        return "has a damaged .npy header, without descr, fortran_order or shape; " NPY_ADVICE;

    char type[16] = "records";
    sscanf(descr, "'%15[<>|=a-zA-Z0-9]", type);
    if (strlen(type) != 3 || type[0] != '<' || !strchr("iu", type[1]) || !strchr("248", type[2]))
        return problem("holds '%s', not little-endian integers of 16, 32 or 64 bits; " NPY_ADVICE,
                       type);
    format->is_signed = type[1] == 'i';
    format->width = type[2] - '0';

    int long_axes = 0;
    format->count = 1;
    for (at += 1 + strspn(at + 1, " "); isdigit((uint8_t)*at); at += strspn(at, "L, ")) {
        char *end;
        int64_t length = strtoll(at, &end, 10);
        if (length == INT64_MAX || __builtin_mul_overflow(format->count, length, &format->count))
            return "has a .npy shape that overflows 64 bits; " NPY_ADVICE;
        if (length > 1) long_axes++;
        at = end;
    }
    if (*at != ')') return "has a damaged shape in its .npy header; " NPY_ADVICE;
    if (*fortran == 'T' && long_axes > 1) return "is a matrix in Fortran order; " NPY_ADVICE;
    return NULL;
}

// prepare.py adds a comment to the dict, which NumPy skips: "# vocb 49152 1 00c0ffee00c0ffee 512",
// and since version 0.2.0 two more numbers.
static const char *parse_npy_note(TokenFormat *format, const char *dict) {
    char *at = strstr(dict, "# vocb ");
    if (!at) return NULL;
    long vocab = strtol(at + 7, &at, 10), doc_token = strtol(at, &at, 10);
    uint64_t fingerprint = strtoull(at, &at, 16);
    char *end; // a field that is missing or no number stops all that follow it
    unsigned long pack = strtol(at, &end, 10), longest = strtol(end, &end, 10);
    if (end == at || vocab > TOKEN_VOCAB_LIMIT || doc_token < 0 || doc_token >= vocab ||
        MAX(pack, longest) > INT32_MAX)
        return "has a damaged note of its tokenizer in its .npy header; write it again";
    format->origin = (Origin){vocab, doc_token, fingerprint};
    format->pack = pack;
    format->longest_conversation = longest;
    format->unserved_doc_token = strtol(end, NULL, 10);
    return NULL;
}

static const char *parse_npy(TokenFormat *format, const uint8_t *bytes, int64_t size) {
    if (size < 12) return "is truncated inside its .npy header; copy or write it again";
    int version = bytes[6], start = version == 1 ? 10 : 12;
    if (version < 1 || version > 3)
        return problem("is a .npy file of version %d, not 1, 2 or 3; " NPY_ADVICE, version);
    int64_t length = little_endian(bytes + 8, start - 8);
    if (length > size - start)
        return problem("is truncated or damaged: its .npy header claims %" PRId64
                       " bytes of a file of %" PRId64 "; copy or write it again",
                       length, size);
    char dict[2048] = ""; // past this, an array of integers has only padding
    memcpy(dict, bytes + start, MIN(length, (int64_t)sizeof dict - 1));
    *format = (TokenFormat){.kind = KIND_NPY, .offset = start + length};
    return parse_npy_dict(format, dict) ?: parse_npy_note(format, dict) ?: check_count(format, size);
}

// ---- Megatron's .idx: a header, each sequence's length as int32, then its offset as int64 ----

const char *format_parse_megatron(TokenFormat *format, Bytes index, int64_t size) {
    enum { VERSION_AT = 9, TYPE_AT = 17, COUNT_AT = 18, FAIRSEQ_BYTES = 26, MEGATRON_BYTES = 34 };
    static const int widths[] = {[1] = 1, [3] = -2, [4] = -4, [5] = -8, [8] = 2}; // < 0: signed
    const char *damaged = "has a truncated or damaged .idx; copy it again, or give --token-type";
    if (index.size < MEGATRON_BYTES || little_endian(index.data + VERSION_AT, 8) != 1)
        return damaged;
    int type = index.data[TYPE_AT], width = type < COUNT(widths) ? widths[type] : 0;
    if (!width) return problem("has the unknown type %d in its .idx; give --token-type", type);
    uint64_t count = little_endian(index.data + COUNT_AT, 8);
    if (count == 0 || count > index.size) return damaged;
    size_t header = index.size == FAIRSEQ_BYTES + 12 * count ? FAIRSEQ_BYTES : MEGATRON_BYTES;
    if (index.size < header + 12 * count) return damaged;
    uint64_t last_length = little_endian(index.data + header + 4 * count - 4, 4),
             last_offset = little_endian(index.data + header + 12 * count - 8, 8);
    if (last_offset >> 62) return damaged;
    *format = (TokenFormat){.kind = KIND_MEGATRON, .width = abs(width), .is_signed = width < 0};
    format->count = last_offset / format->width + last_length;
    return check_count(format, size);
}

// ---- Files without a header ----

#define TYPE_ADVICE "give --token-type uint16, uint32, int32 or int64"

// The upper 16 bits of a wider token are 3 at most, or all ones in padding like -100.
static bool looks_wider(Bytes start) {
    int used[2] = {0}, large[2] = {0}; // among the lower halves, and the upper
    for (size_t i = 0; i < start.size / 2; i++) {
        int half = little_endian(start.data + 2 * i, 2);
        if (half != 0) used[i % 2]++;
        if (half > 3 && half != 0xffff) large[i % 2]++;
    }
    return (used[0] >= 16 && !used[1]) || (large[0] >= 32 && 10 * large[1] < large[0]);
}

// Any bytes would pass as tokens, so this looks for text, and for tokens of another width.
static const char *parse_raw(TokenFormat *format, Bytes start, int64_t size, TokenType type) {
    size_t plain = 0;
    for (size_t i = 0; i < start.size; i++)
        if (isprint(start.data[i]) || isspace(start.data[i])) plain++;
    if (type == TYPE_UNSTATED && plain >= 64 && plain == start.size)
        return "is text, but .bin stands for tokens; name it .txt, or for tokens " TYPE_ADVICE;
    if (type == TYPE_UNSTATED && looks_wider(start))
        return "looks like 32-bit or 64-bit tokens, but has no header to say so; " TYPE_ADVICE;
    static const int widths[] = {
        [TYPE_UINT16] = 2, [TYPE_UINT32] = 4, [TYPE_INT32] = 4, [TYPE_INT64] = 8};
    int width = widths[type == TYPE_UNSTATED ? TYPE_UINT16 : type];
    if (size % width)
        return problem("has no header and an odd number of bytes for tokens of %d each; copy it "
                       "again, or " TYPE_ADVICE,
                       width);
    *format = (TokenFormat){
        .kind = KIND_RAW, .count = size / width, .width = width, .is_signed = type >= TYPE_INT32};
    return NULL;
}

// A file is JSON Lines if its suffix says so, if its first two lines each start an object, or if
// the first does and runs past the bytes that were read.
static bool is_json_lines(Bytes start, const char *name) {
    if (has_suffix(name, ".jsonl") || has_suffix(name, ".ndjson")) return true;
    char text[SNIFF_BYTES + 1] = "";
    Bytes body = without_bom(start);
    if (body.size) memcpy(text, body.data, body.size);
    const char *at = text + strspn(text, " \t\r\n");
    if (has_suffix(name, ".txt") || *at != '{' || at[1 + strspn(at + 1, " ")] != '"') return false;
    at += strcspn(at, "\n");
    at += strspn(at, " \t\r\n");
    return *at == '{' || (!*at && start.size == SNIFF_BYTES);
}

static const char *parse_text(TokenFormat *format, Bytes start, int64_t size, const char *name) {
    if (is_json_lines(start, name))
        return problem("is JSON Lines; make shards of its text with %s FILE --out DIR",
                       prepare_command());
    if (starts_with(start, "\xff\xfe") || starts_with(start, "\xfe\xff"))
        return problem("is UTF-16 or UTF-32 text; save it as UTF-8, or make shards of it with "
                       "%s FILE --out DIR",
                       prepare_command());
    const uint8_t *nul = start.size ? memchr(start.data, 0, start.size) : NULL;
    if (nul)
        return problem("is UTF-16, or a binary file of no known kind (byte %td is NUL); give UTF-8 "
                       "text, llm.c shards or .npy, or for bare tokens " TYPE_ADVICE,
                       nul - start.data);
    *format = (TokenFormat){.kind = KIND_TEXT, .count = size, .width = 1};
    return NULL;
}

// ---- Telling them apart ----

const char *format_parse(TokenFormat *format, Bytes start, int64_t size, const char *name,
                         TokenType type) {
    bool guess = type == TYPE_UNSTATED; // with --token-type, only a whole header counts
    if (guess && file_disguise(start)) return file_disguise(start);
    if (starts_with(start, MEGATRON_MAGIC)) return "is a Megatron index; give its .bin instead";
    if (starts_with(start, NPY_MAGIC)) return parse_npy(format, start.data, size);
    Header header = {0};
    if (size >= 4) memcpy(&header, start.data, MIN(start.size, sizeof header));
    if (has_llmc_header(&header, size, guess)) return parse_llmc(format, &header, size);

    bool raw = !guess || has_suffix(name, ".bin"), npy = has_suffix(name, ".npy");
    if (size == 0 && (raw || npy)) return "is empty; write it again, or leave it out";
    if (raw) return parse_raw(format, start, size, type);
    if (npy) return "does not start as a .npy file does; if it is bare tokens, " TYPE_ADVICE;
    return parse_text(format, start, size, name);
}

Text format_describe(const TokenFormat *format) {
    static const char *const words[] = {
        [KIND_TEXT] = "text, one token per byte", [KIND_LLMC_16] = "llm.c shards, 16-bit",
        [KIND_LLMC_32] = "llm.c shards, 32-bit",  [KIND_NPY] = ".npy integers",
        [KIND_RAW] = "no header, assumed to be",  [KIND_MEGATRON] = "Megatron's,",
    };
    Text type = text_of(" %sint%d", format->is_signed ? "" : "u", 8 * format->width);
    return text_of("%s%s", words[format->kind], format->kind >= KIND_RAW ? type.text : "");
}

int64_t format_token(const TokenFormat *format, const uint8_t *bytes) {
    int spare = format->is_signed ? 64 - 8 * format->width : 0; // the shifts extend the sign
    return (int64_t)(little_endian(bytes, format->width) << spare) >> spare;
}

int64_t format_clean_text(uint8_t *out, Bytes text) {
    int64_t kept = 0;
    text = without_bom(text);
    for (size_t i = 0; i < text.size; i++)
        if (text.data[i] != '\r' || i + 1 == text.size || text.data[i + 1] != '\n')
            out[kept++] = text.data[i];
    return kept;
}
