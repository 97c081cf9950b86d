// Any id below the vocabulary's size is a valid input, so a model would train on the ids of another
// tokenizer without complaint, and learn nonsense.
#include "run/setup/setup.h"

static bool has_vocabulary_of(const char *folder, Origin shards) {
    uint64_t found;
    return !vocabulary_fingerprint(&found, folder, shards.doc_token) && found == shards.fingerprint;
}

static void refuse_shards(const Pretrained *model, const Tokens *data, const char *why) {
    refuse("%s %s %s; run `%s TEXT --tokenizer %s --out DIR` and use the shards in DIR", data->flag,
           data->files->path, why, prepare_command(), quoted(model->folder).text);
}

void tokenizer_check(const Pretrained *model, const Tokens *data) {
    bool bytes = tokens_are_bytes(data);
    if (bytes && (data->is_text || model->config.vocab > 256) && model->trained_on_ids &&
        !model->has_tokenizer)
        refuse(
            "%s %s is read as bytes, but %s was trained on token ids; give token files made as its "
            "own were",
            data->flag, data->files->path, model->folder);
    if (!model->has_tokenizer || world.rank != 0 || (!bytes && !data->origin.vocab)) return;
    if (bytes) {
        if (data->is_text || model->config.vocab > 256)
            refuse_shards(model, data, "is read as bytes, but the model has a tokenizer");
        return;
    }
    uint64_t found = 0, wanted = data->origin.fingerprint;
    if (!wanted || vocabulary_fingerprint(&found, model->folder, data->origin.doc_token))
        say("notice: nothing shows that %s is of the model's tokenizer, since %s", data->flag,
            wanted ? "--init has no readable tokenizer.json" : "its shards have no fingerprint");
    else if (found != wanted)
        refuse_shards(model, data, "is of another tokenizer than the model");
}

void tokenizer_adopt(Pretrained *model, const Tokens *data, const char *checkpoint, int seq_len) {
    if (data->origin.fingerprint <= BYTES_FINGERPRINT) return;
    const char *shard = (data->chat_file ?: data->files)->path;
    Text copy = text_of("%.*s../.tokenizer", (int)(basename(shard) - shard), shard); // prepare.py's
    const char *folder = has_vocabulary_of(copy.text, data->origin) ? copy.text : checkpoint;
    if (folder == copy.text || (folder && has_vocabulary_of(folder, data->origin))) {
        model->tokenizer_files = tokenizer_files_read(folder, seq_len);
        object_read(&model->generation, path_in(folder, "generation_config.json").text);
    } else {
        say("notice: checkpoints get no tokenizer or chat template from --data, since %s is gone",
            quoted(copy.text).text);
    }
}
