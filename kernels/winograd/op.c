// `convolve` and `correlate` for op.py, which checks their arguments and gives them their memory.
//
// Maps are [images, height, width, channels], and filters [3, 3, inputs, outputs]. Transformed values are
// [POINTS, channels / BLOCK, rows, BLOCK], where a row is a tile of the maps or an input of the filters.
#include <stdint.h>
#include <string.h>

// A product's ROWS × BLOCK sums fill 12 of the 16 registers. A CHUNK of tiles stays in the cache.
enum { POINTS = 36, LANES = 8, BLOCK = 2 * LANES, ROWS = 6, CHUNK = 8 * ROWS };
typedef float Vector __attribute__((vector_size(4 * LANES), aligned(4)));
typedef struct { float *data; int64_t images, height, width, channels; } Maps;
typedef struct { float *data; int64_t rows, channels; } Points;

// These functions are unrolled around their constant arguments, so that the matrices' zeros cost nothing.
#define INLINE static inline __attribute__((always_inline))
#define UNROLLED _Pragma("GCC unroll 36") for

typedef struct { int rows, columns; float at[6][6]; } Matrix;
static const Matrix BT = {6, 6, {{4, 0, -5, 0, 1, 0}, {0, -4, -4, 1, 1, 0}, {0, 4, -4, -1, 1, 0},
                                 {0, -2, -1, 2, 1, 0}, {0, 2, -1, -2, 1, 0}, {0, 4, 0, -5, 0, 1}}};
static const Matrix G = {6, 3, {{1. / 4}, {-1. / 6, -1. / 6, -1. / 6}, {-1. / 6, 1. / 6, -1. / 6},
                                {1. / 24, 1. / 12, 1. / 6}, {1. / 24, -1. / 12, 1. / 6}, {0, 0, 1}}};
static const Matrix AT = {4, 6, {{1, 1, 1, 1, 1}, {0, 1, -1, 2, -2}, {0, 1, 1, 4, 4}, {0, 1, -1, 8, -8, 1}}};
enum { AS_IT_IS, TRANSPOSED };

// Replace the square X in the corner of `values` by M X Mᵀ, which is (M (M X)ᵀ)ᵀ.
INLINE void transform(const Matrix *matrix, int transposed, Vector values[][6]) {
    const int m = transposed ? matrix->columns : matrix->rows, n = matrix->rows + matrix->columns - m;
    Vector half[6][6];
    UNROLLED (int pass = 0; pass < 2; pass++) {
        const int columns = pass ? m : n;
        Vector(*from)[6] = pass ? half : values, (*to)[6] = pass ? values : half;
        UNROLLED (int j = 0; j < columns; j++)
            UNROLLED (int i = 0; i < m; i++) {
                Vector sum = -(Vector){0};  // the compiler may drop an addition to −0, but not one to +0
                UNROLLED (int k = 0; k < n; k++) {
                    const float factor = transposed ? matrix->at[k][i] : matrix->at[i][k];
                    if (factor != 0) sum += factor * from[k][j];
                }
                to[j][i] = sum;
            }
    }
}

// The extra block after each point keeps the points out of each other's cache sets.
INLINE float *at_point(Points points, int64_t point) {
    return points.data + point * (points.rows * points.channels + BLOCK);
}

INLINE Vector *in_points(Points points, int64_t point, int64_t row, int64_t channel) {
    const int64_t offset = (channel / BLOCK * points.rows + row) * BLOCK + channel % BLOCK;
    return (Vector *)(at_point(points, point) + offset);
}

INLINE void load_points(Points points, int64_t row, int64_t channel, Vector values[][6]) {
    UNROLLED (int n = 0; n < POINTS; n++) values[n / 6][n % 6] = *in_points(points, n, row, channel);
}

INLINE void store_points(Points points, int64_t row, int64_t channel, Vector values[][6]) {
    UNROLLED (int n = 0; n < POINTS; n++) *in_points(points, n, row, channel) = values[n / 6][n % 6];
}

// Return how many rows the chunk from tile `first` has, in whole groups of ROWS.
static int64_t chunk_rows(Maps maps, int64_t first) {
    const int64_t left = maps.images * ((maps.height + 3) / 4) * ((maps.width + 3) / 4) - first;
    return left < CHUNK ? (left + ROWS - 1) / ROWS * ROWS : CHUNK;
}

