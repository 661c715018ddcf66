/* A program as it was built against release 0.1.0, whose header lies beside it. It must pass on every later library.
 * Each argument struct ends at an unreadable page, so the library can neither read nor write past what it was given. */
#define _DEFAULT_SOURCE
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#include "gemm8/gemm8.h"

#define EXPECT(condition) expect(condition, #condition)

static void expect(int holds, const char* text) {
  if (holds) return;
  fprintf(stderr, "failed: %s\nthe last error was: %s\n", text, gemm8_last_error());
  abort();
}

static void* new_struct(size_t size) {
  const size_t page = (size_t)sysconf(_SC_PAGESIZE);
  char* pages = mmap(NULL, 2 * page, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  EXPECT(pages != MAP_FAILED && mprotect(pages + page, page, PROT_NONE) == 0);
  size_t* tag = (size_t*)(pages + page - size);
  *tag = size;
  return tag;
}

static gemm8_tensor matrix(void* data, gemm8_type type, int64_t rows, int64_t cols) {
  return (gemm8_tensor){data, type, {GEMM8_CPU, 0}, 2, {rows, cols}, {cols, 1}};
}

static gemm8_tensor vector(void* data, gemm8_type type, int64_t length) {
  return (gemm8_tensor){data, type, {GEMM8_CPU, 0}, 1, {length}, {1}};
}

static gemm8_scales row_scales(float* data) {
  return (gemm8_scales){matrix(data, GEMM8_FLOAT32, 2, 1), 1, GEMM8_WHOLE, GEMM8_SCALES_STRIDED};
}

/* Compares a result, and clears it for the next call. */
static int took(float result[4], const float expected[4]) {
  int equal = 1;
  for (int i = 0; i < 4; ++i) {
    equal = equal && result[i] == expected[i];
    result[i] = 0;
  }
  return equal;
}

static void note_choice(const gemm8_candidate* candidate, void* origin) { *(int32_t*)origin |= candidate->chosen; }

int main(void) {
  static char workspace[1 << 20];
  float x[4] = {127, -3, 10, 254};
  int8_t codes[4];
  float scales[2];
  float out[4];
  size_t bytes = 0;

  gemm8_quantize_args* quantize = new_struct(sizeof *quantize);
  quantize->x = matrix(x, GEMM8_FLOAT32, 2, 2);
  quantize->codes = matrix(codes, GEMM8_INT8, 2, 2);
  quantize->scales = row_scales(scales);
  EXPECT(gemm8_quantize_workspace(quantize, &bytes) == GEMM8_OK && bytes == 0);
  EXPECT(gemm8_quantize(quantize) == GEMM8_OK);
  EXPECT(memcmp(codes, (int8_t[]){127, -3, 5, 127}, 4) == 0 && scales[0] == 1 && scales[1] == 2);

  gemm8_dequantize_args* dequantize = new_struct(sizeof *dequantize);
  dequantize->codes = quantize->codes;
  dequantize->scales = quantize->scales;
  dequantize->out = matrix(out, GEMM8_FLOAT32, 2, 2);
  EXPECT(gemm8_dequantize(dequantize) == GEMM8_OK && took(out, x));

  int32_t ids[2] = {6, 9};
  gemm8_embedding_args* embedding = new_struct(sizeof *embedding);
  embedding->ids = vector(ids, GEMM8_INT32, 2);
  embedding->table = quantize->codes;
  embedding->scales = quantize->scales;
  embedding->out = dequantize->out;
  embedding->first_id = 5;
  EXPECT(gemm8_embedding(embedding) == GEMM8_OK && took(out, (float[]){10, 254, 0, 0}));
  EXPECT(gemm8_check_ids(&embedding->ids, 9, NULL) == GEMM8_BAD_VALUE);

  int8_t w[4] = {1, 2, -1, 0};
  float scale_w[2] = {0.5F, 4};
  float bias[2] = {1, -1};
  const float expected[4] = {61.5F, -509, 260, -41};
  gemm8_product_args* product = new_struct(sizeof *product);
  product->queue = (gemm8_queue){NULL, workspace, sizeof workspace};
  product->a = quantize->codes;
  product->w = matrix(w, GEMM8_INT8, 2, 2);
  product->scale_a = quantize->scales;
  product->scale_w = row_scales(scale_w);
  product->bias = vector(bias, GEMM8_FLOAT32, 2);
  product->out = dequantize->out;
  EXPECT(gemm8_product_workspace(product, &bytes) == GEMM8_OK && bytes <= sizeof workspace);
  EXPECT(gemm8_scaled_mm(product) == GEMM8_OK && took(out, expected));

  gemm8_plan* plan = NULL;
  gemm8_tuning* tuning = new_struct(sizeof *tuning);
  tuning->budget_seconds = 0.01;
  EXPECT(gemm8_plan_create(&plan) == GEMM8_OK && gemm8_tune(product, plan, tuning) == GEMM8_OK);
  EXPECT(tuning->size == sizeof *tuning && tuning->kernel != NULL && tuning->timed > 0);
  int32_t origin = GEMM8_NOT_CHOSEN;
  product->plan = plan;
  EXPECT(gemm8_product_candidates(product, note_choice, &origin) == GEMM8_OK && origin == GEMM8_CHOSEN_BY_PLAN);

  product->a = quantize->x;
  product->scale_a = (gemm8_scales){0};
  EXPECT(gemm8_linear(product) == GEMM8_OK && took(out, expected));
  product->w.sizes[1] = 3;
  EXPECT(gemm8_product_workspace(product, &bytes) == GEMM8_BAD_VALUE && strstr(gemm8_last_error(), "linear: ") != NULL);
  gemm8_plan_destroy(plan);
  return 0;
}
