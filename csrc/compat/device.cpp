#include "compat/device.h"

#include <ATen/Context.h>
#include <c10/core/impl/VirtualGuardImpl.h>
#include <dlfcn.h>

#include <atomic>
#include <bit>

namespace vprof::compat {
namespace {

using Backend = c10::impl::DeviceGuardImplInterface;

template <typename Function>
Function* loaded_function(const char* library, const char* symbol) {
  void* handle = dlopen(library, RTLD_LAZY | RTLD_NOLOAD);
  return handle ? reinterpret_cast<Function*>(dlsym(handle, symbol)) : nullptr;
}

// A function of CUDA's driver, or its counterpart in ROCm's runtime. Null where neither is loaded.
template <typename Function>
Function* driver_function(const std::string& name) {
  auto* cuda = loaded_function<Function>("libcuda.so.1", ("cu" + name).c_str());
  return cuda ? cuda : loaded_function<Function>("libc10_hip.so", ("hip" + name).c_str());
}

std::optional<bool> ask_driver(const c10::Stream& stream) {
  // CUDAStream::stream(), whose object is a c10::Stream and nothing more.
  using Handle = void*(const c10::Stream*);
  static Handle* native_handle = [] {
    auto* cuda = loaded_function<Handle>("libc10_cuda.so", "_ZNK3c104cuda10CUDAStream6streamEv");
    auto* hip = loaded_function<Handle>("libc10_hip.so", "_ZNK3c104cuda10CUDAStream6streamEv");
    return cuda  ? cuda
           : hip ? hip
                 : loaded_function<Handle>("libc10_hip.so", "_ZNK3c103hip9HIPStream6streamEv");
  }();
  static auto* is_capturing = driver_function<int(void*, int*)>("StreamIsCapturing");
  if (stream.device_type() != c10::kCUDA || native_handle == nullptr || is_capturing == nullptr) {
    return std::nullopt;
  }
  int status = 0;
  return is_capturing(native_handle(&stream), &status) != 0 || status != 0;
}

// Newer releases of torch let a backend answer. One that does not inherits a method that always says no,
// which must not be believed, so this looks up which function the virtual call would reach.
template <typename Interface>
std::optional<bool> ask_backend(const Interface& backend, const c10::Stream& stream) {
  if constexpr (requires { backend.isStreamCapturing(stream); }) {
    // In the Itanium ABI, a pointer to a virtual method starts with its offset in the table, plus 1 on x86.
    const auto offset = std::bit_cast<std::array<uintptr_t, 2>>(&Interface::isStreamCapturing)[0];
    void* method = (*reinterpret_cast<void* const* const*>(&backend))[offset / sizeof(void*)];
    static thread_local std::pair<void*, bool> last = {};  // dladdr searches a whole table of symbols
    if (last.first != method) {
      Dl_info info{};
      const bool named = dladdr(method, &info) != 0 && info.dli_saddr == method && info.dli_sname != nullptr;
      last = {method, named && std::strstr(info.dli_sname, "DeviceGuardImplInterface") != nullptr};
    }
    if (!last.second) {
      return backend.isStreamCapturing(stream);
    }
  }
  return std::nullopt;
}

bool may_be_capturing(const c10::Stream& stream) {
  // A default stream cannot be captured, and asking about it needs a context that this thread may lack.
  if (stream.id() == 0) {
    return false;
  }
  const DeviceScope scope(stream.device());
  const auto answer = ask_backend<Backend>(*c10::impl::getDeviceGuardImpl(stream.device_type()), stream);
  return answer ? *answer : ask_driver(stream).value_or(true);
}

// A bit for each device on which we have met a tensor. Asking about any other might initialise it.
std::array<std::atomic<uint64_t>, c10::COMPILE_TIME_MAX_DEVICE_TYPES> devices_in_use;

int (*capture_mode_exchange())(int*) {
  static auto* exchange = driver_function<int(int*)>("ThreadExchangeStreamCaptureMode");
  return exchange;
}

}  // namespace

c10::Stream current_stream(c10::Device device) {
  auto& in_use = devices_in_use[static_cast<size_t>(device.type())];
  if (const uint64_t bit = uint64_t{1} << (std::max<int>(device.index(), 0) % 64);
      !(in_use.load(std::memory_order_relaxed) & bit)) {
    in_use |= bit;
  }
  return c10::impl::VirtualGuardImpl(device.type()).getStream(device);
}

bool may_be_capturing(c10::Device device) {
  if (device.is_cpu()) {
    return false;
  }
  if (may_be_capturing(current_stream(device))) {
    return true;
  }
  for (uint64_t left = devices_in_use[static_cast<size_t>(device.type())]; left != 0; left &= left - 1) {
    const c10::Device other(device.type(), static_cast<c10::DeviceIndex>(std::countr_zero(left)));
    if (other != device && may_be_capturing(current_stream(other))) {
      return true;
    }
  }
  return false;
}

bool is_on_default_stream(c10::Device device) {
  return device.is_cpu() || current_stream(device).id() == 0;
}

bool is_pinned(const c10::Storage& storage) {
  return storage.device().is_cpu() && at::globalContext().isPinnedPtr(storage.data());
}

void use_on_current_stream(const c10::Storage& storage) {
  if (const c10::Device device = storage.device(); !device.is_cpu()) {
    c10::impl::VirtualGuardImpl(device.type())
        .recordDataPtrOnStream(storage.data_ptr(), current_stream(device));
  }
}

DeviceScope::DeviceScope(c10::Device device) {
  constexpr int kRelaxed = 2;
  if (!device.is_cpu()) {
    current_.reset_device(device);
  }
  if (int mode = kRelaxed;
      device.is_cuda() && capture_mode_exchange() && capture_mode_exchange()(&mode) == 0) {
    capture_mode_ = mode;
  }
}

DeviceScope::~DeviceScope() {
  if (capture_mode_) {
    capture_mode_exchange()(&*capture_mode_);
  }
}

DeviceEvent::~DeviceEvent() {
  try {
    if (event_) {
      const DeviceScope scope(device_);
      event_.reset();
    }
  } catch (const std::exception&) {
    // The device has failed or is shutting down, and a destructor must not throw.
  }
}

void DeviceEvent::record() {
  if (!device_.is_cpu()) {
    const DeviceScope scope(device_);
    event_.emplace(device_.type()).record(current_stream(device_));
  }
}

void DeviceEvent::block_current_stream() const {
  if (event_) {
    const DeviceScope scope(device_);
    event_->block(current_stream(device_));
  }
}

bool DeviceEvent::has_passed() const {
  const DeviceScope scope(device_);
  return !event_ || event_->query();
}

void DeviceEvent::wait() const {
  if (event_) {
    const DeviceScope scope(device_);
    event_->synchronize();
  }
}

}  // namespace vprof::compat