// Point to the pixels of a tile of side 4, or of side 6 with its margin. Those outside the maps are null.
static void find_pixels(Maps maps, int64_t tile, int side, float *pixels[][6]) {
    const int64_t across = (maps.width + 3) / 4, down = (maps.height + 3) / 4, margin = (side - 4) / 2;
    const int64_t image = tile / (across * down);
    for (int64_t i = 0, y = tile / across % down * 4 - margin; i < side; i++, y++)
        for (int64_t j = 0, x = tile % across * 4 - margin; j < side; j++, x++) {
            const int inside = image < maps.images && y >= 0 && y < maps.height && x >= 0 && x < maps.width;
            const int64_t pixel = (image * maps.height + y) * maps.width + x;
            pixels[i][j] = inside ? maps.data + pixel * maps.channels : NULL;
        }
}

// Ask for the memory of a tile two rows further on, a share with each LANES channels. The hardware does not
// foresee reads that jump between pixels. An address beyond the maps does no harm.
INLINE void prefetch(Maps maps, int64_t tile, int64_t channel) {
    const float *ahead = maps.data + 16 * ((tile + maps.width / 2) * maps.channels + channel);
    UNROLLED (int n = 0; n < LANES; n++) __builtin_prefetch(ahead + 16 * n);
}

INLINE void load_tile(const Matrix *matrix, int transposed, Maps maps, int64_t tile, Points points) {
    const int side = transposed ? matrix->rows : matrix->columns;
    float *pixels[6][6];
    find_pixels(maps, tile, side, pixels);
    for (int64_t channel = 0; channel < maps.channels; channel += LANES) {
        Vector values[6][6];
        prefetch(maps, tile, channel);
        UNROLLED (int i = 0; i < side; i++)
            UNROLLED (int j = 0; j < side; j++)
                values[i][j] = pixels[i][j] ? *(Vector *)(pixels[i][j] + channel) : (Vector){0};
        transform(matrix, transposed, values);
        store_points(points, tile % CHUNK, channel, values);
    }
}

static void load_input(Maps maps, int64_t tile, Points points) {
    load_tile(&BT, AS_IT_IS, maps, tile, points);
}

static void store_output(Maps maps, int64_t tile, Points points) {
    float *pixels[6][6];
    find_pixels(maps, tile, 4, pixels);
    for (int64_t channel = 0; channel < maps.channels; channel += LANES) {
        Vector values[6][6];
        prefetch(maps, tile, channel);
        load_points(points, tile % CHUNK, channel, values);
        transform(&AT, AS_IT_IS, values);
        UNROLLED (int i = 0; i < 4; i++)
            UNROLLED (int j = 0; j < 4; j++)
                if (pixels[i][j]) *(Vector *)(pixels[i][j] + channel) = values[i][j];
    }
}

// Add the product of a column of `count` numbers, `stride` apart, and a row of BLOCK numbers.
INLINE void add_outer(Vector sums[][2], int count, const float *column, int stride, const float *row) {
    const Vector low = *(Vector *)row, high = *(Vector *)(row + LANES);
    UNROLLED (int i = 0; i < count; i++) {
        sums[i][0] += column[i * stride] * low;
        sums[i][1] += column[i * stride] * high;
    }
}

// At one point: tiles [rows, inputs] times filters [inputs, outputs].
static void multiply(const float *tiles, const float *filters, float *products, int64_t rows, int64_t inputs,
                     int64_t outputs) {
    for (int64_t output = 0; output < outputs; output += BLOCK, filters += inputs * BLOCK)
        for (int64_t row = 0; row < rows; row += ROWS) {
            Vector sums[ROWS][2] = {0}, *to = (Vector *)(products + output * CHUNK + row * BLOCK);
            for (int64_t input = 0; input < inputs; input += BLOCK) {
                const float *column = tiles + input * CHUNK + row * BLOCK;
                UNROLLED (int k = 0; k < BLOCK; k++)
                    add_outer(sums, ROWS, column + k, BLOCK, filters + (input + k) * BLOCK);
            }
            UNROLLED (int i = 0; i < 2 * ROWS; i++) to[i] = sums[i / 2][i % 2];
        }
}

