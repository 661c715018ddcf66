/* gemm8: 8-bit operators for LLM inference. This is the C ABI; gemm8.hpp is its C++ face.
 *
 * Zero an argument struct, set `size` to its sizeof, and fill in what the call needs: zero always means "absent" or
 * "the default". Fields are only ever appended. Those past `size` count as zero, and a non-zero field that the library
 * does not know is refused.
 *
 * All tensors of a call lie on one device. An operator queues its work on `stream` and returns. It may be called from
 * any thread and under graph capture, and neither synchronizes, tunes nor allocates device memory. Only cuBLASLt, where
 * that runs a GEMM, may allocate for itself, once: at the device's first GEMM or query. After a refusal nothing has
 * been written.
 */
#ifndef GEMM8_GEMM8_H_
#define GEMM8_GEMM8_H_

#include <stddef.h>
#include <stdint.h>

#define GEMM8_VERSION "0.3.0"
#define GEMM8_API __attribute__((visibility("default")))

#ifdef __cplusplus
extern "C" {
#endif

/* ---- Status ---- */

typedef int32_t gemm8_status;
enum {
  GEMM8_OK = 0,
  GEMM8_BAD_VALUE = 1,       /* a size, stride, pointer, device or option; a forced kernel that cannot run */
  GEMM8_BAD_TYPE = 2,        /* an element type */
  GEMM8_UNSUPPORTED = 3,     /* meaningful, but not in this release or this build */
  GEMM8_SMALL_WORKSPACE = 4, /* ask the operator's workspace query */
  GEMM8_NO_DEVICE = 5,       /* no such GPU, or a missing or old driver */
  GEMM8_DEVICE_ERROR = 6,    /* CUDA refused a call */
  GEMM8_BAD_PLAN = 7,        /* a plan's text is damaged, or of a later format */
  GEMM8_FILE_ERROR = 8,
  GEMM8_OUT_OF_MEMORY = 9,
  GEMM8_INTERNAL_ERROR = 10
};

/* Why the calling thread's last failed call failed. Valid until its next failure. */
GEMM8_API const char* gemm8_last_error(void);

/* ---- Tensors and scales ---- */

typedef int32_t gemm8_type;
enum {
  GEMM8_ABSENT = 0,
  GEMM8_FLOAT32 = 1,
  GEMM8_FLOAT16 = 2,
  GEMM8_BFLOAT16 = 3,
  GEMM8_FLOAT8_E4M3 = 4,
  GEMM8_INT8 = 5,
  GEMM8_INT32 = 6,
  GEMM8_INT64 = 7,
  GEMM8_UINT8 = 8
};

enum { GEMM8_CPU = 1, GEMM8_CUDA = 2 };

typedef struct gemm8_device {
  int32_t kind; /* GEMM8_CPU or GEMM8_CUDA */
  int32_t index;
} gemm8_device;

#define GEMM8_MAX_RANK 4

/* Strides count elements. An input's may be anything, zero and negative included; no two elements of an output may
 * share an address. `data` is aligned to one element, and may be null only where there are no elements. */
typedef struct gemm8_tensor {
  void* data;
  gemm8_type type;
  gemm8_device device;
  int32_t rank;
  int64_t sizes[GEMM8_MAX_RANK];
  int64_t strides[GEMM8_MAX_RANK];
} gemm8_tensor;

/* As a side of a cell: the whole of that side of the matrix. */
#define GEMM8_WHOLE (-1)

enum { GEMM8_SCALES_STRIDED = 0 };

/* A grid of scales over a matrix: real value = code x the scale of its cell. Edge cells may be partial.
 *
 *   granularity   cell_rows     cell_cols     values, for an R x K matrix
 *   tensor        GEMM8_WHOLE   GEMM8_WHOLE   [1, 1]
 *   row           1             GEMM8_WHOLE   [R, 1]
 *   group         1             128           [R, ceil(K / 128)]
 *   block         128           128           [ceil(R / 128), ceil(K / 128)]
 */
typedef struct gemm8_scales {
  gemm8_tensor values; /* float32, rank 2 */
  int64_t cell_rows;
  int64_t cell_cols;
  int64_t layout; /* GEMM8_SCALES_STRIDED */
} gemm8_scales;

/* Bounds on a dynamic scale: max(min(amax, limit) / qmax, min_scale). */
typedef struct gemm8_scale_limits {
  float amax_limit;               /* 0: none */
  float min_scale;                /* 0: 2^-126 */
  gemm8_tensor amax_limit_tensor; /* in place of amax_limit: one float32 element, read when the work runs */
} gemm8_scale_limits;

/* Where a call runs. The workspace lies on the call's device and may have any alignment and contents. It belongs to
 * the call until its work is done, so calls on one stream may share it. */
typedef struct gemm8_queue {
  void* stream; /* a cudaStream_t; unused on the CPU */
  void* workspace;
  size_t workspace_bytes;
} gemm8_queue;

/* ---- Quantize and dequantize ---- */

/* What gemm8_quantize computes from x before it quantizes. Each step is rounded to x's type, as a framework's
 * separate operators would round it. A producer takes dynamic row or group scales, or any static ones. */
enum {
  GEMM8_PRODUCER_NONE = 0,
  GEMM8_PRODUCER_RMS_NORM = 1, /* h = x + residual; h / sqrt(mean(h^2) + epsilon) x norm_weight */
  GEMM8_PRODUCER_SILU_MUL = 2  /* silu(x) x up */
};

/* Without a producer or zero points, x may be a stack [E, R, K]. Its codes and the values of its scales then have rank
 * 3 too, and each matrix is quantized alone. */
typedef struct gemm8_quantize_args {
  size_t size;
  gemm8_queue queue;
  gemm8_tensor x;      /* [R, K] float32, float16 or bfloat16 */
  gemm8_tensor codes;  /* [R, K] result: float8_e4m3 or int8 */
  gemm8_scales scales; /* a result, or an input with static_scales */
  gemm8_scale_limits limits;
  int32_t static_scales;
  int32_t producer;
  gemm8_tensor up;          /* SILU_MUL: [R, K] of x's type */
  gemm8_tensor norm_weight; /* RMS_NORM: [K] of x's type */
  gemm8_tensor residual;    /* RMS_NORM, optional: [R, K] of x's type, overwritten with h */
  double epsilon;           /* RMS_NORM */
  /* Optional, for asymmetric int8: real value = (code - zero point) x scale. int32. With dynamic row scales it is a
   * result, [R]; with static tensor or row scales an input, [1] or [R]. */
  gemm8_tensor zero_points;
  double norm_offset; /* RMS_NORM: as in gemm8_norm */
} gemm8_quantize_args;

GEMM8_API gemm8_status gemm8_quantize(const gemm8_quantize_args* args);
GEMM8_API gemm8_status gemm8_quantize_workspace(const gemm8_quantize_args* args, size_t* bytes);

typedef struct gemm8_dequantize_args {
  size_t size;
  gemm8_queue queue;
  gemm8_tensor codes; /* [R, K], or a stack as in gemm8_quantize */
  gemm8_scales scales;
  gemm8_tensor out; /* of the same shape: float32, float16 or bfloat16 */
} gemm8_dequantize_args;

GEMM8_API gemm8_status gemm8_dequantize(const gemm8_dequantize_args* args);

/* ---- MXFP4 weights ---- */

/* Packs a stack of MXFP4 weights as checkpoints hold them. A byte of `blocks` is two e2m1 values, the first in its low
 * half, and each 32 of a row are scaled by 2^(exponent - 127). An exponent of 255 is NaN. A weight keeps its value if
 * its exponent is within 11 of its row's largest, and is else off by under 2^-12 of the largest value that the row can
 * hold.
 *
 * gemm8_grouped_mm and gemm8_moe take `w` as a weight, with `scale` as its row scales, and multiply it by float8_e4m3
 * activations. Its layout may change with any release, so it must not be stored. */
typedef struct gemm8_pack_args {
  size_t size;
  gemm8_queue queue;
  gemm8_tensor blocks;    /* [E, R, K / 2] uint8, with K a multiple of 32 */
  gemm8_tensor exponents; /* [E, R, K / 32] uint8 */
  gemm8_tensor w;     /* result: [E, ceil(R / 32), 33 K / 2] uint8, whose rows are contiguous and start on 16 bytes */
  gemm8_tensor scale; /* result: [E, R, 1] float32 */
} gemm8_pack_args;

GEMM8_API gemm8_status gemm8_pack_mxfp4(const gemm8_pack_args* args);

/* ---- Products ---- */

typedef struct gemm8_plan gemm8_plan;

enum {
  GEMM8_FAST_ACCUM = 1,      /* allow Hopper's short FP8 accumulator over all of K */
  GEMM8_CONSTANT_WEIGHT = 2, /* no work still queued writes w or scale_w, so they may be read early */
  GEMM8_BATCH_INVARIANT = 4  /* a row's bits depend on that row alone: not on M, its position, or a plan */
};

/* The start of a layer on a residual stream: h = x + residual, and h / sqrt(mean(h^2) + epsilon) x (offset + weight)
 * then stands for x. The arithmetic is GEMM8_PRODUCER_RMS_NORM's, and all tensors have x's type. Dynamic scales are by
 * row or by group. */
typedef struct gemm8_norm {
  gemm8_tensor weight;   /* [K]; without it there is no norm */
  gemm8_tensor residual; /* optional: of x's shape */
  gemm8_tensor sum;      /* with a residual, a result: h. It is exactly the residual, or overlaps nothing. */
  double epsilon;
  double offset; /* 1 for Gemma. Unless it is 0, the normalized h is not rounded before it is multiplied. */
} gemm8_norm;

/* out = (a . w^T) x scale_a x scale_w + bias.
 *
 * gemm8_scaled_mm takes codes of w's type in `a`. gemm8_linear takes floats, and quantizes them first by the cell of
 * scale_a: statically if scale_a.values is present, else dynamically. The queries answer for whichever a's type means.
 */
typedef struct gemm8_product_args {
  size_t size;
  gemm8_queue queue;
  gemm8_tensor a; /* [M, K] */
  gemm8_tensor w; /* [N, K] float8_e4m3, or int8 with K <= 131071 */
  gemm8_scales scale_a;
  gemm8_scales scale_w;
  gemm8_tensor bias;         /* optional: [N] float32, float16 or bfloat16 */
  gemm8_tensor out;          /* [M, N] float32, float16 or bfloat16 */
  gemm8_scale_limits limits; /* gemm8_linear with dynamic scales */
  uint64_t options;          /* GEMM8_FAST_ACCUM | ... */
  const char* kernel;        /* optional: run this candidate, or fail */
  const gemm8_plan* plan;    /* optional; else the file that the environment's GEMM8_PLAN names, if any */
  /* Optional, for asymmetric int8 activations with tensor or row scales: `a` stands for a - zero_points. gemm8_linear
   * computes zero points by row if it computes the scales and has weight_sums; else the two come together. */
  gemm8_tensor zero_points; /* [1] or [M] int32 */
  gemm8_tensor weight_sums; /* [N] int32: the sum of each row of w */
  gemm8_norm norm;          /* optional, for gemm8_linear */
} gemm8_product_args;

GEMM8_API gemm8_status gemm8_scaled_mm(const gemm8_product_args* args);
GEMM8_API gemm8_status gemm8_linear(const gemm8_product_args* args);

/* The answer holds for operands of the same sizes, strides and 16-byte alignment, with the same kernel or plan.
 * Queries read no tensor's data, so null pointers do for aligned ones. A norm's sum counts as its residual if their
 * pointers are equal, even null. */
GEMM8_API gemm8_status gemm8_product_workspace(const gemm8_product_args* args, size_t* bytes);

/* For a server that allocates once: enough for this call and for each that differs only by a smaller M, whichever
 * kernel runs it. If `args` brings a plan, the answer holds for all that is later tuned or loaded into it. */
GEMM8_API gemm8_status gemm8_product_workspace_bound(const gemm8_product_args* args, size_t* bytes);

enum { GEMM8_NOT_CHOSEN = 0, GEMM8_CHOSEN_BY_NAME = 1, GEMM8_CHOSEN_BY_PLAN = 2, GEMM8_CHOSEN_BY_ESTIMATE = 3 };

/* Its strings last as long as the process. */
typedef struct gemm8_candidate {
  const char* name;
  const char* declined; /* null if the kernel can run the call; else why it cannot */
  double estimated_us;
  size_t workspace_bytes;
  int32_t chosen; /* GEMM8_NOT_CHOSEN, or where the choice came from */
} gemm8_candidate;

typedef void (*gemm8_candidate_visitor)(const gemm8_candidate* candidate, void* user);

/* Visits every kernel of the device: the chosen one, the others that can run by their estimates, then the rest. */
GEMM8_API gemm8_status gemm8_product_candidates(const gemm8_product_args* args, gemm8_candidate_visitor visit,
                                                void* user);

/* ---- Grouped and batched products ---- */

/* A stack of matrices has rank 3, and so have the values of its scales: one grid for each matrix. A first stride of
 * zero shares one grid, or one matrix, among all.
 *
 * gemm8_grouped_mm multiplies rows offsets[e - 1] .. offsets[e] of `a` by w[e]. Groups need no padding and may be
 * empty, and rows past the last end are not written. Offsets that fall or pass M are refused on the CPU. On a GPU they
 * leave the rows of `out` unspecified, and do no other harm. gemm8_batched_mm multiplies a[e] by w[e]. The queries
 * answer for whichever a's rank means. */
typedef struct gemm8_grouped_args {
  size_t size;
  gemm8_queue queue;
  gemm8_tensor a; /* codes of w's type: [M, K], or batched [E, M, K] */
  gemm8_tensor w; /* [E, N, K] float8_e4m3, or int8 with K <= 131071; or, unless batched, packed MXFP4 */
  gemm8_scales scale_a;
  gemm8_scales scale_w;
  gemm8_tensor offsets; /* grouped only: [E] int32 */
  gemm8_tensor bias;    /* optional: [E, N] float32, float16 or bfloat16 */
  gemm8_tensor out;     /* [M, N], or batched [E, M, N]: float32, float16 or bfloat16 */
  uint64_t options;     /* these three as in gemm8_product_args */
  const char* kernel;
  const gemm8_plan* plan;
} gemm8_grouped_args;

GEMM8_API gemm8_status gemm8_grouped_mm(const gemm8_grouped_args* args);
GEMM8_API gemm8_status gemm8_batched_mm(const gemm8_grouped_args* args);

/* As the dense product's queries. No answer depends on what the offsets hold. */
GEMM8_API gemm8_status gemm8_grouped_workspace(const gemm8_grouped_args* args, size_t* bytes);
GEMM8_API gemm8_status gemm8_grouped_workspace_bound(const gemm8_grouped_args* args, size_t* bytes);
GEMM8_API gemm8_status gemm8_grouped_candidates(const gemm8_grouped_args* args, gemm8_candidate_visitor visit,
                                                void* user);

/* ---- Expert layers and gated MLPs ---- */

/* The function of a gate g. */
enum {
  GEMM8_SILU = 0, /* g x sigmoid(alpha x g) */
  GEMM8_GELU_TANH = 1,
  GEMM8_GELU = 2,
  GEMM8_RELU2 = 3, /* max(g, 0)^2 */
  GEMM8_RELU = 4,
  GEMM8_SITU = 5 /* cap(g, softcap) x sigmoid(g), where cap(g, c) = c x tanh(g / c) */
};

/* The rows of w13. */
enum {
  GEMM8_GATE_HALVES = 0,      /* [2 I, H]: the gate's, then the up projection's */
  GEMM8_GATE_INTERLEAVED = 1, /* [2 I, H]: gate, up, gate, up */
  GEMM8_UNGATED = 2           /* [I, H]: a hidden value is the function alone */
};

enum { GEMM8_SOFTMAX = 0, GEMM8_SIGMOID = 1 };

/* Picks each token's experts among R, at most 1024. An expert's key is its logit, or with a correction bias its score
 * plus that. A group's key is its highest, or with a correction bias the sum of its two highest. The top_k highest keys
 * within the top_groups highest groups win: ties go to the lowest id, and NaN is above everything. The winners' scores
 * are their weights, which are divided by their sum if asked, and then multiplied by scaling_factor. */
typedef struct gemm8_router {
  gemm8_tensor logits;          /* [T, R] floats; or else */
  gemm8_tensor weight;          /* [R, H] floats: the logits are x . weight^T + bias in float32, after any norm */
  gemm8_tensor bias;            /* optional, with the weight: [R] floats */
  gemm8_tensor correction_bias; /* optional: [R] floats */
  gemm8_tensor padding;         /* optional: [T] int8. A token where it is not zero takes no expert. */
  int64_t top_k;                /* at most 32, with the shared experts */
  int64_t groups;               /* 0: 1. At most 32, of equal size. */
  int64_t top_groups;           /* 0: 1 */
  int64_t shared_experts;       /* the stacks' last, past all R. Every token takes them, at weight 1. */
  int32_t scoring;              /* GEMM8_SOFTMAX or GEMM8_SIGMOID */
  int32_t renormalize;
  double scaling_factor; /* 0: 1 */
} gemm8_router;

/* out[t] = the sum over the slots s, in order, of topk_weights[t, s] x (hidden . w2[e]^T + bias2[e]), where e is the
 * expert that topk_ids[t, s] names. With gate and up from x[t] . w13[e]^T + bias13[e],
 * hidden = activation(min(gate, limit)) x (clamp(up, -limit, limit) + beta). It is quantized dynamically, by row or
 * finer. An id that names none of the E experts adds nothing, so a layer's shards sum to the whole.
 *
 * gemm8_mlp is one expert that every token takes: its weights, scales and biases lack the first side, and it has no
 * routing. The queries answer for whichever w13's rank means. */
typedef struct gemm8_expert_args {
  size_t size;
  gemm8_queue queue;
  gemm8_tensor x;       /* [T, H] floats, or codes of the weights' type */
  gemm8_scales scale_x; /* as gemm8_linear's or gemm8_scaled_mm's scale_a; if dynamic, by row or by group */
  gemm8_tensor w13;     /* [E, 2 I, H], or ungated [E, I, H]: float8_e4m3, int8, or for gemm8_moe packed MXFP4 */
  gemm8_scales scale13;
  gemm8_tensor bias13; /* optional: a float for each row of w13 */
  gemm8_tensor w2;     /* [E, H, I] of w13's type */
  gemm8_scales scale2;
  gemm8_tensor bias2;        /* optional: [E, H] floats */
  gemm8_tensor topk_ids;     /* [T, k] int32 or int64 */
  gemm8_tensor topk_weights; /* [T, k] floats */
  gemm8_tensor expert_map;   /* optional, rank 1, int32 or int64: each id's index into the stacks, or -1 */
  int64_t first_expert;      /* without a map: the id of w13[0] */
  int64_t activation;        /* GEMM8_SILU, ... */
  gemm8_tensor out;          /* [T, H] float32, float16 or bfloat16 */
  uint64_t options;          /* these three as in gemm8_product_args */
  const char* kernel;
  const gemm8_plan* plan;
  int32_t gating;      /* GEMM8_GATE_HALVES, ... */
  int32_t clamp_after; /* 1: the limit bounds the function's value, in place of the gate */
  float limit;         /* 0: none. It and beta need a gate, and are not for GEMM8_SITU. */
  float beta;
  float alpha;               /* GEMM8_SILU; 0: 1 */
  float softcap;             /* GEMM8_SITU; 0: none */
  float up_softcap;          /* GEMM8_SITU: up stands for cap(up, up_softcap); 0: none */
  gemm8_tensor scale_hidden; /* optional, for gemm8_mlp: one float32 element, the hidden values' static scale */
  gemm8_norm norm;           /* optional, where x holds floats */
  gemm8_router router;       /* for gemm8_moe, in place of topk_ids and topk_weights */
} gemm8_expert_args;

GEMM8_API gemm8_status gemm8_moe(const gemm8_expert_args* args);
GEMM8_API gemm8_status gemm8_mlp(const gemm8_expert_args* args);

/* As the dense product's queries, with T for M. No answer depends on what the ids hold. */
GEMM8_API gemm8_status gemm8_expert_workspace(const gemm8_expert_args* args, size_t* bytes);
GEMM8_API gemm8_status gemm8_expert_workspace_bound(const gemm8_expert_args* args, size_t* bytes);
GEMM8_API gemm8_status gemm8_expert_candidates(const gemm8_expert_args* args, gemm8_candidate_visitor visit,
                                               void* user);

/* ---- Embedding ---- */

/* out[i] = table[ids[i] - first_id], or zeros for an id that the table does not hold. */
typedef struct gemm8_embedding_args {
  size_t size;
  gemm8_queue queue;
  gemm8_tensor ids;    /* [T] int32 or int64 */
  gemm8_tensor table;  /* [V, D] floats or codes */
  gemm8_scales scales; /* with codes */
  gemm8_tensor out;    /* [T, D] float32, float16 or bfloat16 */
  int64_t first_id;
} gemm8_embedding_args;

GEMM8_API gemm8_status gemm8_embedding(const gemm8_embedding_args* args);

/* Fails for the first id outside 0 .. vocabulary - 1, naming it and its position. Waits for the stream. */
GEMM8_API gemm8_status gemm8_check_ids(const gemm8_tensor* ids, int64_t vocabulary, void* stream);

/* ---- Plans and tuning ---- */

/* A plan maps problems to kernel names. Any number of threads may use and tune one plan at once. */
GEMM8_API gemm8_status gemm8_plan_create(gemm8_plan** plan);
GEMM8_API void gemm8_plan_destroy(gemm8_plan* plan);

/* These add entries to `plan`, replacing those for the same problem. On failure the plan is unchanged. */
GEMM8_API gemm8_status gemm8_plan_load(gemm8_plan* plan, const char* path);
GEMM8_API gemm8_status gemm8_plan_deserialize(gemm8_plan* plan, const char* text, size_t bytes);

/* Merges the plan into the file at `path`, atomically. A damaged file is replaced, and kept as `path`.damaged, or
 * as `path`.damaged.2 and so on if that exists. */
GEMM8_API gemm8_status gemm8_plan_save(const gemm8_plan* plan, const char* path);

/* `*text` is JSON, valid until the calling thread serializes again. */
GEMM8_API gemm8_status gemm8_plan_serialize(const gemm8_plan* plan, const char** text, size_t* bytes);

typedef struct gemm8_tuning {
  size_t size;
  double budget_seconds; /* 0: the default */
  /* Results. `kernel` stays null if nothing was timed: the plan had the problem, the product is empty or names its
   * kernel, or the stream is being captured. */
  const char* kernel;
  double kernel_us;
  const char* default_kernel;
  double default_us;
  int32_t timed;    /* how many candidates the budget had room for */
  int32_t rejected; /* how many others failed, or gave a wrong result */
} gemm8_tuning;

/* Times the candidates for a product that `plan` lacks, and enters the fastest. Unlike an operator, it allocates and
 * synchronizes. It works on operands of its own in the call's layout, so as in a query, pointers may be null and no
 * workspace is needed. `tuning` may be null. */
GEMM8_API gemm8_status gemm8_tune(const gemm8_product_args* args, gemm8_plan* plan, gemm8_tuning* tuning);

/* The same, with groups of equal size or uniform routing. Their operands include a stack of weights like the call's. */
GEMM8_API gemm8_status gemm8_grouped_tune(const gemm8_grouped_args* args, gemm8_plan* plan, gemm8_tuning* tuning);
GEMM8_API gemm8_status gemm8_expert_tune(const gemm8_expert_args* args, gemm8_plan* plan, gemm8_tuning* tuning);

/* ---- The library and its devices ---- */

GEMM8_API const char* gemm8_version(void);

/* JSON that describes the build, the devices and their kernels; valid until the calling thread asks again. */
GEMM8_API gemm8_status gemm8_info(const char** json);

/* Which kernels are a GPU's default: "tuned", gemm8's own for that architecture; "library", cuBLASLt where it takes the
 * product; or "portable", gemm8's mma.sync kernels. Unlike gemm8_info, it touches no other GPU. */
GEMM8_API gemm8_status gemm8_gpu_tier(int32_t index, const char** tier);

/* The threads of the CPU back end; 0 returns to OpenMP's setting. No result depends on their number. */
GEMM8_API gemm8_status gemm8_set_threads(int32_t threads);
GEMM8_API int32_t gemm8_threads(void);

#ifdef __cplusplus
}
#endif

#endif /* GEMM8_GEMM8_H_ */
