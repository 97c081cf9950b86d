// What a data file holds, told from its bytes and its suffix. Nothing here opens a file or exits.
#pragma once
#include "backend/host/disk.h"

enum { BYTES_FINGERPRINT = 1 };
enum { TOKEN_VOCAB_LIMIT = 1 << 24 }; // the largest vocabulary that a file may record
enum { SNIFF_BYTES = 1 << 16 };       // how much of a file decides what it is

typedef enum { KIND_TEXT, KIND_LLMC_16, KIND_LLMC_32, KIND_NPY, KIND_RAW, KIND_MEGATRON } TokenKind;
typedef enum { TYPE_UNSTATED = -1, TYPE_UINT16, TYPE_UINT32, TYPE_INT32, TYPE_INT64 } TokenType;

// What prepare.py records of its tokenizer. Other files leave it zero, and older shards have only
// the vocabulary's size.
typedef struct {
    int vocab, doc_token;
    uint64_t fingerprint; // docs/data.md defines it
} Origin;

typedef struct {
    TokenKind kind;
    int64_t offset, count; // the tokens fill the file from byte `offset` to its end
    int width;             // bytes per token, little-endian
    bool is_signed;
    Origin origin;
    int pack;                 // the length of the runs that prepare.py --pack made, or 0
    int longest_conversation; // in tokens, or 0 if it records none
    bool unserved_doc_token;  // the chat template does not write the document token
} TokenFormat;

// In such a file, a token that is stored as ~id is an input but no target.
static inline bool format_has_masks(const TokenFormat *f) {
    return f->kind == KIND_NPY && f->is_signed;
}

// These return NULL, or a problem that is worded to follow the file's name. The file has `size`
// bytes; `start` is its first SNIFF_BYTES, and `index` is all of the Megatron .idx beside it.
const char *format_parse(TokenFormat *format, Bytes start, int64_t size, const char *name,
                         TokenType type);
const char *format_parse_megatron(TokenFormat *format, Bytes index, int64_t size);
#define MEGATRON_MAGIC "MMIDIDX"

Text format_describe(const TokenFormat *format);
int64_t format_token(const TokenFormat *format, const uint8_t *bytes); // the one that starts there

// Copies text without its BOM and with CRLF as LF. Returns the new size, which is no larger.
int64_t format_clean_text(uint8_t *out, Bytes text);
