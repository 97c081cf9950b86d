// Fuzzes the parsers of data files. Every input is tried under each suffix that has a meaning.
#include <stdlib.h>
#include <string.h>

#include "data/formats.h"

static void require(bool holds) {
    if (!holds) abort();
}

// Cleaning drops a BOM and one CR for each CRLF, and nothing else.
static void check_text(uint8_t *bytes, size_t size) {
    size_t dropped = size >= 3 && !memcmp(bytes, "\xef\xbb\xbf", 3) ? 3 : 0;
    for (size_t i = 1; i < size; i++) dropped += bytes[i - 1] == '\r' && bytes[i] == '\n';
    uint8_t *clean = malloc(MAX(size - dropped, 1));
    require(clean && format_clean_text(clean, (Bytes){bytes, size}) == (int64_t)(size - dropped));
    free(clean);
}

int LLVMFuzzerTestOneInput(uint8_t *bytes, size_t size) {
    static const char *const names[] = {"a", "a.txt", "a.bin", "a.npy"};
    for (int i = 0; i < COUNT(names); i++) {
        TokenFormat format;
        const char *error = format_parse(&format, (Bytes){bytes, size}, names[i]);
        if (error) {
            require(*error && !strpbrk(error, "\r\n")); // an error is one line
            continue;
        }
        require(format.offset >= 0 && format.count >= 0 && *format_describe(format.kind));
        require(format.offset + format.count * format.width == (int64_t)size);
        require(format.vocab >= 0 && format.vocab <= TOKEN_VOCAB_LIMIT);
        if (format.count == 0) continue;
        int64_t last = format_token(&format, bytes, format.count - 1);
        require((uint8_t)last == bytes[size - format.width]);
    }
    check_text(bytes, size);
    return 0;
}
