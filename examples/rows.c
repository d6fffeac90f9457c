/* Softmax over each row of a dense matrix, and its gradient. test_ctypes.py verifies both. */
#include <math.h>
#include <stddef.h>

void row_softmax(size_t rows, size_t columns, const float *x, float *y) {
    for (size_t row = 0; row < rows; row++, x += columns, y += columns) {
        float largest = -INFINITY;
        double total = 0;
        for (size_t i = 0; i < columns; i++) largest = fmaxf(largest, x[i]);
        for (size_t i = 0; i < columns; i++) y[i] = expf(x[i] - largest);
        for (size_t i = 0; i < columns; i++) total += y[i];
        for (size_t i = 0; i < columns; i++) y[i] /= total;
    }
}

void row_softmax_grad(size_t rows, size_t columns, const float *y, const float *dy, float *dx) {
    for (size_t row = 0; row < rows; row++, y += columns, dy += columns, dx += columns) {
        double mean = 0;
        for (size_t i = 0; i < columns; i++) mean += (double)y[i] * dy[i];
        for (size_t i = 0; i < columns; i++) dx[i] = y[i] * (dy[i] - mean);
    }
}
