#include "api/operands.hpp"

#include <algorithm>
#include <bit>
#include <span>

#include "core/error.hpp"
#include "core/names.hpp"

namespace gemm8::impl {
namespace {

// Of a tensor's elements, and of the bytes that one side spans. It leaves back ends room to multiply and add.
constexpr int64_t kMaxExtent = int64_t{1} << 48;

std::string listed(const int64_t* values, int count) {
  std::string text = "[";
  for (int index = 0; index < count; ++index) text += concat(index > 0 ? ", " : "", values[index]);
  return text + "]";
}

std::string shape_of(const gemm8_tensor& tensor) { return listed(tensor.sizes, tensor.rank); }

std::string layout_of(const gemm8_tensor& tensor) {
  return concat("shape ", shape_of(tensor), " and strides ", listed(tensor.strides, tensor.rank));
}

std::string described(gemm8_device device) { return device.kind == GEMM8_CPU ? "cpu" : concat("cuda:", device.index); }

[[noreturn]] void refuse_type(const char* name, gemm8_type type, TypeSet types) {
  std::string expected;
  for (; types != 0; types &= types - 1) {
    if (!expected.empty()) expected += std::has_single_bit(types) ? " or " : ", ";
    expected += kTypeNames.at(std::countr_zero(types));
  }
  if (type == GEMM8_ABSENT) fail(GEMM8_BAD_TYPE, name, " is absent, or has no type: expected ", expected);
  const bool known = type > 0 && type < std::ssize(kTypeNames);
  fail(GEMM8_BAD_TYPE, name, " has type ", known ? kTypeNames.at(type) : concat(type), ": expected ", expected);
}

// Of the last two sides.
Matrix matrix_of(const gemm8_tensor& tensor) {
  const int64_t rows = tensor.sizes[tensor.rank - 2];
  const int64_t cols = tensor.sizes[tensor.rank - 1];
  const int64_t row_stride = rows > 1 && cols > 0 ? tensor.strides[tensor.rank - 2] : round_up(cols, 16);
  const int64_t col_stride = cols > 1 && rows > 0 ? tensor.strides[tensor.rank - 1] : 1;
  return {tensor.data, static_cast<Type>(tensor.type), rows, cols, row_stride, col_stride};
}

Scales scales_of(const Matrix& values, Granularity granularity) {
  return {static_cast<float*>(values.data), granularity, values.rows > 1 ? values.row_stride : 0,
          values.cols > 1 ? values.col_stride : 0};
}

}  // namespace

std::ostream& operator<<(std::ostream& stream, const NamedMatrix& matrix) {
  return stream << matrix.name << " is [" << matrix.rows << ", " << matrix.cols << "]";
}

std::ostream& operator<<(std::ostream& stream, const NamedStack& stack) {
  stream << stack.name << " is [";
  if (stack.stacked) stream << stack.count << ", ";
  return stream << stack.rows << ", " << stack.cols << "]";
}

void expect_absent(const char* name, bool present, const char* reason) {
  if (present) fail(GEMM8_BAD_VALUE, name, " is set, but ", reason, ": expected none");
}

bool flag_of(const char* name, int32_t value) {
  if (value != 0 && value != 1) fail(GEMM8_BAD_VALUE, name, " is ", value, ": expected 0 or 1");
  return value == 1;
}

Granularity granularity_of(const char* name, const gemm8_scales& scales) {
  if (scales.layout != GEMM8_SCALES_STRIDED) {
    fail(GEMM8_UNSUPPORTED, name, " has layout ", scales.layout, ": expected GEMM8_SCALES_STRIDED");
  }
  const int64_t rows = scales.cell_rows;
  const int64_t cols = scales.cell_cols;
  if (rows == GEMM8_WHOLE && cols == GEMM8_WHOLE) return Granularity::kTensor;
  if (rows == 1 && cols == GEMM8_WHOLE) return Granularity::kRow;
  if (rows == 1 && cols == kScaleBlock) return Granularity::kGroup;
  if (rows == kScaleBlock && cols == kScaleBlock) return Granularity::kBlock;
  const auto is_side = [](int64_t side) { return side > 0 || side == GEMM8_WHOLE; };
  fail(is_side(rows) && is_side(cols) ? GEMM8_UNSUPPORTED : GEMM8_BAD_VALUE, name, " has cells of ", rows, " x ", cols,
       ": expected GEMM8_WHOLE x GEMM8_WHOLE, 1 x GEMM8_WHOLE, 1 x 128 or 128 x 128");
}

Granularity dynamic_granularity(const char* name, const gemm8_scales& scales, bool block_scaled_weight) {
  if (scales.cell_rows != 0 || scales.cell_cols != 0 || scales.layout != 0) return granularity_of(name, scales);
  return block_scaled_weight ? Granularity::kGroup : Granularity::kRow;
}

void expect_scales_within_rows(const char* name, Granularity granularity, const char* reason, gemm8_status status) {
  if (granularity == Granularity::kRow || granularity == Granularity::kGroup) return;
  fail(status, name, " dynamic and by ", name_of(granularity), reason, " row or group scales, or static ones");
}

Shape grid_of(Granularity granularity, const Matrix& matrix) {
  if (granularity == Granularity::kTensor) return {1, 1};
  if (granularity == Granularity::kRow) return {matrix.rows, 1};
  return {granularity == Granularity::kGroup ? matrix.rows : ceil_div(matrix.rows, kScaleBlock),
          ceil_div(matrix.cols, kScaleBlock)};
}

NamedMatrix Operands::matrix(const char* name, const gemm8_tensor& tensor, TypeSet types, Access access) {
  check(name, tensor, types, 2);
  claim(name, tensor, access);
  return {matrix_of(tensor), name};
}

NamedMatrix Operands::matrix_like(const char* name, const gemm8_tensor& tensor, TypeSet types, const NamedMatrix& like,
                                  Access access) {
  const NamedMatrix result = matrix(name, tensor, types, access);
  if (result.rows != like.rows || result.cols != like.cols) {
    fail(GEMM8_BAD_VALUE, result, ", but ", like, ": expected the same shape");
  }
  return result;
}

Vector Operands::vector(const char* name, const gemm8_tensor& tensor, TypeSet types, Access access) {
  check(name, tensor, types, 1);
  claim(name, tensor, access);
  return {tensor.data, static_cast<Type>(tensor.type), tensor.sizes[0] > 1 ? tensor.strides[0] : 1};
}

Vector Operands::vector_for(const char* name, const gemm8_tensor& tensor, TypeSet types, const NamedMatrix& owner,
                            int64_t length, Access access) {
  const Vector result = vector(name, tensor, types, access);
  if (tensor.sizes[0] != length) {
    fail(GEMM8_BAD_VALUE, name, " is ", shape_of(tensor), ", but ", owner, ": expected [", length, "]");
  }
  return result;
}

Scales Operands::scales(const char* name, const gemm8_scales& scales, const NamedMatrix& owner, Access access) {
  const NamedMatrix values = matrix(name, scales.values, only(Type::kFloat32), access);
  const Granularity granularity = granularity_of(name, scales);
  const Shape grid = grid_of(granularity, owner);
  if (values.rows != grid.rows || values.cols != grid.cols) {
    fail(GEMM8_BAD_VALUE, values, ", but ", owner, ": expected [", grid.rows, ", ", grid.cols, "] for ",
         name_of(granularity), " scales");
  }
  return scales_of(values, granularity);
}

NamedStack Operands::stack(const char* name, const gemm8_tensor& tensor, TypeSet types, bool stacked, Access access) {
  check(name, tensor, types, stacked ? 3 : 2);
  claim(name, tensor, access);
  const Matrix first = matrix_of(tensor);
  const int64_t count = stacked ? tensor.sizes[0] : 1;
  if (count == 0 || first.rows == 0 || first.cols == 0) return {{first, name}, count, 0, stacked};
  return {{first, name}, count, count > 1 ? tensor.strides[0] : first.rows * first.row_stride, stacked};
}

NamedStack Operands::stack_like(const char* name, const gemm8_tensor& tensor, TypeSet types, const NamedStack& like,
                                Access access) {
  const NamedStack result = stack(name, tensor, types, like.stacked, access);
  if (result.count != like.count || result.rows != like.rows || result.cols != like.cols) {
    fail(GEMM8_BAD_VALUE, result, ", but ", like, ": expected the same shape");
  }
  return result;
}

StackedScales Operands::stacked_scales(const char* name, const gemm8_scales& scales, const NamedStack& owner,
                                       Access access) {
  if (!owner.stacked) return {this->scales(name, scales, owner, access), 0};
  const NamedStack values = stack(name, scales.values, only(Type::kFloat32), true, access);
  const Granularity granularity = granularity_of(name, scales);
  const Shape grid = grid_of(granularity, owner);
  if (values.count != owner.count || values.rows != grid.rows || values.cols != grid.cols) {
    fail(GEMM8_BAD_VALUE, values, ", but ", owner, ": expected [", owner.count, ", ", grid.rows, ", ", grid.cols,
         "] for ", name_of(granularity), " scales");
  }
  return {scales_of(values, granularity), values.count > 1 ? values.stride : 0};
}

void Operands::limits(const gemm8_scale_limits& limits, Quantization& problem) {
  const gemm8_tensor& tensor = limits.amax_limit_tensor;
  if (!problem.dynamic) {
    const char* reason = "the call computes no scale";
    expect_absent("amax_limit", limits.amax_limit != 0 || is_present(tensor), reason);
    expect_absent("min_scale", limits.min_scale != 0, reason);
    return;
  }
  if (!(limits.amax_limit >= 0)) {
    fail(GEMM8_BAD_VALUE, "amax_limit is ", limits.amax_limit, ": expected a positive number");
  }
  if (!(limits.min_scale >= 0 && limits.min_scale < INFINITY)) {
    fail(GEMM8_BAD_VALUE, "min_scale is ", limits.min_scale, ": expected a positive, finite number");
  }
  if (limits.amax_limit != 0) problem.amax_limit = limits.amax_limit;
  if (limits.min_scale != 0) problem.min_scale = limits.min_scale;
  if (!is_present(tensor)) return;
  expect_absent("amax_limit", limits.amax_limit != 0, "so is amax_limit_tensor");
  problem.amax_limit_pointer = scalar("amax_limit_tensor", tensor);
}

float* Operands::scalar(const char* name, const gemm8_tensor& tensor) {
  static float unread = 0;
  check(name, tensor, only(Type::kFloat32), std::clamp(tensor.rank, 0, GEMM8_MAX_RANK));
  if (std::count(tensor.sizes, tensor.sizes + tensor.rank, 1) != tensor.rank) {
    fail(GEMM8_BAD_VALUE, name, " is ", shape_of(tensor), ": expected one element");
  }
  claim(name, tensor, Access::kRead);
  return tensor.data != nullptr ? static_cast<float*>(tensor.data) : &unread;
}

std::byte* Operands::workspace(const gemm8_queue& queue, size_t bytes) {
  if (bytes == 0) return nullptr;
  const size_t needed = with_alignment(bytes);
  if (queue.workspace_bytes < needed) {
    fail(GEMM8_SMALL_WORKSPACE, "workspace has ", queue.workspace_bytes, " bytes: expected at least ", needed);
  }
  if (queue.workspace == nullptr) fail(GEMM8_BAD_VALUE, "workspace is null: expected ", needed, " bytes");
  const auto address = reinterpret_cast<uintptr_t>(queue.workspace);
  if (address + needed < address) {
    fail(GEMM8_BAD_VALUE, "workspace at ", queue.workspace, " runs past the end of memory: expected ", needed,
         " bytes");
  }
  claim(
      {"workspace", Access::kWrite, {address, address + needed, 1, {{{0, 0}, {1, static_cast<int64_t>(needed) - 1}}}}});
  return static_cast<std::byte*>(queue.workspace) + (-address % kWorkspaceAlignment);
}

void Operands::check(const char* name, const gemm8_tensor& tensor, TypeSet types, int rank) {
  if (static_cast<uint32_t>(tensor.type) >= kTypeNames.size() || (only(static_cast<Type>(tensor.type)) & types) == 0) {
    refuse_type(name, tensor.type, types);
  }
  if (tensor.rank != rank) fail(GEMM8_BAD_VALUE, name, " has rank ", tensor.rank, ": expected ", rank);
  for (const int64_t size : std::span(tensor.sizes, rank)) {
    if (size < 0 || size > kMaxSide) {
      fail(GEMM8_BAD_VALUE, name, " is ", shape_of(tensor), ": expected sides from 0 to ", kMaxSide);
    }
  }
  check_device(name, tensor.device);
}

void Operands::check_device(const char* name, gemm8_device device) {
  if (!(device.kind == GEMM8_CPU && device.index == 0) && !(device.kind == GEMM8_CUDA && device.index >= 0)) {
    fail(GEMM8_BAD_VALUE, name, " has device kind ", device.kind, " and index ", device.index,
         ": expected GEMM8_CPU and 0, or GEMM8_CUDA and a GPU's index");
  }
  if (first_name_ == nullptr) {
    first_name_ = name;
    device_ = device;
  } else if (device.kind != device_.kind || device.index != device_.index) {
    fail(GEMM8_BAD_VALUE, name, " is on ", described(device), ", but ", first_name_, " is on ", described(device_),
         ": expected one device");
  }
}

// Past rank 3 there is only a single element.
void Operands::claim(const char* name, const gemm8_tensor& tensor, Access access) {
  const int rank = std::min(tensor.rank, 3);
  double elements = 1;  // three sides may overflow an integer
  for (int axis = 0; axis < rank; ++axis) elements *= static_cast<double>(tensor.sizes[axis]);
  if (elements == 0) return;
  if (elements > double{kMaxExtent})
    fail(GEMM8_BAD_VALUE, name, " is ", shape_of(tensor), ": expected at most 2^48 elements");

  const int element_bytes = bytes_of(static_cast<Type>(tensor.type));
  const auto address = reinterpret_cast<uintptr_t>(tensor.data);
  if ((address & (element_bytes - 1)) != 0) {
    fail(GEMM8_BAD_VALUE, name, " has its data at ", tensor.data, ": expected a multiple of ", element_bytes);
  }
  Footprint footprint{address, address + element_bytes, element_bytes, {}};
  for (int axis = 0; axis < rank; ++axis) {
    const int64_t last = tensor.sizes[axis] - 1;
    if (last == 0) continue;
    int64_t reach = 0;
    if (__builtin_mul_overflow(tensor.strides[axis], last * element_bytes, &reach) || reach > kMaxExtent ||
        reach < -kMaxExtent) {
      fail(GEMM8_BAD_VALUE, name, " has ", layout_of(tensor), ": expected a side to span at most 2^48 bytes");
    }
    (reach < 0 ? footprint.begin : footprint.end) += reach;
    footprint.sides[axis] = {std::abs(tensor.strides[axis]) * element_bytes, last};
  }
  if (access == Access::kWrite && overlaps_itself(footprint)) {
    fail(GEMM8_BAD_VALUE, name, " has ", layout_of(tensor), ", so elements overlap: expected an address for each");
  }
  if (purpose_ == Purpose::kQuery) return;

  if (address == 0) fail(GEMM8_BAD_VALUE, name, " is ", shape_of(tensor), ", but its data is null: expected a pointer");
  if (footprint.begin > address || footprint.end < address) {
    fail(GEMM8_BAD_VALUE, name, " has ", layout_of(tensor), " from ", tensor.data, ": expected it to lie in memory");
  }
  claim({name, access, footprint});
}

void Operands::claim(const Claim& claim) {
  for (const Claim& other : std::span(claims_.data(), claim_count_)) {
    if ((claim.access == Access::kWrite || other.access == Access::kWrite) &&
        overlap(claim.footprint, other.footprint)) {
      fail(GEMM8_BAD_VALUE, claim.name, " overlaps ", other.name, ": expected ",
           (claim.access == Access::kWrite ? claim : other).name, ", which is written, to have memory of its own");
    }
  }
  claims_.at(claim_count_++) = claim;
}

}  // namespace gemm8::impl
