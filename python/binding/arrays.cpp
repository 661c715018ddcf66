#include "arrays.hpp"

#include <algorithm>
#include <array>
#include <string>

namespace gemm8::python {
namespace {

constexpr int64_t kCellSide = 128;
constexpr std::array kGranularities{Granularity::kTensor, Granularity::kRow, Granularity::kGroup, Granularity::kBlock};
constexpr std::array<std::string_view, 4> kGranularityNames{"tensor", "row", "group", "block"};

std::string_view name_of(Granularity granularity) { return kGranularityNames[static_cast<size_t>(granularity)]; }

gemm8_type type_of(DLDataType type) {
  if (type.lanes != 1) return GEMM8_ABSENT;
  switch (type.code << 8 | type.bits) {
    case kDLFloat << 8 | 32: return GEMM8_FLOAT32;
    case kDLFloat << 8 | 16: return GEMM8_FLOAT16;
    case kDLBfloat << 8 | 16: return GEMM8_BFLOAT16;
    case kDLFloat8_e4m3fn << 8 | 8: return GEMM8_FLOAT8_E4M3;
    case kDLInt << 8 | 8: return GEMM8_INT8;
    case kDLUInt << 8 | 8: return GEMM8_UINT8;
    case kDLInt << 8 | 32: return GEMM8_INT32;
    case kDLInt << 8 | 64: return GEMM8_INT64;
    default: return GEMM8_ABSENT;
  }
}

std::string name_of(DLDataType type) {
  TVMFFIAny text{};
  if (TVMFFIDataTypeToString(&type, &text) != 0) throw Refusal{};
  if (text.type_index == kTVMFFISmallStr) return {text.v_bytes, text.small_str_len};
  std::string name = TVMFFIBytesGetByteArrayPtr(text.v_obj)->data;
  TVMFFIObjectDecRef(text.v_obj);
  return name;
}

std::string name_of(gemm8_device device) {
  return device.kind == GEMM8_CPU ? "cpu" : "cuda:" + std::to_string(device.index);
}

int64_t cells_along(int64_t length) { return length / kCellSide + (length % kCellSide != 0 ? 1 : 0); }

// The grids of scales that may lie over one matrix.
struct Grids {
  Sizes leading;
  int64_t rows;
  int64_t groups;
  std::array<int64_t, 2> blocks;  // after the count of a stack
  bool stacked = false;

  Shape shape(Granularity granularity) const {
    if (granularity == Granularity::kBlock) return {Sizes(blocks).last(stacked ? 2 : 1), groups};
    return {leading, granularity == Granularity::kRow ? 1 : groups};
  }

  bool fits(Granularity granularity, Sizes sizes) const {
    if (granularity == Granularity::kTensor) {
      if (stacked && !sizes.empty() && sizes[0] == leading[0]) sizes = sizes.subspan(1);
      return std::ranges::count(sizes, 1) == std::ssize(sizes);
    }
    const Shape expected = shape(granularity);
    if (expected.fits(sizes)) return true;
    if (granularity == Granularity::kBlock) {  // a stack's grids are one grid, if no block spans two matrices
      return !stacked && leading.size() == 2 && (leading[0] == 1 || leading[1] % kCellSide == 0) &&
             std::ranges::equal(sizes, std::array{leading[0], cells_along(leading[1]), groups});
    }
    const Sizes folded = stacked ? leading : Sizes{&rows, 1};
    return Shape{folded, expected.last}.fits(sizes) || (granularity == Granularity::kRow && Shape{folded}.fits(sizes));
  }

