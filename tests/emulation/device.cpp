// Gives a CPU build of torch "cuda" devices. Their tensors live in host memory and use the CPU's kernels, under CUDA's
// rules: devices may not mix, autograd has a thread for each, and each read or blocking upload is reported.
// Torch looks for CUDA once, so this library must be loaded before `import torch`.
#include <ATen/CPUGeneratorImpl.h>
#include <ATen/core/Tensor.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/detail/CUDAHooksInterface.h>
#include <c10/core/CPUAllocator.h>
#include <c10/core/impl/alloc_cpu.h>
#include <pthread.h>
#include <torch/csrc/autograd/engine.h>
#include <torch/library.h>

#include <mutex>
#include <span>
#include <unordered_map>

using namespace c10;

namespace {

int device_count = 0;
thread_local DeviceIndex current_device = 0;
void (*listener)(const char* kind, const char* op) = nullptr;

at::Generator& generator() {
  static auto instance = at::detail::createCPUGenerator(1);
  return instance;
}

// Counts the bytes that belong to device tensors. Kernels allocate as on the CPU, so all memory is freed through here.
struct Memory {
  std::mutex mutex;
  std::unordered_map<void*, size_t> blocks;
  long long used = 0, peak = 0;
}& memory = *new Memory;  // never destroyed, since tensors may outlive static objects

void count(void* data, size_t size) {
  std::lock_guard lock(memory.mutex);
  if (data && memory.blocks.emplace(data, size).second) memory.peak = std::max(memory.peak, memory.used += size);
}

void release(void* data) {
  {
    std::lock_guard lock(memory.mutex);
    if (auto block = memory.blocks.extract(data)) memory.used -= block.mapped();
  }
  free_cpu(data);
}

struct CountingAllocator final : Allocator {
  bool is_device;
  explicit CountingAllocator(bool is_device) : is_device(is_device) {}
  DataPtr allocate(size_t size) override {
    void* data = alloc_cpu(size);
    if (is_device) count(data, size);
    return {data, data, &release, is_device ? Device(kCUDA, current_device) : Device(kCPU)};
  }
  DeleterFnPtr raw_deleter() const override { return &release; }
  void copy_data(void* target, const void* source, size_t size) const override { memcpy(target, source, size); }
} host_allocator(false), device_allocator(true);

// Kernels run at once, so a device has one stream, and it is always idle.
struct Guard final : impl::DeviceGuardImplInterface {
  DeviceType type() const override { return kCUDA; }
  Device getDevice() const override { return Device(kCUDA, current_device); }
  void setDevice(Device device) const override { uncheckedSetDevice(device); }
  void uncheckedSetDevice(Device device) const noexcept override {
    if (device.has_index()) current_device = device.index();
  }
  Device exchangeDevice(Device device) const override {
    auto before = getDevice();
    setDevice(device);
    return before;
  }
  DeviceIndex deviceCount() const noexcept override { return device_count; }
  Stream getStream(Device device) const override {
    return Stream(Stream::DEFAULT, device.has_index() ? device : getDevice());
  }
  Stream getDefaultStream(Device device) const override { return getStream(device); }
  Stream getNewStream(Device device, int) const override { return getStream(device); }
  Stream getStreamFromGlobalPool(Device device, bool) const override { return getStream(device); }
  Stream exchangeStream(Stream stream) const override { return stream; }
  void record(void**, const Stream&, const DeviceIndex, const EventFlag) const override {}
  void block(void*, const Stream&) const override {}
  bool queryEvent(void*) const override { return true; }
  bool queryStream(const Stream&) const override { return true; }
  void synchronizeStream(const Stream&) const override {}
  void synchronizeEvent(void*) const override {}
  void synchronizeDevice(const DeviceIndex) const override {}
};

struct TensorAccess : TensorImpl {
  static void set_device(TensorImpl* tensor, Device device) { tensor->*(&TensorAccess::device_opt_) = device; }
};

struct EngineAccess : torch::autograd::Engine {
  static void start_threads() { (get_default_engine().*(&EngineAccess::start_device_threads))(); }
};

void move(StorageImpl* storage, Device device) {
  auto& data = storage->_mutable_data_ptr_no_checks();
  data.unsafe_set_device(device);
  storage->set_allocator(device.is_cpu() ? &host_allocator : &device_allocator);
  if (device.is_cuda() && data.get_deleter() == &release) count(data.get(), storage->nbytes());
}

void move(const at::Tensor& tensor, Device device) {
  auto* impl = tensor.unsafeGetTensorImpl();
  impl->_change_backend_component_keys(device);
  TensorAccess::set_device(impl, device);
  if (tensor.has_storage()) move(tensor.storage().unsafeGetStorageImpl(), device);
}

void collect(const IValue& value, std::vector<at::Tensor>& tensors) {
  if (value.isTensor() && value.toTensor().defined()) tensors.push_back(value.toTensor());
  if (value.isList())
    for (const IValue& item : value.toListRef()) collect(item, tensors);
}

bool starts_with(const std::string& name, std::initializer_list<const char*> prefixes) {
  return std::ranges::any_of(prefixes, [&](auto* prefix) { return name.starts_with(std::string("aten::") + prefix); });
}

void swap_generators() {
  auto host = at::detail::getDefaultCPUGenerator();
  auto state = host.get_state();
  host.set_state(generator().get_state());
  generator().set_state(state);
}

// Raises if the call mixes devices, and returns how it makes the host wait for the device, if it does.
const char* check(const std::string& name, const std::vector<at::Tensor>& given, const torch::jit::Stack& stack) {
  if (name == "aten::copy_") {
    bool is_blocking = given[0].is_cpu() != given[1].is_cpu() && !stack.back().toBool();
    return given[0].is_cpu() ? "read" : is_blocking ? "upload" : nullptr;
  }
  bool indexes = name == "aten::index" || name == "aten::_index_put_impl_";
  const char* wait = nullptr;
  if (starts_with(name, {"_local_scalar_dense", "equal", "nonzero", "masked_select", "_unique", "unique", "bincount"}))
    wait = "read";
  for (auto& tensor : given) {
    bool is_index = indexes && !tensor.is_same(given[0]);
    TORCH_CHECK(tensor.is_cuda() || !tensor.dim() || is_index || starts_with(name, {"_foreach"}), name,
                ": Expected all tensors to be on the same device, but found cuda and cpu");
    if (is_index && tensor.scalar_type() == kBool) wait = "read";
    if (is_index && tensor.is_cpu() && tensor.dim() && !wait) wait = "upload";
  }
  return wait;
}

// The kernel of every operator: relabels the arguments as CPU tensors, runs the CPU's kernel, and labels them back.
void run_on_host(const OperatorHandle& op, DispatchKeySet, torch::jit::Stack* stack) {
  const auto& name = op.schema().name();
  const size_t first = stack->size() - op.schema().arguments().size();
  std::vector<at::Tensor> given, results;
  std::vector<std::pair<at::Tensor, Device>> moved;
  std::vector<Storage> storages;
  std::optional<Device> device;
  bool draws = op.hasTag(at::Tag::nondeterministic_seeded);
  for (auto& value : std::span(*stack).subspan(first)) {
    collect(value, given);
    draws &= !value.isGenerator();
    if (value.isStorage()) {
      TORCH_CHECK(value.toStorage().device().is_cuda(), name, ": the storage is on another device");
      storages.push_back(value.toStorage());
    }
    if (value.isDevice() && value.toDevice().is_cuda()) {
      device = value.toDevice().has_index() ? value.toDevice() : Device(kCUDA, current_device);
      value = Device(kCPU);
    }
  }
  for (auto& tensor : given) {
    if (!tensor.is_cuda()) continue;
    TORCH_CHECK(name == "aten::copy_" || device.value_or(tensor.device()) == tensor.device(), name,
                ": Expected all tensors to be on the same device, but found ", *device, " and ", tensor.device());
    device = tensor.device();
    moved.emplace_back(tensor, tensor.device());
    storages.push_back(tensor.storage());
  }
  if (auto* wait = check(name, given, *stack); wait && listener) listener(wait, name.c_str());

  const Device home = device.value_or(Device(kCUDA, current_device));
  auto move_back = [&] {
    if (draws) swap_generators();
    for (auto& storage : storages) move(storage.unsafeGetStorageImpl(), home);
    for (auto& [tensor, own] : moved) move(tensor, own);
  };
  impl::ExcludeDispatchKeyGuard below(autograd_dispatch_keyset_with_ADInplaceOrView | autocast_dispatch_keyset |
                                      python_ks);
  for (auto& [tensor, _] : moved) move(tensor, Device(kCPU));
  for (auto& storage : storages) move(storage.unsafeGetStorageImpl(), Device(kCPU));
  if (draws) swap_generators();
  try {
    op.redispatchBoxed(DispatchKeySet(DispatchKey::CPU), stack);
  } catch (...) {
    move_back();
    throw;
  }
  move_back();
  for (auto& value : std::span(*stack).subspan(first)) collect(value, results);
  for (auto& result : results)
    if (result.is_cpu() && std::ranges::none_of(given, [&](auto& tensor) { return tensor.is_same(result); }))
      move(result, home);
}

}  // namespace

