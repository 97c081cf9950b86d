#include <dirent.h>
#include <fnmatch.h>
#include <regex.h>

#include "run/checkpoint/checkpoint.h"

// What transformers may load with a tokenizer. scripts/context_tools/tokenizer_files.py has the
// same list.
#define TEMPLATES "additional_chat_templates"
#define VOCABULARIES                                                                               \
    "tokenizer.json|vocab.json|vocab.txt|tekken.json|@(tokenizer|spiece|tiktoken).model*|*."       \
    "tiktoken"
#define OTHERS                                                                                     \
    "tokenizer*.json|merges.txt|added_tokens.json|special_tokens_map.json|tokenization_*.py|"      \
    "chat_template.*|" TEMPLATES "/*.jinja"
#define LIMITS                                                                                     \
    "model_max_length|max_length|max_len|max_sequence_length|max_seq_len|max_seq_length|"          \
    "seq_length|n_positions"

static bool matches(const char *pattern, const char *name) {
    return !fnmatch(pattern, name, FNM_EXTMATCH | FNM_PATHNAME | FNM_PERIOD);
}

Paths model_files(const char *folder) {
    static const char *const places[] = {"", TEMPLATES "/"};
    Paths names = {0};
    for (int i = 0; i < COUNT(places); i++) {
        DIR *place = opendir(path_in(folder, places[i]).text);
        if (!place) continue;
        for (struct dirent *entry = readdir(place); entry; entry = readdir(place))
            if (fnmatch("@(.|..|" TEMPLATES ")", entry->d_name, FNM_EXTMATCH))
                APPEND(names.paths, names.count) =
                    strdup(text_of("%s%s", places[i], entry->d_name).text);
        closedir(place);
    }
    return names;
}

bool holds_tokenizer(const char *folder) {
    Paths names = model_files(folder);
    bool found = false;
    for (int i = 0; i < names.count; i++) found |= matches("@(" VOCABULARIES ")", names.paths[i]);
    paths_free(names);
    return found;
}

// A copy that ends in a NUL, and has no BOM, which transformers would stumble on.
static const char *read_whole(Bytes *copy, const char *path) {
    Bytes file;
    const char *error = file_map(&file, path);
    if (!error && file_disguise(file)) error = problem("it %s", file_disguise(file));
    Bytes body = fnmatch("*.json", path, 0) ? file : without_bom(file);
    *copy = (Bytes){host_alloc(body.size + 1, 1), body.size};
    if (body.size) memcpy(copy->data, body.data, body.size);
    file_unmap(file);
    return error;
}

// ---- Length limits ----

void raise_limits(json_t *config, int seq_len) {
    const char *key;
    json_t *value;
    json_object_foreach(config, key, value) {
        if (matches("@(" LIMITS ")", key) && (json_is_integer(value) || whole_value(value)))
            json_object_set_new(config, key, json_integer(MAX(whole_value(value), seq_len)));
    }
}

// This edits the text, since Jansson reads neither the 31 digits that stand for no limit, nor a NUL
// in a token's name. In tokenizer.json, "max_length" may also be a token.
static void raise_limits_in_text(Bytes *file, const char *name, int seq_len) {
    const char *key = NULL;
    if (matches("*_config.json", name))
        key = "\"(" LIMITS ")\"";
    else if (matches("tokenizer*.json", name))
        key = "\"truncation\"\\s*:\\s*\\{[^{}]*\"(max_length)\"";
    if (!key) return;
    regex_t limit;
    regmatch_t found[3];
    if (regcomp(&limit, text_of("%s\\s*:\\s*([0-9][0-9.eE+]*)", key).text, REG_EXTENDED))
        crash("out of host memory");
    char *text = (char *)file->data, *raised;
    for (int at = 0; !regexec(&limit, text + at, 3, found, 0); at += found[2].rm_so) {
        int start = at + found[2].rm_so, end = at + found[2].rm_eo;
        if (strtod(text + start, NULL) >= seq_len) continue;
        if (asprintf(&raised, "%.*s%d%s", start, text, seq_len, text + end) < 0)
            crash("out of host memory");
        free(text);
        text = raised;
        *file = (Bytes){(uint8_t *)text, strlen(text)};
    }
    regfree(&limit);
}

// ---- Keeping and writing ----

static TokenizerFile keep_file(const char *folder, const char *name, int seq_len) {
    Bytes file;
    const char *error = read_whole(&file, path_in(folder, name).text);
    if (error) refuse("cannot use %s/%s: %s", folder, name, error);
    raise_limits_in_text(&file, name, seq_len);
    return (TokenizerFile){strdup(name), file};
}

