// The functions of libtorch that hooks/ redirects, by the start of their mangled names. The
// parameter types that follow vary between releases.
#pragma once

#include <patchlevel.h>

#include <string_view>

namespace vprof::compat::symbols {

constexpr std::string_view kSaveConstructor = "_ZN5torch8autograd13SavedVariableC1ERKN2at6TensorEbb";
constexpr std::string_view kSaveUnpack = "_ZNK5torch8autograd13SavedVariable6unpackE";
constexpr std::string_view kSaveRegisterHooks = "_ZN5torch8autograd13SavedVariable14register_hooksE";
constexpr std::string_view kSaveResetData = "_ZN5torch8autograd13SavedVariable10reset_dataEv";
constexpr std::string_view kBumpVersion = "_ZN5torch8autograd4impl12bump_versionERKN2at6TensorE";
constexpr std::string_view kEngineExecute = "_ZN5torch8autograd6Engine7executeE";
constexpr std::string_view kEngineEvaluateFunction = "_ZN5torch8autograd6Engine17evaluate_functionE";
constexpr std::string_view kWrapOutputs = "_ZN5torch8autograd13_wrap_outputsERKSt6vector";
constexpr std::string_view kWrapOutputsOfPointers = "_ZN5torch8autograd13_wrap_outputsEN3c108ArrayRefIPK";
constexpr std::string_view kSetAutogradMeta = "_ZN3c1010TensorImpl17set_autograd_metaE";
constexpr std::string_view kSetRequiresGrad = "_ZN3c1010TensorImpl17set_requires_gradEb";
constexpr std::string_view kIsLeaf = "_ZNK2at10TensorBase7is_leafEv";
constexpr std::string_view kCheckFail = "_ZN3c106detail14torchCheckFailEPKcS2_jS2_";
constexpr std::string_view kViewOnRebase = "_ZN5torch8autograd21handle_view_on_rebaseE";
constexpr std::string_view kCastTensor = "_ZN8pybind116detail11type_casterIN2at6TensorEvE4loadENS_6handleEb";
constexpr std::string_view kSetData = "_ZNK2at10TensorBase8set_dataERKS0_";
constexpr std::string_view kResizeBytesCpu = "_ZN2at6native16resize_bytes_cpuEPN3c1011StorageImplEm";
constexpr std::string_view kResizeBytesCuda = "_ZN2at6native17resize_bytes_cudaEPN3c1011StorageImplEm";
constexpr std::string_view kResizeBytesOther =
    "_ZN2at6native19resize_bytes_nocudaERKN3c107StorageERKNS1_6SymIntE";

constexpr std::string_view kCachedCast = "_ZN2at8autocast11cached_castE";
constexpr std::string_view kClearCasts = "_ZN2at8autocast11clear_cacheEv";
constexpr std::string_view kSetAutogradState = "_ZN3c1013AutogradState13set_tls_stateES0_";
constexpr std::string_view kTensorConstructor =
    "_ZN3c1010TensorImplC1EONS_7StorageENS_14DispatchKeySetEN6caffe28TypeMetaE$";

// Of CPython, and whole. Only a checked build redirects it.
constexpr const char* kCurrentPythonThread =
    PY_VERSION_HEX >= 0x030D0000 ? "PyThreadState_GetUnchecked" : "_PyThreadState_UncheckedGet";

}  // namespace vprof::compat::symbols