  std::string describe(std::optional<Granularity> stated) const {
    std::ostringstream text;
    if (stated == Granularity::kTensor) {
      if (stacked) text << Shape{leading.first(1)} << " or ";
      text << "one element for granularity \"tensor\"";
    } else if (stated) {
      text << shape(*stated) << " for granularity \"" << name_of(*stated) << '"';
    } else {
      text << "one element, ";
      if (stacked) text << Shape{leading.first(1)} << ", ";
      text << shape(Granularity::kRow) << ", " << shape(Granularity::kGroup) << " or " << shape(Granularity::kBlock);
    }
    return text.str();
  }
};

Granularity granularity_of(const Call& call, const Array& scales, const Array& matrix, const Grids& grids,
                           std::optional<Granularity> stated) {
  const auto* found = std::ranges::find_if(kGranularities, [&](Granularity granularity) {
    return granularity == stated.value_or(granularity) && grids.fits(granularity, scales.sizes());
  });
  if (found == kGranularities.end()) {
    call.refuse("ValueError", scales.name(), " has shape ", Shape{scales.sizes()}, ", but ", matrix.name(), " is ",
                Shape{matrix.sizes()}, ": expected ", grids.describe(stated));
  }
  if (!stated && *found == Granularity::kBlock && grids.blocks[1] == 1 && grids.groups == grids.rows) {
    call.refuse("ValueError", scales.name(), " has shape ", Shape{scales.sizes()}, ", which over ", matrix.name(),
                " of ", Shape{matrix.sizes()}, " could mean rows or blocks: pass ", grids.shape(Granularity::kRow),
                " for rows, or state the granularity \"block\"");
  }
  return *found;
}

}  // namespace

bool Shape::fits(Sizes sizes) const {
  if (!last) return std::ranges::equal(leading, sizes);
  return !sizes.empty() && sizes.back() == *last && std::ranges::equal(leading, sizes.first(sizes.size() - 1));
}

std::ostream& operator<<(std::ostream& text, const Shape& shape) {
  const char* separator = "";
  text << '[';
  for (const int64_t size : shape.leading) {
    text << separator << size;
    separator = ", ";
  }
  if (shape.last) text << separator << *shape.last;
  return text << ']';
}

std::optional<Granularity> read_granularity(Call& call, const char* name) {
  const auto text = call.text(name);
  if (!text) return std::nullopt;
  for (const Granularity granularity : kGranularities) {
    if (*text == name_of(granularity)) return granularity;
  }
  call.refuse("ValueError", name, " is \"", *text, R"(": expected "tensor", "row", "group" or "block")");
}

gemm8_scales cells(Granularity granularity) {
  gemm8_scales scales{};
  scales.cell_rows = granularity == Granularity::kTensor  ? GEMM8_WHOLE
                     : granularity == Granularity::kBlock ? kCellSide
                                                          : 1;
  scales.cell_cols = granularity >= Granularity::kGroup ? kCellSide : GEMM8_WHOLE;
  return scales;
}

Array::Array(Call& call, const char* name, Types types, Presence presence) : call_(call), argument_(call.next(name)) {
  if (argument_.absent() && presence == Presence::kOptional) return;
  if (argument_.value->type_index != kTVMFFITensor) call.refuse_type(argument_, "an array");
  array_ = TVMFFITensorGetDLTensorPtr(argument_.value->v_obj);
  const bool as_bytes = array_->dtype.code == kDLBool && std::string_view(types.names) == kBools.names;
  type_ = as_bytes ? GEMM8_INT8 : type_of(array_->dtype);
  if ((types.mask >> type_ & 1U) == 0) {
    call.refuse("TypeError", name, " has type ", name_of(array_->dtype), ": expected ", types.names);
  }
  switch (array_->device.device_type) {
    case kDLCPU:
    case kDLCUDAHost: device_ = {GEMM8_CPU, 0}; break;
    case kDLCUDA:
    case kDLCUDAManaged: device_ = {GEMM8_CUDA, array_->device.device_id}; break;
    default:
      call.refuse("ValueError", name, " is on a device of DLPack type ", static_cast<int>(array_->device.device_type),
                  ": expected cpu or cuda");
  }
}

void Array::expect_rank(int rank, const char* expected) const {
  if (*this && array_->ndim != rank) {
    call_.refuse("ValueError", name(), " has shape ", Shape{sizes()}, ": expected ", expected);
  }
}

void Array::expect_shape(const Shape& shape) const {
  if (*this && !shape.fits(sizes())) {
    call_.refuse("ValueError", name(), " has shape ", Shape{sizes()}, ": expected ", shape);
  }
}

void Array::expect_device_of(const Array& other) const {
  if (*this && (device_.kind != other.device_.kind || device_.index != other.device_.index)) {
    call_.refuse("ValueError", name(), " is on ", name_of(device_), ", but ", other.name(), " is on ",
                 name_of(other.device_), ": expected one device");
  }
}

int64_t Array::count(Sizes sizes) const {
  int64_t product = 1;
  for (const int64_t size : sizes) {
    if (__builtin_mul_overflow(product, size, &product)) {
      call_.refuse("ValueError", name(), " has shape ", Shape{this->sizes()}, ": expected fewer than 2^63 rows");
    }
  }
  return product;
}

// Folds the first `dimensions` into one, and keeps the last if it is left over.
gemm8_tensor Array::fold(size_t dimensions) const {
  gemm8_tensor tensor{};
  tensor.data = static_cast<char*>(array_->data) + array_->byte_offset;
  tensor.type = type_;
  tensor.device = device_;
  tensor.rank = dimensions == sizes().size() ? 1 : 2;
  tensor.sizes[0] = count(sizes().first(dimensions));
  tensor.strides[0] = 1;
  if (tensor.rank == 2) {
    tensor.sizes[1] = tensor.strides[0] = sizes().back();
    tensor.strides[1] = sizes().back() > 1 ? array_->strides[dimensions] : 1;
  }
  if (std::ranges::count(sizes(), 0) != 0) return tensor;

  int64_t folded = 1;
  for (size_t i = dimensions; i-- > 0;) {
    if (array_->shape[i] == 1) continue;  // frameworks give such a dimension any stride
    if (folded == 1) tensor.strides[0] = array_->strides[i];
    if (array_->strides[i] != tensor.strides[0] * folded) throw NeedsCopy{argument_.position};
    folded *= array_->shape[i];
  }
  return tensor;
}

gemm8_tensor Array::vector() const { return *this ? fold(sizes().size()) : gemm8_tensor{}; }

gemm8_tensor Array::matrix() const {
  if (!*this) return {};
  if (array_->ndim == 0) call_.refuse("ValueError", name(), " has shape []: expected [..., K]");
  return fold(sizes().size() - 1);
}

gemm8_tensor Array::tensor() const {
  if (!*this) return {};
  gemm8_tensor tensor{static_cast<char*>(array_->data) + array_->byte_offset, type_, device_, array_->ndim, {}, {}};
  std::copy_n(array_->shape, tensor.rank, tensor.sizes);
  std::copy_n(array_->strides, tensor.rank, tensor.strides);
  return tensor;
}

gemm8_scales Array::over(const Array& matrix, std::optional<Granularity> stated) const {
  if (!*this) return {};
  expect_device_of(matrix);
  const int64_t rows = matrix.count(matrix.leading());
  const Grids grids{matrix.leading(), rows, cells_along(matrix.sizes().back()), {1, cells_along(rows)}};
  const Granularity granularity = granularity_of(call_, *this, matrix, grids, stated);

  gemm8_scales scales = cells(granularity);
  if (granularity >= Granularity::kGroup) {
    scales.values = this->matrix();
  } else {
    scales.values = vector();
    scales.values.rank = 2;
    scales.values.sizes[1] = scales.values.strides[1] = 1;
  }
  return scales;
}

bool Array::has_grid_for_each_of(const Array& stack, std::optional<Granularity> stated) const {
  if (array_->ndim != 3 || stack.array_->ndim != 3 || sizes()[0] != stack.sizes()[0]) return false;
  const bool single = std::ranges::count(sizes(), 1) == 3;
  return !single && (stated == Granularity::kBlock || sizes()[1] != stack.sizes()[1]);
}

gemm8_scales Array::over_stack(const Array& stack, std::optional<Granularity> stated) const {
  expect_device_of(stack);
  if (stack.type() == GEMM8_UINT8) {
    gemm8_scales scales = cells(stated.value_or(Granularity::kRow));
    scales.values = tensor();
    return scales;
  }
  const int64_t count = stack.sizes()[0];
  const int64_t rows = stack.sizes()[1];
  const Grids grids{stack.leading(), rows, cells_along(stack.sizes()[2]), {count, cells_along(rows)}, true};
  gemm8_scales scales = cells(granularity_of(call_, *this, stack, grids, stated));
  scales.values = {static_cast<char*>(array_->data) + array_->byte_offset, type_, device_, 3, {count, 1, 1}, {}};
  for (int axis = 0; axis < std::min(array_->ndim, 3); ++axis) {
    if (array_->shape[axis] == 1) continue;  // its stride stays zero
    scales.values.sizes[axis] = array_->shape[axis];
    scales.values.strides[axis] = array_->strides[axis];
  }
  return scales;
}

}  // namespace gemm8::python
