// What a data file holds, told from its bytes and its suffix. Nothing here opens a file or exits.
#pragma once
#include "runtime/common.h"

enum { TOKEN_VOCAB_LIMIT = 1 << 24 }; // the largest vocabulary that a shard may record

typedef enum { KIND_TEXT, KIND_SHARD_16, KIND_SHARD_32, KIND_NPY, KIND_HEADERLESS } TokenKind;

typedef struct {
    TokenKind kind;
    int64_t offset, count; // the tokens fill the file from byte `offset` to its end
    int width;             // bytes per token, little-endian
    bool is_signed;
    int vocab; // the tokenizer's, in a shard from prepare.py; else 0
} TokenFormat;

// Returns NULL, or what is wrong and what would work, worded to follow the file's name and valid
// until the next call. It reads only the start of a large file.
const char *format_parse(TokenFormat *format, const uint8_t *bytes, int64_t size, const char *name);

const char *format_describe(TokenKind kind);
int64_t format_token(const TokenFormat *format, const uint8_t *bytes, int64_t index);

// Copies text without its BOM and with CRLF as LF. Returns the new size, which is at most `size`.
int64_t format_clean_text(uint8_t *out, const uint8_t *text, int64_t size);
