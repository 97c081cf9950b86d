// What a data file holds, told from its bytes and its suffix. Nothing here opens a file or exits.
#pragma once
#include "runtime/disk.h"

enum { TOKEN_VOCAB_LIMIT = 1 << 24 }; // the largest vocabulary that a file may record

typedef enum { KIND_TEXT, KIND_LLMC_16, KIND_LLMC_32, KIND_NPY, KIND_HEADERLESS } TokenKind;

typedef struct {
    TokenKind kind;
    int64_t offset, count; // the tokens fill the file from byte `offset` to its end
    int width;             // bytes per token, little-endian
    bool is_signed;
    int vocab; // the tokenizer's, in a file from prepare.py; else 0
} TokenFormat;

// Returns NULL, or a problem that is worded to follow the file's name. It reads only the start.
const char *format_parse(TokenFormat *format, Bytes file, const char *name);

const char *format_describe(TokenKind kind);
int64_t format_token(const TokenFormat *format, const uint8_t *bytes, int64_t index);

// Copies text without its BOM and with CRLF as LF. Returns the new size, which is no larger.
int64_t format_clean_text(uint8_t *out, Bytes text);
