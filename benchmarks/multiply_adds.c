// A loop of multiply-adds on registers, which reaches the peak arithmetic rate of one thread. They are float32, or with
// -DBFLOAT16 the dot products of bfloat16 pairs where the processor supports those.

// Enough independent accumulators to hide a multiply-add's latency, and few enough to stay in registers.
#if defined(__AVX512F__)
enum { NUM_LANES = 16, NUM_ACCUMULATORS = 24 };
#elif defined(__AVX__)
enum { NUM_LANES = 8, NUM_ACCUMULATORS = 12 };
#elif defined(__aarch64__)
enum { NUM_LANES = 4, NUM_ACCUMULATORS = 24 };
#else
enum { NUM_LANES = 4, NUM_ACCUMULATORS = 12 };
#endif

typedef float Vector __attribute__((vector_size(NUM_LANES * sizeof(float))));

#if defined(BFLOAT16) && defined(__AVX512BF16__)
#include <immintrin.h>
enum { PRODUCTS_PER_LANE = 2 };
static Vector multiply_add(Vector sum, Vector factor, Vector term) {
  return _mm512_dpbf16_ps(sum, (__m512bh)factor, (__m512bh)term);
}
#else
enum { PRODUCTS_PER_LANE = 1 };
static Vector multiply_add(Vector sum, Vector factor, Vector term) { return sum * factor + term; }
#endif

// Returns the number of floating-point operations executed.
double run_multiply_adds(long iteration_count) {
  volatile Vector volatile_vector = (Vector){0} + 0.5f;  // prevents constant folding and dead-code elimination
  const Vector factor = volatile_vector, term = volatile_vector;
  Vector sums[NUM_ACCUMULATORS];
#pragma GCC unroll 24
  for (int i = 0; i < NUM_ACCUMULATORS; ++i) sums[i] = volatile_vector;
  for (long iteration = 0; iteration < iteration_count; ++iteration) {
#pragma GCC unroll 24
    for (int i = 0; i < NUM_ACCUMULATORS; ++i) sums[i] = multiply_add(sums[i], factor, term);
  }
#pragma GCC unroll 24
  for (int i = 0; i < NUM_ACCUMULATORS; ++i) volatile_vector = sums[i];
  return 2.0 * PRODUCTS_PER_LANE * NUM_LANES * NUM_ACCUMULATORS * iteration_count;
}
