// The native half of a torch out-of-tree device: its memory, which is the host's, and torch's own
// CPU fallback as vendors register it. torch_toy.py has the rest.
#include <ATen/EmptyTensor.h>
#include <ATen/native/CPUFallback.h>
#include <ATen/ops/as_strided_native.h>
#include <c10/core/impl/alloc_cpu.h>
#include <torch/library.h>

namespace {

int current = 0;

struct ToyAllocator final : at::Allocator {
  at::DataPtr allocate(size_t size) override {
    void* memory = c10::alloc_cpu(size);
    return {memory, memory, &c10::free_cpu, at::Device(at::kPrivateUse1, current)};
  }
  void copy_data(void* target, const void* source, size_t size) const override {
    default_copy_data(target, source, size);
  }
} allocator;
REGISTER_ALLOCATOR(at::kPrivateUse1, &allocator);

at::Tensor Empty(at::IntArrayRef size, at::IntArrayRef stride, at::ScalarType dtype, int64_t index) {
  current = index;
  return at::detail::empty_strided_generic(
      size, stride, &allocator, c10::DispatchKeySet(c10::DispatchKey::PrivateUse1), dtype);
}

void Fallback(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  at::native::cpu_fallback(op, stack);
}

}  // namespace

TORCH_LIBRARY(toy_memory, m) { m.def("empty", &Empty); }

TORCH_LIBRARY_IMPL(aten, PrivateUse1, m) {
  if (!getenv("TOY_WITHOUT_VIEWS")) {
    m.impl("as_strided", at::native::as_strided_tensorimpl);
  }
}

TORCH_LIBRARY_IMPL(_, PrivateUse1, m) {
  if (!getenv("TOY_PYTHON_FALLBACK")) {
    m.fallback(torch::CppFunction::makeFromBoxedFunction<&Fallback>());
  }
}
