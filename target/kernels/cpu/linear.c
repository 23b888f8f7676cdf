// Matrix products: groups the input rows by matrix, so that each matrix is read once, and shares out the work.
#include "mapped.c"
#include "pack.c"
#include "tiles.c"

#define TASK_BYTES 32768

// out[row, h] = stored[ids[row, h]] . x[row, h] + add[row, h]. Without `ids`, head h uses matrix h. An `x` with one
// head serves every h. args: whether the matrices are in tiles; how many inputs share an 8-bit scale, or 0; the
// first matrix's id. An id that names none of them gives zeros. Any `factors` multiply each matrix's products.
void op_linear(const Op *op) {
    const View *out = &op->view[0], *x = &op->view[1], *stored = &op->view[2], *ids = &op->view[3], *add = &op->view[4];
    const float *factors = (const float *)op->view[5].data;
    const Stored *matrices = (const Stored *)stored->data;
    i64 tiled = op->arg[0], rounding = op->arg[1], first = op->arg[2], inputs = x->rows * x->heads, used = 0;
    i64 rounded_bytes = !rounding ? 0 : tiled ? x->dim / BLOCK * sizeof(InputBlock) : CEIL_DIV(x->dim, RUN) * sizeof(InputRun);

    // All that the tasks read lies together.
    i64 header = sizeof(Product) + out->rows * out->heads * sizeof(Row) + stored->rows * sizeof(Group);
    i64 padded = CEIL_DIV(header, 64) * 64, bytes = padded + inputs * rounded_bytes;
    Product *p = scratch(bytes);
    Row *next = (Row *)(p + 1);
    Group *groups = (Group *)(next + out->rows * out->heads);
    *p = (Product){x, (char *)p + padded, groups, matrices->kind, rounding, rounded_bytes, .inputs = x->dim, .outputs = out->dim};
    if (rounding) spread(tiled ? round_blocks : round_runs, p, inputs, inputs * x->dim);

    memset(groups, 0, stored->rows * sizeof(Group));
    for (i64 row = 0; row < out->rows; row++)
        for (i64 h = 0; h < out->heads; h++) {
            i64 g = ids->data ? ints(ids, row)[h] - first : h;
            if (g >= 0 && g < stored->rows) groups[g].count++;
            else memset(floats(out, row, h), 0, out->dim * sizeof(float));
        }
    for (i64 g = 0; g < stored->rows; g++) {
        i64 count = groups[g].count;
        groups[g] = (Group){matrices + g, next, 0};
        next += count;
    }
    for (i64 row = 0; row < out->rows; row++)
        for (i64 h = 0; h < out->heads; h++) {
            i64 g = ids->data ? ints(ids, row)[h] - first : h, head = x->heads > 1 ? h : 0;
            if (g < 0 || g >= stored->rows) continue;
            Group *group = &groups[g];
            const void *input = floats(x, row, head);
            if (p->rounding) input = p->rounded + (row * x->heads + head) * p->rounded_bytes;
            const float *added = add->data && !factors ? floats(add, row, h) : NULL;
            group->rows[group->count++] = (Row){input, added, floats(out, row, h)};
        }
    for (i64 g = 0; g < stored->rows; g++)
        if (groups[g].count) groups[used++] = groups[g];

    p->tiles = CEIL_DIV(p->outputs, TILE);
    p->tiles_per_task = MAX(1, TASK_BYTES / (matrices->row_bytes * (tiled ? 1 : TILE)));
    p->tasks_per_group = CEIL_DIV(p->tiles, p->tiles_per_task);
    parallel_on(tiled ? multiply_tiles : multiply_mapped, p, bytes, used * p->tasks_per_group);
    for (i64 row = 0; factors && row < out->rows; row++)
        for (i64 h = 0; h < out->heads; h++) {
            i64 g = ids->data ? ints(ids, row)[h] - first : h;
            if (g < 0 || g >= stored->rows) continue;
            float *product = floats(out, row, h);
            for (i64 i = 0; i < out->dim; i++) product[i] *= factors[g];
            if (add->data) accumulate(product, 1, floats(add, row, h), out->dim);
        }
}

static void touch_piece(const void *context, i64 index) {
    const View *v = context;
    const u8 *data = (const u8 *)floats(v + 1, index, 0);
    vf top = {0};
    for (i64 at = 0; at < v[1].dim * 4; at += 64) prefetch_bytes(data + at + 4096, 64), top = larger(load(data + at), top);
    *floats(v, index, 0) = lane_max(top);
}

// out <- x. It reads each of x's cache lines as a product would, and does next to nothing else.
void op_touch(const Op *op) { parallel(touch_piece, op->view, op->view->rows); }