// At one point: tiles [rows, inputs], transposed, times gradients [rows, outputs], added to `totals`.
static void multiply_transposed(const float *tiles, const float *gradients, float *totals, int64_t rows,
                                int64_t inputs, int64_t outputs) {
    for (int64_t output = 0; output < outputs; output += BLOCK, gradients += CHUNK * BLOCK)
        for (int64_t input = 0; input < inputs; input += BLOCK)
            UNROLLED (int start = 0; start < BLOCK; start += ROWS) {
                const int count = start + ROWS < BLOCK ? ROWS : BLOCK - start;
                const float *column = tiles + input * CHUNK + start;
                Vector sums[ROWS][2] = {0};
                Vector *to = (Vector *)(totals + output * inputs + (input + start) * BLOCK);
#pragma GCC unroll 2
                for (int64_t row = 0; row < rows; row++)
                    add_outer(sums, count, column + row * BLOCK, 1, gradients + row * BLOCK);
                UNROLLED (int i = 0; i < 2 * count; i++) to[i] += sums[i / 2][i % 2];
            }
}

// Convolve `x` with the filters `g` into `y`. `v`, `u` and `m` have room for their transforms.
void convolve(float *x, float *g, float *y, float *v, float *u, float *m, int64_t images, int64_t height,
              int64_t width, int64_t inputs, int64_t outputs, int64_t threads) {
    const Maps from = {x, images, height, width, inputs}, to = {y, images, height, width, outputs};
    const Points tiles = {v, CHUNK, inputs}, filters = {u, inputs, outputs}, products = {m, CHUNK, outputs};
#pragma omp parallel num_threads(threads)
    {
#pragma omp for
        for (int64_t input = 0; input < inputs; input++)
            for (int64_t output = 0; output < outputs; output += LANES) {
                Vector values[6][6];
                UNROLLED (int n = 0; n < 9; n++)
                    values[n / 3][n % 3] = *(Vector *)(g + (n * inputs + input) * outputs + output);
                transform(&G, AS_IT_IS, values);
                store_points(filters, input, output, values);
            }
        for (int64_t first = 0, rows; (rows = chunk_rows(from, first)) > 0; first += CHUNK) {
#pragma omp for
            for (int64_t tile = first; tile < first + rows; tile++) load_input(from, tile, tiles);
#pragma omp for
            for (int64_t n = 0; n < POINTS; n++)
                multiply(at_point(tiles, n), at_point(filters, n), at_point(products, n),
                         rows, inputs, outputs);
#pragma omp for
            for (int64_t tile = first; tile < first + rows; tile++) store_output(to, tile, products);
        }
    }
}

// Find the gradient `g` of the filters from `x` and the gradient `y` of their result.
// It is Gᵀ [Σ (Bᵀ x B) ⊙ (A y Aᵀ)] G, summed over the tiles in the same order on any number of threads.
void correlate(float *x, float *g, float *y, float *v, float *u, float *m, int64_t images, int64_t height,
               int64_t width, int64_t inputs, int64_t outputs, int64_t threads) {
    const Maps from = {x, images, height, width, inputs}, to = {y, images, height, width, outputs};
    const Points tiles = {v, CHUNK, inputs}, filters = {u, inputs, outputs}, products = {m, CHUNK, outputs};
#pragma omp parallel num_threads(threads)
    {
#pragma omp for
        for (int64_t n = 0; n < POINTS; n++) memset(at_point(filters, n), 0, inputs * outputs * sizeof *u);
        for (int64_t first = 0, rows; (rows = chunk_rows(from, first)) > 0; first += CHUNK) {
#pragma omp for
            for (int64_t tile = first; tile < first + rows; tile++) {
                load_input(from, tile, tiles);
                load_tile(&AT, TRANSPOSED, to, tile, products);
            }
#pragma omp for
            for (int64_t n = 0; n < POINTS; n++)
                multiply_transposed(at_point(tiles, n), at_point(products, n), at_point(filters, n),
                                    rows, inputs, outputs);
        }
#pragma omp for
        for (int64_t input = 0; input < inputs; input++)
            for (int64_t output = 0; output < outputs; output += LANES) {
                Vector values[6][6];
                load_points(filters, input, output, values);
                transform(&G, TRANSPOSED, values);
                UNROLLED (int n = 0; n < 9; n++)
                    *(Vector *)(g + (n * inputs + input) * outputs + output) = values[n / 3][n % 3];
            }
    }
}
