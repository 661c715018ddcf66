/* An INT8 product from C, on the CPU. On a GPU only the device, the pointers and the stream differ. */
#include <gemm8/gemm8.h>
#include <stdio.h>
#include <stdlib.h>

static gemm8_tensor matrix(void* data, gemm8_type type, int64_t rows, int64_t cols) {
  const gemm8_tensor tensor = {data, type, {GEMM8_CPU, 0}, 2, {rows, cols}, {cols, 1}};
  return tensor;
}

int main(void) {
  int8_t a[2][4] = {{1, 2, 3, 4}, {-128, 0, 0, 127}};
  int8_t w[3][4] = {{1, 1, 1, 1}, {1, 0, 0, -1}, {2, 2, 2, 2}};
  float token_scales[2] = {0.5F, 2};
  float weight_scale = 0.25F;
  float out[2][3];

  gemm8_product_args args = {
      .size = sizeof args,
      .a = matrix(a, GEMM8_INT8, 2, 4),
      .w = matrix(w, GEMM8_INT8, 3, 4),
      .scale_a = {.values = matrix(token_scales, GEMM8_FLOAT32, 2, 1), .cell_rows = 1, .cell_cols = GEMM8_WHOLE},
      .scale_w = {.values = matrix(&weight_scale, GEMM8_FLOAT32, 1, 1),
                  .cell_rows = GEMM8_WHOLE,
                  .cell_cols = GEMM8_WHOLE},
      .out = matrix(out, GEMM8_FLOAT32, 2, 3),
  };

  gemm8_status status = gemm8_product_workspace(&args, &args.queue.workspace_bytes);
  if (status == GEMM8_OK) {
    args.queue.workspace = malloc(args.queue.workspace_bytes);
    status = gemm8_scaled_mm(&args);
    free(args.queue.workspace);
  }
  if (status != GEMM8_OK) {
    fprintf(stderr, "%s\n", gemm8_last_error());
    return 1;
  }
  for (int token = 0; token < 2; ++token) printf("%g %g %g\n", out[token][0], out[token][1], out[token][2]);
  return 0;
}