REGISTER_ALLOCATOR(kCUDA, &device_allocator)
C10_REGISTER_GUARD_IMPL(CUDA, Guard);

namespace at {
struct CUDAHooks final : CUDAHooksInterface {
  explicit CUDAHooks(CUDAHooksArgs) {}
  void init() const override {}
  bool hasCUDA() const override { return true; }
  bool isBuilt() const override { return true; }
  bool isAvailable() const override { return true; }
  bool hasPrimaryContext(DeviceIndex) const override { return true; }
  int getNumGPUs() const override { return device_count; }
  DeviceIndex deviceCount() const override { return device_count; }
  DeviceIndex current_device() const override { return ::current_device; }
  DeviceIndex getCurrentDevice() const override { return ::current_device; }
  const Generator& getDefaultGenerator(DeviceIndex) const override { return generator(); }
  Allocator* getPinnedMemoryAllocator() const override { return &host_allocator; }
  Allocator* getCUDADeviceAllocator() const override { return &device_allocator; }
};
REGISTER_CUDA_HOOKS(CUDAHooks);
}  // namespace at

extern "C" {

// Call this after `import torch`. It covers every operator that has a CPU kernel of its own.
void register_kernels() {
  SetCPUAllocator(&host_allocator, 1);
  auto unlock = [] { memory.mutex.unlock(); };
  pthread_atfork([] { memory.mutex.lock(); }, unlock, unlock);
  auto& dispatcher = Dispatcher::singleton();
  auto* library = new torch::Library(torch::Library::IMPL, "aten", DispatchKey::CUDA, __FILE__, __LINE__);
  for (auto& [name, overload] : dispatcher.getAllOpNames()) {
    auto op = dispatcher.findOp({name, overload});
    if (!name.starts_with("aten::") || !op || !op->hasSchema() || op->hasKernelForDispatchKey(DispatchKey::CUDA))
      continue;
    bool picks_a_backend = starts_with(name, {"copy_", "convolution"}) &&
                           op->hasKernelForDispatchKey(DispatchKey::CompositeExplicitAutograd);
    if (op->hasKernelForDispatchKey(DispatchKey::CPU) || picks_a_backend)
      library->impl((overload.empty() ? name : name + "." + overload).c_str(),
                    torch::CppFunction::makeFromBoxedFunction<&run_on_host>());
  }
}

void resize_storage(StorageImpl* storage, size_t size) {
  auto fresh = device_allocator.allocate(size);
  if (auto kept = std::min(size, storage->nbytes())) memcpy(fresh.get(), storage->data(), kept);
  storage->set_data_ptr_noswap(std::move(fresh));
  storage->set_nbytes(size);
}

void set_device_count(int count) { device_count = count; }
void start_autograd_threads() { EngineAccess::start_threads(); }
void set_device(int index) { current_device = index; }
int get_device() { return current_device; }
void* get_generator() { return &generator(); }
void set_listener(void (*function)(const char*, const char*)) { listener = function; }
long long get_used() { return memory.used; }
long long get_peak() { return memory.peak; }
void reset_peak() { memory.peak = memory.used; }
}
