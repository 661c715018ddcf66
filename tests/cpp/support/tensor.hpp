// Matrices for tests, on any device and in any layout. Every byte that is not an element is poison: 0xFF, which is a
// NaN in each float type, so that a stray read shows as well as a stray write.
#pragma once

#include <cstring>
#include <functional>
#include <memory>
#include <string>
#include <vector>

#include "support/formats.hpp"

namespace gemm8::test {

inline constexpr uint8_t kPoison = 0xFF;
inline constexpr int64_t kGuardBytes = 512;

// Aligned to 256 bytes. A GPU's allocations are slow, so they are pooled unless one of these is alive.
struct ExactAllocations {
  ExactAllocations();
  ExactAllocations(const ExactAllocations&) = delete;
  ExactAllocations& operator=(const ExactAllocations&) = delete;
  ~ExactAllocations();
};
std::shared_ptr<std::byte> allocate(gemm8_device device, size_t bytes);

// Either side may be on the device. Waits for the default stream, and throws if work on it has failed.
void copy(gemm8_device device, void* to, const void* from, size_t bytes);

// Gives a function that does `work` and waits for it. On a GPU it replays a graph, which `work` queues on its stream.
std::function<double()> captured(gemm8_device device, std::function<void(void* stream)> work);

enum class Layout {
  kDense,
  kPadded,      // rows start on multiples of 16 elements, with a gap
  kOddStride,   // an odd number of elements from row to row
  kOffByOne,    // padded, from one element past an aligned address
  kOffByEight,  // padded, from eight bytes past it
  kTransposed,
  kEveryOther,  // a column stride of two
  kReversed,    // both strides negative
  kOneRow,      // a row stride of zero, so not for a result
  kFarApart,    // padded, and on the device the last row starts past element 2^31; only the rows are touched
};
inline constexpr Layout kResultLayouts[] = {Layout::kDense,      Layout::kPadded,     Layout::kOddStride,
                                            Layout::kOffByOne,   Layout::kOffByEight, Layout::kTransposed,
                                            Layout::kEveryOther, Layout::kReversed};
const char* name_of(Layout layout);

// Elements are read and written in a copy on the host.
class Tensor {
 public:
  Tensor() = default;
  Tensor(gemm8_type type, int64_t rows, int64_t cols, Layout layout = Layout::kDense);

  gemm8_type type() const { return type_; }
  int64_t rows() const { return rows_; }
  int64_t cols() const { return cols_; }
  bool repeats_one_row() const { return row_stride_ == 0 && rows_ > 1; }
  const std::vector<uint8_t>& image() const { return image_; }

  uint64_t bits(int64_t row, int64_t col) const;
  double at(int64_t row, int64_t col) const { return decode(type_, bits(row, col)); }
  void set_bits(int64_t row, int64_t col, uint64_t bits) { std::memcpy(&image_[place(row, col)], &bits, bytes_); }
  void set(int64_t row, int64_t col, double value) { set_bits(row, col, encode(type_, value)); }

  // `value` is called from many threads.
  Tensor& fill(const std::function<double(int64_t row, int64_t col)>& value);

  // These copy the tensor to a device, and describe it there. An input's allocation ends with its last element, so
  // that a sanitizer sees a read past it. A result's is followed by guard bytes.
  gemm8_tensor input_on(gemm8_device device) { return upload(device, image_.size() - kGuardBytes); }
  gemm8_tensor result_on(gemm8_device device) { return upload(device, image_.size()); }

  // Poisons the whole of a result on its device.
  void poison();
  void download();
  // Copies the host's elements to the device again.
  void restore();

  // How many bytes outside the elements are no longer poison.
  int64_t stray_bytes() const;

 private:
  int64_t place(int64_t row, int64_t col) const { return origin_ + (row * row_stride_ + col * col_stride_) * bytes_; }
  gemm8_tensor upload(gemm8_device device, size_t bytes);
  // Calls `visit` with each stretch of the image, and its place on the device.
  void for_each_stretch(const std::function<void(uint8_t* host, std::byte* device, size_t bytes)>& visit);

  gemm8_type type_ = GEMM8_ABSENT;
  int bytes_ = 0;
  int64_t rows_ = 0;
  int64_t cols_ = 0;
  int64_t row_stride_ = 0;
  int64_t col_stride_ = 1;
  int64_t origin_ = kGuardBytes;
  int64_t gap_ = 0;  // elements between rows that only the device has
  std::vector<uint8_t> image_ = std::vector<uint8_t>(2 * kGuardBytes, kPoison);
  gemm8_device device_{};
  std::shared_ptr<std::byte> memory_;
  size_t uploaded_ = 0;
};

// Empty if `part` has the bits of the rows of `whole` from `first_row` on.
std::string differences(const Tensor& part, const Tensor& whole, int64_t first_row = 0);

// Empty if each row of `got` is within that share of the norm of `wanted`'s.
std::string far_rows(const Tensor& got, const Tensor& wanted, double tolerance);

// The one row of a matrix, as a tensor of rank 1.
gemm8_tensor as_vector(gemm8_tensor row);

// Poisoned and misaligned, with guard bytes on both sides.
class Workspace {
 public:
  Workspace(gemm8_device device, size_t bytes);
  gemm8_queue queue() const;
  bool guards_are_intact() const;

 private:
  static constexpr int64_t kLead = kGuardBytes + 1;
  gemm8_device device_;
  size_t bytes_;
  std::shared_ptr<std::byte> memory_;
};

}  // namespace gemm8::test