TokenizerFile *tokenizer_files_read(const char *folder, const char *vocabulary_folder,
                                    const char *generation_folder, int seq_len) {
    Paths names = model_files(folder);
    TokenizerFile *files = host_alloc(names.count + 2, sizeof *files), *next = files;
    for (int i = 0; i < names.count; i++) {
        const char *name = names.paths[i];
        if (matches("@(" VOCABULARIES "|" OTHERS ")", name))
            *next++ = keep_file(strcmp(name, "tokenizer.json") ? folder : vocabulary_folder, name,
                                seq_len);
    }
    if (path_exists(path_in(generation_folder, "generation_config.json").text))
        *next = keep_file(generation_folder, "generation_config.json", seq_len);
    paths_free(names);
    return files;
}

const char *tokenizer_files_write(const TokenizerFile *files, const char *folder) {
    Text templates = path_in(folder, TEMPLATES);
    const char *error = NULL;
    for (const TokenizerFile *file = files; file && file->name && !error; file++) {
        bool below = strchr(file->name, '/');
        error = below ? make_folders(templates.text) : NULL;
        error = error ?: file_write(path_in(folder, file->name).text, file->bytes);
        if (below) error = error ?: sync_folder(templates.text);
    }
    return error;
}

// ---- What a tokenizer holds ----

const char *vocabulary_read(Vocabulary *v, const char *folder) {
    Bytes text;
    const char *error = read_whole(&text, path_in(folder, "tokenizer.json").text);
    for (char *c = strchr((char *)text.data, '\\'); c && c[1]; c = strchr(c + 2, '\\'))
        if (!strncmp(c, "\\u0000", 6)) memset(c + 2, 'f', 4); // no key may hold a NUL
    json_t *root = NULL, *token;
    error = error ?: object_parse(&root, text);
    free(text.data);
    json_t *vocab = json_object_get(json_object_get(root, "model"), "vocab");
    *v = (Vocabulary){0};
    if (vocab) {
        *v = (Vocabulary){json_object(), json_object()};
        size_t i;
        json_object_update(v->all, vocab);
        json_array_foreach(vocab, i, token) { // a Unigram model's pairs of name and score
            json_object_set_new(v->all, json_string_value(json_array_get(token, 0)),
                                json_integer(i));
        }
        json_array_foreach(json_object_get(root, "added_tokens"), i, token) {
            const char *name = json_string_value(json_object_get(token, "content"));
            json_object_set(v->added, name, json_object_get(token, "id"));
        }
        json_object_update(v->all, v->added);
    }
    json_decref(root);
    return error || vocab ? error : "it has no vocabulary";
}

void vocabulary_free(Vocabulary v) {
    json_decref(v.all);
    json_decref(v.added);
}

// docs/data.md defines this. Added tokens are left out, since chat models add and rename them. So
// are those named like <this>, which a chat model may mark as special where its base model did not.
uint64_t vocabulary_fingerprint(Vocabulary v, int doc_token) {
    uint64_t sum = 0;
    const char *name;
    json_t *value;
    json_object_foreach(v.all, name, value) {
        size_t size = strlen(name);
        int id = json_integer_value(value);
        bool bracketed = size > 2 && name[0] == '<' && name[size - 1] == '>';
        if (id == doc_token || !(bracketed || json_object_get(v.added, name)))
            sum += checksum((Bytes){(uint8_t *)name, size}, (uint64_t)id << 32);
    }
    return sum;
}

// As in transformers, a file of its own wins over the field of tokenizer_config.json.
uint64_t chat_template_hash(const char *folder) {
    Bytes text;
    bool in_config = read_whole(&text, path_in(folder, "chat_template.jinja").text) != NULL;
    json_t *config = NULL;
    if (in_config) {
        free(text.data);
        read_whole(&text, path_in(folder, "tokenizer_config.json").text);
        config = json_loads((char *)text.data, JSON_DECODE_INT_AS_REAL | JSON_ALLOW_NUL, NULL);
    }
    json_t *source = in_config ? json_incref(json_object_get(config, "chat_template"))
                               : json_string_nocheck((char *)text.data);
    char *written = json_is_null(source)
                        ? NULL
                        : json_dumps(source, JSON_ENCODE_ANY); // a text, or a list of named ones
    uint64_t hash = written ? checksum((Bytes){(uint8_t *)written, strlen(written)}, 0) : 0;
    free(written);
    free(text.data);
    json_decref(source);
    json_decref(config);
    return hash;
}
