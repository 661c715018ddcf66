// What bench/cpu.py cannot reach from Python: a plain read of memory, and oneDNN's INT8 matmul. It compiles this file.
#include <cstddef>
#include <cstdint>

// Several streams at once keep more reads in flight than one does. `bytes` is a multiple of 2^16.
extern "C" uint64_t read_memory(const uint64_t* words, int64_t bytes, int streams) {
  using Line [[gnu::vector_size(64), gnu::aligned(8)]] = uint64_t;
  constexpr int64_t kLinesPerTask = 1024;
  const auto* lines = reinterpret_cast<const Line*>(words);
  const int64_t length = kLinesPerTask / streams;
  uint64_t checksum = 0;
#pragma omp parallel for schedule(dynamic, 8) reduction(^ : checksum)
  for (int64_t first = 0; first < bytes / 64; first += kLinesPerTask) {
    Line sum{};
    for (int64_t line = first; line < first + length; ++line) {
      for (int stream = 0; stream < streams; ++stream) sum ^= lines[line + stream * length];
    }
    for (int lane = 0; lane < 8; ++lane) checksum ^= sum[lane];
  }
  return checksum;
}

#ifdef WITH_ONEDNN
#include <dnnl.hpp>

namespace {

using dnnl::memory;

// int8 [M, K] by int8 [N, K] into fp32, with the weight as it is stored or in the layout that oneDNN prefers.
struct Matmul {
  Matmul(int64_t m, int64_t n, int64_t k, bool packed)
      : stored({k, n}, memory::data_type::s8, memory::format_tag::ba),
        problem(engine, {{m, k}, memory::data_type::s8, memory::format_tag::ab},
                packed ? memory::desc({k, n}, memory::data_type::s8, memory::format_tag::any) : stored,
                {{m, n}, memory::data_type::f32, memory::format_tag::ab}) {}

  dnnl::engine engine{dnnl::engine::kind::cpu, 0};
  dnnl::stream stream{engine};
  memory::desc stored;
  dnnl::matmul::primitive_desc problem;
  dnnl::matmul primitive{problem};
};

}  // namespace

extern "C" {

const int* onednn_version() { return &dnnl_version()->major; }
void* onednn_create(int64_t m, int64_t n, int64_t k, bool packed) { return new Matmul(m, n, k, packed); }
void onednn_destroy(void* handle) { delete static_cast<Matmul*>(handle); }
size_t onednn_weight_bytes(void* handle) { return static_cast<Matmul*>(handle)->problem.weights_desc().get_size(); }

void onednn_pack(void* handle, void* stored, void* packed) {
  auto& matmul = *static_cast<Matmul*>(handle);
  memory from(matmul.stored, matmul.engine, stored);
  memory to(matmul.problem.weights_desc(), matmul.engine, packed);
  dnnl::reorder(from, to).execute(matmul.stream, from, to);
  matmul.stream.wait();
}

void onednn_run(void* handle, void* a, void* w, void* out) {
  auto& matmul = *static_cast<Matmul*>(handle);
  matmul.primitive.execute(matmul.stream, {{DNNL_ARG_SRC, {matmul.problem.src_desc(), matmul.engine, a}},
                                           {DNNL_ARG_WEIGHTS, {matmul.problem.weights_desc(), matmul.engine, w}},
                                           {DNNL_ARG_DST, {matmul.problem.dst_desc(), matmul.engine, out}}});
  matmul.stream.wait();
}
}
#endif
