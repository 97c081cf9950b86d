// What the flags for adapters mean, beside an adapter that --init may hold.
#include "run/setup/setup.h"

enum { USUAL_ALPHA = 32 };

static void take_adapter(Lora *asked, const Options *o, Lora own, const char *folder) {
    if (asked->rank && asked->rank != own.rank)
        refuse("--lora %d contradicts the adapter in %s, which has rank %d; leave the flag out",
               asked->rank, folder, own.rank);
    if (asked->alpha && fabs(asked->alpha / own.alpha - 1) > 1e-6)
        refuse("--lora-alpha %g contradicts the adapter in %s, which has %.7g; leave the flag out",
               asked->alpha, folder, own.alpha);
    if (own.embeddings && o->lora_embeddings == NO)
        refuse("--lora-embeddings no contradicts the adapter in %s, which holds such weights; "
               "leave the flag out",
               folder);
    *asked = own;
}

// Why adapters alone would fail, or NULL.
static const char *need_of_embeddings(const Config *c, const Config *source, const Sources *s) {
    static const char *const of_the_data[] = {
        [NEW_TOKENS] = "the shards bring new tokens",
        [RESET_ROWS] = "some of the embedding's rows are reset",
        [NEW_END] = "answers end with a token that is no EOS of the model"};
    if (source->lora.embeddings) return "the adapter holds them";
    if (rope_differs(&c->rope, &source->rope)) return "the run changes RoPE";
    return of_the_data[s->to_learn];
}

void lora_settle(Options *o, const Config *source, const Sources *sources) {
    Lora *lora = &o->work.config.lora;
    if (source->lora.rank) take_adapter(lora, o, source->lora, sources->pretrained.folder);
    const char *need = need_of_embeddings(&o->work.config, source, sources);
    Leeway *leeway = &o->work.leeway;
    leeway->needs_embeddings = need;
    leeway->may_freeze_embeddings = !need && !o->resumed;
    leeway->may_adapt = !lora->rank && !o->resumed && (o->init || o->plan.ranks);
    if (!lora->rank) {
        if (lora->alpha || o->lora_embeddings != UNSTATED)
            refuse("--lora-%s needs --lora RANK", lora->alpha ? "alpha" : "embeddings");
        return;
    }
    if (lora->rank % width_multiple())
        refuse("the %s back end needs a rank that is a multiple of %d, and not %d; %s",
               backend.name, width_multiple(), lora->rank,
               source->lora.rank
                   ? text_of("use the cpu back end, or merge the adapter with %s", export_command())
                         .text
                   : text_of("use --lora %d", (int)round_up(lora->rank, 8)).text);
    if (!lora->alpha) lora->alpha = USUAL_ALPHA;

    if (o->lora_embeddings == UNSTATED) {
        o->lora_embeddings = need ? YES : NO;
        o->work.why_embeddings = need ?: "nothing in this run needs them";
    } else {
        o->work.why_embeddings = o->resumed ? "the run began so" : "--lora-embeddings says so";
    }
    lora->embeddings = o->lora_embeddings == YES;
}
