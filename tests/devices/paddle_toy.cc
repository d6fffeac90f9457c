// A Paddle device plugin: two "toy" devices, whose memory is the host's.
// `add` and `abs` are right, `relu` is wrong, `sign` is asynchronous, and the rest is missing,
// but for `square` and its gradient, which are as wrong as the environment asks.
#include <cstdlib>
#include <cstring>
#include <functional>
#include <string>
#include <vector>

#include "paddle/phi/backends/device_ext.h"
#include "paddle/phi/capi/all.h"

namespace {

thread_local int current = 0;
// As on a side stream: done only when the whole device is synchronized.
std::vector<std::function<void()>> pending;

template <class... Args>
C_Status Succeed(Args...) {
  return C_SUCCESS;
}

C_Status Allocate(const C_Device, void** memory, size_t size) {
  *memory = calloc(size + 1, 1);
  return C_SUCCESS;
}

C_Status Free(const C_Device, void* memory, size_t) {
  free(memory);
  return C_SUCCESS;
}

C_Status Copy(const C_Device device, void* target, const void* source, size_t size) {
  const char* broken = getenv("TOY_BROKEN_DEVICE");
  if (broken && atoi(broken) == device->id) return C_FAILED;
  memcpy(target, source, size);
  return C_SUCCESS;
}

C_Status Synchronize(const C_Device) {
  for (auto& work : pending) work();
  pending.clear();
  return C_SUCCESS;
}

template <class T>
void Add(const phi::Context& context, const phi::DenseTensor& x, const phi::DenseTensor& y,
         phi::DenseTensor* out) {
  T* result = context.template Alloc<T>(out);
  for (int64_t i = 0; i < out->numel(); ++i) result[i] = x.data<T>()[i] + y.data<T>()[i];
}

template <class T>
void Abs(const phi::Context& context, const phi::DenseTensor& x, phi::DenseTensor* out) {
  T* result = context.template Alloc<T>(out);
  for (int64_t i = 0; i < x.numel(); ++i) result[i] = std::abs(x.data<T>()[i]);
}

// Leaves the tail after the last block of eight as it came.
template <class T>
void Relu(const phi::Context& context, const phi::DenseTensor& x, phi::DenseTensor* out) {
  T* result = context.template Alloc<T>(out);
  for (int64_t i = 0; i < x.numel(); ++i) {
    T value = x.data<T>()[i];
    result[i] = value < 0 && i < x.numel() / 8 * 8 ? 0 : value;
  }
}

template <class T>
void Sign(const phi::Context& context, const phi::DenseTensor& x, phi::DenseTensor* out) {
  T* result = context.template Alloc<T>(out);
  std::vector<T> values(x.data<T>(), x.data<T>() + x.numel());
  pending.push_back([result, values] {
    for (size_t i = 0; i < values.size(); ++i) result[i] = (values[i] > 0) - (values[i] < 0);
  });
}

// 1, unless the environment asks for a wrong kernel.
double Factor(const char* variable) {
  const char* text = std::getenv(variable);
  return text ? std::atof(text) : 1;
}

template <class T>
void Square(const phi::Context& context, const phi::DenseTensor& x, phi::DenseTensor* out) {
  T* result = context.template Alloc<T>(out);
  double factor = Factor("TOY_SQUARE");
  for (int64_t i = 0; i < x.numel(); ++i) result[i] = factor * x.data<T>()[i] * x.data<T>()[i];
}

template <class T>
void SquareGrad(const phi::Context& context, const phi::DenseTensor& x,
                const phi::DenseTensor& incoming, phi::DenseTensor* out) {
  T* result = context.template Alloc<T>(out);
  double factor = Factor("TOY_SQUARE_GRAD");
  for (int64_t i = 0; i < x.numel(); ++i) {
    result[i] = factor * 2 * x.data<T>()[i] * incoming.data<T>()[i];
  }
  result[x.numel() / 2] *= Factor("TOY_SQUARE_GRAD_MIDDLE");
}

}  // namespace

void InitPlugin(CustomRuntimeParams* params) {
  PADDLE_CUSTOM_RUNTIME_CHECK_VERSION(params);
  params->device_type = const_cast<char*>("toy");
  params->sub_device_type = const_cast<char*>("v1");
  C_DeviceInterface& api = *params->interface;
  memset(&api, 0, sizeof(api));
  api.initialize = api.finalize = Succeed;
  api.init_device = api.deinit_device = Succeed;
  api.get_device = [](const C_Device device) { return device->id = current, C_SUCCESS; };
  api.set_device = [](const C_Device device) { return current = device->id, C_SUCCESS; };
  api.get_device_count = [](size_t* count) { return *count = 2, C_SUCCESS; };
  api.get_device_list = [](size_t* ids) { return ids[0] = 0, ids[1] = 1, C_SUCCESS; };
#ifdef TOY_HAS_PROPERTIES
  api.get_device_properties = [](const C_Device device, void* properties) {
    // The name comes first in phi::DeviceProp, whose header the wheel cannot compile.
    *static_cast<std::string*>(properties) = "Toy Mk " + std::to_string(device->id + 1);
    return C_SUCCESS;
  };
#endif
  api.create_stream = Succeed;
  api.destroy_stream = api.synchronize_stream = Succeed;
  api.create_event = Succeed;
  api.destroy_event = api.synchronize_event = Succeed;
  api.record_event = api.stream_wait_event = Succeed;
  api.synchronize_device = Synchronize;
  api.device_memory_allocate = api.host_memory_allocate = Allocate;
  api.device_memory_deallocate = api.host_memory_deallocate = Free;
  api.memory_copy_h2d = api.memory_copy_d2h = api.memory_copy_d2d = Copy;
  api.device_memory_stats = [](const C_Device, size_t* total, size_t* available) {
    return *total = *available = 1 << 28, C_SUCCESS;
  };
  api.device_min_chunk_size = [](const C_Device, size_t* size) { return *size = 512, C_SUCCESS; };
}

PD_BUILD_PHI_KERNEL(add, toy, ALL_LAYOUT, Add, float, int64_t) {}
PD_BUILD_PHI_KERNEL(abs, toy, ALL_LAYOUT, Abs, float, int32_t) {}
PD_BUILD_PHI_KERNEL(relu, toy, ALL_LAYOUT, Relu, float) {}
PD_BUILD_PHI_KERNEL(sign, toy, ALL_LAYOUT, Sign, float) {}
PD_BUILD_PHI_KERNEL(square, toy, ALL_LAYOUT, Square, float, double) {}
PD_BUILD_PHI_KERNEL(square_grad, toy, ALL_LAYOUT, SquareGrad, float, double) {}
