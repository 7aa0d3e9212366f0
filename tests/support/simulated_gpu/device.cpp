// What a CPU build of PyTorch lacks in order to believe in GPUs: a current device, streams on which
// all work is done at once, and a way to say that a tensor in the host's memory is on one of them.

#include <ATen/detail/CUDAHooksInterface.h>
#include <c10/core/CPUAllocator.h>
#include <c10/core/TensorImpl.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>

using namespace c10;

namespace {

DeviceIndex count = 0;
thread_local DeviceIndex current = 0;

struct Guard final : impl::DeviceGuardImplInterface {
  DeviceType type() const override { return kCUDA; }
  DeviceIndex deviceCount() const noexcept override { return count; }
  Device getDevice() const override { return {kCUDA, current}; }
  void setDevice(Device device) const override { current = device.index(); }
  void uncheckedSetDevice(Device device) const noexcept override { current = device.index(); }
  Device exchangeDevice(Device device) const override {
    return {kCUDA, std::exchange(current, device.index())};
  }
  Stream getStream(Device device) const override { return Stream(Stream::DEFAULT, device); }
  Stream getDefaultStream(Device device) const override { return getStream(device); }
  Stream getNewStream(Device device, int) const override { return getStream(device); }
  Stream exchangeStream(Stream stream) const override { return stream; }
  bool queryStream(const Stream&) const override { return true; }
  bool isStreamCapturing(const Stream&) const override { return false; }
  void synchronizeStream(const Stream&) const override {}
  void synchronizeDevice(const DeviceIndex) const override {}
  void record(void**, const Stream&, const DeviceIndex, const EventFlag) const override {}
  void block(void*, const Stream&) const override {}
  bool queryEvent(void*) const override { return true; }
};

struct Hooks final : at::CUDAHooksInterface {
  void init() const override {}
  bool isBuilt() const override { return true; }
  bool isAvailable() const override { return true; }
  bool hasCUDA() const override { return true; }
  bool hasPrimaryContext(DeviceIndex) const override { return true; }
  DeviceIndex deviceCount() const override { return count; }
  Allocator* getPinnedMemoryAllocator() const override { return GetCPUAllocator(); }
};

struct Relabelled : TensorImpl {
  static constexpr auto device = &Relabelled::device_opt_;
};

}  // namespace

extern "C" {

void install(int gpus) {
  count = gpus;
  impl::device_guard_impl_registry[static_cast<size_t>(kCUDA)].store(new Guard);
  // PyTorch made its hooks when it was imported, so these take their place in memory.
  static_assert(sizeof(Hooks) == sizeof(at::CUDAHooksInterface));
  new (const_cast<at::CUDAHooksInterface*>(&at::detail::getCUDAHooks())) Hooks;
}

int get_current() { return current; }

void set_current(int index) { current = index; }

// An index below 0 stands for the CPU. The tensor's memory stays where it is.
void relabel(TensorImpl* tensor, int index) {
  Device device = index < 0 ? Device(kCPU) : Device(kCUDA, index);
  tensor->_change_backend_component_keys(device);
  tensor->*Relabelled::device = device;
}
}
