// The two loops of api.py, which checks their arguments. Every width is a multiple of 16.
#include <immintrin.h>
#include <math.h>
#include <stdint.h>

// A tile's sums fill 12 of the 16 registers. A block of rows stays in the cache while the weights pass.
enum { TILE_ROWS = 6, TILE_COLUMNS = 16, BLOCK_ROWS = 44 * TILE_ROWS };
typedef int32_t Sums __attribute__((vector_size(32)));

void quantize(const float *values, int16_t *integers, float *scales, int64_t rows, int64_t width) {
#pragma omp parallel for
    for (int64_t row = 0; row < rows; row++) {
        const float *source = values + row * width;
        double squares = 0;
#pragma omp simd reduction(+ : squares) simdlen(16)
        for (int64_t i = 0; i < width; i++) squares += (double)source[i] * source[i];
        // A row that is not finite has a scale that is not finite, and so have its products.
        scales[row] = sqrt(squares) / INT16_MAX;
        const float factor = squares ? INT16_MAX / sqrt(squares) : 0;
        for (int64_t i = 0; i < width; i += 8) {
            __m256i rounded = _mm256_cvtps_epi32(_mm256_loadu_ps(source + i) * factor);
            __m128i packed = _mm_packs_epi32(_mm256_castsi256_si128(rounded), _mm256_extracti128_si256(rounded, 1));
            _mm_storeu_si128((__m128i *)(integers + row * width + i), packed);
        }
    }
}

// One instruction multiplies pairs of 16-bit integers and adds each pair's two products, so the inputs
// are read as [rows, pairs] and the weights as [columns / 16, pairs, 16].
static inline void tile(const int32_t *inputs, const float *input_scales, const int32_t *weights,
                        const float *weight_scales, const float *bias, float *outputs, int64_t columns,
                        int64_t pairs) {
    Sums sums[TILE_ROWS][2] = {0};
    for (int64_t pair = 0; pair < pairs; pair++) {
        const __m256i *next = (const __m256i *)(weights + pair * TILE_COLUMNS);
        const __m256i left = _mm256_loadu_si256(next), right = _mm256_loadu_si256(next + 1);
#pragma GCC unroll TILE_ROWS
        for (int row = 0; row < TILE_ROWS; row++) {
            const __m256i input = _mm256_set1_epi32(inputs[row * pairs + pair]);
            sums[row][0] += (Sums)_mm256_madd_epi16(left, input);
            sums[row][1] += (Sums)_mm256_madd_epi16(right, input);
        }
    }
#pragma GCC unroll TILE_ROWS
    for (int row = 0; row < TILE_ROWS; row++)
#pragma GCC unroll 2
        for (int half = 0; half < 2; half++) {
            const __m256 scale = _mm256_loadu_ps(weight_scales + 8 * half) * input_scales[row];
            const __m256 product = _mm256_cvtepi32_ps((__m256i)sums[row][half]) * scale;
            _mm256_storeu_ps(outputs + row * columns + 8 * half, product + _mm256_loadu_ps(bias + 8 * half));
        }
}

// `rows` is a multiple of TILE_ROWS.
void linear(const int32_t *inputs, const float *input_scales, const int32_t *weights,
            const float *weight_scales, const float *bias, float *outputs, int64_t rows, int64_t columns,
            int64_t pairs) {
#pragma omp parallel for collapse(2)
    for (int64_t first = 0; first < rows; first += BLOCK_ROWS)
        for (int64_t column = 0; column < columns; column += TILE_COLUMNS)
            for (int64_t row = first; row < first + BLOCK_ROWS && row < rows; row += TILE_ROWS)
                tile(inputs + row * pairs, input_scales + row, weights + column * pairs, weight_scales + column,
                     bias + column, outputs + row * columns + column, columns, pairs);
}
