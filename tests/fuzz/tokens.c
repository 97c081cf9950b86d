// Fuzzes the parsers of data files. Every input is tried under each suffix and --token-type.
#include <stdlib.h>
#include <string.h>

#include "data/formats.h"

static void require(bool holds) {
    if (!holds) abort();
}

// Cleaning drops a BOM and one CR for each CRLF, and nothing else.
static void check_text(uint8_t *bytes, size_t size) {
    size_t dropped = size >= 3 && !memcmp(bytes, "\xef\xbb\xbf", 3) ? 3 : 0;
    for (size_t i = 1; i < size; i++)
        if (bytes[i - 1] == '\r' && bytes[i] == '\n') dropped++;
    uint8_t *clean = malloc(MAX(size - dropped, 1));
    require(clean && format_clean_text(clean, (Bytes){bytes, size}) == (int64_t)(size - dropped));
    free(clean);
}

static bool accepted(const char *error, const TokenFormat *format, int64_t size) {
    if (error) {
        require(*error && !strpbrk(error, "\r\n")); // an error is one line
        return false;
    }
    require(format->offset >= 0 && format->count >= 0 && *format_describe(format).text);
    require(format->offset + format->count * format->width == size);
    Origin origin = format->origin;
    require(origin.vocab <= TOKEN_VOCAB_LIMIT && origin.doc_token >= 0);
    require(origin.doc_token < MAX(origin.vocab, 1));
    return true;
}

int LLVMFuzzerTestOneInput(uint8_t *bytes, size_t size) {
    static const char *const names[] = {"a", "a.txt", "a.bin", "a.npy"};
    Bytes start = {bytes, MIN(size, SNIFF_BYTES)};
    TokenFormat format;
    for (int i = 0; i < COUNT(names); i++)
        for (TokenType type = TYPE_UNSTATED; type <= (i ? TYPE_UNSTATED : TYPE_INT64); type++) {
            const char *error = format_parse(&format, start, size, names[i], type);
            if (!accepted(error, &format, size) || format.count == 0) continue;
            const uint8_t *last = bytes + size - format.width;
            require((uint8_t)format_token(&format, last) == *last);
        }
    enum { BIN_BYTES = 48 }; // of the file that the seeds' .idx describe
    accepted(format_parse_megatron(&format, (Bytes){bytes, size}, BIN_BYTES), &format, BIN_BYTES);
    check_text(bytes, size);
    return 0;
}
