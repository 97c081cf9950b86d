#include "data/formats.h"

#include <ctype.h>
#include <inttypes.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>

enum { SNIFF_BYTES = 1 << 16 }; // how much of a file without a header decides what it is

#define UTF8_BOM "\xef\xbb\xbf"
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
enum { WORD_MAGIC, WORD_VERSION, WORD_COUNT, WORD_TAG, WORD_VOCAB };
enum { VOCAB_TAG = 0x62636f76 }; // "vocb": llm.c leaves these two words zero, prepare.py fills them

static int word(const uint8_t *header, int index) {
    return (int32_t)little_endian(header + 4 * index, 4);
}

// All of llm.c's files start with a date in 2024. One whose magic number is damaged still has a
// count that fits its size, and must not pass for a file without a header.
static bool has_llmc_header(const uint8_t *bytes, int64_t size) {
    if (size >= 4 && word(bytes, WORD_MAGIC) / 10000 == 2024) return true;
    if (size <= HEADER_BYTES) return false;
    int64_t count = word(bytes, WORD_COUNT), rest = size - HEADER_BYTES;
    return (rest == 2 * count || rest == 4 * count) && !word(bytes, 255);
}

static const char *parse_llmc(TokenFormat *format, const uint8_t *bytes, int64_t size) {
    int magic = word(bytes, WORD_MAGIC);
    if (magic != MAGIC_16 && magic != MAGIC_32)
        return problem("has an llm.c header with the magic number %d, but token shards have %d or "
                       "%d; data/prepare.py writes them",
                       magic, MAGIC_16, MAGIC_32);
    if (size < HEADER_BYTES)
        return "is truncated inside its 1024-byte header; copy or write it again";
    bool wide = magic == MAGIC_32, tagged = word(bytes, WORD_TAG) == VOCAB_TAG;
    int version = word(bytes, WORD_VERSION), expected = wide ? 7 : 1;
    if (version != expected)
        return problem("is a shard of version %d, but the magic number %d goes with version %d; "
                       "write it again with data/prepare.py",
                       version, magic, expected);
    *format = (TokenFormat){.kind = wide ? KIND_LLMC_32 : KIND_LLMC_16,
                            .offset = HEADER_BYTES,
                            .count = (uint32_t)word(bytes, WORD_COUNT),
                            .width = wide ? 4 : 2,
                            .vocab = tagged ? word(bytes, WORD_VOCAB) : 0};
    if (tagged && (format->vocab < 1 || format->vocab > TOKEN_VOCAB_LIMIT))
        return problem("has a damaged header, with a vocabulary of %d; write it again",
                       format->vocab);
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
        long_axes += length > 1;
        at = end;
    }
    if (*at != ')') return "has a damaged shape in its .npy header; " NPY_ADVICE;
    if (*fortran == 'T' && long_axes > 1) return "is a matrix in Fortran order; " NPY_ADVICE;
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
    return parse_npy_dict(format, dict) ?: check_count(format, size);
}

// ---- Files without a header ----

static bool is_plain(uint8_t byte) { return (byte >= ' ' && byte <= '~') || isspace(byte); }

// Any bytes are valid uint16, so look for the two likely mistakes.
static const char *parse_headerless(TokenFormat *format, const uint8_t *bytes, int64_t size) {
    int sniffed = MIN(size, SNIFF_BYTES), plain = 0, wide = 0;
    for (int i = 0; i < sniffed; i++) plain += is_plain(bytes[i]);
    for (int i = 0; i + 4 <= sniffed; i += 4)
        wide += little_endian(bytes + i, 2) > 3 && little_endian(bytes + i + 2, 2) <= 3;
    if (sniffed >= 64 && plain == sniffed)
        return "is text, though .bin stands for 16-bit tokens; if text is meant, name it .txt";
    if (sniffed >= 256 && 4 * wide > 0.9 * sniffed)
        return "looks like 32-bit tokens, but a .bin with no header is read as uint16; " NPY_ADVICE;
    if (size % 2)
        return "has no header and an odd number of bytes, so it is truncated or not uint16; copy "
               "it again, or " NPY_ADVICE;
    *format = (TokenFormat){.kind = KIND_HEADERLESS, .count = size / 2, .width = 2};
    return NULL;
}

static bool is_json_lines(Bytes start, const char *name) {
    if (has_suffix(name, ".jsonl") || has_suffix(name, ".ndjson")) return true;
    bool object = starts_with(start, "{\"") || starts_with(start, UTF8_BOM "{\"");
    if (!object || has_suffix(name, ".txt")) return false;
    return memmem(start.data, start.size, "}\n{\"", 4) ||
           memmem(start.data, start.size, "}\r\n{\"", 5);
}

static const char *parse_text(TokenFormat *format, Bytes file, const char *name) {
    Bytes start = {file.data, MIN(file.size, SNIFF_BYTES)};
    if (is_json_lines(start, name))
        return "is JSON Lines; make shards of its text with data/prepare.py FILE --out DIR";
    if (starts_with(start, "\xff\xfe") || starts_with(start, "\xfe\xff"))
        return "is UTF-16 or UTF-32 text; save it as UTF-8, or make shards of it with "
               "data/prepare.py FILE --out DIR";
    const uint8_t *nul = start.size ? memchr(start.data, 0, start.size) : NULL;
    if (nul)
        return problem("is UTF-16, or a binary file of no known kind (byte %td is NUL); give UTF-8 "
                       "text, llm.c shards, .npy, or uint16 tokens in a file named .bin",
                       nul - start.data);
    *format = (TokenFormat){.kind = KIND_TEXT, .count = file.size, .width = 1};
    return NULL;
}

// ---- Telling them apart ----

const char *format_parse(TokenFormat *format, Bytes file, const char *name) {
    if (file_disguise(file)) return file_disguise(file);
    if (starts_with(file, NPY_MAGIC)) return parse_npy(format, file.data, file.size);
    if (has_llmc_header(file.data, file.size)) return parse_llmc(format, file.data, file.size);

    bool bin = has_suffix(name, ".bin"), npy = has_suffix(name, ".npy");
    if (file.size == 0 && (bin || npy)) return "is empty; write it again, or leave it out";
    if (npy) return "does not start as a .npy file does; " NPY_ADVICE;
    return bin ? parse_headerless(format, file.data, file.size) : parse_text(format, file, name);
}

const char *format_describe(TokenKind kind) {
    static const char *const words[] = {
        [KIND_TEXT] = "text, one token per byte",
        [KIND_LLMC_16] = "llm.c shards, 16-bit",
        [KIND_LLMC_32] = "llm.c shards, 32-bit",
        [KIND_NPY] = ".npy integers",
        [KIND_HEADERLESS] = ".bin with no header, assumed to be uint16",
    };
    return words[kind];
}

int64_t format_token(const TokenFormat *format, const uint8_t *bytes, int64_t index) {
    uint64_t bits = little_endian(bytes + format->offset + index * format->width, format->width);
    int spare = format->is_signed ? 64 - 8 * format->width : 0; // the shifts extend the sign
    return (int64_t)(bits << spare) >> spare;
}

int64_t format_clean_text(uint8_t *out, Bytes text) {
    int64_t kept = 0;
    for (size_t i = starts_with(text, UTF8_BOM) ? 3 : 0; i < text.size; i++)
        if (text.data[i] != '\r' || i + 1 == text.size || text.data[i + 1] != '\n')
            out[kept++] = text.data[i];
    return kept;
}
