#include "support/tensor.hpp"

#include <algorithm>
#include <array>
#include <bit>
#include <cmath>
#include <map>

#include "core/backend.hpp"

namespace gemm8::test {
namespace {

constexpr int64_t kManyElements = 1 << 14;

constexpr size_t kLargestPooled = size_t{1} << 30;

bool exact_allocations = false;

const impl::Backend& backend_of(gemm8_device device) {
  return device.kind == GEMM8_CPU ? impl::cpu_backend() : impl::cuda_backend();
}

int64_t count_clean(const uint8_t* bytes, int64_t count) {
  int64_t clean = 0;
#pragma omp simd reduction(+ : clean)
  for (int64_t i = 0; i < count; ++i) clean += bytes[i] == kPoison ? 1 : 0;
  return clean;
}

template <class Word>
uint64_t read(const uint8_t* bytes) {
  Word word;
  std::memcpy(&word, bytes, sizeof word);
  return word;
}

// Fills memory from a block of poison on the same device, which is much faster than from the host.
void fill_with_poison(gemm8_device device, std::byte* memory, size_t bytes) {
  constexpr size_t kBlock = size_t{8} << 20;
  static auto& blocks = *new std::map<int32_t, std::shared_ptr<std::byte>>;
  auto& block = blocks[device.kind];
  if (!block) {
    block = allocate(device, kBlock);
    copy(device, block.get(), std::vector<uint8_t>(kBlock, kPoison).data(), kBlock);
  }
  for (size_t done = 0; done < bytes; done += kBlock) {
    copy(device, memory + done, block.get(), std::min(kBlock, bytes - done));
  }
}

}  // namespace

ExactAllocations::ExactAllocations() { exact_allocations = true; }
ExactAllocations::~ExactAllocations() { exact_allocations = false; }

std::shared_ptr<std::byte> allocate(gemm8_device device, size_t bytes) {
  if (device.kind == GEMM8_CPU || exact_allocations || bytes > kLargestPooled)
    return backend_of(device).allocate(bytes);
  static auto& pools = *new std::map<size_t, std::vector<std::byte*>>;
  const size_t size = std::bit_ceil(bytes);
  std::vector<std::byte*>& pool = pools[size];
  if (pool.empty()) pool.push_back(backend_of(device).allocate(size).release());
  std::byte* memory = pool.back();
  pool.pop_back();
  return {memory, [&pool](std::byte* freed) { pool.push_back(freed); }};
}

void copy(gemm8_device device, void* to, const void* from, size_t bytes) {
  backend_of(device).copy(to, from, bytes, nullptr);
}

std::function<double()> captured(gemm8_device device, std::function<void(void*)> work) {
  return backend_of(device).stopwatch(nullptr, std::move(work));
}

const char* name_of(Layout layout) {
  static constexpr std::array kNames{"dense",      "padded",      "odd-stride", "off-by-one", "off-by-eight",
                                     "transposed", "every-other", "reversed",   "one-row",    "far-apart"};
  return kNames.at(static_cast<size_t>(layout));
}

Tensor::Tensor(gemm8_type type, int64_t rows, int64_t cols, Layout layout)
    : type_(type), bytes_(size_of(type)), rows_(rows), cols_(cols), row_stride_((cols + 31) / 16 * 16) {
  switch (layout) {
    case Layout::kDense: row_stride_ = cols; break;
    case Layout::kPadded: break;
    case Layout::kOddStride: row_stride_ = (cols + 1) | 1; break;
    case Layout::kOffByOne: origin_ += bytes_; break;
    case Layout::kOffByEight: origin_ += 8; break;
    case Layout::kTransposed: row_stride_ = 1, col_stride_ = rows; break;
    case Layout::kEveryOther: row_stride_ *= 2, col_stride_ = 2; break;
    case Layout::kReversed: row_stride_ = -cols, col_stride_ = -1; break;
    case Layout::kOneRow: row_stride_ = 0; break;
    case Layout::kFarApart: gap_ = rows > 1 ? ((int64_t{1} << 31) / (rows - 1) + 15) / 16 * 16 : 0; break;
  }
  const int64_t reach = rows * cols == 0 ? 0 : place(rows - 1, cols - 1) - origin_;
  image_.assign(origin_ + std::abs(reach) + bytes_ + kGuardBytes, kPoison);
  origin_ -= std::min<int64_t>(reach, 0);
}

uint64_t Tensor::bits(int64_t row, int64_t col) const {
  const uint8_t* element = &image_[place(row, col)];
  if (bytes_ <= 2) return bytes_ == 1 ? *element : read<uint16_t>(element);
  return bytes_ == 4 ? read<uint32_t>(element) : read<uint64_t>(element);
}

Tensor& Tensor::fill(const std::function<double(int64_t, int64_t)>& value) {
  const int64_t rows = row_stride_ == 0 ? std::min<int64_t>(rows_, 1) : rows_;
#pragma omp parallel for collapse(2) if (rows * cols_ > kManyElements)
  for (int64_t row = 0; row < rows; ++row) {
    for (int64_t col = 0; col < cols_; ++col) set(row, col, value(row, col));
  }
  return *this;
}

void Tensor::for_each_stretch(const std::function<void(uint8_t*, std::byte*, size_t)>& visit) {
  const int64_t stretches = gap_ > 0 ? rows_ : 1;
  for (int64_t row = 0, first = 0; row < stretches && memory_; ++row) {
    const int64_t end = row + 1 < stretches ? place(row + 1, 0) : static_cast<int64_t>(uploaded_);
    visit(&image_[first], memory_.get() + first + row * gap_ * bytes_, end - first);
    first = end;
  }
}

gemm8_tensor Tensor::upload(gemm8_device device, size_t bytes) {
  if (type_ == GEMM8_ABSENT) return {};
  memory_ = allocate(device, bytes + (rows_ - 1) * gap_ * bytes_);
  device_ = device;
  uploaded_ = bytes;
  restore();
  return {memory_.get() + origin_, type_, device, 2, {rows_, cols_}, {row_stride_ + gap_, col_stride_}};
}

void Tensor::restore() {
  for_each_stretch([&](uint8_t* host, std::byte* there, size_t size) { copy(device_, there, host, size); });
}

void Tensor::poison() {
  for_each_stretch([&](uint8_t* /*host*/, std::byte* there, size_t size) { fill_with_poison(device_, there, size); });
}

void Tensor::download() {
  for_each_stretch([&](uint8_t* host, std::byte* there, size_t size) { copy(device_, host, there, size); });
}

int64_t Tensor::stray_bytes() const {
  const int64_t run = col_stride_ == 1 ? cols_ : 1;
  int64_t clean_inside = 0;
#pragma omp parallel for reduction(+ : clean_inside) if (rows_ * cols_ > kManyElements)
  for (int64_t row = 0; row < rows_; ++row) {
    for (int64_t col = 0; col < cols_; col += run) clean_inside += count_clean(&image_[place(row, col)], run * bytes_);
  }
  const int64_t outside = std::ssize(image_) - rows_ * cols_ * bytes_;
  return outside - (count_clean(image_.data(), std::ssize(image_)) - clean_inside);
}

std::string differences(const Tensor& part, const Tensor& whole, int64_t first_row) {
  int64_t different = 0;
  for (int64_t row = 0; row < part.rows(); ++row) {
    for (int64_t col = 0; col < part.cols(); ++col) {
      different += part.bits(row, col) != whole.bits(first_row + row, col) ? 1 : 0;
    }
  }
  return different == 0 ? "" : "  " + std::to_string(different) + " elements differ in their bits\n";
}

std::string far_rows(const Tensor& got, const Tensor& wanted, double tolerance) {
  for (int64_t row = 0; row < got.rows(); ++row) {
    double errors = 0;
    double squares = 0;
    for (int64_t col = 0; col < got.cols(); ++col) {
      errors += std::pow(got.at(row, col) - wanted.at(row, col), 2);
      squares += std::pow(wanted.at(row, col), 2);
    }
    const double share = std::sqrt(errors / squares);
    if (errors != 0 && !(share <= tolerance))
      return "  row " + std::to_string(row) + " is off by " + std::to_string(share) + " of its norm\n";
  }
  return {};
}

gemm8_tensor as_vector(gemm8_tensor row) {
  if (row.type == GEMM8_ABSENT) return row;
  return {row.data, row.type, row.device, 1, {row.sizes[1]}, {row.strides[1]}};
}

Workspace::Workspace(gemm8_device device, size_t bytes) : device_(device), bytes_(bytes) {
  if (bytes == 0) return;
  memory_ = allocate(device, kLead + bytes + kGuardBytes);
  fill_with_poison(device, memory_.get(), kLead + bytes + kGuardBytes);
}

gemm8_queue Workspace::queue() const { return {nullptr, memory_ ? memory_.get() + kLead : nullptr, bytes_}; }

bool Workspace::guards_are_intact() const {
  if (!memory_) return true;
  std::array<uint8_t, kLead + kGuardBytes> guards{};
  copy(device_, guards.data(), memory_.get(), kLead);
  copy(device_, &guards[kLead], memory_.get() + kLead + bytes_, kGuardBytes);
  return count_clean(guards.data(), std::ssize(guards)) == std::ssize(guards);
}

}  // namespace gemm8::test
