// Matrix products: groups the input rows by matrix, so that each matrix is read once, and shares out the work.
#include "mapped.c"
#include "pack.c"
#include "tiles.c"

#define TASK_BYTES 32768
#define REREAD_BYTES 262144  // of a task with many passes, whose inputs then serve several tiles from the nearest cache
#define LEAST_TASKS 16  // of those for each thread, so that none waits long for another's last
#define COPIED_BYTES 32768  // of a plan, up to which the workers get their own copy

enum { OUT, INPUTS, MATRICES, IDS, ADDED, FACTORS };  // the views of a product
enum { TILED, ROUNDING, FIRST_ID };                   // its arguments
enum { TO_BF16 = 1 };                                 // a ROUNDING, as in matrix.py

// Returns the matrix that gives one head of one row, or -1.
INLINE i64 matrix_for(const Op *op, i64 row, i64 head) {
    i64 g = op->view[IDS].data ? ints(op->view + IDS, row)[head] - (i64)op->arg[FIRST_ID] : head;
    return g >= 0 && g < op->view[MATRICES].rows ? g : -1;
}

// Lays out all that the tasks read, in one piece: the product, its rows, their groups, and room for the rounded inputs.
static Product *plan_product(const Op *op) {
    const View *out = op->view + OUT, *x = op->view + INPUTS, *add = op->view + ADDED;
    const Stored *matrices = (const Stored *)op->view[MATRICES].data;
    i64 tiled = op->arg[TILED], rounding = op->arg[ROUNDING], count = op->view[MATRICES].rows, rows = out->rows * out->heads;
    i64 each = !rounding ? 0 : tiled ? x->dim / BLOCK * sizeof(InputBlock) : CEIL_DIV(x->dim, RUN) * sizeof(InputRun);
    if (rounding == TO_BF16) each = (CEIL_DIV(x->dim, BLOCK) | 1) * 2 * BLOCK;  // odd, so that rows fall in different cache sets
    i64 header = CEIL_DIV(sizeof(Product) + rows * sizeof(Row) + count * sizeof(Group), 64) * 64;
    i64 bytes = header + x->rows * x->heads * each;
    Product *p = scratch(bytes);
    Row *next = (Row *)(p + 1);
    Group *groups = memset(next + rows, 0, count * sizeof(Group));
    *p = (Product){x, (char *)p + header, groups, matrices->kind, rounding, each, x->dim, out->dim, .bytes = bytes};

    for (i64 row = 0; row < out->rows; row++)
        for (i64 h = 0, g; h < out->heads; h++)
            if ((g = matrix_for(op, row, h)) >= 0) groups[g].count++;
    for (i64 g = 0; g < count; g++) {
        i64 size = groups[g].count;
        groups[g] = (Group){matrices + g, next, 0};
        next += size;
    }
    for (i64 row = 0; row < out->rows; row++)
        for (i64 h = 0, g; h < out->heads; h++) {
            if ((g = matrix_for(op, row, h)) < 0) continue;
            i64 head = x->heads > 1 ? h : 0;
            const void *input = rounding ? p->rounded + (row * x->heads + head) * each : (char *)floats(x, row, head);
            const float *added = add->data && !op->view[FACTORS].data ? floats(add, row, h) : NULL;
            groups[g].rows[groups[g].count++] = (Row){input, added, floats(out, row, h)};
        }
    for (i64 g = 0; g < count; g++)
        if (groups[g].count) groups[p->used++] = groups[g];

    p->tiles = CEIL_DIV(p->outputs, TILE);
    i64 tile_bytes = tiled ? tile_bytes_of(matrices) : matrices->row_bytes * TILE;
    i64 most = MIN(REREAD_BYTES / tile_bytes, p->used * p->tiles / (LEAST_TASKS * thread_count()));
    p->tiles_per_task = MAX(1, tiled && rows > 4 * PASS_ROWS * p->used ? most : TASK_BYTES / tile_bytes);
    p->tasks_per_group = CEIL_DIV(p->tiles, p->tiles_per_task);
    return p;
}

typedef struct {
    Task *round;
    const Product *own, *shared;
} Rounding;

static void round_input(const void *context, i64 index) {
    const Rounding *r = context;
    i64 bytes = r->own->rounded_bytes;
    r->round(r->own, index);
    if (r->shared != r->own) memcpy(r->shared->rounded + index * bytes, r->own->rounded + index * bytes, bytes);
}

// Memory would rest during the small operations between two products. Experts are not known so early.
static void prefetch_next_product(const Op *op) {
    do op = next_alike(op);
    while (op && (op->view[IDS].data || !op->arg[TILED]));
    if (!op) return prefetch_when_idle(NULL, 0);
    const Stored *first = (const Stored *)op->view[MATRICES].data;
    prefetch_when_idle(first->data, op->view[MATRICES].rows * CEIL_DIV(op->view[OUT].dim, WIDEST_TILE) * first->row_bytes);
}

// out[row, h] = stored[ids[row, h]] . x[row, h] + add[row, h]. Without `ids`, head h uses matrix h. An `x` with one
// head serves every h. args: whether the matrices are in tiles; `Part.rounding`; the
// first matrix's id. An id that names none of them gives zeros. Any `factors` multiply each matrix's products.
void op_linear(const Op *op) {
    const View *out = op->view + OUT, *x = op->view + INPUTS, *add = op->view + ADDED;
    const float *factors = (const float *)op->view[FACTORS].data;
    const Product *own = plan_product(op);
    i64 tiled = op->arg[TILED], inputs = x->rows * x->heads, tasks = own->used * own->tasks_per_group;
    const Product *shared = thread_count() > 1 && tasks > 1 && own->bytes <= COPIED_BYTES ? plan_product(op) : own;
    Task *round = own->rounding == TO_BF16 ? round_to_bf16 : tiled ? round_blocks : round_runs;
    if (own->rounding) spread(round_input, &(Rounding){round, own, shared}, inputs, inputs * x->dim);
    prefetch_next_product(op);
    parallel_on(tiled ? multiply_tiles : multiply_mapped, own, shared, own->bytes, tasks);
    for (i64 row = 0; row < out->rows; row++)
        for (i64 h = 0; h < out->heads; h++) {
            float *product = floats(out, row, h);
            i64 g = matrix_for(op, row, h);
            if (g < 0) memset(product, 0, out->dim * sizeof(float));
            if (g < 0 || !factors) continue;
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
