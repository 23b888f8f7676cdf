// llama.cpp as an oracle: logits MODEL OUT TEXT writes the text's token count, its tokens and every row's logits.
#include <llama.h>
#include <stdio.h>
#include <string.h>

int main(int count, char **arguments) {
    ggml_backend_load_all();
    struct llama_model *model = llama_model_load_from_file(arguments[1], llama_model_default_params());
    if (!model) return 1;
    struct llama_context_params options = llama_context_default_params();
    options.n_ctx = 512, options.n_threads = options.n_threads_batch = 1;
    options.type_k = options.type_v = GGML_TYPE_F32, options.flash_attn_type = LLAMA_FLASH_ATTN_TYPE_DISABLED;
    struct llama_context *context = llama_init_from_model(model, options);
    const struct llama_vocab *vocab = llama_model_get_vocab(model);
    struct llama_batch batch = llama_batch_init(512, 0, 1);
    batch.n_tokens = llama_tokenize(vocab, arguments[3], strlen(arguments[3]), batch.token, 512, true, true);
    for (int i = 0; i < batch.n_tokens; i++)
        batch.pos[i] = i, batch.n_seq_id[i] = 1, batch.seq_id[i][0] = 0, batch.logits[i] = 1;
    if (!context || llama_decode(context, batch)) return 2;
    FILE *out = fopen(arguments[2], "wb");
    fwrite(&batch.n_tokens, 4, 1, out);
    fwrite(batch.token, 4, batch.n_tokens, out);
    fwrite(llama_get_logits(context), 4, batch.n_tokens * llama_vocab_n_tokens(vocab), out);
    return fclose(out);
}
