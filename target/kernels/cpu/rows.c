// Operations that treat each row alone. reference/rows.py defines what each computes.
#pragma once
#include "simd.h"

// Defines op_NAME from a body that fills one row of the result.
#define EACH_ROW(name)                                                              \
    INLINE void name##_row(const View *v, const double *arg, i64 row);              \
    static void name##_task(const void *op, i64 row) {                              \
        name##_row(((const Op *)op)->view, ((const Op *)op)->arg, row);             \
    }                                                                               \
    void op_##name(const Op *op) {                                                  \
        const View *out = op->view;                                                 \
        spread(name##_task, op, out->rows, out->rows * out->heads * out->dim);      \
    }                                                                               \
    INLINE void name##_row(const View *v, const double *arg, i64 row)

// out <- table, ids
EACH_ROW(take) { memcpy(floats(v, row, 0), floats(v + 1, *ints(v + 2, row), 0), v->dim * sizeof(float)); }

// out <- x
EACH_ROW(copy) {
    for (i64 h = 0; h < v->heads; h++) memcpy(floats(v, row, h), floats(v + 1, row, h), v->dim * sizeof(float));
}

// out <- x, y
EACH_ROW(add) {
    for (i64 i = 0; i < v->dim; i++) floats(v, row, 0)[i] = floats(v + 1, row, 0)[i] + floats(v + 2, row, 0)[i];
}

// out <- x; args: factor
EACH_ROW(scale) {
    for (i64 i = 0; i < v->dim; i++) floats(v, row, 0)[i] = floats(v + 1, row, 0)[i] * (float)arg[0];
}

// One over the root mean square. If the squares overflow it is a NaN, as a zero would hide that.
INLINE float norm_scale(const float *x, i64 n, float epsilon) {
    float squares = dot(x, x, n);
    return isinf(squares) ? NAN : 1 / sqrtf(squares / n + epsilon);
}

// out <- x, weight; args: epsilon
EACH_ROW(rms_norm) {
    const float *weight = floats(v + 2, 0, 0);
    for (i64 h = 0, n = v->dim; h < v->heads; h++) {
        float *out = floats(v, row, h), *x = floats(v + 1, row, h);
        float scale = norm_scale(x, n, arg[0]);
        for (i64 i = 0; i < n; i++) out[i] = x[i] * scale * weight[i];
    }
}

// out <- x, weight, bias; args: epsilon
EACH_ROW(layer_norm) {
    float *out = floats(v, row, 0), *x = floats(v + 1, row, 0), sum = 0;
    i64 n = v->dim;
    for (i64 i = 0; i < n; i++) sum += x[i];
    for (i64 i = 0; i < n; i++) out[i] = x[i] - sum / n;
    float scale = norm_scale(out, n, arg[0]);
    for (i64 i = 0; i < n; i++) out[i] = out[i] * scale * floats(v + 2, 0, 0)[i] + floats(v + 3, 0, 0)[i];
}

// out [rows, cos and sin, pairs] <- positions, frequencies; args: gain
EACH_ROW(angles) {
    for (i64 i = 0; i < v->dim; i++) {
        float angle = (float)*ints(v + 1, row) * floats(v + 2, 0, 0)[i];
        floats(v, row, 0)[i] = cosf(angle) * (float)arg[0];
        floats(v, row, 1)[i] = sinf(angle) * (float)arg[0];
    }
}

INLINE void rotate(float *restrict out, const float *x, const float *cos, const float *sin, i64 pairs, i64 step, i64 gap) {
    for (i64 i = 0; i < pairs; i++) out[i * step] = x[i * step] * cos[i] - x[i * step + gap] * sin[i];
    for (i64 i = 0; i < pairs; i++) out[i * step + gap] = x[i * step + gap] * cos[i] + x[i * step] * sin[i];
}

// out <- x, angles; args: whether pairs are interleaved
EACH_ROW(rope) {
    const float *cos = floats(v + 2, row, 0), *sin = floats(v + 2, row, 1);
    for (i64 h = 0, pairs = v[2].dim; h < v->heads; h++) {
        float *out = floats(v, row, h), *x = floats(v + 1, row, h);
        if (arg[0]) rotate(out, x, cos, sin, pairs, 2, 1);
        else rotate(out, x, cos, sin, pairs, 1, pairs);
        memcpy(out + 2 * pairs, x + 2 * pairs, (v->dim - 2 * pairs) * sizeof(float));
    }
}

