// `pack` and `linear` for api.py, which checks their arguments and explains their arithmetic.
#include <immintrin.h>
#include <math.h>
#include <stdint.h>
#include <string.h>

// A tile's sums fill 12 of the 16 registers. The weights pass once for each block of rows.
enum { TILE_ROWS = 6, TILE_COLUMNS = 16, BLOCK_ROWS = 44 * TILE_ROWS, PRODUCTS = 7, LENGTH = 32766 };
// Unsigned, because a partial sum may wrap around. The final one is exact all the same.
typedef uint32_t Sums __attribute__((vector_size(32)));
typedef int16_t Chunk __attribute__((vector_size(32)));

// Round a row, and return its scale. If the row is not finite, nor are its scale and its products.
static float quantize(const float *values, int16_t *integers, int64_t width) {
    __m256d squares[2] = {0};
    __m256 largest = {0};
    for (int64_t i = 0; i < width; i += 8) {
        const __m256d low = _mm256_cvtps_pd(_mm_loadu_ps(values + i));
        const __m256d high = _mm256_cvtps_pd(_mm_loadu_ps(values + i + 4));
        const __m256 next = _mm256_loadu_ps(values + i);
        squares[0] += low * low, squares[1] += high * high;
        largest = _mm256_max_ps(largest, _mm256_max_ps(next, -next));
    }
    const __m256d sum = squares[0] + squares[1];
    double length = sqrt(sum[0] + sum[1] + sum[2] + sum[3]);
    for (int i = 0; i < 8; i++)
        if (length < 2.0 * largest[i]) length = 2.0 * largest[i];
    const float factor = LENGTH / length;
    if (isnormal(factor))
        for (int64_t i = 0; i < width; i += 8) {
            const __m256i rounded = _mm256_cvtps_epi32(_mm256_loadu_ps(values + i) * factor);
            const __m128i low = _mm256_castsi256_si128(rounded), high = _mm256_extracti128_si256(rounded, 1);
            _mm_storeu_si128((__m128i *)(integers + i), _mm_packs_epi32(low, high));
        }
    else  // integers out of range would spoil the row that Strassen adds them to
        memset(integers, 0, width * sizeof *integers);
    return length / LENGTH;
}

// From values [rows, width] to Strassen's operands [groups, 7, width / 32, tile, 16], and a scale for each
// row. A group is two tiles of rows, and the last is padded with zeros. a, b, c and d are its quarters.
void pack(const float *values, Chunk *operands, float *scales, int64_t rows, int64_t width, int64_t tile,
          int64_t is_weight) {
    const int64_t chunks = width / 32, size = chunks * tile;
#pragma omp parallel for
    for (int64_t first = 0; first < rows; first += 2 * tile)
        for (int64_t row = first; row < first + tile; row++) {
            Chunk integers[2][2 * chunks];
            for (int64_t half = 0, source = row; half < 2; half++, source += tile)
                if (source < rows)
                    scales[source] = quantize(values + source * width, (int16_t *)integers[half], width);
                else
                    scales[source] = 0, memset(integers[half], 0, sizeof integers[half]);
            Chunk *to = operands + first / (2 * tile) * PRODUCTS * size + row - first;
            for (int64_t i = 0; i < chunks; i++, to += tile) {
                const Chunk a = integers[0][i], b = integers[0][chunks + i];
                const Chunk c = integers[1][i], d = integers[1][chunks + i];
                const Chunk of_inputs[PRODUCTS] = {a + d, c + d, a, d, a + b, c - a, b - d};
                const Chunk of_weights[PRODUCTS] = {a + d, a, c - d, b - a, d, a + c, b + d};
#pragma GCC unroll PRODUCTS
                for (int n = 0; n < PRODUCTS; n++) to[n * size] = is_weight ? of_weights[n] : of_inputs[n];
            }
        }
}

// Inputs [pairs / 8, TILE_ROWS, 8] times weights [pairs, TILE_COLUMNS]. An entry is a pair of 16-bit
// integers, since one instruction multiplies two such pairs and adds both products.
static void multiply(const int32_t *inputs, const int32_t *weights, int64_t pairs, Sums product[][2]) {
    Sums sums[TILE_ROWS][2] = {0};
    for (const int32_t *end = inputs + TILE_ROWS * pairs; inputs < end; inputs += TILE_ROWS * 8)
#pragma GCC unroll 8
        for (int pair = 0; pair < 8; pair++, weights += TILE_COLUMNS) {
            const __m256i left = _mm256_loadu_si256((const __m256i *)weights);
            const __m256i right = _mm256_loadu_si256((const __m256i *)weights + 1);
#pragma GCC unroll TILE_ROWS
            for (int row = 0; row < TILE_ROWS; row++) {
                const __m256i input = _mm256_set1_epi32(inputs[row * 8 + pair]);
                sums[row][0] += (Sums)_mm256_madd_epi16(left, input);
                sums[row][1] += (Sums)_mm256_madd_epi16(right, input);
            }
        }
#pragma GCC unroll TILE_ROWS
    for (int row = 0; row < TILE_ROWS; row++) product[row][0] = sums[row][0], product[row][1] = sums[row][1];
}

// Write 2 × 2 tiles of the outputs, from Strassen's seven products.
static void four_tiles(const int32_t *inputs, const float *input_scales, const int32_t *weights,
                       const float *weight_scales, const float *bias, float *outputs, int64_t columns,
                       int64_t pairs) {
    for (int row = 0; row < 2 * TILE_ROWS; row++)
        for (int tile = 0; tile < 2; tile++)
            __builtin_prefetch(outputs + row * columns + tile * TILE_COLUMNS);
    Sums products[PRODUCTS][TILE_ROWS][2];
    for (int n = 0; n < PRODUCTS; n++)
        multiply(inputs + n * TILE_ROWS * pairs, weights + n * TILE_COLUMNS * pairs, pairs, products[n]);
    for (int row = 0; row < TILE_ROWS; row++)
        for (int half = 0; half < 2; half++) {
#define M(n) products[n - 1][row][half]
            const Sums tiles[4] = {M(1) + M(4) - M(5) + M(7), M(3) + M(5),
                                   M(2) + M(4), M(1) - M(2) + M(3) + M(6)};
#pragma GCC unroll 4
            for (int tile = 0; tile < 4; tile++) {
                const int y = tile / 2 * TILE_ROWS + row, x = tile % 2 * TILE_COLUMNS + 8 * half;
                const __m256 scale = _mm256_loadu_ps(weight_scales + x) * input_scales[y];
                const __m256 product = _mm256_cvtepi32_ps((__m256i)tiles[tile]) * scale;
                _mm256_storeu_ps(outputs + y * columns + x, product + _mm256_loadu_ps(bias + x));
            }
        }
}

// The inputs are as `pack` leaves them, and the weights are [columns / 32, 7, pairs, 16].
void linear(const int32_t *inputs, const float *input_scales, const int32_t *weights,
            const float *weight_scales, const float *bias, float *outputs, int64_t rows, int64_t columns,
            int64_t pairs) {
#pragma omp parallel for collapse(2)
    for (int64_t first = 0; first < rows; first += BLOCK_ROWS)
        for (int64_t column = 0; column < columns; column += 2 * TILE_COLUMNS)
            for (int64_t row = first; row < first + BLOCK_ROWS && row < rows; row += 2 * TILE_ROWS)
                four_tiles(inputs + row / 2 * PRODUCTS * pairs, input_scales + row,
                           weights + column / 2 * PRODUCTS * pairs, weight_scales + column, bias + column,
                           outputs + row * columns + column, columns, pairs);
}
