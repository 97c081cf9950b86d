// A config.json that is accepted must lie within the limits, and mean the same once it is saved.
#include <assert.h>
#include <string.h>

#include "run/checkpoint/checkpoint.h"

static void check_round_trip(const Config *c, const json_t *source) {
    assert(c->layers >= 1 && c->layers <= MAX_LAYERS && c->vocab >= 1 && c->vocab <= MAX_VOCAB);
    assert(c->head_dim >= 1 && (int64_t)c->heads * c->head_dim <= MAX_WIDTH);
    json_t *saved = config_to_json(c, source, 1 << 24);
    Config again;
    const char *error = config_from_json(&again, saved);
    assert(!error);
    json_t *first = config_to_json(c, NULL, 1), *second = config_to_json(&again, NULL, 1);
    assert(json_equal(first, second) && again.sliding_window == c->sliding_window);
    assert(!memcmp(again.kinds, c->kinds, sizeof c->kinds));
    json_decref(first);
    json_decref(second);
    json_decref(saved);
}

int LLVMFuzzerTestOneInput(uint8_t *data, size_t size) {
    json_t *object;
    Config config;
    const char *error = object_parse(&object, (Bytes){data, size});
    if (!error) error = config_from_json(&config, object);
    if (error)
        assert(*error && !strchr(error, '\n'));
    else
        check_round_trip(&config, object);
    json_decref(object);
    return 0;
}