// out <- gate, up; args: their limit, or 0
EACH_ROW(swiglu) {
    for (i64 h = 0, n = v->dim; h < v->heads; h++) {
        float *out = floats(v, row, h), *gates = floats(v + 1, row, h), *ups = floats(v + 2, row, h);
        for (i64 i = 0; i < n; i += LANES) {
            vf gate = load_some(gates + i, n - i, 0), up = load_some(ups + i, n - i, 0), limit = splat(arg[0]);
            if (arg[0]) {
                gate = finite_or_nan(gate), up = finite_or_nan(up);
                gate = pick(gate > limit, limit, gate), up = pick(up > limit, limit, pick(up < -limit, -limit, up));
            }
            save_some(out + i, gate * sigmoid(gate) * up, n - i);
        }
    }
}

// out <- gate, x, other
EACH_ROW(blend) {
    for (i64 i = 0; i < v->dim; i++) {
        float share = 1 / (1 + expf(-floats(v + 1, row, 0)[i])), other = v[3].data ? floats(v + 3, row, 0)[i] : 0;
        floats(v, row, 0)[i] = share * floats(v + 2, row, 0)[i] + (1 - share) * other;
    }
}

// out <- gate, x. The gate may have one value for all of a head. `g` is a vector of it.
#define GATE(name, function)                                                                    \
    EACH_ROW(name##_gate) {                                                                     \
        for (i64 h = 0, n = v->dim; h < v->heads; h++) {                                        \
            float *out = floats(v, row, h), *gates = floats(v + 1, row, h), *x = floats(v + 2, row, h); \
            for (i64 i = 0; i < n; i += LANES) {                                                \
                vf g = finite_or_nan(v[1].dim == 1 ? splat(*gates) : load_some(gates + i, n - i, 0)); \
                save_some(out + i, (function) * load_some(x + i, n - i, 0), n - i);             \
            }                                                                                   \
        }                                                                                       \
    }
GATE(sigmoid, sigmoid(g))
GATE(silu, g * sigmoid(g))
GATE(gelu, g * sigmoid(g * (1.5957691216f + 0.0713548163f * g * g)))  // as (1 + tanh(x)) / 2 is sigmoid(2x)

// out <- x; args: cap
EACH_ROW(tanh) {
    for (i64 i = 0, n = v->dim; i < n; i += LANES) {
        vf x = finite_or_nan(load_some(floats(v + 1, row, 0) + i, n - i, 0)) / (float)arg[0], square = x * x;
        vf near_zero = x + x * square * (-1.f / 3 + square * (2.f / 15 - square * (17.f / 315)));  // where 1 - 1 would cancel
        save_some(floats(v, row, 0) + i, pick(square < 0.02f, near_zero, 2 * sigmoid(2 * x) - 1) * (float)arg[0], n - i);
    }
}

// out <- x, base, delta, add; args: the slots of a block
EACH_ROW(convolve) {
    float *out = floats(v, row, 0);
    i64 groups = v[3].dim, size = v->dim / groups;
    if (v[4].data) memcpy(out, floats(v + 4, row, 0), v->dim * sizeof(float));
    else memset(out, 0, v->dim * sizeof(float));
    for (i64 tap = 0; tap < v[2].rows && tap <= row % (i64)arg[0]; tap++) {
        const float *x = floats(v + 1, row - tap, 0), *base = floats(v + 2, tap, 0), *delta = floats(v + 3, row, tap);
        for (i64 g = 0; g < groups; g++)
            for (i64 i = g * size; i < (g + 1) * size; i++) out[i] += (base[i] + delta[g]) * x[i];
    }
}

// out <- tokens, logits, successors, gates, previous
EACH_ROW(rescore) {
    i64 rank = v[4].dim;
    float *out = floats(v, row, 0), query[rank];
    for (i64 i = 0; i < v->dim; i++) out[i] = -INFINITY;
    for (i64 i = 0; i < rank; i++) query[i] = floats(v + 4, row, 0)[i] * floats(v + 5, row, 0)[i];
    for (i64 c = 0; c < v[1].dim; c++)
        out[ints(v + 1, row)[c]] = floats(v + 2, row, 0)[c] + dot(query, floats(v + 3, row, c), rank);
}
